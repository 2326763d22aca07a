from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import PlainValidator

from feedline_server.core.definition import definition
from feedline_server.kernels.operations import Operations, only_where
from feedline_server.steps.options import Degrees, Point, Span, numbers, span, within
from feedline_server.steps.stages.geometry import Draw, Pairs
from feedline_server.steps.warping import WarpStep, centres_of

_MOST_SHEAR = 89


def _shear(value: object) -> tuple[float, ...]:
    along = (value[:2], value[2:]) if isinstance(value, list | tuple) and len(value) == 4 else (value, 0)
    return tuple(end for ends in along for end in span(ends, -_MOST_SHEAR, _MOST_SHEAR, around=0))


_Shares = Annotated[
    Sequence[float], PlainValidator(partial(numbers, counts=[2], form="[across, down]", least=0, greatest=1))
]


@definition
class RandomAffine(WarpStep, name="random_affine"):
    """Shear, turn, scale and shift the image at random within its frame, together with its masks and boxes.

    Attributes:
        degrees: The least and the greatest angle, or one number for as far to either side. As in torchvision, it is
            clockwise, unlike that of `random_rotation`.
        translate: The greatest shift `[across, down]`, as shares of the width and the height.
        scale: The least and the greatest factor.
        shear: Degrees along x, in the form of `degrees`; or four numbers, the least and the greatest along x and
            along y.
        center: The point `[x, y]` to turn about, from the top left corner. By default it is the middle.
    """

    degrees: Degrees
    translate: _Shares | None = None
    scale: Annotated[Span, PlainValidator(partial(span, least=0.001, greatest=1000))] | None = None
    shear: Annotated[Span, PlainValidator(_shear)] | None = None
    _: KW_ONLY
    center: Point | None = None

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        draws, centre = draw(7), self.center or centres_of(sizes)
        shifts = np.rint(within((-1, 1), draws[:, 1:3]) * (self.translate or (0, 0)) * sizes[:, ::-1])
        shear_x, shear_y = np.radians(self.shear or (0, 0, 0, 0)).reshape(2, 2)
        warped = self.warp(
            sizes,
            centre,
            shifts + centre,
            clockwise=within(self.degrees, draws[:, 0]),
            scale=within(self.scale or (1, 1), draws[:, 3]),
            slant_x=np.tan(within(shear_x, draws[:, 4])),
            slant_y=np.tan(within(shear_y, draws[:, 5])),
        )
        return only_where(draws[:, 6] < self.p, warped)
