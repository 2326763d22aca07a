from typing import Literal

from feedline_server.core.definition import Fraction, definition
from feedline_server.kernels.operations import Kind, Operations, only_where, operation
from feedline_server.steps.base import PixelStep
from feedline_server.steps.draft import Draft
from feedline_server.steps.geometry import Draw, Pairs


@definition
class Grayscale(PixelStep, name="grayscale", aliases=["greyscale"]):
    """Make the image grey, in one channel or in three equal ones."""

    num_output_channels: Literal[1, 3] = 1

    def add_to(self, draft: Draft) -> None:
        draft.grey = self.num_output_channels == 1
        super().add_to(draft)

    def draws(self) -> bool:
        return False

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        return operation(len(sizes), Kind.SATURATION, 0)


@definition
class RandomGrayscale(PixelStep, name="random_grayscale", aliases=["random_greyscale"]):
    """Make the image grey with probability `p`. It keeps its three channels."""

    p: Fraction = 0.1

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        return only_where(draw(1)[:, 0] < self.p, operation(len(sizes), Kind.SATURATION, 0))
