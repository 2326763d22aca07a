"""Stores a field that is mostly padding or fill as its values alone, and pads it again when it is read.

A packed field is stored as three plain ones. One has a row's values end to end. One has its length along the first
axis. One has its runs: pairs of a place in the row's flat, padded array and a count. A run with a positive count takes
the next values, and one with a negative count is filled with the value that stands for missing ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.allowance import reserve
from feedline_server.core.columns import spread_runs
from feedline_server.core.nesting import STR
from feedline_server.core.samples import Column, Field
from feedline_server.sources.tabular.columns import ColumnPlan, ListAxis
from feedline_server.sources.tabular.layout import fixed_size
from feedline_server.sources.tabular.leaves import ListLevel

_Numbers: TypeAlias = NDArray[np.int64]
_RUN_BYTES, _ROW_BYTES = 16, 64
# Padded rows are quicker to read, so a field is packed only if that divides its size, and it is not small anyway.
_LEAST_GAIN, _LEAST_BYTES = 4, 1 << 20


class Runs(NamedTuple):
    """Where the values of some rows belong."""

    pairs: _Numbers
    """The runs of all rows, one row after another."""
    counts: _Numbers
    """The number of runs in each row."""


def is_worth_packing(column: ColumnPlan) -> bool:
    if not column.axes:
        return False
    first, *inner = column.axes
    size = column.field.dtype.itemsize or 8
    padded = column.outer * math.prod(axis.size for axis in inner) * size
    rows = 0 if first.varies else column.outer // max(first.size, 1)
    packed = column.values * size + (column.values * bool(inner) + column.missing) * _RUN_BYTES + rows * _ROW_BYTES
    return padded > max(_LEAST_GAIN * packed, _LEAST_BYTES)


def runs_of(axes: Sequence[ListAxis], levels: Sequence[ListLevel]) -> Runs:
    """Finds the places of the items of the innermost lists, and the holes that missing lists leave."""
    # These are the row of each list at the present depth, and its number among the row's padded lists of that depth.
    rows, places, found = np.arange(levels[0].lists), np.zeros(levels[0].lists, np.int64), []
    for depth, (axis, level) in enumerate(zip(axes, levels, strict=True)):
        lengths, starts = np.maximum(level.lengths(), 0), places * axis.size
        if not axis.varies:
            inner, short = math.prod(each.size for each in axes[depth + 1 :]), lengths < axis.size
            found.append((rows[short], (starts + lengths)[short] * inner, (lengths[short] - axis.size) * inner))
        if depth < len(axes) - 1:
            rows, places = np.repeat(rows, lengths), spread_runs(starts, lengths)
    found.append(_joined(rows[lengths > 0], starts[lengths > 0], lengths[lengths > 0]))
    rows, starts, counts = map(np.concatenate, zip(*found, strict=True))
    order = rows.argsort(kind="stable")
    return Runs(np.stack([starts[order], counts[order]], axis=1), np.bincount(rows, minlength=levels[0].lists))


def unpacked(field: Field, values: Column, runs: Runs, longest: int, fill: bytes) -> Column:
    """Returns a field's column, whose first axis has the size `longest` if it varies."""
    shape = tuple(longest if size is None else size for size in field.shape)
    rows, stride = len(runs.counts), fixed_size(field) * (longest if None in field.shape else 1)
    reserve(rows * stride * values.itemsize + 24 * len(values))
    column = np.full(rows * stride, field.dtype.type().item(), values.dtype)
    starts, counts = runs.pairs.T
    starts, has_values = starts + np.repeat(np.arange(rows) * stride, runs.counts), counts > 0
    column[spread_runs(starts[has_values], counts[has_values])] = values
    if not has_values.all():
        filler = fill.decode() if field.dtype == STR else fill if field.is_text else np.frombuffer(fill, field.dtype)
        for start, count in zip(starts[~has_values].tolist(), counts[~has_values].tolist(), strict=True):
            column[start : start - count] = filler
    return column.reshape(rows, *shape)


def _joined(rows: _Numbers, starts: _Numbers, counts: _Numbers) -> tuple[_Numbers, _Numbers, _Numbers]:
    """Makes one run of those in a row that follow each other."""
    if not len(rows):
        return rows, starts, counts
    firsts = np.flatnonzero(np.append(True, (rows[1:] != rows[:-1]) | (starts[1:] != (starts + counts)[:-1])))
    return rows[firsts], starts[firsts], np.add.reduceat(counts, firsts)
