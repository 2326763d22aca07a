"""Gathers Arrow's batches into chunks, and replaces the innermost arrays of their columns."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline_server.sources.tabular.chunks import CHUNK_BYTES

CHUNK_ROWS = 65_536
LARGE_BYTES = 8 << 10
"""Binary values that are smaller on average cost less to copy into the index than to fetch with a read each."""
Replace = Callable[[int, str, pa.Array], pa.Array]
"""Is given a leaf's number among the table's, its field's name and its values. Returns them, or as many others."""


def gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Joins small batches. Each counts with all the memory that it keeps alive."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        held.append(batch)
        rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
        if rows >= CHUNK_ROWS or size >= CHUNK_BYTES:
            table, held, rows, size = pa.Table.from_batches(held).combine_chunks(), [], 0, 0
            yield table
    if held:
        yield pa.Table.from_batches(held).combine_chunks()


def replace_leaves(table: pa.Table, replace: Replace) -> pa.Table:
    """Replaces the leaves in columns, structs and lists. They are numbered as Parquet numbers its columns."""
    numbers = count()
    for place, field in enumerate(table.schema):
        if not any(map(_may_be_replaced, kinds := [*leaf_types(field.type)])):
            for _ in kinds:
                next(numbers)
            continue
        column = table.column(place)
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if (new := _replaced(array, field.name, numbers, replace)) is not array:
            table = table.set_column(place, field.with_type(new.type), new)
    return table


def leaf_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    kinds = [kind]
    while kinds:
        if isinstance(kind := kinds.pop(), pa.BaseExtensionType):
            kinds.append(kind.storage_type)
        elif kind.num_fields:
            kinds += [kind.field(number).type for number in range(kind.num_fields)]
        else:
            yield kind


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def _may_be_replaced(kind: pa.DataType) -> bool:
    return is_binary(kind) or kind == pa.string_view() or pa.types.is_dictionary(kind)


def _replaced(array: pa.Array, name: str, numbers: Iterator[int], replace: Replace) -> pa.Array:
    kind = array.type
    if pa.types.is_struct(kind):
        old = array.flatten()
        new = [_replaced(one, f"{name}.{field.name}", numbers, replace) for field, one in zip(kind, old, strict=True)]
        if all(one is other for one, other in zip(old, new, strict=True)):
            return array
        fields = [field.with_type(member.type).with_nullable(True) for field, member in zip(kind, new, strict=True)]
        return pa.StructArray.from_arrays(new, fields=fields, mask=array.is_null())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        items = array.flatten()
        if (others := _replaced(items, name, numbers, replace)) is items:
            return array
        ends = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum(dtype=np.int64))
        lists = pa.large_list(kind.value_field.with_type(others.type))
        return pa.LargeListArray.from_arrays(ends, others, lists, mask=array.is_null())
    if kind.num_fields or isinstance(kind, pa.BaseExtensionType):
        for _ in leaf_types(kind):
            next(numbers)
        return array
    return replace(next(numbers), name, array)
