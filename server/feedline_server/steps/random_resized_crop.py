import math
from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.definition import definition
from feedline_server.kernels.interface import Interpolation
from feedline_server.steps.image_steps import GeometricStep
from feedline_server.steps.options import Size
from feedline_server.steps.stages.geometry import Draw, Geometry, Pairs, random_corners

_ATTEMPTS = 10


@definition
class RandomResizedCrop(GeometricStep, name="random_resized_crop"):
    """Keep a window of random area, shape and place, and resize it to `size`, as torchvision does.

    Attributes:
        scale: The least and the greatest share of the image's area.
        ratio: The least and the greatest width over height.
    """

    random = True

    size: Size
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        if not 0 < self.scale[0] <= self.scale[1] <= 1:
            raise ValueError(f"scale must be [least, greatest], above 0 and up to 1, not {list(self.scale)}")
        if not 0 < self.ratio[0] <= self.ratio[1]:
            raise ValueError(f"ratio must be [least, greatest], above 0, not {list(self.ratio)}")

    def apply(self, geometry: Geometry, draw: Draw) -> None:
        whole, draws = geometry.sizes, draw(2 * _ATTEMPTS + 2)
        heights, widths = whole[:, :1], whole[:, 1:]
        area = heights * widths * _between(self.scale, draws[:, :_ATTEMPTS])
        ratio = np.exp(_between([*map(math.log, self.ratio)], draws[:, _ATTEMPTS:-2]))
        attempts = np.rint(np.sqrt([area / ratio, area * ratio]))
        fits = (attempts[0] * attempts[1] > 0) & (attempts[0] <= heights) & (attempts[1] <= widths)

        images, first = np.arange(len(whole)), fits.argmax(axis=1)
        sizes = attempts[:, images, first].T.astype(np.int64)
        corners = random_corners(whole - sizes, draws[:, -2:])
        if len(none_fits := (~fits[images, first]).nonzero()[0]):
            sizes[none_fits] = self._largest_window(whole[none_fits])
            corners[none_fits] = (whole - sizes)[none_fits] // 2
        geometry.crop(corners, sizes)
        geometry.resize(self.size, self.interpolation)

    def _largest_window(self, whole: Pairs) -> Pairs:
        """Find the size of the largest window whose aspect ratio is allowed, for images that no attempt has fitted."""
        at_the_limit = np.stack([whole[:, 1] / self.ratio[0], whole[:, 0] * self.ratio[1]], axis=1)
        return np.clip(np.rint(at_the_limit), 1, whole).astype(np.int64)


def _between(bounds: Sequence[float], draws: NDArray[np.float64]) -> NDArray[np.float64]:
    return (bounds[1] - bounds[0]) * draws + bounds[0]
