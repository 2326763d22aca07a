from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.selection import Names
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.image_steps import VersionedStep, convert, finish_images
from feedline_server.steps.missing_values import refuse_missing


@definition
class Cast(VersionedStep, name="cast", aliases=["to_dtype"]):
    """Give the images, or other fields of numbers, another type.

    A cast to whole numbers cuts off fractions, and a value that does not fit becomes the nearest that does.

    Attributes:
        scale: Map the levels 0 to 255 to floats from 0 to 1, or back.
        fields: The names or patterns of the fields to cast. By default they are the images.
    """

    dtype: Literal["float16", "float32", "float64", "uint8", "int16", "int32", "int64"]
    scale: bool = False
    _: KW_ONLY
    fields: Names | None = None

    def __post_init__(self) -> None:
        if self.scale and self.dtype.startswith("int"):
            raise ValueError(f"scale is between uint8 and floats, not for {self.dtype}")

    def add_to(self, builder: PipelineBuilder) -> None:
        names = None if self.fields is None else builder.match(self.fields, self.name)
        if names is None:
            builder.find_image()
        if any(builder.schema[name].kind == "image" for name in names or builder.schema):
            finishes = self.dtype != "uint8"  # A cast that changes nothing leaves the images to the steps after it.
        else:
            finishes = names is None
        images = finish_images(builder, self.name) if finishes else builder.converted_images()
        names = [n for n in names or images if self.dtype != "uint8" or builder.schema[n].kind != "image"]
        for name in names:
            field = builder.schema[name]
            if field.kind == "mask":
                raise PipelineError(f'{self.name}: "{name}" is a mask. Give it a `dtype` under `fields` instead')
            if field.kind == "boxes" or field.is_text:
                raise PipelineError(f'{self.name}: "{name}" is not an image or a plain field of numbers')
            if self.scale and field.dtype.kind != "f" and field.dtype != np.uint8 and name not in images:
                raise PipelineError(f'{self.name}: scale is between uint8 and floats, and "{name}" is {field.dtype}')
        if not self.dtype.startswith("float"):
            refuse_missing(builder, names, self.name, keeps_nan=False)
        convert(builder, names, partial(cast, dtype=np.dtype(self.dtype), scale=self.scale))


def cast(values: NDArray[Any], dtype: np.dtype[Any], scale: bool) -> NDArray[Any]:
    from_floats = values.dtype.kind == "f"
    if dtype.kind == "f":
        if scale and not from_floats:
            exact = np.promote_types(dtype, np.float32)
            values = values.astype(exact) * exact.type(1 / 255)
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    limits = np.iinfo(dtype)
    if from_floats:
        # Each level takes an equal share of the range from 0 to 1, so that levels come back as they were.
        values = np.nan_to_num(values.astype(np.float64) * (255.999 if scale else 1))
        return values.clip(limits.min, min(limits.max, np.nextafter(2.0**63, 0))).astype(dtype)
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype)
    own = np.iinfo(values.dtype)
    return values.clip(max(limits.min, own.min), min(limits.max, own.max)).astype(dtype)
