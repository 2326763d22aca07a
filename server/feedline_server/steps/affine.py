"""The matrices of rotations, shears and shifts. Pure arithmetic: no pixels here.

Products are spelt out, since a matrix product may round a row differently among more or fewer others.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_server.kernels import Interpolation
from feedline_server.kernels.operations import MATRIX, MAX_ENTRY, TAPS, Kind, Operations, operation
from feedline_server.steps.boxes import Matrices
from feedline_server.steps.geometry import Pairs
from feedline_server.steps.ranges import Colour

_Numbers: TypeAlias = NDArray[np.float64] | float  # One for each image, or one for all.


def warp(
    sizes: Pairs,
    interpolation: Interpolation,
    fill: Colour,
    *,
    centre: ArrayLike,
    target: ArrayLike,
    clockwise: _Numbers = 0.0,
    scale: _Numbers = 1.0,
    slant_x: _Numbers = 0.0,
    slant_y: _Numbers = 0.0,
) -> Operations:
    """Shear along x and then along y, turn by so many degrees and scale, all about `centre`; and put that at `target`
    in a result of `sizes`. Places are (x, y), and a slant is the tangent of a shear's angle."""
    cos, sin = np.cos(np.radians(clockwise)) / scale, np.sin(np.radians(clockwise)) / scale
    # The way back, from the result to the image.
    yx, yy = slant_y * cos - sin, slant_y * sin + cos
    xx, xy = cos + slant_x * yx, sin + slant_x * yy
    (from_x, from_y), (to_x, to_y) = (np.broadcast_to(place, sizes.shape).T for place in (centre, target))
    matrix = xx, xy, from_x - xx * to_x - xy * to_y, yx, yy, from_y - yx * to_x - yy * to_y
    style = *np.broadcast_to(fill or 0, 3), TAPS[interpolation]
    return operation(len(sizes), Kind.WARP, *matrix, *sizes.T, *style).clip(-MAX_ENTRY, MAX_ENTRY)


def middles(sizes: Pairs) -> NDArray[np.float64]:
    return sizes[:, ::-1] / 2


def forwards(operations: NDArray[np.float64]) -> Matrices:
    """Where one operation for each image takes its points. Any but a warp leaves them in place."""
    xx, xy, x, yx, yy, y = np.where(operations[:, :1] == Kind.WARP, operations[:, MATRIX], [1, 0, 0, 0, 1, 0]).T
    inverse: Matrices = np.array([[yy, -xy, xy * y - yy * x], [-yx, xx, yx * x - xx * y]]) / (xx * yy - xy * yx)
    return np.moveaxis(inverse, 2, 0)
