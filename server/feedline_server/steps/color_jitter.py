from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import PlainValidator

from feedline_server.core.definition import Fraction, definition
from feedline_server.kernels.operations import MAX_FACTOR, Kind, Operations, only_where, operation
from feedline_server.steps.image_steps import PixelStep
from feedline_server.steps.options import Span, span, within
from feedline_server.steps.stages.geometry import Draw, Pairs

_Factors = Annotated[Span, PlainValidator(partial(span, least=0, greatest=MAX_FACTOR, around=1))]
_Turns = Annotated[Span, PlainValidator(partial(span, least=-0.5, greatest=0.5, around=0))]


@definition
class ColorJitter(PixelStep, name="color_jitter", aliases=["colour_jitter"]):
    """Change the image's brightness, contrast, saturation and hue by random amounts, in a random order.

    Attributes:
        brightness, contrast, saturation: The least and the greatest factor, or one number for as far to either side
            of 1.
        hue: The least and the greatest shift as a share of the colour circle, up to 0.5 either way, or one number
            for as far to either side.
    """

    brightness: _Factors | None = None
    contrast: _Factors | None = None
    saturation: _Factors | None = None
    hue: _Turns | None = None
    _: KW_ONLY
    p: Fraction = 1.0

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        draws, count = draw(9), len(sizes)
        spans = self.brightness, self.contrast, self.saturation, self.hue
        changes = []
        for place, kind in enumerate((Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.HUE)):
            neutral = 0 if kind == Kind.HUE else 1
            amounts = within(spans[place] or (neutral, neutral), draws[:, place])
            change = operation(count, kind, amounts % 1 * 6 if kind == Kind.HUE else amounts.clip(max=MAX_FACTOR))
            changes.append(only_where(amounts != neutral, change))
        order = draws[:, 4:8].argsort(axis=1, kind="stable")
        return only_where(draws[:, 8] < self.p, np.take_along_axis(np.hstack(changes), order[:, :, None], axis=1))
