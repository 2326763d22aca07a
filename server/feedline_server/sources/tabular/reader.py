"""Reads any rows of an index at once. Python runs for each row only where its bytes lie in a source file."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError, Reason, StorageError
from feedline_server.core.nesting import STR
from feedline_server.core.samples import Column, Ids, Slice
from feedline_server.sources.reader import Reader
from feedline_server.sources.tabular.chunks import DataFile
from feedline_server.sources.tabular.layout import (
    EXTENT_CELL,
    INLINE,
    FieldSlot,
    IndexLayout,
    arrange,
    fixed_size,
    in_cells,
)
from feedline_server.storage import ObjectPath, ObjectReader, Piece
from feedline_server.storage.watch import Watch

_GAP_BYTES = 64  # Copying this much that nobody wants costs less than a second gather.


class TableReader(Reader):
    """Serves the rows of an index. Columns of numbers are strided views of the rows that were gathered for a slice."""

    def __init__(
        self,
        layout: IndexLayout,
        parts: Mapping[str, memoryview],
        sources: Sequence[DataFile] = (),
        objects: ObjectReader | None = None,
    ) -> None:
        self._objects = objects or ObjectReader()
        self.schema = layout.schema
        self.files = list(layout.rows.items())
        self.fingerprint = {}
        self._sources = [file for file in sources if file.name in layout.rows]
        self._companions = [(file.name, file.size, file.modified) for file in sources if file.name not in layout.rows]
        self._starts = np.cumsum([0, *layout.rows.values()], dtype=np.int64)
        slots, widths = arrange(self.schema)
        self._blocks = {
            block: np.frombuffer(parts[block], np.uint8).reshape(len(self), width) for block, width in widths.items()
        }
        self._spans = lru_cache(16)(partial(_spans, slots))
        self._in_cells = {name for name, field in self.schema.items() if in_cells(field)}
        self._with_extents = set(layout.with_extents)
        self.has_pieces = bool(self._with_extents)
        self._cells = _cells(parts["cell_ends"], parts["cells"])
        self._causes = _cells(parts["cause_ends"], parts["causes"])
        self._bad_ids = np.frombuffer(parts["bad_ids"], np.int64)
        self.sample_bytes = max(1, sum(widths.values()) + (len(parts["cells"]) + layout.extent_bytes) // len(self))
        for name, field in self.schema.items():
            if field.varies:
                lengths = slots[name].view(self._blocks[slots[name].block], 0)[:, 1]
                self.schema[name] = replace(field, longest=int(lengths.max()))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def keys(self, ids: Ids) -> list[str]:
        files = self._files_of(ids)
        rows = ids - self._starts[files]
        return [f"{self.files[file][0]}:{row}" for file, row in zip(files.tolist(), rows.tolist(), strict=True)]

    def stamps(self, ids: Ids) -> list[str]:
        if not self._sources:
            return super().stamps(ids)
        states = [f"{file.size} {file.modified} {self._companions}" for file in self._sources]
        return [states[file] for file in self._files_of(ids).tolist()]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self._gather(samples, fields)
        for name in self._in_cells.intersection(fields):
            self._follow(name, samples, watch)
        if len(self._bad_ids):
            places = self._bad_ids.searchsorted(samples.ids).clip(max=len(self._bad_ids) - 1)
            bad = np.flatnonzero(self._bad_ids[places] == samples.ids)
            for row, text in zip(bad.tolist(), self._causes.take(places[bad]).to_pylist(), strict=True):
                reason, _, cause = text.decode().partition(" ")
                samples.bad[row] = BadSampleError(cast(Reason, reason), cause)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        self._gather(samples := self.slice(ids), names := self._with_extents.intersection(fields))
        found = []
        for name in names:
            cells, counts = self._text_cells(name, samples)
            pairs = zip(cells.to_pylist(), self._sources_of(np.repeat(ids, counts)), strict=True)
            found += [_piece_of(cell, file) for cell, file in pairs if not cell.startswith(INLINE)]
        return found

    def _gather(self, samples: Slice, fields: Collection[str]) -> None:
        for span in self._spans(frozenset(fields)):
            rows = span.gather(self._blocks[span.block], samples.ids)
            for slot, names in span.groups:
                samples.fields.update(zip(names, slot.view(rows, span.start).swapaxes(0, 1), strict=True))

    def _files_of(self, ids: Ids) -> NDArray[np.intp]:
        return self._starts.searchsorted(ids, "right") - 1

    def _sources_of(self, ids: Ids) -> list[DataFile]:
        return [self._sources[file] for file in self._files_of(ids).tolist()]

    def _text_cells(self, name: str, samples: Slice) -> tuple[pa.Array, NDArray[np.int64]]:
        """Returns the cells that a field's references stand for, and how many cells each row has."""
        firsts, lengths = samples.fields[name].T
        counts = lengths * fixed_size(self.schema[name])
        picks = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        return self._cells.take(picks), counts

    def _follow(self, name: str, samples: Slice, watch: Watch) -> None:
        """Replaces a field's references by the values that they refer to. A bad row's reference has length 0."""
        field = self.schema[name]
        firsts, lengths = np.ascontiguousarray(samples.fields[name].T)
        if field.dtype.kind in "US":
            values = self._text(name, *self._text_cells(name, samples), samples, watch)
        else:
            cells = self._cells.take(firsts[lengths > 0])
            values = np.frombuffer(cells.buffers()[2] or b"", field.dtype, int(lengths.sum()) * fixed_size(field))
        varies = None in field.shape
        longest = int(lengths.max(initial=0)) if varies else 1
        inner = tuple(size for size in field.shape if size is not None)
        if values.flags.writeable and (lengths == longest).all():
            column = values.reshape(len(samples), longest, *inner)
        else:
            column = np.full((len(samples), longest, *inner), field.dtype.type().item(), values.dtype)
            column[np.arange(longest) < lengths[:, None]] = values.reshape(int(lengths.sum()), *inner)
        samples.fields[name] = column if varies else column[:, 0]
        if varies:
            samples.lengths[name] = lengths

    def _text(self, name: str, cells: pa.Array, counts: NDArray[np.int64], samples: Slice, watch: Watch) -> Column:
        decoded = self.schema[name].dtype == STR
        if name not in self._with_extents:
            return np.asarray((cells.view(pa.large_string()) if decoded else cells).to_numpy(zero_copy_only=False))
        values: Column = cells.to_numpy(zero_copy_only=False, writable=True)
        rows = np.repeat(np.arange(len(samples)), counts)
        _read_extents(values, self._sources_of(samples.ids[rows]), self._objects, watch)
        for index, row in enumerate(rows.tolist() if decoded else ()):
            try:
                values[index] = values[index].decode()
            except UnicodeDecodeError:
                values[index] = ""
                samples.bad[row] = BadSampleError("corrupt", f'the field "{name}" is not UTF-8')
        return values


