"""Writes surveyed rows into the parts of an index: casts each field, fills what is missing and pads what is short."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Schema
from feedline_server.sources.tabular.cells import CellWriter, FieldCells
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES, MAX_RECORD_SIZE
from feedline_server.sources.tabular.columns import ColumnPlan
from feedline_server.sources.tabular.layout import (
    EXTENT_CELLS,
    INLINE,
    IndexLayout,
    arrange,
    fixed_bytes,
    fixed_size,
    in_cells,
    packed_names,
    stored_schema,
    sum_runs,
)
from feedline_server.sources.tabular.leaves import (
    EXTENT,
    NULL,
    CastError,
    Leaves,
    ListLevel,
    as_bytes,
    as_numbers,
    flatten,
)
from feedline_server.sources.tabular.packing import is_worth_packing, runs_of

_RUN_BYTES = 32 << 20
# The padding and the fill value are appended to the values, so these numbers index them from the end.
_PADDING, _MISSING = -2, -1


@dataclass(frozen=True)
class TableRun:
    """Consecutive rows of one file, of which `good` marks those that are not bad samples."""

    file: str
    first_row: int
    good: NDArray[np.bool_]
    table: pa.Table
    """The good rows alone."""

    def key(self, good_row: int) -> str:
        return f"{self.file}:{self.first_row + np.flatnonzero(self.good)[good_row]}"

    def split(self, rows: int) -> Iterator["TableRun"]:
        taken = 0
        for start in range(0, len(self.good), rows):
            good = self.good[start : start + rows]
            count = int(good.sum())
            yield TableRun(self.file, self.first_row + start, good, self.table.slice(taken, count))
            taken += count


@dataclass(frozen=True)
class _ShapedField:
    """One field of a run, in its final type and shape."""

    values: NDArray[Any] | pa.Array
    """The values, flat, and padded along all axes but the first. Text is `large_binary`."""
    lengths: NDArray[np.int64] | None
    """The lengths along the first axis, if they vary."""
    codes: NDArray[np.int64] | None = None
    """Numbers that are equal only in rows with equal text, if they are known."""


class IndexWriter:
    """Writes the `records`, `arrays` and `cells` of an index."""

    def __init__(self, columns: Sequence[ColumnPlan], parts: Mapping[str, IO[bytes]]) -> None:
        self._columns, self._parts = columns, parts
        self._served = _schema(columns)
        self._packed = {name: fill for c in columns if is_worth_packing(c) for name, fill in _fills(c).items()}
        self._schema = stored_schema(self._served, self._packed)
        self._slots, self._widths = arrange(self._schema)
        self._cells = CellWriter(parts["cells"], parts["cell_ends"])
        self._gained_bytes = 0
        self.row_bytes = sum(self._widths.values())
        """The fewest bytes that a row takes in the index."""

    def write(
        self, runs: Iterable[TableRun], rows_by_file: Mapping[str, int], advance: Callable[[int], None]
    ) -> IndexLayout:
        # Filling and padding can make rows far larger than they were in their chunk.
        growing = [
            column
            for column in self._columns
            if in_cells(column.field)
            and column.name not in self._packed
            and (column.inner_lengths() or (column.missing and None not in column.field.shape))
        ]
        rows = _RUN_BYTES // (1 + self.row_bytes + sum(column.largest_bytes for column in growing))
        for chunk in runs:
            for run in chunk.split(max(1, rows)):
                self._write_run(run)
                advance(len(run.good))
        varying = (column for column in self._columns if column.field.varies)
        longest = {name: c.axes[0].size for c in varying for name in (c.name, *c.inner_lengths().values())}
        self._parts["longest"].write(json.dumps(longest).encode())
        with_extents = [column.name for column in self._columns if column.extents]
        gained = self._gained_bytes + self._cells.shared_bytes + sum(map(self._padding_bytes, self._columns))
        return IndexLayout(self._served, with_extents, gained, rows_by_file, self._packed)

    def _padding_bytes(self, column: ColumnPlan) -> int:
        if column.name not in self._packed:
            return 0
        places = column.outer * math.prod(axis.size for axis in column.axes[1:])
        return (places - column.values) * (column.field.dtype.itemsize or 8)

    def _write_run(self, run: TableRun) -> None:
        rows = int(run.good.sum())
        sizes = np.full(rows, self.row_bytes, np.int64)
        self._check_sizes(run, sizes)
        blocks = {block: np.zeros((rows, width), np.uint8) for block, width in self._widths.items()}
        found, absent = flatten(run.table, run.file), Leaves((), pa.nulls(rows))
        varying: dict[str, _ShapedField] = {}
        for column in self._columns if rows else ():
            leaves = found.get(column.name, absent)
            if column.extents and leaves.values.type == EXTENT:
                outside = _extent_bytes_by_row(leaves)
                sizes += outside
                self._gained_bytes += int(outside.sum())
            for name, shaped in _shape_or_refuse(column, leaves, run, packs=column.name in self._packed).items():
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

    def _write_cells(self, fields: Mapping[str, _ShapedField], records: NDArray[np.uint8]) -> NDArray[np.int64]:
        """Writes the fields' cells and refers to them in `records`. Returns each row's bytes."""
        firsts, sizes = self._cells.write(
            [_cells(self._schema[n], shaped, len(records)) for n, shaped in fields.items()]
        )
        for (name, shaped), first in zip(fields.items(), firsts, strict=True):
            references = self._slots[name].view(records)
            references[:, 0], references[:, 1] = first, 1 if shaped.lengths is None else shaped.lengths
        return sizes

    def _check_sizes(self, run: TableRun, sizes: NDArray[np.int64]) -> None:
        if sizes.max(initial=0) > MAX_RECORD_BYTES:
            raise PipelineError(
                f"{run.key(int(sizes.argmax()))}: the row takes {sizes.max():,} bytes, and the limit is "
                f"{MAX_RECORD_SIZE}. Divide it into several rows"
            )


def _schema(columns: Sequence[ColumnPlan]) -> Schema:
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


def _shape_or_refuse(column: ColumnPlan, leaves: Leaves, run: TableRun, *, packs: bool) -> dict[str, _ShapedField]:
    while len(leaves.levels) < len(column.axes):
        leaves = Leaves((*leaves.levels, ListLevel(len(leaves.values), NULL)), pa.nulls(0))
    try:
        return _pack(column, leaves) if packs else _shape(column, leaves)
    except CastError as error:
        advice = ""
        if str(error).endswith("exactly"):
            advice = ". Choose another type under `dtypes:`" if column.chosen else ". Make it `str` under `dtypes:`"
            if column.missing and not column.chosen:
                advice += ", or keep it whole by giving its missing values a number under `defaults:`"
        raise PipelineError(f'{run.key(leaves.row_of(error.index))}: "{column.name}" {error}{advice}') from None


def _cells(field: Field, shaped: _ShapedField, rows: int) -> FieldCells:
    ones = np.ones(rows, np.int64)
    lengths = ones if shaped.lengths is None else shaped.lengths
    if field.dtype.kind in "US":
        return FieldCells(shaped.values, lengths * fixed_size(field), shaped.codes)
    ends = np.append(0, lengths.cumsum() * fixed_bytes(field))
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(shaped.values.reshape(-1).view(np.uint8))]
    return FieldCells(pa.Array.from_buffers(pa.large_binary(), rows, buffers), ones)


def _shape(column: ColumnPlan, leaves: Leaves) -> dict[str, _ShapedField]:
    """Returns a column's own field, and any fields that hold its inner lengths."""
    picks, outer, inner = _picks(column, leaves.levels)
    values = _converted(column, leaves)
    if picks is not None and column.field.is_text:
        fillers = pa.array([INLINE * column.extents + fill for fill in (b"", column.fill)], pa.large_binary())
        values = pa.concat_arrays([values, fillers]).take(picks % (len(values) + len(fillers)))
    elif picks is not None:
        values = np.concatenate([values, np.array([0, column.fill], column.field.dtype)])[picks]
    own = _ShapedField(values, outer, leaves.codes if column.field.is_text and not column.axes else None)
    lengths = {name: _ShapedField(inner[axis], outer) for axis, name in column.inner_lengths().items()}
    return {column.name: own, **lengths}


