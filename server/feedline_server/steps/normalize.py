from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.cast import cast
from feedline_server.steps.image_steps import VersionedStep, convert, finish_images
from feedline_server.steps.options import Span, numbers

_per_channel = partial(numbers, counts=[1, 3], form="one number or [red, green, blue]", greatest=1e6)


@definition
class Normalize(VersionedStep, name="normalize"):
    """Subtract `mean` from the image and divide by `std`.

    `uint8` is first scaled to `float32` from 0 to 1, and floats are taken as they are. Put it after the steps that
    crop, move or recolour.

    Attributes:
        mean, std: One number, or one for each channel.
    """

    mean: Annotated[Span, PlainValidator(partial(_per_channel, least=-1e6))]
    std: Annotated[Span, PlainValidator(partial(_per_channel, least=1e-6))]

    def add_to(self, builder: PipelineBuilder) -> None:
        names = finish_images(builder, self.name)
        fields = [builder.schema[name] for name in names]
        grey = any(builder.images.grey if field.kind == "image" else field.shape[-1] == 1 for field in fields)
        if grey and max(np.size(self.mean), np.size(self.std)) > 1:
            raise PipelineError(
                f"{self.name}: the image has one channel, so mean and std must be one number each. "
                "For three channels, use `grayscale: {num_output_channels: 3}`"
            )
        convert(builder, names, self._normalized)

    def _normalized(self, values: NDArray[Any]) -> NDArray[Any]:
        dtype = values.dtype if values.dtype.kind == "f" else np.dtype(np.float32)
        exact = cast(values, np.promote_types(dtype, np.float32), scale=True)
        return cast((exact - np.array(self.mean, exact.dtype)) / np.array(self.std, exact.dtype), dtype, scale=False)
