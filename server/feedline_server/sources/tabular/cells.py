"""Writes the cells of an index row by row. A long text that many rows share is written once."""

import hashlib
from collections.abc import Sequence
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.core.columns import spread_runs
from feedline_server.sources.tabular.layout import sum_runs

_Numbers: TypeAlias = NDArray[np.int64]
_SHARED_BYTES = 64  # Shorter text costs less beside the rest of its row than in a place of its own.
# Text of this length is also recognized in later runs, by its hash, for so many different texts.
_REMEMBERED_BYTES, _MOST_REMEMBERED = 512, 100_000


class FieldCells(NamedTuple):
    """One field's cells in a run of rows."""

    cells: pa.Array
    counts: _Numbers
    """The number of cells in each row."""
    codes: _Numbers | None = None
    """For a field with one cell in each row: numbers that are equal only where the cells are, if they are known."""


class CellWriter:
    def __init__(self, data: IO[bytes], ends: IO[bytes]) -> None:
        self._data, self._ends, self._count = data, ends, 0
        self._remembered: dict[bytes, int] = {}
        self.shared_bytes = 0
        """The bytes that sharing has saved."""
        ends.write(bytes(8))

    def write(self, fields: Sequence[FieldCells]) -> tuple[list[_Numbers], _Numbers]:
        """Returns the number of each row's first cell in each field, and the bytes of each row's cells."""
        sizes = [pc.binary_length(field.cells).to_numpy() for field in fields]
        firsts = {
            number: self._write_shared(field.cells, field.codes, sizes[number])
            for number, field in enumerate(fields)
            if field.codes is not None and sizes[number].mean() > _SHARED_BYTES
        }
        if own := [number for number in range(len(fields)) if number not in firsts]:
            firsts.update(zip(own, self._write_interleaved([fields[number] for number in own]), strict=True))
        by_row = np.sum([sum_runs(each, field.counts) for each, field in zip(sizes, fields, strict=True)], axis=0)
        return [firsts[number] for number in range(len(fields))], by_row

    def _write_interleaved(self, fields: Sequence[FieldCells]) -> _Numbers:
        by_field = np.stack([field.counts for field in fields])
        by_row = by_field.T.ravel()
        firsts = self._count + by_row.cumsum() - by_row
        if 1 in by_field.shape:  # The cells are in order already, and one row may be too large to copy.
            for field in fields:
                self._append(field.cells)
        else:
            sources = (by_field.cumsum() - by_field.ravel()).reshape(by_field.shape).T.ravel()
            self._append(pa.concat_arrays([field.cells for field in fields]).take(spread_runs(sources, by_row)))
        return np.asarray(firsts.reshape(-1, len(fields)).T)

    def _write_shared(self, cells: pa.Array, codes: _Numbers, sizes: _Numbers) -> _Numbers:
        """Writes each different cell once, and returns the number of each row's cell."""
        _, rows, places = np.unique(codes, return_index=True, return_inverse=True)
        long = np.flatnonzero(sizes[rows] >= _REMEMBERED_BYTES)
        hashes = [hashlib.sha256(cells[row].as_buffer()).digest() for row in rows[long].tolist()]
        numbers = np.full(len(rows), -1)
        numbers[long] = [self._remembered.get(each, -1) for each in hashes]
        is_new = numbers < 0
        numbers[is_new] = self._count + np.arange(is_new.sum())
        self._append(cells.take(rows[is_new]))
        if len(self._remembered) < _MOST_REMEMBERED:
            self._remembered.update(zip(hashes, numbers[long].tolist(), strict=True))
        self.shared_bytes += int(sizes.sum() - sizes[rows[is_new]].sum())
        return np.asarray(numbers[places])

    def _append(self, cells: pa.Array) -> None:
        if not len(cells):
            return
        _, offsets, data = cells.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset)
        self._ends.write((bounds[1:] + (self._data.tell() - bounds[0])).data)
        if bounds[-1] > bounds[0]:
            self._data.write(data[int(bounds[0]) : int(bounds[-1])])
        self._count += len(cells)
