"""Flattens Arrow's many types into one form, a run of plain values and the lists that they lie in, and casts them.

A cast never changes a value, except that a float may be rounded to a narrower float.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import STR
from feedline_server.sources.tabular.chunks import IMAGE, MAX_NESTING, NANOSECONDS, SQUEEZE, VARYING
from feedline_server.sources.tabular.digits import misfits

EXTENT = pa.struct({"feedline.offset": pa.int64(), "feedline.size": pa.int64(), "feedline.fragment": pa.large_binary()})
"""Stands for `binary` that stays in the chunk's file. A column may be an extent in some chunks and `binary` in others.

The last member is null, unless the bytes at the offset are compressed. It then holds a packed `Fragment`.
"""
NULL = -1  # The length that a null list is given.
CONVERTED = b"converted"
"""Marks the values of an extension type that differ from how the type stores them."""
_DIGITS_IN_FLOAT64 = 15
_DIGITS_IN_INT64 = 18
_SHOWN = 60


class ListLevel(NamedTuple):
    """The number and the lengths of a field's lists at one depth."""

    lists: int
    length: int | NDArray[np.int64]
    """Each list's length, or one number if all agree, so that an image's million short lists cost nothing."""

    def lengths(self) -> NDArray[np.int64]:
        return np.broadcast_to(np.asarray(self.length, np.int64), self.lists)


@dataclass(frozen=True)
class Leaves:
    """The innermost values of one field in a chunk, and the lists that hold them."""

    levels: tuple[ListLevel, ...]
    """The lists, outermost first."""
    values: pa.Array
    """Nulls, booleans, numbers, `large_string`, `large_binary` or extents."""
    flags: frozenset[bytes] = frozenset()
    time: tuple[str, str] | None = None
    """If the numbers stand for times: "timestamps" or "durations", and NumPy's name for their unit."""
    codes: NDArray[np.int64] | None = None
    """For text outside lists that came from a dictionary: each value's place in it, or -1 for a null."""

    def row_of(self, index: int) -> int:
        for level in reversed(self.levels):
            index = int(np.maximum(level.lengths(), 0).cumsum().searchsorted(index, "right"))
        return index

    def numbers(self) -> NDArray[Any]:
        """Returns the values that are not null."""
        values = self.values.drop_null() if self.values.null_count else self.values
        return np.asarray(values.to_numpy(zero_copy_only=False))

    def present(self) -> NDArray[np.bool_]:
        return np.asarray(self.values.is_valid().to_numpy(zero_copy_only=False))


def flatten(table: pa.Table, file: str) -> dict[str, Leaves]:
    """Returns the leaves of each field of a table. A struct gives a field for each member."""
    fields: dict[str, Leaves] = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for name, leaves in _walk(field.name, array, (), _flags(field), file, 0):
            if fields.setdefault(name, leaves) is not leaves:
                raise PipelineError(f'{file}: two columns are both named "{name}"; rename one')
    return fields


def _flags(field: pa.Field) -> frozenset[bytes]:
    return frozenset((field.metadata or {}).keys() & {IMAGE, SQUEEZE, VARYING})


