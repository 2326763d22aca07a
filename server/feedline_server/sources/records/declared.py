"""A feature whose type and shape the user declares, and how a record's values are made to fit them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pydantic
from numpy.typing import NDArray

from feedline_server.core.definition import Count, build, definition
from feedline_server.core.errors import PipelineError
from feedline_server.sources.records.columns import lists
from feedline_server.sources.records.features import Values
from feedline_server.sources.tabular.chunks import MAX_NESTING
from feedline_server.sources.tabular.extents import sum_runs

Dtype = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "bytes", "str",
]  # fmt: skip
Refuse: TypeAlias = Callable[[int, str], None]
"""Marks a row as bad, given what is wrong with the feature in it."""


@definition
class Feature:
    """What is left out is inferred.

    Attributes:
        dtype: Numbers are converted to it. `str` reads bytes as UTF-8.
        shape: Of one sample: `[]` for a scalar. The first size may be None, for a length that varies.
        raw: Whether the feature's bytes are little-endian numbers of `dtype`, as `array.tobytes()` gives them.
    """

    dtype: Dtype | None = None
    shape: Sequence[Count | None] | None = None
    raw: bool = False

    def __post_init__(self) -> None:
        if self.shape and (None in self.shape[1:] or 0 in self.shape or len(self.shape) > MAX_NESTING):
            raise ValueError(f"a shape has up to {MAX_NESTING} sizes above 0, of which only the first may be null")
        if self.raw and self.dtype in (None, "bytes", "str"):
            raise ValueError("`raw` needs the dtype of the numbers, as in {dtype: uint8, raw: true}")


AnyFeature = Annotated[Feature, pydantic.BeforeValidator(lambda options: build(Feature, options or {}))]


def convert(feature: Feature, values: Values, refuse: Refuse, where: str) -> Values:
    """Give the values the feature's dtype."""
    if feature.dtype is None or values.kind is None:
        return values
    holds_bytes = feature.raw or feature.dtype in ("bytes", "str")
    if holds_bytes != (values.kind == "bytes_list"):
        hint = "" if holds_bytes else ", or add `raw: true` if the bytes are an array's"
        raise PipelineError(f"{where} is {values.kind}, which cannot be {feature.dtype}. Change its dtype{hint}")
    if feature.dtype == "bytes":
        return values
    if feature.raw:
        return _view(values, np.dtype(feature.dtype), refuse)
    if feature.dtype == "str":
        flat = np.array([value.decode(errors="replace") for value in values.flat], object)
        changed = np.array([text.encode() != value for text, value in zip(flat, values.flat, strict=True)], bool)
    else:
        with np.errstate(all="ignore"):
            flat = values.flat.astype(feature.dtype)
        changed = np.isinf(flat) & ~np.isinf(values.flat) if flat.dtype.kind == "f" else flat != values.flat
    for row, index in zip(values.rows()[changed].tolist(), np.flatnonzero(changed).tolist(), strict=True):
        refuse(row, "is not UTF-8 text" if holds_bytes else f"holds {values.flat[index]}, which is no {feature.dtype}")
    return replace(values, flat=flat)


def _view(values: Values, dtype: np.dtype[Any], refuse: Refuse) -> Values:
    counts, rests = np.divmod(np.fromiter(map(len, values.flat), np.int64), dtype.itemsize)
    for row in values.rows()[rests != 0].tolist():
        refuse(row, f"has bytes that are no whole number of {dtype}")
    data = b"".join(value[:size] for value, size in zip(values.flat, (counts * dtype.itemsize).tolist(), strict=True))
    flat = np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False)
    return replace(values, flat=flat, counts=sum_runs(counts, values.counts))


def reshape(shape: Sequence[int | None], values: Values, flat: pa.Array, refuse: Refuse) -> pa.Array:
    """Nested lists of `shape`, from `flat`, which stands for `values.flat`."""
    inner = [size for size in shape[1:] if size is not None]
    first, unit, totals = shape[0] if shape else 1, math.prod(inner), values.totals()
    missing = values.missing if shape else totals == 0
    fits: NDArray[np.bool_] = totals % unit == 0 if first is None else totals == first * unit
    if values.steps is not None:
        fits &= sum_runs(abs(values.counts - unit), values.steps) == 0
    for row in np.flatnonzero(~fits & ~missing).tolist():
        steps = "" if values.steps is None else f" in {values.steps[row]} steps"
        refuse(row, f"has {totals[row]} values{steps}, which do not fit the shape {list(shape)}")
    absent = missing | ~fits
    if not shape:
        return flat.take(pa.array(np.cumsum(totals) - 1, mask=absent))
    column = flat.filter(pa.array(np.repeat(~absent, totals)))
    for size in reversed(inner):
        column = lists(column, np.full(len(column) // size, size))
    return lists(column, np.where(absent, 0, totals // unit), absent)
