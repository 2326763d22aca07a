"""Gives one field of a chunk its final type and shape: fills what is missing, and pads what is short."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.sources.tabular import extents
from feedline_server.sources.tabular.casting import as_bytes, as_numbers
from feedline_server.sources.tabular.columns import Column
from feedline_server.sources.tabular.leaves import NULL, Leaves, Level

# In place of an index among the values. The two fillers are put after the values, so these index them from the end.
_PADDING, _MISSING = -2, -1


@dataclass(frozen=True)
class Shaped:
    values: NDArray[Any] | pa.Array
    """Flat, and dense but for the first axis. Text is `large_binary`."""
    lengths: NDArray[np.int64] | None
    """Along the first axis, if they vary."""


def shape(column: Column, leaves: Leaves) -> dict[str, Shaped]:
    """The column's own field, and any that hold its inner lengths."""
    while len(leaves.levels) < len(column.axes):
        leaves = Leaves((*leaves.levels, Level(len(leaves.values), NULL)), pa.nulls(0))
    picks, outer, inner = _picks(column, leaves.levels)
    dtype = column.field.dtype
    if dtype.kind in "US":
        text = extents.tag(leaves, dtype) if column.extents else as_bytes(leaves, dtype)
        fillers = pa.array([extents.INLINE * column.extents + fill for fill in (b"", column.fill)], pa.large_binary())
        values = text.fill_null(fillers[_MISSING]) if text.null_count else text
        if picks is not None:
            values = pa.concat_arrays([values, fillers]).take(picks % (len(values) + len(fillers)))
    else:
        if column.fills_nan and pa.types.is_floating(leaves.values.type):
            numbers = leaves.values.to_numpy(zero_copy_only=False)
            leaves = replace(leaves, values=pa.array(numbers, mask=np.isnan(numbers)))
        values = as_numbers(leaves, dtype, column.fill, column.time and column.time[1])
        if picks is not None:
            values = np.concatenate([values, np.array([0, column.fill], dtype)])[picks]
    fields = {column.name: values} | {name: inner[axis] for axis, name in column.inner_lengths().items()}
    return {name: Shaped(values, outer) for name, values in fields.items()}


def _picks(
    column: Column, levels: tuple[Level, ...]
) -> tuple[NDArray[np.int64] | None, NDArray[np.int64] | None, dict[int, NDArray[np.int64]]]:
    """Which value goes to each place, or None if all lie in place; the outer lengths; and the inner ones by axis."""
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
