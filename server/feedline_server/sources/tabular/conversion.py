"""Turns NumPy arrays and Python values into Arrow columns.

Arrow's own inference is not used, because it rounds large integers and takes no array of several axes.
"""

import datetime
import decimal
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column
from feedline_server.sources.tabular.chunks import MAX_COLUMNS, MAX_NESTING
from feedline_server.sources.tabular.leaves import EXTENT

_COARSER_THAN_SECONDS = ("Y", "M", "W", "D", "h", "m")
Locate = Callable[[int], str]
"""Returns the key of the row that a value comes from, given the value's index."""
_KINDS: dict[str, tuple[type, ...]] = {
    "a NumPy time": (np.datetime64, np.timedelta64),
    "a number": (int, float, np.bool_, np.integer, np.floating),
    "text": (str, bytes, bytearray),
    "a list": (list, tuple, np.ndarray),
    "a dict": (Mapping,),
    "a time": (datetime.date, datetime.time, datetime.timedelta),
    "a decimal": (decimal.Decimal,),
}


def from_numpy(array: Column, what: str) -> pa.Array:
    """Converts an array to a column with an element for each row. Further axes become lists. Errors call it `what`."""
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
            # Strings go by way of objects, since Arrow would end a fixed-width string at its first zero byte.
            return pa.array(values.astype(object), pa.large_string() if dtype.kind == "U" else pa.large_binary())
        if dtype.kind in "Mm" and (unit := np.datetime_data(dtype)[0]) in _COARSER_THAN_SECONDS:
            return pa.array(values.astype("M8[D]" if dtype.kind == "M" and unit in "YMWD" else f"{dtype.kind}8[s]"))
        if dtype.kind in "biufMm" and dtype.itemsize <= 8:
            return pa.array(values)
    except (pa.ArrowException, UnicodeError) as error:
        raise PipelineError(f"{what} cannot be served: {error}") from None
    raise PipelineError(f"{what} has the dtype {dtype}, which cannot be served. Convert it to real numbers or text")


def table_from_dicts(rows: Sequence[Mapping[str, Any]], locate: Locate) -> pa.Table:
    """Converts dicts to a table with a column for each key, in the order in which the keys first appear."""
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise PipelineError(f"{locate(index)}: expected a dict of fields, not a {type(row).__name__}")
    return pa.table(_columns(rows, locate, "", 0))


def _columns(rows: Sequence[Mapping[str, Any]], locate: Locate, prefix: str, depth: int) -> dict[str, Any]:
    names = dict.fromkeys(chain.from_iterable(rows))
    if len(names) > MAX_COLUMNS:
        raise PipelineError(f"{locate(0)}: there are {len(names):,} fields, and the limit is {MAX_COLUMNS:,}")
    for name in names:
        if not isinstance(name, str):
            row = next(index for index, row in enumerate(rows) if name in row)
            raise PipelineError(f"{locate(row)}: the key {name!r} is not text, so it cannot name a field")
    return {name: _column([row.get(name) for row in rows], prefix + name, locate, depth) for name in names}


def _column(values: list[Any], name: str, locate: Locate, depth: int) -> pa.Array:
    if depth > MAX_NESTING:
        raise PipelineError(f'{locate(0)}: "{name}" is nested more than {MAX_NESTING} deep, which is the limit')
    types = set(map(type, values)) - {NoneType}
    if np.ndarray in types:
        values = [value[()] if type(value) is np.ndarray and not value.ndim else value for value in values]
        types = set(map(type, values)) - {NoneType}
    kinds = set(map(_kind, types))
    if len(kinds) > 1 or None in kinds:
        raise _mismatch(values, name, locate)
    if kinds == {"a list"}:
        return _lists(values, name, locate, depth)
    if kinds == {"a dict"}:
        members = _columns([value or {} for value in values], locate, f"{name}.", depth + 1)
        return pa.StructArray.from_arrays(members.values(), list(members)) if members else pa.nulls(len(values))
    try:
        if kinds == {"a number"}:
            return _numbers(values, types, name, locate)
        if kinds == {"a NumPy time"}:
            return from_numpy(np.array(["NaT" if v is None else v for v in values], types.pop()), f'"{name}"')
        if kinds == {"text"}:
            return pa.array(values, pa.large_string() if all(issubclass(t, str) for t in types) else pa.large_binary())
        return pa.array(values)
    except (pa.ArrowException, OverflowError, ValueError, TypeError) as error:
        raise PipelineError(f'"{name}" cannot be served, in {locate(0)} or a later row: {error}') from None