def _cells(ends: memoryview, data: memoryview) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(ends) // 8 - 1, [None, pa.py_buffer(ends), pa.py_buffer(data)])


@dataclass
class _RowSpan:
    """A range of bytes in each row of a block, which one gather fetches."""

    block: str
    start: int
    end: int
    groups: list[tuple[FieldSlot, list[str]]]
    """Adjacent fields of one type, each group as one slot with a leading axis. Iterating over that gives views cheaply.
    """

    def gather(self, block: NDArray[np.uint8], ids: Ids) -> NDArray[np.uint8]:
        width = self.end - self.start
        if 2 * width >= block.shape[1] or not width:
            return block.take(ids, axis=0)[:, self.start : self.end]
        # `take` would first copy the whole of a strided array.
        pieces: NDArray[Any] = block[:, self.start : self.end].view(f"V{width}")[:, 0]
        return pieces[ids].view(np.uint8).reshape(len(ids), width)


def _spans(slots: Mapping[str, FieldSlot], fields: frozenset[str]) -> list[_RowSpan]:
    groups: list[tuple[FieldSlot, list[str]]] = []
    last = None
    for name in sorted(fields, key=lambda name: (slots[name].block, slots[name].offset, slots[name].end)):
        slot = slots[name]
        if last is None or (last.block, last.end, last.stored) != (slot.block, slot.offset, slot.stored):
            groups.append((slot, []))
        groups[-1][1].append(name)
        last = slot
    spans: list[_RowSpan] = []
    for first, names in groups:
        slot = first.repeated(len(names))
        if not spans or spans[-1].block != slot.block or slot.offset - spans[-1].end > _GAP_BYTES:
            spans.append(_RowSpan(slot.block, slot.offset, slot.end, []))
        span = spans[-1]
        span.groups.append((slot, names))
        # The end is rounded up so that every gathered row is aligned. The block's rows are padded enough for that.
        span.end = slot.end + (span.start - slot.end) % span.groups[0][0].stored.dtype.itemsize
    return spans


def _piece_of(cell: bytes, file: DataFile) -> Piece:
    offset, size = EXTENT_CELL.unpack(cell)
    return Piece(str(file.path), file.state, offset, size, file.name)


def _read_extents(cells: NDArray[np.object_], files: Sequence[DataFile], objects: ObjectReader, watch: Watch) -> None:
    """Replaces each cell of a field with extents by the bytes that it stands for."""
    local: dict[DataFile, list[int]] = defaultdict(list)
    remote: dict[int, Piece] = {}
    for index, (cell, file) in enumerate(zip(cells, files, strict=True)):
        if cell.startswith(INLINE):
            cells[index] = cell[1:]
        elif isinstance(file.path, ObjectPath):
            remote[index] = _piece_of(cell, file)
        else:
            local[file].append(index)
    for file, indices in local.items():
        read = partial(_read_local, file, [EXTENT_CELL.unpack(cells[index]) for index in indices])
        for index, data in zip(indices, watch(file.name, read), strict=True):
            cells[index] = data
    for index, data in zip(remote, objects.read(list(remote.values()), watch), strict=True):
        cells[index] = data


def _read_local(file: DataFile, extents: list[tuple[int, int]]) -> list[bytes]:
    handle = os.open(str(file.path), os.O_RDONLY)
    try:
        found = []
        for offset, size in extents:
            data = os.pread(handle, size, offset)
            while len(data) < size and (more := os.pread(handle, size - len(data), offset + len(data))):
                data += more
            found.append(data)
        # The state is taken last, so that a change during the reads is seen too.
        status = os.fstat(handle)
    finally:
        os.close(handle)
    if (status.st_size, status.st_mtime_ns) != (file.size, file.modified):
        raise StorageError(f"{file.name!r} has changed since the server indexed it; restart the server")
    return found
