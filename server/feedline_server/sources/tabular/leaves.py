"""Takes Arrow's many types apart into one form: a flat run of plain values, and the lists that they lie in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import EXTENT, IMAGE, MAX_NESTING, SQUEEZE, VARYING

NULL = -1  # In place of a list's length.
CONVERTED = b"converted"
"""A flag on the values of an extension type that differ from how it stores them."""
_DIGITS_IN_FLOAT64 = 15
_DIGITS_IN_INT64 = 18


class Level(NamedTuple):
    """The lists at one depth."""

    lists: int
    length: int | NDArray[np.int64]
    """One number if all agree, so that an image's million short lists cost nothing."""

    def lengths(self) -> NDArray[np.int64]:
        return np.broadcast_to(np.asarray(self.length, np.int64), self.lists)


@dataclass(frozen=True)
class Leaves:
    """One field of a chunk."""

    levels: tuple[Level, ...]
    """Outermost first."""
    values: pa.Array
    """Nulls, booleans, numbers, `large_string`, `large_binary` or extents."""
    flags: frozenset[bytes] = frozenset()
    time: tuple[str, str] | None = None
    """For numbers that stand for times: what they are, and NumPy's name for their unit."""

    def row_of(self, index: int) -> int:
        for level in reversed(self.levels):
            index = int(np.maximum(level.lengths(), 0).cumsum().searchsorted(index, "right"))
        return index

    def numbers(self) -> NDArray[Any]:
        """The values that are not null."""
        values = self.values.drop_null() if self.values.null_count else self.values
        return np.asarray(values.to_numpy(zero_copy_only=False))

    def present(self) -> NDArray[np.bool_]:
        return np.asarray(self.values.is_valid().to_numpy(zero_copy_only=False))


def flatten(table: pa.Table, file: str) -> dict[str, Leaves]:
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
    name: str, array: pa.Array, levels: tuple[Level, ...], flags: frozenset[bytes], file: str, depth: int
) -> Iterator[tuple[str, Leaves]]:
    if depth > MAX_NESTING:
        raise PipelineError(f'{file}: the field "{name}" is nested more than {MAX_NESTING} deep, which is the limit')
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == EXTENT:
        yield name, Leaves(levels, array, flags)
    elif pa.types.is_dictionary(kind):
        yield from _walk(name, array.dictionary_decode(), levels, flags, file, depth)
    elif isinstance(kind, pa.FixedShapeTensorType) and len(array) > array.null_count:
        axes = kind.permutation or list(range(len(kind.shape)))
        outer, *inner = (kind.shape[axis] for axis in axes)
        levels += (Level(len(array), _lengths(array.storage, outer)),)
        lists = (len(array) - array.null_count) * outer
        levels += tuple(Level(lists * math.prod(inner[:axis]), size) for axis, size in enumerate(inner))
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
            level = Level(len(array), _lengths(array, size))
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


def _times(array: pa.Array, levels: tuple[Level, ...]) -> Leaves:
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
        # By way of text, since Arrow's direct cast does not always give the nearest float.
        text = array.cast(pa.large_string())
        if kind.scale == 0 and kind.precision <= _DIGITS_IN_INT64:
            return text.cast(pa.int64())
        return text.cast(pa.float64()) if kind.precision <= _DIGITS_IN_FLOAT64 else text
    return None
