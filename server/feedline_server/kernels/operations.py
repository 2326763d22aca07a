"""What a painter takes: the operations on decoded pixels.

A painter draws nothing. It is told, for each image, a fixed number of operations, and applies them in order. Each is a
row of numbers: its `Kind`, that kind's arguments, and zeros. All painters give the same bytes.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_server.kernels.interface import Interpolation, Pixels

PIXEL_VERSION = 1
"""Part of the output fingerprint. It changes when the result of a step that works on pixels may have."""

OPERATION_WIDTH = 13
MAX_FACTOR = 256
MAX_BLUR_RADIUS = 127
MAX_ENTRY = 2**38  # Of a matrix.

# The arguments of a warp.
MATRIX = slice(1, 7)
SIZE = slice(7, 9)
TAPS: dict[Interpolation, int] = {"nearest": 1, "bilinear": 2, "bicubic": 4}

Operations: TypeAlias = NDArray[np.float64]  # (images, operations, OPERATION_WIDTH)


class Kind(IntEnum):
    """A factor of 1 changes nothing, and one of 0 gives what is named."""

    NOTHING = 0
    BRIGHTNESS = 1
    """A factor: black."""
    CONTRAST = 2
    """A factor: the image's mean grey."""
    SATURATION = 3
    """A factor: each pixel's grey."""
    HUE = 4
    """Sixths of the colour circle, from 0 to 6."""
    SHARPNESS = 5
    """A factor: the image, smoothed."""
    POSTERIZE = 6
    """The bits to keep."""
    SOLARIZE = 7
    """The least level to invert."""
    AUTOCONTRAST = 8
    EQUALIZE = 9
    BLUR = 10
    """Sigma, and the radius across and down."""
    WARP = 11
    """A 2 × 3 matrix from (x, y, 1) in the result to (x, y) in the image, where the first pixel's centre is at
    (0.5, 0.5); the result's height and width; the RGB round the image; and the `TAPS` along each axis."""
    ERASE = 12
    """Top, left, height and width; and RGB."""
    NOISE = 13
    """Top, left, height and width; and a seed of 32 bits."""


class Painter(Protocol):
    """One serves many threads at once. All arrays are C-contiguous."""

    def paint(self, images: Sequence[Pixels], operations: Operations, out: Sequence[Pixels]) -> None:
        """`out[i]` may be `images[i]`. It may only be of another size if the first operation is a warp."""
        ...

    def move(
        self, masks: Sequence[NDArray[Any]], operations: Operations, out: Sequence[NDArray[Any]], fill: np.generic
    ) -> None:
        """As `paint`, but only the warps, by nearest and with `fill`, which has the masks' type."""
        ...

    def look_up(self, images: Sequence[Pixels], table: NDArray[Any], out: Sequence[NDArray[Any]]) -> None:
        """Replace levels by `table[level, channel]`. A table of one channel drops the other two."""
        ...


def operation(count: int, kind: ArrayLike, *arguments: ArrayLike) -> Operations:
    """One operation for each of `count` images. Its kind and each argument are one number, or one for each image."""
    made = np.zeros((count, 1, OPERATION_WIDTH))
    for place, values in enumerate((kind, *arguments)):
        made[:, 0, place] = values
    return made


def only_where(chosen: NDArray[np.bool_], operations: Operations) -> Operations:
    """The other images are left as they are."""
    return np.where(chosen[:, None, None], operations, 0.0)
