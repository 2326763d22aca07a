"""Defines the operations on decoded pixels, and the *painter*, which is the object that applies them.

A painter draws no random numbers. It is given a fixed number of operations for each image, and applies them in order.
An operation is a row of numbers: its `Kind`, that kind's arguments, and zeros. All painters give the same bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_server.kernels.budget import MemoryBudget
from feedline_server.kernels.interface import Interpolation, Pixels

PIXEL_VERSION = 1
"""This is part of the output fingerprint. Raise it whenever a step on pixels may give another result."""

OPERATION_WIDTH = 13
MAX_FACTOR = 256
MAX_BLUR_RADIUS = 127
MAX_ENTRY = 2**38  # This limits the entries of a warp's matrix.

# These locate and name the arguments of a warp.
MATRIX = slice(1, 7)
SIZE = slice(7, 9)
TAPS: dict[Interpolation, int] = {"nearest": 1, "bilinear": 2, "bicubic": 4}

Operations: TypeAlias = NDArray[np.float64]  # (images, operations, OPERATION_WIDTH)


class Kind(IntEnum):
    """The kinds of operation. The docstring of each lists its arguments. A factor of 1 changes nothing."""

    NOTHING = 0
    BRIGHTNESS = 1
    """A factor. At 0, the image is black."""
    CONTRAST = 2
    """A factor. At 0, the image has its mean grey all over."""
    SATURATION = 3
    """A factor. At 0, each pixel is grey."""
    HUE = 4
    """The shift in sixths of the colour circle, from 0 to 6."""
    SHARPNESS = 5
    """A factor. At 0, the image is smoothed."""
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


class Painter(ABC):
    """Applies operations to pixels. One painter serves many threads at once, and all arrays are C-contiguous."""

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self.budget = budget or MemoryBudget()

    @abstractmethod
    def paint(self, images: Sequence[Pixels], operations: Operations, out: Sequence[Pixels]) -> None:
        """Writes each changed image to `out[i]`, which may be `images[i]`. Only a first warp may change the size."""

    @abstractmethod
    def move(
        self, masks: Sequence[NDArray[Any]], operations: Operations, out: Sequence[NDArray[Any]], fill: np.generic
    ) -> None:
        """Applies only the warps to masks, by nearest. `fill` has the masks' type, and fills what lies outside them."""

    @abstractmethod
    def look_up(self, images: Sequence[Pixels], table: NDArray[Any], out: Sequence[NDArray[Any]]) -> None:
        """Replaces levels by `table[level, channel]`. A table of one channel drops the other two."""


def operation(count: int, kind: ArrayLike, *arguments: ArrayLike) -> Operations:
    """Builds one operation for each of `count` images. The kind and each argument are one number, or one per image."""
    made = np.zeros((count, 1, OPERATION_WIDTH))
    for place, values in enumerate((kind, *arguments)):
        made[:, 0, place] = values
    return made


def only_where(chosen: NDArray[np.bool_], operations: Operations) -> Operations:
    """Turns the operations of the images that are not `chosen` into `Kind.NOTHING`."""
    return np.where(chosen[:, None, None], operations, 0.0)
