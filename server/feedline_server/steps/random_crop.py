from dataclasses import KW_ONLY

import numpy as np

from feedline_server.core.definition import Count, Fraction, definition
from feedline_server.steps.image_steps import GeometricStep
from feedline_server.steps.options import MAX_SIDE, Size
from feedline_server.steps.stages.geometry import Draw, Geometry, random_corners


@definition
class RandomCrop(GeometricStep, name="random_crop"):
    """Keep a window at a random place. Give either `size` or `fraction`. Beyond the image, the window is black.

    Attributes:
        fraction: The window's share of each side, rounded down.
        padding: How many pixels the window may reach beyond each edge.
    """

    random = True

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
