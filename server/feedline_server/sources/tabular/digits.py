"""Checks whether a type can hold numbers, and whether float32 would lose digits that mean something.

The digits of times, money and coordinates mean something, and the last digits of measurements do not. The verdict rests
on counts and extremes of all the values, so it depends neither on their order nor on the chunks.
"""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FLOAT32 = np.dtype(np.float32)
_WHOLE = np.float64(2**24)  # Up to here float32 has every whole number.
_TINY = float(np.finfo(np.float32).tiny)
# A number with more places or more digits is a float that was dumped in full, and nobody chose its last ones.
_MOST_PLACES, _MOST_DIGITS = 9, 12
_POWERS = np.array([float(f"1e{power}") for power in range(-_MOST_PLACES, _MOST_DIGITS + 1)])
_NOISE = 1e-15  # Arithmetic leaves this relative error, as in 0.30000000000000004.
_CROWDED = 2.0**-8  # Values that span less than this share of their size keep under 16 bits of their differences.
_HALF = 0.500001  # Half a unit in the last place, and a little more, since a tie may be rounded either way.
_SAFE_DIGITS = 6  # Any number with so few digits survives float32.
_BLOCK = 1 << 16
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_DEGREES = {"lat", "latitude", "lon", "long", "lng", "longitude", "coords", "coordinates"}
_MONEY_AND_TIME = {"amount", "balance", "price", "fee", "cost", "btc", "eth", "time", "timestamp", "seconds"}


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def changes_whole_numbers(numbers: NDArray[Any], dtype: np.dtype[Any] = _FLOAT32) -> NDArray[np.bool_]:
    """Marks the numbers that overflow a float type, or are whole and would change. 6.02e23 may be rounded."""
    wrong = misfits(numbers, dtype)
    if numbers.dtype.kind == "f":
        with np.errstate(all="ignore"):
            whole = (np.abs(numbers) < np.float64(2**63)) & (numbers == np.floor(numbers))
            wrong |= whole & (numbers.astype(dtype) != numbers)
    return wrong


class PrecisionCheck:
    """Gathers one field's numbers, and tells whether they need float64."""

    def __init__(self, name: str) -> None:
        """The field's name settles the cases in which the values alone could as well be measurements."""
        self._words = set(words_of(name))
        self.whole: float | None = None
        """A whole number that float32 would change, if there is one."""
        self._out_of_range: float | None = None
        self._low, self._high = math.inf, -math.inf
        self._written = self._dumped = 0
        self._inexact = False
        self._respelled: float | None = None
        self._by_size: dict[int, tuple[int, float]] = {}  # For each power of ten, the most places and the worst error.

    def add(self, numbers: NDArray[Any]) -> None:
        for start in range(0, len(numbers), _BLOCK):
            self._add(numbers[start : start + _BLOCK])

    @property
    def lost(self) -> float | None:
        """A number that shows why float32 is not enough, or None if it is enough."""
        if example := self.whole or self._out_of_range:
            return example
        size = max(-self._low, self._high)
        in_degrees = size <= 360 and bool(self._words & _DEGREES)
        crowded = 1000 * _NOISE * size < self._high - self._low < _CROWDED * size
        # Spreadsheets and NumPy print small measurements with 8 or 9 places.
        printed = size < 10 and any(places >= 8 for places, _ in self._by_size.values())
        measured = printed and not (in_degrees or crowded or self._words & _MONEY_AND_TIME)
        # Values that were float32 before they were written come back from it, at the places that they all have.
        rounded = any(error > _HALF * 10.0**-places for places, error in self._by_size.values())
        if self._respelled and rounded and self._written >= self._dumped and not measured:
            return self._respelled
        if self._inexact and ((self._dumped and crowded) or (in_degrees and self._dumped > self._written)):
            return self._high
        return None

    def _add(self, numbers: NDArray[Any]) -> None:
        if not self.whole:
            large = numbers[(numbers > _WHOLE) | (numbers < -_WHOLE)]
            self.whole = _first(large, changes_whole_numbers(large))
        if numbers.dtype.kind != "f" or self.whole or self._out_of_range:
            return
        fractions = numbers[numbers > np.floor(numbers)].astype(np.float64, copy=False)
        if len(fractions):
            sizes = np.abs(fractions)
            self._out_of_range = _first(fractions, (sizes > _WHOLE) | (sizes < _TINY))
            self._low, self._high = min(self._low, float(fractions.min())), max(self._high, float(fractions.max()))
            self._inexact = self._inexact or bool((fractions.astype(_FLOAT32) != fractions).any())
            if not self._out_of_range:
                self._add_fractions(fractions, np.maximum(np.floor(np.log10(sizes)) + 1, -_MOST_PLACES).astype(np.intp))

    def _add_fractions(self, values: NDArray[np.float64], whole_digits: NDArray[np.intp]) -> None:
        most_places = np.minimum(_MOST_PLACES, _MOST_DIGITS - whole_digits)
        written = _ends_at(values, _POWERS[_MOST_PLACES + most_places])
        count = int(written.sum())
        self._written, self._dumped = self._written + count, self._dumped + len(values) - count
        long = written & ~_ends_at(values, _POWERS[_MOST_PLACES + np.minimum(most_places, _SAFE_DIGITS - whole_digits)])
        values, whole_digits = values[long], whole_digits[long]
        for places in range(_MOST_PLACES + 1):
            if not len(values):
                return
            if (ending := _ends_at(values, 10.0**places)).any():
                self._add_written(values[ending], whole_digits[ending], places)
                values, whole_digits = values[~ending], whole_digits[~ending]

    def _add_written(self, values: NDArray[np.float64], whole_digits: NDArray[np.intp], places: int) -> None:
        narrow = values.astype(_FLOAT32).astype(np.float64)
        errors = np.abs(narrow - values)
        for size in range(int(whole_digits.min()), int(whole_digits.max()) + 1):
            if (error := errors.max(where=whole_digits == size, initial=-1.0)) >= 0:
                most, worst = self._by_size.get(size, (0, 0.0))
                self._by_size[size] = max(most, places), max(worst, float(error))
        if not self._respelled:
            # A float32 prints as the shortest number that gives it.
            shorter = narrow.round(places - 1).astype(_FLOAT32) == narrow
            self._respelled = _first(values, (shorter & (places > 0)) | (errors > _HALF * 10.0**-places))


def _ends_at(values: NDArray[np.float64], scale: NDArray[np.float64] | float) -> NDArray[np.bool_]:
    """Marks the values that become whole when they are multiplied by `scale`."""
    scaled = values * scale
    return np.asarray(np.abs(np.rint(scaled) - scaled) <= _NOISE * np.abs(scaled))


def _first(numbers: NDArray[Any], wanted: NDArray[np.bool_]) -> float | None:
    return numbers[wanted.argmax()].item() if wanted.any() else None


def misfits(numbers: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    """Marks the numbers that `dtype` cannot hold."""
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
