"""Flattens the nested samples that users' code gives, such as `((signal, frame), [label])`, and infers their fields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES, DTYPES
from feedline_server.core.errors import elided
from feedline_server.core.samples import Field, Schema

_T = TypeVar("_T")
Tree: TypeAlias = "str | dict[str, Tree] | tuple[Tree, ...]"
"""How fields are nested. Each leaf is a field's name, which is its path, such as `features.0` or `meta.source`."""
Nesting: TypeAlias = Mapping[str, Tree]
"""The tree under each of a record's top-level names."""
Array: TypeAlias = np.ndarray[Any, Any]

STR, BYTES = np.dtype(str), np.dtype(bytes)
_DEEPEST = 32


class MisfitError(Exception):
    """A value cannot be part of a sample. The code that catches this error adds which sample it is."""


def flatten(sample: object, convert: Callable[[Any], _T]) -> tuple[dict[str, Tree], dict[str, _T]]:
    """Returns how a sample is nested, and its converted values by field name.

    A pair becomes `features` and `labels`. Any other value that is not a dict becomes `features`.
    """
    if sample is None:
        raise MisfitError("it is None; is a `return` missing?")
    if isinstance(sample, tuple) and len(sample) == 2:
        sample = {"features": sample[0]} | ({} if sample[1] is None else {"labels": sample[1]})
    fields: dict[str, _T] = {}

    def visit(value: object, path: tuple[str, ...]) -> Tree:
        name = ".".join(path)
        if isinstance(value, Mapping | tuple) and (not value or len(path) > _DEEPEST):
            raise MisfitError(f'"{name}" is empty, or nested too deeply' if path else "it has no fields")
        if isinstance(value, Mapping):
            return {str(key): visit(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(visit(item, (*path, str(index))) for index, item in enumerate(value))
        if name in fields:
            raise MisfitError(f'two of its fields come to the name "{name}"')
        try:
            fields[name] = convert(value)
        except MisfitError as error:
            raise MisfitError(f'"{name}" {error}') from None
        return name

    nesting = visit(sample if isinstance(sample, Mapping) else {"features": sample}, ())
    assert isinstance(nesting, dict)
    return nesting, fields


def nested(tree: "Tree | Nesting", value_of: Callable[[str], Any]) -> Any:
    """Rebuilds the nested value that `tree` describes, with `value_of(name)` at each leaf."""
    if isinstance(tree, str):
        return value_of(tree)
    if isinstance(tree, tuple):
        return tuple(nested(item, value_of) for item in tree)
    return {key: nested(item, value_of) for key, item in tree.items()}


def names_in(tree: "Tree | Nesting") -> list[str]:
    names: list[str] = []
    nested(tree, names.append)
    return names


def is_pair(nesting: Nesting) -> bool:
    return "features" in nesting and nesting.keys() <= {"features", "labels"}


def _from_json(tree: Any) -> Any:
    """Restores the tuples of a tree, which JSON has turned into lists."""
    if isinstance(tree, list):
        return tuple(map(_from_json, tree))
    return tree if isinstance(tree, str) else {key: _from_json(item) for key, item in tree.items()}


def as_array(value: object) -> Array:
    """Returns a value as an array that can be served. Text goes into an object array, which keeps trailing zeros."""
    if isinstance(value, bytearray):
        value = bytes(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise MisfitError(f"cannot be made an array: {error}") from None
    if array.dtype.kind in "OUS":
        array = np.array(value, object)
        if not any(all(isinstance(item, kind) for item in array.flat) for kind in (str, bytes)):
            kinds = " and ".join(sorted({type(item).__name__ for item in array.flat}))
            raise MisfitError(f"holds {kinds}, and a field holds either numbers, str or bytes")
        return array
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DTYPE_NAMES:
        raise MisfitError(f"has the dtype {array.dtype}, which cannot be served")
    return array


def dtype_of(array: Array) -> np.dtype[Any]:
    """Returns the dtype of a `Field` that holds this array, which for text is `STR` or `BYTES`."""
    if array.dtype != object:
        return np.dtype(array.dtype)
    return STR if array.size and isinstance(array.flat[0], str) else BYTES


@dataclass(frozen=True)
class _ObservedField:
    """The dtype that holds all of a field's values, and their least and greatest size along each axis."""

    dtype: np.dtype[Any]
    least: tuple[int, ...]
    most: tuple[int, ...]

    def widened(self, other: "_ObservedField") -> "_ObservedField":
        # An empty list says nothing about the type or the shape of what it could have held.
        for empty, full in ((self, other), (other, self)):
            if empty.most == (0,) and full.most:
                return _ObservedField(full.dtype, (0, *full.least[1:]), full.most)
        has_text = self.dtype.kind in "US" or other.dtype.kind in "US"
        if len(self.most) != len(other.most) or (has_text and self.dtype != other.dtype):
            raise MisfitError(f"is {other}, and before it was {self}")
        least, most = tuple(map(min, self.least, other.least)), tuple(map(max, self.most, other.most))
        if has_text and least[1:] != most[1:]:
            raise MisfitError(f"is {other}, and before it was {self}; text can vary only along its first axis")
        return _ObservedField(np.promote_types(self.dtype, other.dtype), least, most)

    def field(self) -> Field:
        shape = tuple(most if least == most else None for least, most in zip(self.least, self.most, strict=True))
        return Field(self.dtype, shape, longest=self.most[0] if shape else 0)

    def __str__(self) -> str:
        return str(self.field().spec(""))


@dataclass
class ObservedSchema:
    """Infers fields from the samples that it is shown.

    Integers among floats become floats, and an axis whose size differs between samples is marked as varying.
    """

    nesting: Nesting = field(default_factory=dict)
    _ranges: dict[str, _ObservedField] = field(default_factory=dict)

    def add(self, nesting: Nesting, values: Mapping[str, Array]) -> None:
        ranges = {name: _ObservedField(dtype_of(value), value.shape, value.shape) for name, value in values.items()}
        self.merge(ObservedSchema(nesting, ranges))

    def merge(self, other: "ObservedSchema") -> None:
        if not self._ranges:
            self.nesting, self._ranges = other.nesting, dict(other._ranges)
        if other._ranges and other.nesting != self.nesting:
            now, before = elided(names_in(other.nesting), 12), elided(names_in(self.nesting), 12)
            raise MisfitError(f"it has the fields {now}, and before they were {before}")
        for name, theirs in other._ranges.items():
            try:
                if theirs != self._ranges[name]:
                    self._ranges[name] = self._ranges[name].widened(theirs)
            except MisfitError as error:
                raise MisfitError(f'"{name}" {error}') from None

    def schema(self) -> Schema:
        return {name: extent.field() for name, extent in self._ranges.items()}

    def to_plain(self) -> list[Any]:
        return [self.nesting, {name: [DTYPE_NAMES[r.dtype], r.least, r.most] for name, r in self._ranges.items()}]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> Self:
        ranges = {
            name: _ObservedField(DTYPES[dtype], (*least,), (*most,)) for name, (dtype, least, most) in plain[1].items()
        }
        return cls(_from_json(plain[0]), ranges)
