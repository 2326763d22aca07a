"""Chooses each field's type, shape and fill value, from its profile and the user's settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES
from feedline_server.core.errors import PipelineError, few
from feedline_server.core.nesting import BYTES, STR
from feedline_server.core.samples import Field
from feedline_server.sources.tabular.chunks import (
    IMAGE,
    MAX_RECORD_BYTES,
    MAX_RECORD_SIZE,
    NANOSECONDS,
    NOT_A_TIME,
    SQUEEZE,
    VARYING,
)
from feedline_server.sources.tabular.digits import PrecisionCheck, changes_whole_numbers, misfits
from feedline_server.sources.tabular.leaves import CONVERTED
from feedline_server.sources.tabular.profile import FieldProfile
from feedline_server.sources.tabular.settings import FieldSettings

_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


@dataclass(frozen=True)
class ListAxis:
    """The array axis that the lists at one depth become."""

    size: int
    varies: bool


@dataclass(frozen=True)
class ColumnPlan:
    """How one field's values are converted and stored."""

    name: str
    field: Field
    axes: tuple[ListAxis, ...]
    """The axes of the lists. If the innermost lists are squeezed, there is one more than the field has."""
    fill: Any
    """The value that replaces a missing one."""
    missing: int
    """The number of missing values."""
    values: int
    """The number of innermost values in the files, with the nulls among them."""
    outer: int
    """The sum of all good rows' sizes along the first axis, or the number of those rows if there is no axis."""
    extents: bool
    time: tuple[str, str] | None
    chosen: bool
    """Whether `dtypes:` has set the type."""
    wide: bool
    """Whether the values need more than the usual type: float64 in place of float32, or a coarser unit of time."""
    fills_nan: bool
    """Whether a NaN that the files store is replaced."""
    corrected: set[str]
    """The rules that make the values differ from those of release 0.1.0, as in `TableScan.corrected`."""

    @property
    def largest_bytes(self) -> int:
        return math.prod(axis.size for axis in self.axes) * (self.field.dtype.itemsize or 8)

    def inner_lengths(self) -> dict[int, str]:
        """Returns the names of the fields that hold the true lengths along padded axes, by axis."""
        padded = [number for number, axis in enumerate(self.axes) if number and axis.varies]
        return {axis: f"{self.name}_lengths" + (f"_{axis}" if axis != padded[0] else "") for axis in padded}


def plan_column(profile: FieldProfile, rows: int, settings: FieldSettings) -> ColumnPlan:
    """Plans one field. `rows` counts all the table's good rows, whether they have this field or not."""
    name = profile.name
    axes = [ListAxis(level.longest, level.shortest != level.longest) for level in profile.levels]
    if VARYING in profile.flags and axes:
        axes[0] = ListAxis(axes[0].size, varies=True)
    nulls = profile.nulls.copy()
    nulls[0] += rows - profile.rows
    shape: list[int | None] = [axis.size for axis in axes]
    if SQUEEZE in profile.flags and axes and axes[-1].size <= 1:
        axes[-1] = ListAxis(1, varies=False)
        nulls[len(axes)] += profile.levels[-1].empty
        shape.pop()
    if axes and axes[0].varies:
        shape[0] = None
    # A missing list is an empty one where lengths vary anyway. Elsewhere it leaves a hole to be filled.
    holes = any(count and not (depth < len(axes) and axes[depth].varies) for depth, count in nulls.items())
    holes &= all(axis.size for axis in axes)

    chosen = settings.dtype_of(name)
    dtype = _common(profile, settings.typed) if chosen is None else chosen
    default = settings.default_of(name, None if dtype is None else dtype in (STR, BYTES))
    fills_nan = profile.nans > 0 and isinstance(default, int | float) and not math.isnan(default)
    unsettled = default is None and (holes or profile.nans > 0)
    whole = dtype if unsettled and dtype is not None and dtype.kind in "biu" else None
    if default is None and profile.time and dtype == _INT64:
        default = NOT_A_TIME
    if dtype is None:
        dtype = _FLOAT32 if default is None else _dtype_of_default(default)
    if dtype in (STR, BYTES):
        fill = default.encode() if isinstance(default, str) else default or b""
        unsettled = (unsettled or profile.blanks) and (default is None or bool(fill.strip()))
    elif profile.extents:
        raise PipelineError(f'dtypes: the field "{name}" holds bytes, which cannot be served as numbers')
    elif holes or fills_nan:
        if chosen is None:
            dtype = _with_room_for(default, dtype, profile, settings.typed)
        fill = _checked_fill(name, default, dtype)
    else:
        fill = 0

    time = None if dtype in (STR, BYTES) else _time(profile, settings)
    inferred = chosen is None and not settings.typed
    gains_digits = inferred and dtype == _FLOAT32 and _loses_digits(profile, fill)
    dtype = _FLOAT64 if gains_digits else dtype
    wide = inferred and (dtype == _FLOAT64 or bool(profile.digits.whole))
    if time:
        wide = time != profile.time or (time[1] == "us" and profile.farthest >= 2**63)
    rules = {"digits": gains_digits, "NaN": fills_nan, "extension": CONVERTED in profile.flags}

    field = Field(dtype, tuple(shape), "image" if IMAGE in profile.flags and dtype == BYTES and not shape else "data")
    column = ColumnPlan(
        name,
        replace(field, missing=unsettled, whole=whole if dtype.kind == "f" else None),
        tuple(axes),
        fill,
        nulls.total() + profile.nans,
        profile.values,
        profile.items if axes and axes[0].varies else rows * (axes[0].size if axes else 1),
        profile.extents,
        time,
        chosen is not None,
        wide,
        fills_nan,
        {rule for rule, applies in rules.items() if applies},
    )
    if column.largest_bytes > MAX_RECORD_BYTES:
        raise PipelineError(
            f'the field "{name}" has a shape of up to {tuple(axis.size for axis in axes)}, which takes '
            f"{column.largest_bytes:,} bytes. The limit for a row is {MAX_RECORD_SIZE}"
        )
    return column


