"""Folds a run of crops, resizes and flips into the image kernel's passes. This is arithmetic on sizes alone."""

from collections.abc import Callable
from typing import ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_server.kernels.interface import (
    FLIP,
    INTERPOLATION,
    INTERPOLATIONS,
    KEPT,
    PASS_WIDTH,
    RESIZED,
    WINDOW,
    Interpolation,
)

Pairs: TypeAlias = NDArray[np.int64]  # Each image has a (height, width) or a (top, left).
Draw: TypeAlias = Callable[[int], NDArray[np.float64]]
"""Gives a step as many keyed draws from [0, 1) for each image as it asks for."""


class Geometry:
    """Collects the crops, resizes and flips of some images.

    A crop, a resize and a crop fold into one pass, in which the kernel computes only the pixels that are kept. Flips
    move to the very end, with later crops mirrored to match, so that they never cost a pass of their own.
    """

    def __init__(self, sizes: Pairs, bucket: tuple[int, int] | None = None) -> None:
        self.sizes, self.bucket = sizes, bucket
        self._flipped: NDArray[np.bool_] | None = None
        self._passes: list[NDArray[np.int64]] = []
        self._begin_pass()

    def crop(self, corners: Pairs, sizes: ArrayLike) -> None:
        """Keep a window of each image. What lies outside the image is black."""
        if self._flipped is not None:
            corners = np.where(self._flipped, self.sizes - corners - np.asarray(sizes), corners)
        if self._last_set == KEPT:
            self._begin_pass()
        part = WINDOW if self._last_set is None else KEPT
        self._passes[-1][:, part.start : part.start + 2] = corners
        self._set_sizes(part, sizes)

    def resize(self, sizes: ArrayLike, interpolation: Interpolation = "bilinear") -> None:
        if self._last_set in (RESIZED, KEPT):
            self._begin_pass()
        self._set_sizes(RESIZED, sizes)
        self._passes[-1][:, INTERPOLATION] = INTERPOLATIONS.index(interpolation)

    def flip(self, axis: int, which: NDArray[np.bool_]) -> None:
        if self._flipped is None:
            self._flipped = np.zeros(self.sizes.shape, np.bool_)
        self._flipped[:, axis] ^= which

    def passes(self) -> NDArray[np.int64]:
        passes = np.array(self._passes).swapaxes(0, 1).copy()
        if self._flipped is not None:
            passes[:, -1, FLIP] = self._flipped
        return passes

    def _begin_pass(self) -> None:
        self._passes.append(np.zeros((len(self.sizes), PASS_WIDTH), np.int64))
        self._set_sizes(WINDOW, self.sizes)
        self._last_set: slice | None = None

    def _set_sizes(self, part: slice, sizes: ArrayLike) -> None:
        """Give one part of the current pass its sizes, and make the parts after it change nothing."""
        self.sizes = np.empty(self.sizes.shape, np.int64)
        self.sizes[...] = sizes
        for each in (WINDOW, RESIZED, KEPT):
            if each.stop >= part.stop:
                self._passes[-1][:, each.stop - 2 : each.stop] = self.sizes
        self._last_set = part


class GeometricTransform(Protocol):
    """What the decoding stage needs of a `GeometricStep`."""

    goes_by_bucket: ClassVar[bool]

    def apply(self, geometry: Geometry, draw: Draw) -> None: ...

    def evens_sizes(self) -> bool: ...


def random_corners(room: Pairs, draws: NDArray[np.float64]) -> Pairs:
    """Draw corners evenly from 0 to `room` inclusive. The room is negative where a crop is larger than its image."""
    corners: Pairs = np.minimum(room, 0) + (draws * (np.abs(room) + 1)).astype(np.int64)
    return corners
