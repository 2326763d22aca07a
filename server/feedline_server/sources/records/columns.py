"""Builds the Arrow columns that both formats need."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from feedline_server.sources.tabular.chunks import EXTENT


def extents(offsets: ArrayLike, sizes: ArrayLike, missing: NDArray[np.bool_] | None = None) -> pa.Array:
    parts = [pa.array(offsets, pa.int64()), pa.array(sizes, pa.int64())]
    return pa.StructArray.from_arrays(parts, fields=list(EXTENT), mask=_mask(missing))


def lists(values: pa.Array, lengths: ArrayLike, missing: NDArray[np.bool_] | None = None) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=_mask(missing))


def stack_arrays(arrays: Sequence[NDArray[Any] | None]) -> pa.Array:
    """Nested lists, from arrays of one rank. At least one is not None."""
    present = [array for array in arrays if array is not None]
    column = pa.array(np.concatenate([array.ravel() for array in present]))
    for axis in reversed(range(present[0].ndim)):
        counts = [math.prod(array.shape[:axis]) for array in present]
        column = lists(column, np.repeat([array.shape[axis] for array in present], counts))
    return spread(column, np.array([array is not None for array in arrays]))


def spread(column: pa.Array, present: NDArray[np.bool_]) -> pa.Array:
    """Put the values of `column` in the rows that are `present`, and nulls in the others."""
    return column if present.all() else column.take(pa.array(np.cumsum(present) - 1, mask=~present))


def _mask(missing: NDArray[np.bool_] | None) -> pa.Array | None:
    return pa.array(missing) if missing is not None and missing.any() else None