def _walk(
    name: str, array: pa.Array, levels: tuple[ListLevel, ...], flags: frozenset[bytes], file: str, depth: int
) -> Iterator[tuple[str, Leaves]]:
    if depth > MAX_NESTING:
        raise PipelineError(f'{file}: the field "{name}" is nested more than {MAX_NESTING} deep, which is the limit')
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == EXTENT:
        yield name, Leaves(levels, array, flags)
    elif pa.types.is_dictionary(kind):
        for part, leaves in _walk(name, array.dictionary_decode(), levels, flags, file, depth):
            if not leaves.levels and leaves.values.type in (pa.large_string(), pa.large_binary()):
                yield part, replace(leaves, codes=array.indices.cast(pa.int64()).fill_null(NULL).to_numpy())
            else:
                yield part, leaves
    elif isinstance(kind, pa.FixedShapeTensorType) and len(array) > array.null_count:
        axes = kind.permutation or list(range(len(kind.shape)))
        outer, *inner = (kind.shape[axis] for axis in axes)
        levels += (ListLevel(len(array), _lengths(array.storage, outer)),)
        lists = (len(array) - array.null_count) * outer
        levels += tuple(ListLevel(lists * math.prod(inner[:axis]), size) for axis, size in enumerate(inner))
        values = array.storage.flatten()
        if axes != sorted(axes):
            places = np.arange(len(values)).reshape(len(array) - array.null_count, *kind.shape)
            values, flags = values.take(places.transpose(0, *(axis + 1 for axis in axes)).ravel()), flags | {CONVERTED}
        yield from _walk(name, values, levels, flags, file, depth + len(kind.shape))
    elif isinstance(kind, pa.Bool8Type):
        yield name, Leaves(levels, array.storage.cast(pa.bool_()), flags | {CONVERTED})
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _walk(name, array.storage, levels, flags, file, depth)
    elif pa.types.is_struct(kind):
        for member, values in zip(kind, array.flatten(), strict=True):
            yield from _walk(f"{name}.{member.name}", values, levels, flags | _flags(member), file, depth + 1)
    elif pa.types.is_map(kind):
        pairs = pa.large_list(pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")]))
        yield from _walk(name, array.cast(pa.list_(pairs.value_type)), levels, flags, file, depth)
    elif hasattr(array, "value_lengths"):
        size = getattr(kind, "list_size", None)
        if len(array) == array.null_count and (size is None or len(array)):
            yield name, Leaves(levels, pa.nulls(len(array)), flags)
        else:
            level = ListLevel(len(array), _lengths(array, size))
            yield from _walk(name, array.flatten(), (*levels, level), flags | _flags(kind.value_field), file, depth + 1)
    elif pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        yield name, _times(array, levels)
    elif (plain := _plain(array)) is not None:
        yield name, Leaves(levels, plain, flags)
    else:
        raise PipelineError(f'{file}: the field "{name}" has the type {kind}, which cannot be served')


def _lengths(lists: pa.Array, size: int | None) -> int | NDArray[np.int64]:
    if size is not None:
        return np.where(lists.is_valid().to_numpy(zero_copy_only=False), size, NULL) if lists.null_count else size
    lengths = pc.list_value_length(lists).cast(pa.int64()).fill_null(NULL).to_numpy()
    return int(lengths[0]) if lengths.min() == lengths.max() else lengths


def _times(array: pa.Array, levels: tuple[ListLevel, ...]) -> Leaves:
    kind = array.type
    counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
    if pa.types.is_date(kind):
        return Leaves(levels, counts, time=("timestamps", "D" if kind.bit_width == 32 else "ms"))
    return Leaves(levels, counts, time=("timestamps" if pa.types.is_timestamp(kind) else "durations", kind.unit))


def _plain(array: pa.Array) -> pa.Array | None:
    kind = array.type
    if kind in (pa.null(), pa.bool_()):
        return array
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return array.cast(pa.large_string())
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return array.cast(pa.large_binary())
    if pa.types.is_decimal(kind):
        # Decimals are cast by way of text, since Arrow's direct cast does not always give the nearest float.
        text = array.cast(pa.large_string())
        if kind.scale == 0 and kind.precision <= _DIGITS_IN_INT64:
            return text.cast(pa.int64())
        return text.cast(pa.float64()) if kind.precision <= _DIGITS_IN_FLOAT64 else text
    return None


class CastError(Exception):
    """The value at `index` among the leaves cannot be served. The message is meant to follow the field's name."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def as_numbers(leaves: Leaves, dtype: np.dtype[Any], fill: Any, unit: str | None) -> NDArray[Any]:
    """Returns the values as `dtype`, with times in `unit` and `fill` in place of nulls."""
    values = leaves.values
    if len(values) == values.null_count:
        return np.full(len(values), fill, dtype)
    if values.type in (pa.large_string(), pa.large_binary()):
        wide = {"b": pa.bool_(), "i": pa.int64(), "u": pa.uint64(), "f": pa.float64()}[dtype.kind]
        values = _convert(values, lambda part: part.cast(wide), f"is no {DTYPE_NAMES[dtype]}. Change `dtypes:`")
    elif leaves.time and unit and leaves.time[1] != unit:
        cause = f"cannot be counted in {unit}, the unit of other files. Give all files one unit"
        values = _convert(values, partial(_in_unit, NANOSECONDS[leaves.time[1]], NANOSECONDS[unit]), cause)
    numbers = Leaves((), values).numbers()
    if numbers.dtype != dtype:
        if (wrong := misfits(numbers, dtype)).any():
            index = int(np.flatnonzero(leaves.present())[wrong.argmax()])
            raise CastError(index, f"is {numbers[wrong.argmax()]}, which {DTYPE_NAMES[dtype]} cannot hold exactly")
        numbers = numbers.astype(dtype)
    if not values.null_count:
        return numbers
    filled = np.full(len(values), fill, dtype)
    filled[leaves.present()] = numbers
    return filled


def _in_unit(old: int, new: int, counts: pa.Array) -> pa.Array:
    if old > new:
        return pc.multiply_checked(counts, old // new)
    coarse = pc.divide(counts, new // old)
    if not pc.multiply(coarse, new // old).equals(counts):
        raise pa.ArrowInvalid
    return coarse


def as_bytes(leaves: Leaves, dtype: np.dtype[Any]) -> pa.Array:
    """Returns the values as `large_binary`, with their nulls. If `dtype` is `str`, they are checked to be UTF-8."""
    values = leaves.values
    if len(values) == values.null_count:
        return pa.nulls(len(values), pa.large_binary())
    assert values.type != EXTENT
    if values.type != pa.large_binary():
        values = values.cast(pa.large_string()).cast(pa.large_binary())
    if dtype == STR:
        _convert(values, lambda part: part.cast(pa.large_string()), "is not UTF-8. Make it `bytes` under `dtypes:`")
    return values


def _convert(values: pa.Array, convert: Callable[[pa.Array], pa.Array], cause: str) -> pa.Array:
    try:
        return convert(values)
    except pa.ArrowInvalid:
        pass
    # Arrow does not say which value it was.
    start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            convert(values[start:middle])
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    shown = repr(values[start].as_py())
    raise CastError(start, f"is {shown[:_SHOWN]}{'...' * (len(shown) > _SHOWN)}, which {cause}")
