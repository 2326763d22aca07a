"""NumPy arrays as Arrow columns."""

import math

import numpy as np
import pyarrow as pa

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column

_COARSER_THAN_SECONDS = ("Y", "M", "W", "D", "h", "m")


def from_numpy(array: Column, what: str) -> pa.Array:
    """One element for each step along the first axis. Further axes become lists. `what` names the array in errors."""
    if names := array.dtype.names:
        return pa.StructArray.from_arrays([from_numpy(array[name], what) for name in names], names)
    values = _flat(array.reshape(-1), what)
    for axis in reversed(range(1, array.ndim)):
        if size := array.shape[axis]:
            values = pa.FixedSizeListArray.from_arrays(values, size)
        else:
            values = pa.LargeListArray.from_arrays(np.zeros(math.prod(array.shape[:axis]) + 1, np.int64), values)
    return values


def _flat(values: Column, what: str) -> pa.Array:
    dtype = values.dtype
    values = np.ascontiguousarray(values, dtype.newbyteorder("="))
    try:
        if dtype.kind in "US":
            # By way of objects, since Arrow would end a fixed-width string at its first zero byte.
            return pa.array(values.astype(object), pa.large_string() if dtype.kind == "U" else pa.large_binary())
        if dtype.kind in "Mm" and (unit := np.datetime_data(dtype)[0]) in _COARSER_THAN_SECONDS:
            return pa.array(values.astype("M8[D]" if dtype.kind == "M" and unit in "YMWD" else f"{dtype.kind}8[s]"))
        if dtype.kind in "biufMm" and dtype.itemsize <= 8:
            return pa.array(values)
    except (pa.ArrowException, UnicodeError) as error:
        raise PipelineError(f"{what} cannot be served: {error}") from None
    raise PipelineError(f"{what} has the dtype {dtype}, which cannot be served. Convert it to real numbers or text")
