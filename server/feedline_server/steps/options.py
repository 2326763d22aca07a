"""The types of the options that image steps share, in the forms that torchvision accepts."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator

MAX_SIDE = 16_384
_MOST_DEGREES = 3600


def numbers(value: object, counts: Sequence[int], form: str, least: float, greatest: float) -> tuple[float, ...]:
    """Validate one number or a list of them. `form` tells users what is expected."""
    given = value.tolist() if isinstance(value, np.ndarray) else value
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if len(items) not in counts or not all(map(_is_number, items)):
        raise ValueError(f"expected {form}, not {value!r}")
    if not all(least <= float(item) <= greatest for item in items):
        limits = "finite numbers" if math.isinf(greatest - least) else f"numbers from {least:g} to {greatest:g}"
        raise ValueError(f"expected {limits}, not {value!r}")
    return tuple(map(float, items))


def span(value: object, least: float, greatest: float, around: float | None = None) -> tuple[float, float]:
    """Validate a range. One number is the distance to either side of `around`, or else both ends."""
    form = "one number or [least, greatest]"
    if around is not None and not isinstance(value, list | tuple | np.ndarray):
        (distance,) = numbers(value, [1], form, 0, greatest - around)
        return max(around - distance, least), around + distance
    ends = numbers(value, [1, 2] if around is None else [2], form, least, greatest)
    if ends[0] > ends[-1]:
        raise ValueError(f"expected [least, greatest], not {value!r}")
    return ends[0], ends[-1]


def within(ends: Any, draws: NDArray[np.float64]) -> NDArray[np.float64]:
    """Spread draws from [0, 1) evenly over a range."""
    return np.asarray(ends[0] + (ends[1] - ends[0]) * draws)


def _is_number(item: Any) -> bool:
    """Whether an item is a finite number, or text that spells one: YAML 1.1 takes `1e-3` for text."""
    try:
        return isinstance(item, Real | str) and not isinstance(item, bool) and math.isfinite(float(item))
    except (ValueError, OverflowError):
        return False


def _colour(value: object) -> tuple[int, ...]:
    form = "a level from 0 to 255 or [red, green, blue]"
    levels = numbers(0 if value is None else value, [1, 3], form, 0, 255)
    if not all(level.is_integer() for level in levels):
        raise ValueError(f"expected {form}, in whole numbers, not {value!r}")
    return tuple(map(int, levels))


def side(value: object) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= int(value) <= MAX_SIDE:
        raise ValueError(f"expected a whole number of pixels from 1 to {MAX_SIDE}, not {value!r}")
    return int(value)


def _size(value: object) -> tuple[int, int]:
    if not isinstance(value, list | tuple):
        return side(value), side(value)
    if len(value) != 2:
        raise ValueError(f"expected one number or [height, width], not {value!r}")
    return side(value[0]), side(value[1])


Size = Annotated[int | Sequence[int], PlainValidator(_size)]
"""[height, width], or one number for a square."""


Span = float | Sequence[float]
Degrees = Annotated[Span, PlainValidator(partial(span, least=-_MOST_DEGREES, greatest=_MOST_DEGREES, around=0))]
"""[least, greatest], or one number for as far to either side."""
Colour = Annotated[int | Sequence[int] | None, PlainValidator(_colour)]
"""[red, green, blue], or one level for a grey."""
Point = Annotated[
    Sequence[float], PlainValidator(partial(numbers, counts=[2], form="[x, y]", least=-MAX_SIDE, greatest=MAX_SIDE))
]
