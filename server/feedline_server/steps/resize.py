from dataclasses import KW_ONLY
from typing import Annotated

from pydantic import PlainValidator

from feedline_server.core.definition import definition
from feedline_server.kernels.interface import Interpolation
from feedline_server.steps.image_steps import GeometricStep
from feedline_server.steps.options import Size, side
from feedline_server.steps.stages.geometry import Draw, Geometry


@definition
class Resize(GeometricStep, name="resize"):
    """Resize the image, with antialiasing. Give either `size` or `short_side`.

    Attributes:
        short_side: The length of the shorter side. The aspect ratio is kept, and the longer side is rounded down.
    """

    size: Size | None = None
    _: KW_ONLY
    short_side: Annotated[int, PlainValidator(side)] | None = None
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        if (self.size is None) == (self.short_side is None):
            raise ValueError("resize needs either size or short_side")

    def apply(self, geometry: Geometry, draw: Draw) -> None:
        if self.short_side is not None:
            geometry.resize(
                geometry.sizes * self.short_side // geometry.sizes.min(axis=1, keepdims=True), self.interpolation
            )
        elif self.size is not None:
            geometry.resize(self.size, self.interpolation)
