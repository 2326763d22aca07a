import math
from typing import Annotated

import pydantic

from feedline_server.core.definition import Fraction, definition
from feedline_server.kernels.operations import Kind, Operations, only_where, operation
from feedline_server.steps.image_steps import PixelStep
from feedline_server.steps.stages.geometry import Draw, Pairs


@definition
class RandomSolarize(PixelStep, name="random_solarize"):
    """Invert the image's bright levels with probability `p`.

    Attributes:
        threshold: The lowest level that is inverted, from 0 to 255.
    """

    threshold: Annotated[float, pydantic.Field(ge=0, le=255)]
    p: Fraction = 0.5

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        return only_where(draw(1)[:, 0] < self.p, operation(len(sizes), Kind.SOLARIZE, math.ceil(self.threshold)))
