"""Measures what rows take once their dictionaries are decoded, and cuts tables into pieces that are safe to decode."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.sources.tabular.chunks import CHUNK_BYTES
from feedline_server.sources.tabular.layout import sum_runs

_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def decoded_bytes(table: pa.Table) -> NDArray[np.int64]:
    """Returns the bytes of text that each row takes from dictionaries."""
    sizes = np.zeros(table.num_rows, np.int64)
    for number, kind in enumerate(table.schema.types):
        if table.num_rows and _has_dictionary(kind):
            sizes += np.concatenate([_decoded_bytes(array) for array in table.column(number).chunks])
    return sizes


def spans(sizes: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Yields the starts and stops of runs of rows that each fit a chunk, or are a single row."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - sizes[start] + CHUNK_BYTES, "right")))
        yield start, stop
        start = stop


def _has_dictionary(kind: pa.DataType) -> bool:
    kinds = [kind]
    while kinds:
        kind = kinds.pop()
        if pa.types.is_dictionary(kind) and kind.value_type in _TEXT:
            return True
        kinds += [kind.field(number).type for number in range(kind.num_fields)]
    return False


def _decoded_bytes(array: pa.Array) -> NDArray[np.int64]:
    kind = array.type
    if not _has_dictionary(kind):
        return np.zeros(len(array), np.int64)
    if pa.types.is_dictionary(kind):
        return _filled(pc.binary_length(array.dictionary).take(array.indices))
    if pa.types.is_struct(kind):
        return np.asarray(sum(map(_decoded_bytes, array.flatten())))
    if pa.types.is_map(kind):
        array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    return sum_runs(_decoded_bytes(array.flatten()), _filled(pc.list_value_length(array)))


def _filled(counts: pa.Array) -> NDArray[np.int64]:
    return np.asarray(counts.cast(pa.int64()).fill_null(0).to_numpy())
