from dataclasses import KW_ONLY
from typing import Literal

from feedline_server.core.definition import Fraction, definition
from feedline_server.steps.image_steps import GeometricStep
from feedline_server.steps.stages.geometry import Draw, Geometry


@definition
class RandomFlip(GeometricStep, name="random_flip"):
    """Mirror the image with probability `p`."""

    random = True

    p: Fraction = 0.5
    _: KW_ONLY
    direction: Literal["horizontal", "vertical"] = "horizontal"

    def apply(self, geometry: Geometry, draw: Draw) -> None:
        geometry.flip(1 if self.direction == "horizontal" else 0, draw(1)[:, 0] < self.p)
