"""Reads any rows of an index at once. Python runs for each row only where its bytes lie in a source file."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.cache.repair import RepairedEntry
from feedline_server.core.allowance import reserve
from feedline_server.core.errors import BadSampleError
from feedline_server.core.fingerprint import digest
from feedline_server.core.nesting import STR
from feedline_server.core.samples import Column, Ids, Slice
from feedline_server.sources.reader import Reader
from feedline_server.sources.tabular.chunks import DataFile
from feedline_server.sources.tabular.extents import piece_of, read_extents
from feedline_server.sources.tabular.layout import INLINE, fixed_size, packed_names
from feedline_server.sources.tabular.packing import Runs, unpacked
from feedline_server.sources.tabular.stored import StoredIndex
from feedline_server.storage import ObjectReader, Piece
from feedline_server.storage.watch import Watch


class TableReader(Reader):
    """Serves the rows of an index. Columns of numbers are strided views of the rows that were gathered for a slice."""

    def __init__(
        self,
        index: RepairedEntry[StoredIndex],
        sources: Sequence[DataFile] = (),
        objects: ObjectReader | None = None,
    ) -> None:
        self._index, self._objects = index, objects or ObjectReader()
        layout, stored_bytes = index.read(lambda stored: (stored.layout, stored.stored_bytes))
        self.schema = dict(layout.schema)
        self.files = list(layout.rows.items())
        self.fingerprint = {}
        self._sources = [file for file in sources if file.name in layout.rows]
        self._companions = [(file.name, file.size, file.modified) for file in sources if file.name not in layout.rows]
        self._starts = np.cumsum([0, *layout.rows.values()], dtype=np.int64)
        self.has_pieces = bool(layout.with_extents)
        self.sample_bytes = max(1, (stored_bytes + layout.extent_bytes) // len(self))
        for name, length in index.read(StoredIndex.longest).items():
            self.schema[name] = replace(self.schema[name], longest=length)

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

    def stamp_of(self, ids: Ids) -> str:
        if not self._sources:
            return super().stamp_of(ids)
        files = self._files_of(ids)
        firsts = np.flatnonzero(np.diff(files, prepend=-1))
        states = [(file.name, file.size, file.modified) for file in self._sources_of(ids[firsts])]
        return digest(repr([states, self._companions]).encode(), firsts, ids - self._starts[files])

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self._index.read(partial(self._read, samples, fields, watch), watch)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return self._index.read(partial(self._pieces, ids, fields))

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        return self._index.read(lambda index: index.lengths(ids, field)) if self.schema[field].varies else None

    def _read(self, samples: Slice, fields: Collection[str], watch: Watch, index: StoredIndex) -> None:
        samples.fields.update(index.slots(samples.ids, fields))
        for name in index.in_cells.intersection(fields):
            references = samples.fields[name]
            if self.schema[name].is_text:
                values = self._text(name, references, samples, watch, index)
            else:
                values = index.numbers(name, references)
            if name in index.layout.packed:
                self._unpack(name, values, samples, index)
            else:
                self._pad(name, values, np.ascontiguousarray(references[:, 1]), samples)
        samples.bad.update(index.bad(samples.ids))

    def _pieces(self, ids: Ids, fields: Collection[str], index: StoredIndex) -> list[Piece]:
        found = []
        for name, references in index.slots(ids, {*index.layout.with_extents}.intersection(fields)).items():
            cells, counts = index.text(name, references)
            pairs = zip(cells.to_pylist(), self._sources_of(np.repeat(ids, counts)), strict=True)
            found += [piece_of(cell, file) for cell, file in pairs if not cell.startswith(INLINE)]
        return found

    def _files_of(self, ids: Ids) -> NDArray[np.intp]:
        return self._starts.searchsorted(ids, "right") - 1

    def _sources_of(self, ids: Ids) -> list[DataFile]:
        return [self._sources[file] for file in self._files_of(ids).tolist()]

    def _unpack(self, name: str, values: Column, samples: Slice, index: StoredIndex) -> None:
        field, names = self.schema[name], packed_names(name)
        references, lengths = itemgetter(*names)(index.slots(samples.ids, names))
        runs = Runs(index.numbers(names[0], references).reshape(-1, 2), references[:, 1])
        fill = bytes.fromhex(index.layout.packed[name])
        samples.fields[name] = unpacked(field, values, runs, int(lengths.max(initial=0)), fill)
        if None in field.shape:
            samples.lengths[name] = np.ascontiguousarray(lengths)

    def _pad(self, name: str, values: Column, lengths: NDArray[np.int64], samples: Slice) -> None:
        """Makes a field's column of its rows' values, which lie end to end. A bad row has length 0."""
        field = self.schema[name]
        varies = None in field.shape
        longest = int(lengths.max(initial=0)) if varies else 1
        inner = tuple(size for size in field.shape if size is not None)
        if values.flags.writeable and (lengths == longest).all():
            column = values.reshape(len(samples), longest, *inner)
        else:
            reserve(len(samples) * longest * (fixed_size(field) * values.itemsize + 1) + 16 * int(lengths.sum()))
            column = np.full((len(samples), longest, *inner), field.dtype.type().item(), values.dtype)
            column[np.arange(longest) < lengths[:, None]] = values.reshape(int(lengths.sum()), *inner)
        samples.fields[name] = column if varies else column[:, 0]
        if varies:
            samples.lengths[name] = lengths

    def _text(self, name: str, references: Column, samples: Slice, watch: Watch, index: StoredIndex) -> Column:
        cells, counts = index.text(name, references)
        decoded = self.schema[name].dtype == STR
        if name not in index.layout.with_extents:
            return np.asarray((cells.view(pa.large_string()) if decoded else cells).to_numpy(zero_copy_only=False))
        values: Column = cells.to_numpy(zero_copy_only=False, writable=True)
        rows = np.repeat(np.arange(len(samples)), counts)
        for place in read_extents(values, self._sources_of(samples.ids[rows]), self._objects, watch, 1 + decoded):
            samples.bad[int(rows[place])] = BadSampleError("corrupt", f'the field "{name}" cannot be decompressed')
        for place, row in enumerate(rows.tolist() if decoded else ()):
            try:
                values[place] = values[place].decode()
            except UnicodeDecodeError:
                values[place] = ""
                samples.bad[row] = BadSampleError("corrupt", f'the field "{name}" is not UTF-8')
        return values
