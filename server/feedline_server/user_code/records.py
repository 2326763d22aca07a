"""The tasks that call a user's function on each record of a slice. Columns go in and come out, since a process pays
for each object that it sends."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.core.nesting import Array, MisfitError, Nesting, as_array, flatten, nested
from feedline_server.core.samples import Column, Slice
from feedline_server.host.shared_arrays import LEAST_SHARED_BYTES
from feedline_server.user_code.calls import Call
from feedline_server.user_code.faults import Failure

# Values of these types cannot change, and a list of one of them makes the same array as each does alone.
_NUMBERS = frozenset({bool, float, *(dtype.type for dtype in DTYPE_NAMES if dtype.kind in "biuf")})
_SCALARS = _NUMBERS | {str, bytes}


@dataclass(frozen=True)
class Columns:
    """The values of a slice, without all that only the server needs."""

    fields: Mapping[str, Column]
    lengths: Mapping[str, list[int]]

    @classmethod
    def of(cls, *slices: Slice) -> Self:
        """Of several slices with the same rows, the last that has a field gives it."""
        holders = {name: samples for samples in slices for name in samples.fields}
        fields = {name: np.ascontiguousarray(samples.fields[name]) for name, samples in holders.items()}
        return cls(fields, {name: s.lengths[name].tolist() for name, s in holders.items() if name in s.lengths})

    def getters(self) -> dict[str, Callable[[int], Any]]:
        """Returns, for each field, what gives a copy of a row's value without its padding."""
        return {name: _getter(column, self.lengths.get(name)) for name, column in self.fields.items()}


def _getter(column: Column, lengths: list[int] | None) -> Callable[[int], Any]:
    if lengths is not None:
        return lambda row: column[row][: lengths[row]].copy()
    if column.ndim == 1 and column.dtype != object:
        return column.__getitem__
    return lambda row: value.copy() if isinstance(value := column[row], np.ndarray) else value


@dataclass
class Results:
    """What a function has returned for some rows, all nested alike."""

    nesting: Nesting
    rows: list[int]
    values: dict[str, Any]
    """For each field, a list with an array for each row, or one array if they are small and all of one kind."""

    def at(self, name: str, index: int) -> Array:
        values = self.values[name]
        value: Array = values[index] if isinstance(values, list) else values[index, ...]
        return value


@dataclass
class Mapped:
    done: int = 0
    """How many of the task's rows have been dealt with."""
    results: list[Results] = field(default_factory=list)
    failures: dict[int, Failure] = field(default_factory=dict)
    misfit: tuple[int, str] | None = None
    """The row whose result cannot be served, and why."""
    has_drawn: bool = False


@dataclass(frozen=True)
class MapRecords:
    tree: Nesting
    columns: Columns
    rows: Sequence[int]
    seeds: Array | None
    """The seed of each row's `rng`, if the function takes one."""
    goes_on: bool
    """Whether to go on after an exception."""
    most_bytes: int | None = None
    """The task ends early once its results are this large."""

    def __call__(self, call: Call) -> Mapped:
        function, getters, mapped, size = call.function, self.columns.getters(), Mapped(), 0
        is_flat = all(name == tree for name, tree in self.tree.items())
        flat_getters = [(name, getters[name]) for name in self.tree] if is_flat else []
        seeds, flat_keys, rng, before = None if self.seeds is None else self.seeds.tolist(), None, None, None

        def keep(value: Any) -> Any:
            """Arrays are copied, since a function may hand out one buffer again and again."""
            nonlocal size
            if (kind := type(value)) in _NUMBERS or (kind is int and -(2**63) <= value < 2**63):
                return value
            if kind in _SCALARS:
                size += len(value)
                return value
            size += (array := as_array(value)).nbytes
            return call.keep(array)

        for row in self.rows:
            call.advance(mapped.done)
            mapped.done += 1
            if is_flat:
                record = {name: getter(row) for name, getter in flat_getters}
            else:
                record = nested(self.tree, lambda name: getters[name](row))  # noqa: B023 (it is called at once)
            if seeds is not None:
                rng = np.random.Generator(np.random.PCG64(seeds[row]))
                before = None if mapped.has_drawn else rng.bit_generator.state
            try:
                result = function(record) if rng is None else function(record, rng)
            except (Exception, SystemExit) as error:
                mapped.failures[row] = failure = Failure.of(error)
                if self.goes_on and not failure.may_pass:
                    continue
                break
            if rng is not None and before is not None:
                mapped.has_drawn = rng.bit_generator.state != before
            # Most functions return a plain dict with the same keys each time, which needs no walk.
            if type(result) is dict and list(result) == flat_keys and all(map(_is_plain, result.values())):
                for kept, value in zip(mapped.results[-1].values.values(), result.values(), strict=True):
                    kept.append(keep(value))
            else:
                try:
                    nesting, values = flatten(result, keep)
                except MisfitError as error:
                    mapped.misfit = row, str(error)
                    break
                if not mapped.results or (last := mapped.results[-1]).nesting != nesting or [*last.values] != [*values]:
                    mapped.results.append(Results(nesting, [], {name: [] for name in values}))
                for name, value in values.items():
                    mapped.results[-1].values[name].append(value)
                flat_keys = list(values) if all(name == tree for name, tree in nesting.items()) else None
            mapped.results[-1].rows.append(row)
            if self.most_bytes is not None and size > self.most_bytes:
                break
        for results in mapped.results:
            results.values = {name: _joined(values) for name, values in results.values.items()}
        return mapped


