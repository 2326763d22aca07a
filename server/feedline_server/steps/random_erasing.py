import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import PlainValidator

from feedline_server.core.definition import Fraction, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Slice
from feedline_server.kernels.operations import Kind, Operations, only_where, operation
from feedline_server.kernels.reference_painter import erase
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.image_steps import PixelStep, finish_images
from feedline_server.steps.options import Span, numbers, span, within
from feedline_server.steps.stages.geometry import Draw, Pairs, random_corners
from feedline_server.steps.stages.pixels import sizes_of

_ATTEMPTS = 10


def _value(value: object) -> object:
    form = 'a number, [red, green, blue] or "random"'
    return value if isinstance(value, str) and value == "random" else numbers(value, [1, 3], form, -65504, 65504)


@definition
class RandomErasing(PixelStep, name="random_erasing"):
    """Overwrite a random rectangle of the image with probability `p`.

    Masks and boxes stay as they are. The step may come before or after `normalize`.

    Attributes:
        scale: The least and the greatest share of the image's area.
        ratio: The least and the greatest height over width.
        value: A number or `[red, green, blue]`, in the image's units at this step. `random` gives noise, which is
            even over all levels for `uint8` and standard normal for floats.
    """

    p: Fraction = 0.5
    _: KW_ONLY
    scale: Annotated[Span, PlainValidator(partial(span, least=0, greatest=1))] = (0.02, 0.33)
    ratio: Annotated[Span, PlainValidator(partial(span, least=0.001, greatest=1000))] = (0.3, 3.3)
    value: Annotated[Span | Literal["random"], PlainValidator(_value)] = 0

    def add_to(self, builder: PipelineBuilder) -> None:
        if builder.converted_images():
            names = finish_images(builder, self.name)
            for name in names:
                self._check_value(builder.schema[name].dtype, builder.schema[name].shape[-1])
            builder.stages.append(partial(self._erase_converted, names, builder.draws.purpose(self.name)))
            builder.draws.add_step(self.name)
        else:
            self._check_value(np.dtype(np.uint8), 1 if builder.images.grey else 3)
            super().add_to(builder)

    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        draws = draw(2 * _ATTEMPTS + 4)
        area = sizes.prod(axis=1, keepdims=True) * within(self.scale, draws[:, :_ATTEMPTS])
        ratio = np.exp(within([math.log(end) for end in np.ravel(self.ratio)], draws[:, _ATTEMPTS:-4]))
        attempts = np.rint(np.sqrt(np.stack([area * ratio, area / ratio], axis=2))).astype(np.int64)
        fits = (attempts < sizes[:, None]).all(axis=2)

        sides = attempts[np.arange(len(sizes)), fits.argmax(axis=1)]
        window = *random_corners(sizes - sides, draws[:, -4:-2]).T, *sides.T
        if self.value == "random":
            erasing = operation(len(sizes), Kind.NOISE, *window, np.floor(draws[:, -2] * 2**32))
        else:
            erasing = operation(len(sizes), Kind.ERASE, *window, *np.broadcast_to(self.value, 3))
        return only_where(fits.any(axis=1) & (draws[:, -1] < self.p), erasing)

    def _check_value(self, dtype: np.dtype[np.generic], channels: int | None) -> None:
        values = [] if self.value == "random" else np.ravel(self.value).tolist()
        if channels == 1 and len(set(values)) > 1:
            raise PipelineError(f"{self.name}: the image has one channel, so value must be one number")
        if dtype.kind != "f" and any(value not in range(256) for value in values):
            raise PipelineError(
                f"{self.name}: the image is {dtype} here, so value must be in whole levels from 0 to 255. "
                "For a value in other units, put the step after `normalize`"
            )

    def _erase_converted(self, names: Sequence[str], purpose: str, samples: Slice) -> None:
        for name in samples.fields.keys() & names:
            column = samples.fields[name]
            erasing = self.operations(sizes_of(samples, name), partial(samples.keys.uniform, purpose))[:, 0]
            for row in np.flatnonzero(samples.good() & (erasing[:, 0] != Kind.NOTHING)).tolist():
                if column.dtype == object:
                    column[row] = column[row].copy()  # A cache lends its own memory.
                erase(column[row], *erasing[row].tolist())
