"""The second pass: turns the surveyed chunks into the parts of an index."""

from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Schema
from feedline_server.host.progress import Advance
from feedline_server.sources.tabular import extents
from feedline_server.sources.tabular.casting import CastError
from feedline_server.sources.tabular.chunks import EXTENT, MAX_RECORD_BYTES
from feedline_server.sources.tabular.columns import Column
from feedline_server.sources.tabular.layout import Layout, arrange, fixed_bytes, fixed_size, in_cells
from feedline_server.sources.tabular.leaves import Leaves, flatten
from feedline_server.sources.tabular.shaping import Shaped, shape
from feedline_server.sources.tabular.survey import Run, Survey

_RUN_BYTES = 32 << 20


class Writer:
    def __init__(self, columns: Sequence[Column], parts: Mapping[str, IO[bytes]]) -> None:
        self._columns, self._parts = columns, parts
        self._schema = _schema(columns)
        self._slots, self._widths = arrange(self._schema)
        self._cells = self._extent_bytes = 0
        self.row_bytes = sum(self._widths.values())
        """The least that a row takes in the index."""
        parts["cell_ends"].write(bytes(8))

    def write(self, survey: Survey, files: Sequence[str], advance: Advance) -> Layout:
        # Filling and padding can make rows far larger than they were in their chunk.
        growing = [
            column
            for column in self._columns
            if in_cells(column.field)
            and (column.inner_lengths() or (column.missing and None not in column.field.shape))
        ]
        rows = _RUN_BYTES // (1 + self.row_bytes + sum(column.largest_bytes for column in growing))
        for chunk in survey.runs():
            for run in chunk.split(max(1, rows)):
                self._write_run(run)
                advance(len(run.good))
        with_extents = [column.name for column in self._columns if column.extents]
        return Layout(self._schema, with_extents, self._extent_bytes, {file: survey.rows[file] for file in files})

    def _write_run(self, run: Run) -> None:
        rows = int(run.good.sum())
        sizes = np.full(rows, self.row_bytes, np.int64)
        self._check_sizes(run, sizes)
        blocks = {block: np.zeros((rows, width), np.uint8) for block, width in self._widths.items()}
        found, absent = flatten(run.table, run.file), Leaves((), pa.nulls(rows))
        varying: dict[str, Shaped] = {}
        for column in self._columns if rows else ():
            leaves = found.get(column.name, absent)
            if column.extents and leaves.values.type == EXTENT:
                outside = extents.sizes_by_row(leaves)
                sizes += outside
                self._extent_bytes += int(outside.sum())
            for name, shaped in _shape(column, leaves, run).items():
                if in_cells(self._schema[name]):
                    varying[name] = shaped
                else:
                    target = self._slots[name].view(blocks[self._slots[name].block])
                    target[...] = shaped.values.reshape(target.shape)
        if varying:
            sizes += self._write_cells(varying, blocks["records"])
        self._check_sizes(run, sizes)
        for name, block in blocks.items():
            if rows < len(run.good):
                good, block = block, np.zeros((len(run.good), block.shape[1]), np.uint8)
                block[run.good] = good
            self._parts[name].write(block.reshape(-1).data)

    def _write_cells(self, fields: Mapping[str, Shaped], records: NDArray[np.uint8]) -> NDArray[np.int64]:
        """Interleave the fields' cells row by row, and refer to them in `records`. Gives each row's bytes."""
        arrays, counts = zip(
            *(_cells(self._schema[n], shaped, len(records)) for n, shaped in fields.items()), strict=True
        )
        by_field = np.stack(counts)
        by_row = by_field.T.ravel()
        sources = (by_field.cumsum() - by_field.ravel()).reshape(by_field.shape).T.ravel()
        targets = by_row.cumsum() - by_row
        cells = pa.concat_arrays(arrays).take(np.repeat(sources - targets, by_row) + np.arange(by_row.sum()))
        for number, (name, shaped) in enumerate(fields.items()):
            references = self._slots[name].view(records)
            references[:, 0] = self._cells + targets[number :: len(fields)]
            references[:, 1] = 1 if shaped.lengths is None else shaped.lengths
        sizes = pc.binary_length(cells).to_numpy()
        self._parts["cell_ends"].write((self._parts["cells"].tell() + sizes.cumsum()).data)
        if total := int(sizes.sum()):
            self._parts["cells"].write(cells.buffers()[2][:total])
        self._cells += len(cells)
        return extents.sum_runs(sizes, by_field.sum(axis=0))

    def _check_sizes(self, run: Run, sizes: NDArray[np.int64]) -> None:
        if sizes.max(initial=0) > MAX_RECORD_BYTES:
            raise PipelineError(
                f"{run.key(int(sizes.argmax()))}: the row takes {sizes.max():,} bytes, and the limit is "
                f"{MAX_RECORD_BYTES >> 20} MiB. Divide it into several rows"
            )


def _schema(columns: Sequence[Column]) -> Schema:
    schema: Schema = {}
    taken = {column.name for column in columns}
    for column in columns:
        schema[column.name] = column.field
        for axis, name in column.inner_lengths().items():
            if name in taken:
                raise PipelineError(
                    f'the lengths of the lists in "{column.name}" need the name "{name}"; rename that field'
                )
            schema[name] = Field(np.dtype(np.int64), column.field.shape[:axis])
    return schema


def _shape(column: Column, leaves: Leaves, run: Run) -> dict[str, Shaped]:
    try:
        return shape(column, leaves)
    except CastError as error:
        advice = ""
        if str(error).endswith("exactly"):
            advice = ". Choose another type under `dtypes:`" if column.chosen else ". Make it `str` under `dtypes:`"
            if column.missing and not column.chosen:
                advice += ", or keep it whole by giving its missing values a number under `defaults:`"
        raise PipelineError(f'{run.key(leaves.row_of(error.index))}: "{column.name}" {error}{advice}') from None


def _cells(field: Field, shaped: Shaped, rows: int) -> tuple[pa.Array, NDArray[np.int64]]:
    """A field's cells, and how many each row has."""
    ones = np.ones(rows, np.int64)
    lengths = ones if shaped.lengths is None else shaped.lengths
    if field.dtype.kind in "US":
        return shaped.values, lengths * fixed_size(field)
    ends = np.append(0, lengths.cumsum() * fixed_bytes(field))
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(shaped.values.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), rows, buffers), ones