def _is_plain(value: Any) -> bool:
    """Tells whether a value is certainly a field that can be served."""
    if (kind := type(value)) is np.ndarray:
        return value.dtype.kind in "biuf" and value.dtype in DTYPE_NAMES
    return kind in _SCALARS or (kind is int and -(2**63) <= value < 2**63)


def _joined(values: list[Any]) -> Array | list[Array]:
    if len(kinds := set(map(type, values))) > 1:
        return list(map(as_array, values))
    if (kind := kinds.pop()) is not np.ndarray:
        return np.array(values, object if kind in (str, bytes) else None)
    first = values[0]
    is_small = first.nbytes < LEAST_SHARED_BYTES and first.dtype != object
    if is_small and all(value.shape == first.shape and value.dtype == first.dtype for value in values):
        return np.array(values)
    return values


@dataclass
class Judged:
    verdicts: list[bool | Failure] = field(default_factory=list)
    """One for each of the task's first rows."""
    needs_pictures: bool = False
    """Whether the function has asked for a field of the next row that the task did not have."""


@dataclass(frozen=True)
class JudgeRecords:
    tree: Nesting
    columns: Columns
    rows: Sequence[int]
    seeds: Sequence[int] | None
    """The seed of the `rng` for each of `rows`, if the function takes one."""
    goes_on: bool
    unreadable: Collection[int] = ()
    """The rows for which the fields `pictures` could not be decoded."""
    pictures: Collection[str] = ()

    def __call__(self, call: Call) -> Judged:
        getters, judged = self.columns.getters(), Judged()

        def value_of(name: str) -> Any:
            if name not in getters or (row in self.unreadable and name in self.pictures):
                raise _NotDecodedError
            return getters[name](row)

        for done, row in enumerate(self.rows):
            call.advance(done)
            rng = [] if self.seeds is None else [np.random.Generator(np.random.PCG64(self.seeds[done]))]
            try:
                if (verdict := call.function(_LazyRecord(self.tree, value_of), *rng)) is None:
                    raise TypeError("it returned None, not True or False")
                judged.verdicts.append(bool(verdict))
            except _NotDecodedError:
                if row not in self.unreadable:
                    judged.needs_pictures = True
                    break
                judged.verdicts.append(True)
            except (Exception, SystemExit) as error:
                judged.verdicts.append(Failure.of(error))
                if not self.goes_on:
                    break
        return judged


class _NotDecodedError(BaseException):
    """Says that a picture is not at hand. It is no `Exception`, so that the user's function does not catch it."""


class _LazyRecord(Mapping[str, Any]):
    """A record whose values are fetched when the function asks for them."""

    def __init__(self, tree: Nesting, value_of: Callable[[str], Any]) -> None:
        self._tree, self._value_of = tree, value_of

    def __getitem__(self, name: str) -> Any:
        return nested(self._tree[name], self._value_of)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)