def _loses_digits(profile: FieldProfile, fill: Any) -> bool:
    if not fill or math.isnan(fill):
        return bool(profile.digits.lost)
    (filled := PrecisionCheck(profile.name)).add(np.array([fill]))
    return bool(profile.digits.lost or filled.lost)


def _time(profile: FieldProfile, settings: FieldSettings) -> tuple[str, str] | None:
    """Returns a time's meaning and unit. The unit is the finest of any file in which the farthest time fits int64."""
    if profile.time is None:
        return None
    meaning, finest = profile.time
    units = (
        unit for unit, size in NANOSECONDS.items() if size >= NANOSECONDS[finest] and profile.farthest < size << 63
    )
    return meaning, settings.units.get(profile.name) or next(units, finest)


def _common(profile: FieldProfile, typed: bool) -> np.dtype[Any] | None:
    """Returns the type that holds the values of all chunks, or None if no chunk shows a type."""
    dtypes = list(profile.dtypes) or ([] if profile.declared is None else [profile.declared])
    text = [dtype for dtype in dtypes if dtype in (STR, BYTES)]
    numbers = [dtype for dtype in dtypes if dtype not in text]
    if text and numbers:
        raise PipelineError(
            f'the field "{profile.name}" holds numbers in {profile.dtypes[numbers[0]]} but text in '
            f'{profile.dtypes[text[0]]}. Correct one of them, or set `dtypes: {{"{profile.name}": str}}`'
        )
    if not numbers:
        return None if not text else BYTES if BYTES in text else STR
    common: np.dtype[Any] = np.result_type(*numbers)
    if all(dtype.kind != "f" for dtype in numbers) and (common.kind == "f" or (not typed and common.kind != "b")):
        common = _INT64 if not profile.beyond_int64 else _FLOAT64 if profile.negative else np.dtype(np.uint64)
    if common.kind == "f" and not typed:
        return _FLOAT64 if profile.digits.whole else _FLOAT32
    return common


def _dtype_of_default(default: object) -> np.dtype[Any]:
    return _FLOAT32 if isinstance(default, float) else np.dtype(type(default))


def _with_room_for(default: float | None, dtype: np.dtype[Any], profile: FieldProfile, typed: bool) -> np.dtype[Any]:
    """Widens `dtype` if it cannot hold the fill value, which is NaN where there is no default."""
    value = _as_array(math.nan if default is None else default)
    if dtype.kind != "f":
        if not misfits(value, dtype).any():
            return dtype
        if not misfits(value, _INT64).any() and not profile.beyond_int64:
            return _INT64
        dtype = _FLOAT64 if profile.digits.whole or (typed and dtype.kind != "b") else _FLOAT32
    return _FLOAT64 if misfits(value, dtype).any() or changes_whole_numbers(value).any() else dtype


def _checked_fill(name: str, default: float | None, dtype: np.dtype[Any]) -> float:
    if default is None and dtype.kind != "f":
        raise PipelineError(
            f'the field "{name}" has missing values, which {DTYPE_NAMES[dtype]} cannot express. Say what stands for '
            f'them, as with `defaults: {{"{name}": 0}}`, or choose a float under `dtypes:`'
        )
    if default is not None and misfits(_as_array(default), dtype).any():
        raise PipelineError(f'defaults: the field "{name}" is {DTYPE_NAMES[dtype]}, which cannot hold {default!r}')
    return math.nan if default is None else default


def _as_array(default: float) -> np.ndarray[Any, Any]:
    value = np.array([default])
    if value.dtype == object:
        raise PipelineError(f"defaults: {default} does not fit in 64 bits")
    return value


def summarize(columns: Sequence[ColumnPlan]) -> list[str]:
    """Returns the lines that the start-up summary has about the fields' types."""
    lacking = sorted((column for column in columns if column.missing), key=lambda column: -column.missing)
    topics = {
        "missing values": [f"{column.missing:,} in {column.name}" for column in lacking],
        "float64, since float32 would change their values": [
            column.name for column in columns if column.wide and column.field.dtype == _FLOAT64
        ],
        "times, as numbers": [f"{column.name} ({column.time[1]})" for column in columns if column.time],
        "padded inner lists, with their lengths in": [
            name for column in columns for name in column.inner_lengths().values()
        ],
    }
    return [f"{topic}: {few(items)}" for topic, items in topics.items() if items]
