from dataclasses import KW_ONLY
from typing import Literal

import numpy as np

from feedline_server.core.definition import definition
from feedline_server.kernels.interface import Interpolation
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.image_steps import GeometricStep
from feedline_server.steps.options import Colour, Size
from feedline_server.steps.stages.geometry import Draw, Geometry


@definition
class Letterbox(GeometricStep, name="letterbox"):
    """Resize the image to fit within `size`, keeping its aspect ratio, and pad it to exactly that size.

    Attributes:
        align: Where the image lies. An odd pixel of padding goes to the bottom or the right.
        enlarge: Whether a smaller image is enlarged, or only padded.
    """

    size: Size
    _: KW_ONLY
    fill: Colour = 0
    align: Literal["center", "top_left"] = "center"
    enlarge: bool = True
    interpolation: Interpolation = "bilinear"

    def add_to(self, builder: PipelineBuilder) -> None:
        super().add_to(builder)
        if np.any(self.fill or 0):  # The kernels pad with black, so the fused stage ends here and colours that.
            builder.decode(border=self.fill)

    def apply(self, geometry: Geometry, draw: Draw) -> None:
        size = np.asarray(self.size)
        scale = (size / geometry.sizes).min(axis=1, keepdims=True)
        fitted = np.rint(geometry.sizes * (scale if self.enlarge else scale.clip(max=1))).astype(np.int64).clip(1)
        geometry.resize(fitted, self.interpolation)
        geometry.crop(-((size - fitted) // 2) if self.align == "center" else np.zeros_like(fitted), size)
