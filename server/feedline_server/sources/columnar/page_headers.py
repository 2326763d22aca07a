"""Lists the pages of a column in a Parquet file, which Arrow does not show."""

from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from feedline_server.sources.columnar.thrift import read_struct

# These are the ids of fields in PageHeader, DataPageHeader and DataPageHeaderV2 of parquet.thrift.
_EXPANDED, _STORED, _VERSION_1, _DICTIONARY, _VERSION_2 = 2, 3, 5, 7, 8
_VALUES, _REPETITION_ENCODING = 1, 4
_DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 5, 6, 7
_RLE = 3


class PageHeader(NamedTuple):
    """Describes the part of a page that may be compressed. In the second version of pages, the levels precede that."""

    offset: int
    stored: int
    expanded: int
    codec: str
    is_dictionary: bool
    values: int
    """How many places a data page has. A null and an empty list each take one."""
    repetition: tuple[int, int] | None
    """The offset and the size of the repetition levels, if they lie apart."""
    begins_with_levels: bool
    """Whether the repetition levels of a list come first among the expanded bytes, in runs and after their size."""

    def read(self, stream: BinaryIO) -> bytes:
        stream.seek(self.offset)
        return stream.read(self.stored)

    def expand(self, stored: bytes) -> bytes:
        if self.codec == "uncompressed" or not self.expanded:
            return stored
        codec = "lz4_raw" if self.codec == "lz4" else self.codec
        expanded: bytes = pa.decompress(stored, self.expanded, codec, asbytes=True)
        return expanded


def page_headers(stream: BinaryIO, column: pq.ColumnChunkMetaData) -> Iterator[PageHeader]:
    """Yields the headers of one row group's column. Others may use the stream meanwhile."""
    position = min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset)
    end, left = position + column.total_compressed_size, column.num_values
    while position < end and left > 0:
        try:
            stream.seek(position)
            header = _header(read_struct(stream), stream.tell(), column.compression.lower())
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise pa.ArrowInvalid(f"the header of the page at byte {position:,} is damaged") from None
        position, left = header.offset + header.stored, left - header.values
        yield header


def _header(fields: dict[int, Any], end: int, codec: str) -> PageHeader:
    first, second = fields.get(_VERSION_1, {}), fields.get(_VERSION_2, {})
    repetition, definition = second.get(_REPETITION_BYTES, 0), second.get(_DEFINITION_BYTES, 0)
    levels, values = repetition + definition, (first or second).get(_VALUES, 0)
    stored, expanded = fields[_STORED] - levels, fields[_EXPANDED] - levels
    if min(stored, expanded, values, repetition, definition) < 0:
        raise ValueError
    return PageHeader(
        end + levels,
        stored,
        expanded,
        codec if second.get(_IS_COMPRESSED, True) else "uncompressed",
        _DICTIONARY in fields,
        values,
        (end, repetition) if second else None,
        first.get(_REPETITION_ENCODING) == _RLE,
    )
