"""Reads an Arrow file or stream in chunks, with extents in the place of its large values.

Arrow's arrays are views of the bytes that it has read. So a value's address tells its place in the file.
"""

import mmap
import struct
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.sources.columnar.batches import CHUNK_ROWS, LARGE_BYTES, is_binary, leaf_types, replace_leaves
from feedline_server.sources.columnar.messages import Message, listed_messages, message_at
from feedline_server.sources.tabular.chunks import CHUNK_BYTES, DataFile, TableScan
from feedline_server.sources.tabular.conversion import extent_column

_FILE_MARK = b"ARROW1"
_HELD_BYTES = 4 * CHUNK_BYTES  # A larger batch is set aside on disk while it is indexed.
_VIEW = np.dtype([("size", "<i4"), ("prefix", "<i4"), ("buffer", "<i4"), ("offset", "<i4")])
_VIEWS = pa.binary_view(), pa.string_view()
_IN_VIEW_BYTES = 12
_EXPANDED = struct.Struct("<q")
_COPIES = 3  # The batch before is still in memory, and so are the compressed bytes.
_TEXT_BYTES = 40  # What the index needs to write one text, beside the text itself.


class ArrowChunks:
    """The chunks of one file. It is also the file object that Arrow reads, and so learns what was read from where."""

    closed = False

    def __init__(self, stream: BinaryIO, file: DataFile, scan: TableScan) -> None:
        self._stream, self._file, self._scan = stream, file, scan
        self.seek, self.tell = stream.seek, stream.tell
        self._reads: list[tuple[pa.Buffer, int]] = []  # Those for the present batch, each with its offset.
        self._has_run_out, self._reported = False, 0
        self._coming: dict[int, int | None] = {}  # Where compressed buffers begin, each with its dictionary if any.
        self._expanded = Counter[int | None]()  # The bytes of each dictionary, and under None those of the batch.

    def __iter__(self) -> Iterator[pa.Table]:
        held: list[pa.Table] = []
        rows = size = 0
        for table, taken in self._parts():
            if held and (rows >= CHUNK_ROWS or size >= CHUNK_BYTES or not _can_join(held[0].schema, table.schema)):
                chunk, held, rows, size = pa.concat_tables(held).combine_chunks(), [], 0, 0
                yield chunk
            held.append(table)
            rows, size = rows + table.num_rows, size + taken
        if held:
            yield pa.concat_tables(held).combine_chunks()
        self._scan.advance(self._file.size - self._reported)

    def read(self, size: int) -> pa.Buffer:
        offset = self.tell()
        if size > (left := max(self._file.size - offset, 0)):
            size, self._has_run_out = left, True
        data = pa.py_buffer(self._stream.read(size) if size <= _HELD_BYTES else self._set_aside(size))
        self._reads.append((data, offset))
        self._count_expanded(data, offset)
        return data

    def _expect(self, message: Message | None) -> None:
        if message is not None:
            if not message.is_delta:
                self._expanded[message.dictionary] = 0
            self._coming |= dict.fromkeys(message.buffers, message.dictionary)

    def _count_expanded(self, data: pa.Buffer, offset: int) -> None:
        """Refuses bytes that Arrow has no room to expand."""
        if starts := [start for start in self._coming if 0 <= start - offset <= data.size - _EXPANDED.size]:
            for start in starts:
                self._expanded[self._coming.pop(start)] += max(_EXPANDED.unpack_from(data, start - offset)[0], 0)
            cause = f"the batch at byte {offset:,} expands to {self._expanded.total():,} bytes"
            size = _COPIES * self._expanded.total()
            self._scan.require_room(size, self._file, cause, "write the file in smaller batches")

    def _set_aside(self, size: int) -> mmap.mmap:
        """Maps a copy of the next bytes. A mapping of the file itself would crash the server if that were cut."""
        with tempfile.TemporaryFile(dir=self._scan.scratch) as copy:
            for done in range(0, size, CHUNK_BYTES):
                copy.write(self._stream.read(min(CHUNK_BYTES, size - done)))
            copy.flush()
            return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)

    def _parts(self) -> Iterator[tuple[pa.Table, int]]:
        """Yields each batch in parts that are no larger than a chunk, with the bytes that each has taken to read."""
        for batch in self._batches():
            batch.validate(full=True)  # Arrow's readers trust the offsets in a file.
            size, table = max(batch.get_total_buffer_size(), _viewed_bytes(batch)), pa.Table.from_batches([batch])
            step = max(1, min(CHUNK_ROWS, CHUNK_BYTES * len(table) // max(size, 1)))
            for start in range(0, len(table), step):
                part = table.slice(start, step)
                if not self._scan.has_room(_TEXT_BYTES * size):
                    self._check_texts(batch.slice(start, step))
                yield replace_leaves(part, self._leaf), size * len(part) // len(table)
            self._reads.clear()
            self._scan.advance(max(self.tell() - self._reported, 0))
            self._reported = max(self.tell(), self._reported)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        source, options = pa.PythonFile(self, "r"), pa.ipc.IpcReadOptions(use_threads=False)
        if is_ipc_file(self._stream):
            reader = pa.ipc.open_file(source, options=options)
            dictionaries, batches = listed_messages(self._stream, self._file.size)
            for offset in dictionaries:
                self._expect(message_at(self._stream, offset))
            for number, offset in enumerate(batches):
                self._expect(message_at(self._stream, offset))
                yield reader.get_batch(number)
            return
        while True:  # A program that appends to a file writes one stream after another.
            reader = pa.ipc.open_stream(source, options=options)
            self._expect_next_batch()
            for batch in reader:
                yield batch
                self._expect_next_batch()
            if self._has_run_out:
                raise pa.ArrowInvalid("it lacks the mark at a stream's end, so it was cut off or never closed")
            if self.tell() >= self._file.size:
                return

    def _expect_next_batch(self) -> None:
        start = offset = self.tell()
        while offset < self._file.size and (message := message_at(self._stream, offset)) is not None:
            self._expect(message)
            offset = self._file.size if message.is_batch else message.end
        self.seek(start)

    def _check_texts(self, part: pa.RecordBatch) -> None:
        texts = sum(len(leaf) for leaf in _leaves(part.columns) if not pa.types.is_primitive(leaf.type))
        size = self._expanded.total() + _TEXT_BYTES * texts + _COPIES * _viewed_bytes(part)
        self._scan.require_room(size, self._file, f"a few rows hold {texts:,} texts", "divide those rows")

    def _leaf(self, number: int, name: str, array: pa.Array) -> pa.Array:
        kind = array.type
        if is_binary(kind) and len(array) > array.null_count:
            addresses, sizes = _addresses(array)
            if sizes.sum() >= LARGE_BYTES * (len(array) - array.null_count):
                if (offsets := self._offsets(addresses, sizes)) is not None:
                    return extent_column(offsets, sizes, array.is_null().to_numpy(zero_copy_only=False))
                self._scan.warn(
                    f'"{name}" is copied into the cache, since it is compressed. To have it read in place, write it '
                    "without compression",
                    self._file,
                )
        # A part of these types would take along the values of its whole batch.
        if pa.types.is_dictionary(kind):
            used, values = pc.dictionary_encode(array.indices), _without_views(array.dictionary)
            return pa.DictionaryArray.from_arrays(used.indices, values.take(used.dictionary))
        return _without_views(array)

    def _offsets(self, addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """Returns where some values lie in the file, or None if they are not among the bytes that were read."""
        for data, offset in self._reads:
            places = np.where(sizes > 0, addresses - data.address, 0)
            if ((places >= 0) & (places + sizes <= data.size)).all():
                return offset + places
        return None


def is_ipc_file(stream: BinaryIO) -> bool:
    """Tells Arrow's file format, which has a footer, from its stream format."""
    mark = stream.read(len(_FILE_MARK))
    stream.seek(0)
    return mark == _FILE_MARK


def _addresses(array: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the address and the size of each binary value. A null has the size 0."""
    _, first, *others = array.buffers()
    places = np.arange(array.offset, array.offset + len(array))
    starts = np.array([buffer.address if buffer else 0 for buffer in others] or [0])
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    if pa.types.is_fixed_size_binary(array.type):
        return first.address + places * array.type.byte_width, is_valid * np.int64(array.type.byte_width)
    if array.type == pa.binary_view():
        views = np.frombuffer(first, _VIEW, len(array), array.offset * _VIEW.itemsize)
        sizes = views["size"].astype(np.int64) * is_valid
        outside = starts.take(views["buffer"], mode="clip") + views["offset"]
        return np.where(sizes > _IN_VIEW_BYTES, outside, first.address + places * _VIEW.itemsize + 4), sizes
    width = np.dtype(np.int32 if array.type == pa.binary() else np.int64)
    bounds = np.frombuffer(first, width, len(array) + 1, array.offset * width.itemsize).astype(np.int64)
    return starts[0] + bounds[:-1], np.diff(bounds) * is_valid


def _leaves(arrays: Iterable[pa.Array]) -> Iterator[pa.Array]:
    for array in arrays:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            yield from _leaves([array.storage])
        elif pa.types.is_struct(kind):
            yield from _leaves(array.flatten())
        elif pa.types.is_map(kind):
            yield from _leaves([array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))])
        elif hasattr(array, "value_lengths"):
            yield from _leaves([array.flatten()])
        else:
            yield array


def _viewed_bytes(batch: pa.RecordBatch) -> int:
    """Returns what the values of views take once each has its own copy. Any number of views may share their bytes."""
    columns = [column for column in batch.columns if any(leaf in _VIEWS for leaf in leaf_types(column.type))]
    views = (leaf for leaf in _leaves(columns) if leaf.type in _VIEWS and len(leaf))
    return sum(int(_addresses(leaf.view(pa.binary_view()))[1].sum()) for leaf in views)


def _without_views(array: pa.Array) -> pa.Array:
    if array.type == pa.binary_view():
        return array.cast(pa.large_binary())
    return array.cast(pa.large_string()) if array.type == pa.string_view() else array


def _can_join(one: pa.Schema, other: pa.Schema) -> bool:
    """Arrow cannot join all dictionaries, such as those that hold a null."""
    return one == other and not any(pa.types.is_dictionary(leaf) for kind in one.types for leaf in leaf_types(kind))
