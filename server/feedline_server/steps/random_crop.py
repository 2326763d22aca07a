from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from feedline_server.core.definition import Count, Fraction, definition
from feedline_server.steps.base import GeometricStep
from feedline_server.steps.geometry import MAX_SIDE, Draw, Geometry, Size, random_corners


@definition
class RandomCrop(GeometricStep, name="random_crop"):
    """Keep a window of `size`, or of a `fraction` of each side rounded down, at a random place.

    The window may reach `padding` pixels beyond each edge. There, and round a smaller image, it is black.
    """

    random: ClassVar[bool] = True

    size: Size | None = None
    _: KW_ONLY
    fraction: Fraction | None = None
    padding: Count = 0

    def __post_init__(self) -> None:
        if (self.size is None) == (self.fraction is None) or self.fraction == 0:
            raise ValueError("random_crop needs either size, or a fraction above 0")
        if self.padding > MAX_SIDE:
            raise ValueError(f"padding must be at most {MAX_SIDE}")

    def apply(self, geometry: Geometry, draw: Draw) -> None:
        if self.fraction is None:
            sizes = np.asarray(self.size)
        else:  # In floating point 100 × 0.29 falls just short of 29.
            sizes = np.maximum((geometry.sizes * self.fraction + 1e-7).astype(np.int64), 1)
        room = geometry.sizes + 2 * self.padding - sizes
        geometry.crop(random_corners(room, draw(2)) - self.padding, sizes)

    def evens_sizes(self) -> bool:
        return self.size is not None
