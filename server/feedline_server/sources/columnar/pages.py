"""Finds where the large values that Arrow has read lie in a Parquet file.

Arrow does not say where a value lay, but any equal bytes in the file will do. So each value is sought in its column's
pages, from where the one before was found, and no levels or encodings have to be decoded. The pages' own headers say
all that a page index would, and every file has them.
"""

import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from feedline_server.sources.columnar.batches import LARGE_BYTES, is_binary
from feedline_server.sources.columnar.page_headers import PageHeader, page_headers
from feedline_server.sources.columnar.snappy import SnappyStream
from feedline_server.sources.tabular.conversion import extent_column
from feedline_server.sources.tabular.fragments import CODECS, Fragment
from feedline_server.storage.tfrecord_frames import crc32c

# A value is read in place if that decompresses at most so many times its size, and one of Snappy's blocks.
_MOST_WASTE, _BLOCK_BYTES = 4, 64 << 10
_PREFIX_BYTES = 64
_LENGTH = struct.Struct("<I")


class _NotInPlaceError(Exception):
    """A column's values cannot be read where they lie. The message says why."""


class _Location(NamedTuple):
    offset: int
    fragment: Fragment | None = None


class LargeColumns:
    """Puts extents in the place of the large values of one file, whose chunks it must be given in order."""

    def __init__(self, stream: BinaryIO, metadata: pq.FileMetaData, warn: Callable[[str], None]) -> None:
        self._stream, self._metadata, self._warn = stream, metadata, warn
        self._searches: dict[int, _ColumnSearch] = {}
        self._copied: set[int] = set()

    def in_place(self, leaf: int, name: str, array: pa.Array) -> pa.Array:
        """Returns the extents of a leaf's values in one chunk, or else the values."""
        is_encoded = pa.types.is_dictionary(array.type)
        if leaf in self._copied or not is_binary((values := array.dictionary if is_encoded else array).type):
            return array
        if is_encoded:  # The values that are used, in the order in which they first appear.
            used = pc.dictionary_encode(array.indices)
            values = values.take(used.dictionary)
        if values.type == pa.binary_view():
            values = values.cast(pa.large_binary())
        sizes = pc.binary_length(values)
        if (pc.mean(sizes).as_py() or 0) < LARGE_BYTES:
            return array
        try:
            extents = self._extents(leaf, values, sizes.fill_null(0).to_numpy().tolist())
        except _NotInPlaceError as cause:
            self._copied.add(leaf)
            self._searches.pop(leaf, None)
            self._warn(
                f'"{name}" is copied into the cache, since {cause}. To have it read in place, write it with the '
                "compression snappy or none, and the encoding PLAIN"
            )
            return array
        return extents.take(used.indices) if is_encoded else extents

    def _extents(self, leaf: int, values: pa.Array, sizes: list[int]) -> pa.Array:
        if leaf not in self._searches:
            self._searches[leaf] = _ColumnSearch(_pages(self._stream, self._metadata, leaf))
        find = self._searches[leaf].find
        found = [find(value.as_py()) if size else _Location(0) for value, size in zip(values, sizes, strict=True)]
        offsets, fragments = zip(*found, strict=True)
        expanded = sum(fragment.expanded - fragment.tail for fragment in fragments if fragment)
        if expanded > _MOST_WASTE * sum(sizes) + _BLOCK_BYTES * np.count_nonzero(sizes):
            raise _NotInPlaceError("its compressed pages hold many values each")
        missing = values.is_null().to_numpy(zero_copy_only=False)
        return extent_column(offsets, sizes, missing, [fragment and fragment.pack() for fragment in fragments])


class _Page:
    """The decompressed bytes of a page, and where they come from."""

    def __init__(self, header: PageHeader, stored: bytes) -> None:
        self.is_dictionary, self._offset, self._codec = header.is_dictionary, header.offset, header.codec
        self.data, self._stored = header.expand(stored), len(stored)
        self._snappy = SnappyStream(stored) if header.codec == "snappy" and header.expanded else None

    def locate(self, start: int, size: int) -> _Location:
        if self._codec == "uncompressed":
            return _Location(self._offset + start)
        if self._snappy is None:
            return _Location(self._offset, Fragment(CODECS.index(self._codec), self._stored, len(self.data), start))
        offset, fragment = self._snappy.locate(start, size)
        return _Location(self._offset + offset, fragment)


class _ColumnSearch:
    """Goes once through a column's pages. It takes the earliest match, so it never passes a value's true place."""

    def __init__(self, pages: Iterator[_Page]) -> None:
        self._pages, self._position = pages, 0
        self._page: _Page | None = None
        self._dictionary: _Page | None = None
        self._entries: dict[tuple[int, int], int] = {}

    def find(self, value: bytes) -> _Location:
        while True:
            if self._dictionary is not None:
                start = self._entries.get((len(value), crc32c(value)))
                if start is not None and self._dictionary.data.startswith(value, start):
                    return self._dictionary.locate(start, len(value))
            if self._page is not None and (at := _find(self._page.data, value, self._position)) >= 0:
                self._position = at + len(value)
                return self._page.locate(at, len(value))
            self._turn_page()

    def _turn_page(self) -> None:
        self._page, self._position = None, 0
        if (page := next(self._pages, None)) is None:
            raise _NotInPlaceError("its encoding does not keep each value in one piece")
        if page.is_dictionary:
            self._dictionary, self._entries = page, _entries(page.data)
        else:
            self._page = page


def _find(data: bytes, value: bytes, position: int) -> int:
    """Does what `bytes.find` does, which would first study the whole value, although it mostly comes next."""
    start = data.find(value[:_PREFIX_BYTES], position)
    return start if start < 0 or data.startswith(value, start) else data.find(value, start)


def _entries(dictionary: bytes) -> dict[tuple[int, int], int]:
    """Returns where each value begins in a dictionary's page, by the value's size and checksum."""
    end, starts = 0, {}
    while (start := end + _LENGTH.size) <= len(dictionary):
        end = start + _LENGTH.unpack_from(dictionary, end)[0]
        starts[end - start, crc32c(dictionary[start:end])] = start
    return starts


def _pages(stream: BinaryIO, metadata: pq.FileMetaData, leaf: int) -> Iterator[_Page]:
    """Yields a column's pages in all row groups. Arrow reads from the same stream meanwhile, and is ahead."""
    columns = [metadata.row_group(number).column(leaf) for number in range(metadata.num_row_groups)]
    for column in (column for column in columns if column.num_values):
        codec = column.compression.lower()
        if codec not in ("uncompressed", *CODECS):
            raise _NotInPlaceError(f"its compression is {codec}")
        if "DELTA_BYTE_ARRAY" in column.encodings:
            raise _NotInPlaceError("its encoding is DELTA_BYTE_ARRAY")
        if column.physical_type != "BYTE_ARRAY" and column.has_dictionary_page:
            raise _NotInPlaceError("it is a dictionary of values with a fixed size")
        for header in page_headers(stream, column):
            yield _Page(header, header.read(stream))
