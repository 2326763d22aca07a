"""Converts between a slice's columns and single samples, which is the form that users' code and caches work with."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._protocol.batch import blank_of
from feedline_server.core.allowance import reserve
from feedline_server.core.nesting import Array, as_array
from feedline_server.core.samples import Field, Slice


def value_at(samples: Slice, name: str, row: int) -> Any:
    """Returns a view of one row's value, without its padding."""
    value = samples.fields[name][row]
    return value[: samples.lengths[name][row]] if name in samples.lengths else value


def lengths_of(samples: Slice, name: str) -> NDArray[np.int64]:
    """Returns each row's length along a field's first axis, even if that length does not vary."""
    return samples.lengths.get(name, np.full(len(samples), samples.fields[name].shape[1]))


def spread_runs(starts: NDArray[np.int64] | int, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Lists the numbers in some runs of consecutive numbers."""
    return np.asarray(np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum()))


def copy_at(samples: Slice, name: str, row: int) -> Any:
    """Returns a copy of one row's value, which a user's code may change in place."""
    value = value_at(samples, name, row)
    return value.copy() if isinstance(value, np.ndarray) else value


def same(one: Array, other: Array | None) -> bool:
    """Compares two arrays bit for bit, so NaN equals NaN."""
    if other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return bool(one.tolist() == other.tolist()) if one.dtype == object else one.tobytes() == other.tobytes()


def first_difference(one: Slice, other: Slice, name: str) -> int | None:
    """Returns the first row that is good in both slices and in which they differ in a field."""
    rows = () if one.fields[name] is other.fields[name] else np.flatnonzero(one.good() & other.good()).tolist()
    return next((row for row in rows if not same(*(as_array(value_at(s, name, row)) for s in (one, other)))), None)


def fits(value: Array, field: Field) -> bool:
    """Tells whether a value has the field's shape."""
    if value.shape == (0,) and field.shape[:1] == (None,):
        return True
    return value.ndim == len(field.shape) and all(w in (None, s) for s, w in zip(value.shape, field.shape, strict=True))


def set_column(
    samples: Slice, name: str, field: Field, values: Sequence[Array | None], *, as_views: bool = False
) -> None:
    """Builds a field's column from one value for each row, with None for a bad row.

    With `as_views`, pictures are not copied, which suits those that only the kernel will read.
    """
    samples.lengths.pop(name, None)
    if field.ragged or (field.is_picture and as_views):
        column = samples.fields[name] = np.empty(len(values), object)
        for row, value in enumerate(values):
            column[row] = value if value is None or value.dtype == field.dtype else value.astype(field.dtype)
        return
    shape = tuple(size for size in field.shape if size is not None)
    dtype, blank = object if field.is_text else field.dtype, blank_of(field.dtype)
    if field.varies:
        lengths = samples.lengths[name] = np.array([0 if value is None else len(value) for value in values], np.int64)
        reserve(len(values) * int(lengths.max()) * math.prod(shape) * np.dtype(dtype).itemsize)
        column = samples.fields[name] = np.full((len(values), lengths.max(), *shape), blank, dtype)
        for row in np.flatnonzero(lengths).tolist():
            column[row, : lengths[row]] = values[row]
    else:
        column = samples.allocate(name, shape, dtype)
        for row, value in enumerate(values):
            column[row, ...] = blank if value is None else value
