"""Changes the type of values, and refuses to change what they are. Only a float may be rounded, to a narrower one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.core.nesting import STR
from feedline_server.sources.tabular.chunks import EXTENT
from feedline_server.sources.tabular.leaves import Leaves

NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "D": 86_400 * 10**9}
NOT_A_TIME = -(2**63)  # As in NumPy.
_SHOWN = 60


class CastError(Exception):
    """The value at `index` among the leaves cannot be served. The message goes on from the field's name."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def misfits(numbers: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    """Which numbers `dtype` cannot hold."""
    source = numbers.dtype
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
        if source.kind == "f" and dtype.kind == "f":
            wrong = np.isinf(cast) & np.isfinite(numbers)
        else:
            wrong = (cast.astype(source) != numbers) | ((cast < 0) != (numbers < 0))
            # Out of range, a float's cast saturates on some processors, and so may seem to come back unchanged.
            for floats, whole in (numbers, dtype), (cast, source):
                if floats.dtype.kind == "f" and whole.kind in "iu":
                    wrong |= np.isinf(floats) | (floats.astype(np.float64) >= float(np.iinfo(whole).max + 1))
    return np.asarray(wrong)


def as_numbers(leaves: Leaves, dtype: np.dtype[Any], fill: Any, unit: str | None) -> NDArray[Any]:
    """The values as `dtype`, and times in `unit`, with `fill` for nulls."""
    values = leaves.values
    if len(values) == values.null_count:
        return np.full(len(values), fill, dtype)
    if values.type in (pa.large_string(), pa.large_binary()):
        wide = {"b": pa.bool_(), "i": pa.int64(), "u": pa.uint64(), "f": pa.float64()}[dtype.kind]
        values = _convert(values, lambda part: part.cast(wide), f"is no {DTYPE_NAMES[dtype]}. Change `dtypes:`")
    elif leaves.time and unit and leaves.time[1] != unit:
        cause = f"cannot be counted in {unit}, the unit of other files. Give all files one unit"
        values = _convert(values, partial(_in_unit, NANOSECONDS[leaves.time[1]], NANOSECONDS[unit]), cause)
    numbers = Leaves((), values).numbers()
    if numbers.dtype != dtype:
        if (wrong := misfits(numbers, dtype)).any():
            index = int(np.flatnonzero(leaves.present())[wrong.argmax()])
            raise CastError(index, f"is {numbers[wrong.argmax()]}, which {DTYPE_NAMES[dtype]} cannot hold exactly")
        numbers = numbers.astype(dtype)
    if not values.null_count:
        return numbers
    filled = np.full(len(values), fill, dtype)
    filled[leaves.present()] = numbers
    return filled


def _in_unit(old: int, new: int, counts: pa.Array) -> pa.Array:
    if old > new:
        return pc.multiply_checked(counts, old // new)
    coarse = pc.divide(counts, new // old)
    if not pc.multiply(coarse, new // old).equals(counts):
        raise pa.ArrowInvalid
    return coarse


def as_bytes(leaves: Leaves, dtype: np.dtype[Any]) -> pa.Array:
    """The values as `large_binary`, with their nulls. For `str` they are valid UTF-8."""
    values = leaves.values
    if len(values) == values.null_count:
        return pa.nulls(len(values), pa.large_binary())
    assert values.type != EXTENT
    if values.type != pa.large_binary():
        values = values.cast(pa.large_string()).cast(pa.large_binary())
    if dtype == STR:
        _convert(values, lambda part: part.cast(pa.large_string()), "is not UTF-8. Make it `bytes` under `dtypes:`")
    return values


def _convert(values: pa.Array, convert: Callable[[pa.Array], pa.Array], cause: str) -> pa.Array:
    try:
        return convert(values)
    except pa.ArrowInvalid:
        pass
    # Arrow does not say which value it was.
    start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            convert(values[start:middle])
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    shown = repr(values[start].as_py())
    raise CastError(start, f"is {shown[:_SHOWN]}{'...' * (len(shown) > _SHOWN)}, which {cause}")