def _kind(cls: type) -> str | None:
    return next((kind for kind, classes in _KINDS.items() if issubclass(cls, classes)), None)


def _mismatch(values: list[Any], name: str, locate: Locate) -> PipelineError:
    firsts: dict[str, int] = {}
    for index, value in enumerate(values):
        if kind := _kind(type(value)):
            firsts.setdefault(kind, index)
        elif value is not None:
            return PipelineError(
                f'{locate(index)}: "{name}" is of the type {type(value).__name__}, which cannot be served. Convert it '
                "to a number, text, bytes, a list or a NumPy array"
            )
    both = " but ".join(f"{kind} in {locate(index)}" for kind, index in list(firsts.items())[:2])
    return PipelineError(f'"{name}" is {both}. Give it the same type in every row')


def _numbers(values: list[Any], types: set[type], name: str, locate: Locate) -> pa.Array:
    if types in ({float}, {bool}):
        return pa.array(values, pa.float64() if float in types else pa.bool_())
    # A subclass, such as an IntEnum, counts as its base.
    bases = [t if issubclass(t, np.generic | bool) else int if issubclass(t, int) else float for t in types]
    dtype = np.result_type(*bases)
    filled = [0 if value is None else value for value in values]
    if all(issubclass(t, int | np.integer | np.bool_) for t in types) and dtype.itemsize == 8:
        dtype = np.dtype(np.uint64 if types == {np.uint64} or max(map(int, filled)) >= 2**63 else np.int64)
        filled = list(map(int, filled))
    elif dtype.kind == "f" and len(types) > 1:
        for index, value in enumerate(filled):
            if isinstance(value, int | np.integer) and float(value) != int(value):
                raise PipelineError(
                    f'{locate(index)}: "{name}" is {value}, which would be rounded, since other rows hold floats. '
                    "Give it the same type in every row"
                )
    return pa.array(np.array(filled, dtype), mask=np.array([value is None for value in values]))


def _lists(values: list[Any], name: str, locate: Locate, depth: int) -> pa.Array:
    given = [value for value in values if value is not None]
    ends = np.cumsum([0, *(0 if value is None else len(value) for value in values)], dtype=np.int64)
    forms = {(value.dtype, value.shape[1:]) if isinstance(value, np.ndarray) else None for value in given}
    if len(forms) == 1 and (form := forms.pop()) and form[0].kind != "O":
        items = from_numpy(np.concatenate(given), f'{locate(0)}: "{name}"')
    else:
        flat = list(chain.from_iterable(given))
        items = _column(flat, name, lambda index: locate(int(ends.searchsorted(index, "right")) - 1), depth + 1)
    return pa.LargeListArray.from_arrays(ends, items, mask=pa.array([value is None for value in values]))


def extent_column(
    offsets: ArrayLike,
    sizes: ArrayLike,
    missing: NDArray[np.bool_] | None = None,
    fragments: Sequence[bytes | None] | None = None,
) -> pa.Array:
    """Returns a column of references to bytes that stay in the source file."""
    parts = [pa.array(offsets, pa.int64()), pa.array(sizes, pa.int64())]
    parts.append(pa.array(fragments, pa.large_binary()) if fragments else pa.nulls(len(parts[0]), pa.large_binary()))
    return pa.StructArray.from_arrays(parts, fields=list(EXTENT), mask=_mask(missing))


def list_column(values: pa.Array, lengths: ArrayLike, missing: NDArray[np.bool_] | None = None) -> pa.Array:
    """Groups `values` into lists of the given lengths."""
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=_mask(missing))


def _mask(missing: NDArray[np.bool_] | None) -> pa.Array | None:
    return pa.array(missing) if missing is not None and missing.any() else None