def _pack(column: ColumnPlan, leaves: Leaves) -> dict[str, _ShapedField]:
    """Returns the stored fields of a column that is packed, and of the fields that hold its inner lengths."""
    levels, fields = leaves.levels, {}
    contents = {column.name: (len(levels), _converted(column, leaves))}
    contents |= {name: (axis, np.maximum(levels[axis].lengths(), 0)) for axis, name in column.inner_lengths().items()}
    for name, (depth, values) in contents.items():
        runs, (runs_name, length_name) = runs_of(column.axes[:depth], levels[:depth]), packed_names(name)
        fields[name] = _ShapedField(values, sum_runs(np.maximum(runs.pairs[:, 1], 0), runs.counts))
        fields[runs_name] = _ShapedField(runs.pairs, runs.counts)
        fields[length_name] = _ShapedField(np.maximum(levels[0].lengths(), 0), None)
    return fields


def _fills(column: ColumnPlan) -> dict[str, str]:
    """Returns a column's entries in `IndexLayout.packed`."""
    fill = column.fill if column.field.is_text else np.array(column.fill, column.field.dtype).tobytes()
    return {column.name: fill.hex()} | dict.fromkeys(column.inner_lengths().values(), bytes(8).hex())


def _converted(column: ColumnPlan, leaves: Leaves) -> NDArray[Any] | pa.Array:
    """Returns a column's innermost values in its final type, with the missing ones filled."""
    dtype = column.field.dtype
    if column.field.is_text:
        text = _tagged_cells(leaves, dtype) if column.extents else as_bytes(leaves, dtype)
        fill = pa.scalar(INLINE * column.extents + column.fill, pa.large_binary())
        return text.fill_null(fill) if text.null_count else text
    if column.fills_nan and pa.types.is_floating(leaves.values.type):
        numbers = leaves.values.to_numpy(zero_copy_only=False)
        leaves = replace(leaves, values=pa.array(numbers, mask=np.isnan(numbers)))
    return as_numbers(leaves, dtype, column.fill, column.time and column.time[1])


