"""Finds out what the rows of a Parquet column take, and where the large ones lie, before Arrow allocates them.

The headers of the pages tell that for single values. A list may have any length in a few bytes, and may go on over
many pages, so its repetition levels are read too. Each value has one, which is 0 if the value begins a row.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline_server.sources.columnar.page_headers import PageHeader, page_headers

_VALUE_BYTES = {"BOOLEAN": 4, "INT32": 4, "FLOAT": 4}  # Arrow keeps four bytes of levels for even the smallest.
_PIECE_VALUES = 16_384
_PACKED_VALUES = 512  # Packed levels are counted so many at a time.


def value_bytes(leaf: pq.ColumnSchema) -> int:
    """Returns what a value takes when it is read, without any text. Each may have inner lists of its own."""
    inner_lists = max(leaf.max_repetition_level - 1, 0)
    return _VALUE_BYTES.get(leaf.physical_type, max(8, leaf.length)) + 4 * inner_lists


class ColumnSizes:
    """The sizes of one column in one row group."""

    def __init__(self, stream: BinaryIO, column: pq.ColumnChunkMetaData, leaf: pq.ColumnSchema, rows: int) -> None:
        self._stream, self._leaf, self._mean_values = stream, leaf, max(1, column.num_values // rows)
        self._headers = list(page_headers(stream, column))
        self._value_bytes = value_bytes(leaf)
        self.pieces: list[tuple[int, int]] = []
        """Has a row's number, and the bytes that a reader takes on at about that row."""
        self.most_values = 1
        """The length of the longest row, or up to a thousand more."""
        self.most_text = 0
        """The bytes of the most pages of text that go on with one row, and in which no other begins."""

    @property
    def page_bytes(self) -> int:
        """What the largest page and the dictionary expand to. A reader holds both, and no value is larger."""
        sizes = [(header.is_dictionary, max(header.expanded, header.stored)) for header in self._headers]
        return sum(max((size for is_it, size in sizes if is_it == kind), default=0) for kind in (False, True))

    @property
    def row_bytes(self) -> int:
        return self.most_values * self._value_bytes + self.most_text

    def measure_rows(self) -> None:
        """Sets the sizes of the rows, once. For a list this expands each page, so see to `page_bytes` first."""
        if self.pieces:
            return
        rows = in_piece = in_row = text = 0
        for header in (header for header in self._headers if not header.is_dictionary):
            if self._leaf.physical_type == "BYTE_ARRAY":
                self.pieces.append((rows, header.expanded))
            if not self._leaf.max_repetition_level:
                rows += header.values
                continue
            before = rows
            for values, begun in self._runs(header):
                rows, in_piece, in_row = rows + begun, in_piece + values, in_row + (values if begun < values else 0)
                if begun:
                    self.most_values, in_row = max(self.most_values, in_row), values if begun < values else 1
                if in_piece >= _PIECE_VALUES:
                    self.pieces.append((rows, in_piece * self._value_bytes))
                    in_piece = 0
            if self._leaf.physical_type == "BYTE_ARRAY":
                text = text + header.expanded if rows == before else 0
                self.most_text = max(self.most_text, text)
        self.most_values = max(self.most_values, in_row)
        self.pieces.append((rows, in_piece * self._value_bytes))

    def _runs(self, header: PageHeader) -> Iterator[tuple[int, int]]:
        levels = None
        if header.repetition is not None:
            self._stream.seek(header.repetition[0])
            levels = self._stream.read(header.repetition[1])
        elif header.begins_with_levels:
            with suppress(ValueError, OSError, pa.ArrowException):  # Only Arrow's reader knows Hadoop's LZ4.
                page = header.expand(header.read(self._stream))
                levels = page[4 : 4 + int.from_bytes(page[:4], "little")]
        if levels is None:  # The page's rows are taken to be as many as usual, and one of them to have all its values.
            return iter([(max(1, header.values // self._mean_values),) * 2, (header.values, 0)])
        return level_runs(levels, self._leaf.max_repetition_level.bit_length(), header.values)


def level_runs(levels: bytes, width: int, left: int) -> Iterator[tuple[int, int]]:
    """Yields how many levels each run has, and how many of those are 0. A run is one repeated level, or packed ones."""
    at, lowest_bits = 0, sum(1 << width * number for number in range(_PACKED_VALUES))
    while left > 0 and at < len(levels):
        head = shift = 0
        while (byte := levels[at]) >= 0x80 and at + 1 < len(levels) and shift < 32:
            head, shift, at = head | (byte & 0x7F) << shift, shift + 7, at + 1
        head, at = head | byte << shift, at + 1
        if not head & 1:
            count, end = min(head >> 1, left), at + (width + 7) // 8
            yield count, 0 if any(levels[at:end]) else count
            at, left = end, left - count
            continue
        end = min(at + (head >> 1) * width, len(levels))
        while at < end and left > 0:
            size = min(end - at, _PACKED_VALUES // 8 * width)
            count = min(8 * size // width, left)
            bits = packed = int.from_bytes(levels[at : at + size], "little") & (1 << count * width) - 1
            for shift in range(1, width):
                bits |= packed >> shift
            yield count, count - (bits & lowest_bits).bit_count()
            at, left = at + size, left - count


def rows_within(columns: Sequence[ColumnSizes], most_bytes: int) -> int | None:
    """Returns how many rows in a row take at most `most_bytes` more than the largest piece, or None if all do."""
    rows, sizes = np.array([piece for column in columns for piece in column.pieces], np.int64).reshape(-1, 2).T
    rows, places = np.unique(rows, return_inverse=True)
    sizes = np.bincount(places, sizes)
    ends = sizes.cumsum()
    beyond = ends.searchsorted(ends - sizes + sizes.max(initial=0) + most_bytes, "right")
    firsts = np.flatnonzero(beyond < len(rows))
    return int((rows[beyond[firsts]] - rows[firsts]).min()) if len(firsts) else None
