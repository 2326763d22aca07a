from typing import Literal

from feedline_server.core.definition import Fraction, definition
from feedline_server.kernels.operations import Kind, Operations, only_where, operation
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.image_steps import PixelStep
from feedline_server.steps.stages.geometry import Draw, Pairs


@definition
class Grayscale(PixelStep, name="grayscale", aliases=["greyscale"]):
    """Make the image grey.

    Attributes:
        num_output_channels: One channel, or three equal ones. With 1, the image still has three up to the last step
            that crops, moves, recolours or erases.
    """

    num_output_channels: Literal[1, 3] = 1

    def add_to(self, builder: PipelineBuilder) -> None:
        builder.images.grey = self.num_output_channels == 1
        super().add_to(builder)

    def draws(self) -> bool:
        return False

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        return operation(len(sizes), Kind.SATURATION, 0)


@definition
class RandomGrayscale(PixelStep, name="random_grayscale", aliases=["random_greyscale"]):
    """Make the image grey with probability `p`, keeping its three channels."""

    p: Fraction = 0.1

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        return only_where(draw(1)[:, 0] < self.p, operation(len(sizes), Kind.SATURATION, 0))
