from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.definition import definition
from feedline_server.kernels.operations import Operations, only_where
from feedline_server.steps.options import Degrees, Point, within
from feedline_server.steps.stages.geometry import Draw, Pairs
from feedline_server.steps.warping import WarpStep, centres_of


@definition
class RandomRotation(WarpStep, name="random_rotation"):
    """Turn the image by a random angle, together with its masks and boxes.

    Attributes:
        degrees: The least and the greatest angle, anticlockwise, or one number for as far to either side.
        expand: Enlarge the result to hold the whole image. Sizes then vary, so a crop or a resize must follow.
        center: The point `[x, y]` to turn about, from the top left corner. By default it is the middle.
    """

    degrees: Degrees
    _: KW_ONLY
    expand: bool = False
    center: Point | None = None

    def __post_init__(self) -> None:
        if self.expand and self.center is not None:
            raise ValueError("with expand the result holds the whole image whatever the center, so leave that out")

    def draws(self) -> bool:
        return self.p < 1 or bool(np.ptp(self.degrees))

    def resizes(self) -> bool:
        return self.expand

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        turns, chances = draw(2).T
        degrees, centre = within(self.degrees, turns), self.center or centres_of(sizes)
        after = _expanded(sizes, degrees) if self.expand else sizes
        target = self.center or centres_of(after)
        return only_where(chances < self.p, self.warp(after, centre, target, clockwise=-degrees))


def _expanded(sizes: Pairs, degrees: NDArray[np.float64]) -> Pairs:
    """Size the turned images. A side changes by equally many pixels at both ends, unless a right angle swaps them."""
    angles = np.radians(degrees)[:, None]
    extents = sizes * np.abs(np.cos(angles)) + sizes[:, ::-1] * np.abs(np.sin(angles))
    grown = sizes + 2 * np.ceil((extents - sizes) / 2 - 1e-4)
    return np.asarray(np.where(degrees[:, None] % 90 == 0, np.rint(extents), grown), np.int64)