def _picks(
    column: ColumnPlan, levels: tuple[ListLevel, ...]
) -> tuple[NDArray[np.int64] | None, NDArray[np.int64] | None, dict[int, NDArray[np.int64]]]:
    """Returns the value for each place (None if all lie in place), the outer lengths, and the inner ones by axis."""
    picks, outer, inner = None, None, {}
    for number, (axis, level) in enumerate(zip(column.axes, levels, strict=True)):
        if number == 0 and axis.varies:
            outer = np.maximum(level.lengths(), 0)
        elif picks is not None or axis.varies or np.any(level.length != axis.size):
            lists = np.arange(level.lists) if picks is None else picks
            lengths = np.append(np.maximum(level.lengths(), 0), [0, 0])
            starts = lengths.cumsum() - lengths
            inner[number] = lengths[lists]
            steps = np.arange(axis.size)
            fillers = np.where(lists < 0, lists, _PADDING if axis.varies else _MISSING)
            picks = np.where(steps < inner[number][:, None], starts[lists, None] + steps, fillers[:, None]).ravel()
    return picks, outer, inner


def _tagged_cells(leaves: Leaves, dtype: np.dtype[Any]) -> pa.Array:
    """Returns the cells of a field that has extents, whether in this chunk or in another. Nulls stay null."""
    values, binary = leaves.values, pa.large_binary()
    if values.type != EXTENT:
        return pc.binary_join_element_wise(pa.scalar(INLINE, binary), as_bytes(leaves, dtype), pa.scalar(b"", binary))
    cells = np.ones(len(values), EXTENT_CELLS)
    offsets, sizes, fragments = values.flatten()
    cells["offset"], cells["size"] = offsets.fill_null(0).to_numpy(), sizes.fill_null(0).to_numpy()
    packed = pa.Array.from_buffers(pa.binary(EXTENT_CELLS.itemsize), len(cells), [None, pa.py_buffer(cells.tobytes())])
    whole = pc.binary_join_element_wise(packed.cast(binary), fragments.fill_null(b""), pa.scalar(b"", binary))
    return pc.if_else(values.is_valid(), whole, pa.scalar(None, binary))


def _extent_bytes_by_row(leaves: Leaves) -> NDArray[np.int64]:
    """Returns how many bytes each row's extents stand for."""
    sizes: NDArray[np.int64] = leaves.values.flatten()[1].fill_null(0).to_numpy()
    for level in reversed(leaves.levels):
        sizes = sum_runs(sizes, np.maximum(level.lengths(), 0))
    return sizes
