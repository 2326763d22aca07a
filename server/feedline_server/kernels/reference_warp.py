"""The reference painter's affine maps of images and masks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

__all__ = ["fixed", "warp"]

_MATRIX_BITS = 24
_PLACE_BITS = _MATRIX_BITS + 1  # Pixels' centres lie at halves.
_WEIGHT_BITS = 10
_WHOLE = 1 << _WEIGHT_BITS


def fixed(number: float, bits: int) -> int:
    return math.floor(math.ldexp(number, bits) + 0.5)


def warp(picture: NDArray[Any], arguments: Sequence[float], fill: Any, taps: int) -> NDArray[Any]:
    """`arguments` begin with a warp's matrix and size."""
    down, across = (2 * np.arange(int(size), dtype=np.int64) + 1 for size in arguments[6:8])
    matrix = np.array([fixed(entry, _MATRIX_BITS) for entry in arguments[:6]], np.int64).reshape(2, 3, 1, 1)
    places = matrix[:, 0] * across + matrix[:, 1] * down[:, None] + 2 * matrix[:, 2]

    height, width, *channels = picture.shape
    framed = np.full((height + 2, width + 2, *channels), fill, picture.dtype)
    framed[1:-1, 1:-1] = picture

    def pixels_at(columns: NDArray[np.int64], rows: NDArray[np.int64]) -> NDArray[Any]:
        flat = (rows.clip(-1, height) + 1) * (width + 2) + columns.clip(-1, width) + 1
        return np.asarray(framed.reshape(-1, *channels).take(flat, axis=0))

    if taps == 1:
        return pixels_at(*(places >> _PLACE_BITS))
    # Back to the first tap, and on by half a step of the weights, which rounds them.
    places += (1 << (_PLACE_BITS - _WEIGHT_BITS - 1)) - ((taps - 1) << (_PLACE_BITS - 1))
    (left, top), (x_weights, y_weights) = places >> _PLACE_BITS, (_weights(each, taps) for each in places)
    sums = np.full((*left.shape, *channels), _WHOLE * _WHOLE // 2, np.int32)
    for j, i in np.ndindex(taps, taps):
        sums += (x_weights[i] * y_weights[j])[..., None] * pixels_at(left + i, top + j)
    return (sums >> (2 * _WEIGHT_BITS)).clip(0, 255).astype(np.uint8)


def _weights(places: NDArray[np.int64], taps: int) -> list[NDArray[Any]]:
    past = ((places >> (_PLACE_BITS - _WEIGHT_BITS)) % _WHOLE).astype(np.int32)
    ahead = _WHOLE - past
    if taps == 2:
        return [ahead, past]
    before, after = ((past * ahead * part + _WHOLE * _WHOLE // 2) >> (2 * _WEIGHT_BITS) for part in (ahead, past))
    return [-before, ahead + before, past + after, -after]
