from dataclasses import KW_ONLY
from typing import Literal

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.kernels import Interpolation
from feedline_server.steps.base import GeometricStep
from feedline_server.steps.draft import Draft
from feedline_server.steps.geometry import Draw, Geometry, Size
from feedline_server.steps.ranges import Colour


@definition
class Letterbox(GeometricStep, name="letterbox"):
    """Resize to fit within `size`, keeping the aspect ratio, and pad to exactly that size.

    Attributes:
        fill: The padding's grey level, or its [red, green, blue]. A mask is padded with its own `fill`.
        align: Where the image lies. An odd pixel of padding goes to the bottom or the right.
        enlarge: Whether an image that fits as it is gets enlarged, or only padded.
    """

    size: Size
    _: KW_ONLY
    fill: Colour = 0
    align: Literal["center", "top_left"] = "center"
    enlarge: bool = True
    interpolation: Interpolation = "bilinear"

    def add_to(self, draft: Draft) -> None:
        super().add_to(draft)
        if np.any(self.fill or 0):  # The kernels pad with black, so the fused stage ends here and colours that.
            draft.render(border=self.fill)

    def apply(self, geometry: Geometry, draw: Draw) -> None:
        size = np.asarray(self.size)
        scale = (size / geometry.sizes).min(axis=1, keepdims=True)
        fitted = np.rint(geometry.sizes * (scale if self.enlarge else scale.clip(max=1))).astype(np.int64).clip(1)
        geometry.resize(fitted, self.interpolation)
        geometry.crop(-((size - fitted) // 2) if self.align == "center" else np.zeros_like(fitted), size)

    def evens_sizes(self) -> bool:
        return True
