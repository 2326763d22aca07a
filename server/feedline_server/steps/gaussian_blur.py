from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import PlainValidator

from feedline_server.core.definition import Fraction, definition
from feedline_server.kernels.operations import MAX_BLUR_RADIUS, Kind, Operations, only_where, operation
from feedline_server.steps.image_steps import PixelStep
from feedline_server.steps.options import Span, numbers, span, within
from feedline_server.steps.stages.geometry import Draw, Pairs


def _kernel_size(value: object) -> tuple[int, int]:
    sides = numbers(value, [1, 2], "one odd number or [width, height]", 1, 2 * MAX_BLUR_RADIUS + 1)
    if any(side % 2 != 1 for side in sides):
        raise ValueError(f"expected odd numbers, not {value!r}")
    return int(sides[0]), int(sides[-1])


@definition
class GaussianBlur(PixelStep, name="gaussian_blur"):
    """Blur the image with a Gaussian of random width. Beyond its edges, the image is mirrored.

    Attributes:
        kernel_size: One odd number up to 255, or `[width, height]` as in torchvision.
        sigma: The least and the greatest standard deviation in pixels, or one fixed number.
    """

    kernel_size: Annotated[int | Sequence[int], PlainValidator(_kernel_size)]
    sigma: Annotated[Span, PlainValidator(partial(span, least=0.001, greatest=10_000))] = (0.1, 2.0)
    _: KW_ONLY
    p: Fraction = 1.0

    def draws(self) -> bool:
        return self.p < 1 or bool(np.ptp(self.sigma))

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        sigmas, chances = draw(2).T
        radii = np.array(self.kernel_size) // 2
        return only_where(chances < self.p, operation(len(sizes), Kind.BLUR, within(self.sigma, sigmas), *radii))
