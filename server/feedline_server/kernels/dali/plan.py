"""From passes to the arguments of DALI's operators. Pure arithmetic: no DALI and no pixels here.

The graph decodes the part of the first window that lies inside the picture. For each pass it then cuts, with black
beyond the edges, and resizes just the part that is kept. A last cut adds the black around that.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_server.kernels.exif import MIRRORED_AXES
from feedline_server.kernels.interface import FLIP, INTERPOLATION, KEPT, RESIZED, WINDOW, Passes

_Pairs = NDArray[np.int64]  # For each image, a number for each axis.
FIRST_PIXEL = np.array([0, 0, 1, 1, 1, 1, 0, 0, 1, 1, 0, 0, 0], np.int32)  # A pass.
_SWAP_AXES = np.append(np.arange(INTERPOLATION) ^ 1, INTERPOLATION)
_NOWHERE = -(1 << 28)


@dataclass(frozen=True)
class Plan:
    cuts: NDArray[np.int32]
    """(images, passes + 2, 2, 2): the corner and size of what is decoded, of each pass's window, and of the result."""
    resizes: NDArray[np.float32]
    """(images, passes, 3, 2): the size to make, and where it starts and ends in the window. Backwards is mirrored."""
    interpolations: NDArray[np.int64]
    """(images, passes), as the passes have them."""
    transposed: NDArray[np.bool_]
    """Where rows and columns of the result are still to be swapped."""

    def __getitem__(self, images: slice) -> "Plan":
        return Plan(self.cuts[images], self.resizes[images], self.interpolations[images], self.transposed[images])

    def areas(self) -> NDArray[np.int64]:
        """For each image, the pixels of each cut."""
        return np.asarray(self.cuts[:, :, 1].prod(axis=2, dtype=np.int64))

    def buffer_bytes(self) -> NDArray[np.int64]:
        """For each image, what all operators' results take, and the half-resized picture in float32."""
        windows, sizes = self.cuts[:, 1:-1, 1].astype(np.int64), self.resizes[:, :, 0].astype(np.int64)
        halfway = (windows * sizes[:, :, ::-1]).max(axis=2)
        return np.asarray(3 * (self.areas().sum(axis=1) + (sizes.prod(axis=2) + 4 * halfway).sum(axis=1)))


def plan_of(sizes: _Pairs, orientations: NDArray[np.int64], passes: Passes, *, windowed: bool = True) -> Plan:
    """`sizes` and `passes` are upright. The plan is for the pictures as they are stored, so that EXIF is read in one
    place for all kernels."""
    sizes, stored, transposed = _as_stored(sizes, orientations, passes.astype(np.int64))
    corner, size = _halves(stored[:, 0, WINDOW])
    start, length, offset = _inside(corner, size, sizes) if windowed else (0 * sizes, sizes, -corner)
    cuts = [(start, length)]
    resizes: list[tuple[ArrayLike, ArrayLike, ArrayLike]] = []
    for numbers in stored.transpose(1, 0, 2):
        (corner, size), (kept_corner, kept_size) = _halves(numbers[:, WINDOW]), _halves(numbers[:, KEPT])
        resized, flipped = numbers[:, RESIZED], numbers[:, FLIP] == 1
        cuts.append((corner - offset if resizes else -offset, size))
        start, length, offset = _inside(kept_corner, kept_size, resized)
        near, far = start * size / resized, (start + length) * size / resized
        resizes.append((length, np.where(flipped, far, near), np.where(flipped, near, far)))
        offset = np.where(flipped & (offset != _NOWHERE), kept_size - offset - length, offset)
    cuts.append((-offset, kept_size))
    return Plan(
        np.moveaxis(np.array(cuts, np.int32), 2, 0),
        np.moveaxis(np.array(resizes, np.float32), 2, 0),
        stored[:, :, INTERPOLATION],
        transposed,
    )


def _inside(corner: _Pairs, size: _Pairs, whole: _Pairs) -> tuple[_Pairs, _Pairs, _Pairs]:
    """The start and length of a cut's part inside the picture, and its offset in the cut.

    DALI wants at least a pixel, so where there is none it gets the first one, at an offset that no later cut reaches.
    """
    start = corner.clip(0, whole)
    length = (corner + size).clip(0, whole) - start
    some = length > 0
    return np.where(some, start, 0), np.where(some, length, 1), np.where(some, start - corner, _NOWHERE)


def _as_stored(
    sizes: _Pairs, orientations: NDArray[np.int64], passes: NDArray[np.int64]
) -> tuple[_Pairs, NDArray[np.int64], NDArray[np.bool_]]:
    mirrored = MIRRORED_AXES[orientations]
    first = passes[:, 0]
    for part, whole in ((WINDOW, sizes), (KEPT, first[:, RESIZED])):
        corner, size = _halves(first[:, part])
        corner[:] = np.where(mirrored, whole - corner - size, corner)
    first[:, FLIP] ^= mirrored
    transposed = orientations >= 5
    passes[transposed] = passes[transposed][:, :, _SWAP_AXES]
    return np.where(transposed[:, None], sizes[:, ::-1], sizes), passes, transposed


def _halves(cuts: NDArray[np.int64]) -> tuple[_Pairs, _Pairs]:
    return cuts[:, :2], cuts[:, 2:]
