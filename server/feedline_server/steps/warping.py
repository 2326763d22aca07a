"""The base class of the steps that turn, shear or shift images."""

from dataclasses import KW_ONLY
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_server.core.definition import Fraction, definition
from feedline_server.kernels.interface import Interpolation
from feedline_server.kernels.operations import MAX_ENTRY, TAPS, Kind, Operations, operation
from feedline_server.steps.image_steps import PixelStep
from feedline_server.steps.options import Colour
from feedline_server.steps.stages.geometry import Pairs

_Numbers: TypeAlias = NDArray[np.float64] | float  # There is one for each image, or one for all.


@definition
class WarpStep(PixelStep):
    """A step that may move pixels, and with them the masks and the boxes."""

    warps = True

    _: KW_ONLY
    interpolation: Interpolation = "nearest"
    fill: Colour = 0
    p: Fraction = 1.0

    def warp(
        self,
        sizes: Pairs,
        centre: ArrayLike,
        target: ArrayLike,
        *,
        clockwise: _Numbers,
        scale: _Numbers = 1.0,
        slant_x: _Numbers = 0.0,
        slant_y: _Numbers = 0.0,
    ) -> Operations:
        """Make the operations that shear along x and then y, turn and scale about `centre`, and move that to `target`.

        `sizes` are those of the results. Points are (x, y), turns are in degrees, and a slant is the tangent of a
        shear's angle. Products are spelt out, since a matrix product may round a row differently depending on the other
        rows.
        """
        cos, sin = np.cos(np.radians(clockwise)) / scale, np.sin(np.radians(clockwise)) / scale
        # The matrix leads back from the result to the image.
        yx, yy = slant_y * cos - sin, slant_y * sin + cos
        xx, xy = cos + slant_x * yx, sin + slant_x * yy
        (from_x, from_y), (to_x, to_y) = (np.broadcast_to(place, sizes.shape).T for place in (centre, target))
        matrix = xx, xy, from_x - xx * to_x - xy * to_y, yx, yy, from_y - yx * to_x - yy * to_y
        style = *np.broadcast_to(self.fill or 0, 3), TAPS[self.interpolation]
        return operation(len(sizes), Kind.WARP, *matrix, *sizes.T, *style).clip(-MAX_ENTRY, MAX_ENTRY)


def centres_of(sizes: Pairs) -> NDArray[np.float64]:
    return sizes[:, ::-1] / 2
