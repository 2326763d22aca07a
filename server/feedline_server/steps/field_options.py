"""What a pipeline says about single fields, under `fields:`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
import pydantic

from feedline._protocol.batch import blank_of, padded
from feedline._protocol.schema import BoxFormat
from feedline_server.core.columns import lengths_of
from feedline_server.core.definition import Count, Fraction, Whole, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Slice
from feedline_server.core.selection import Names

_FOR_BOXES = ("format", "normalized", "columns", "per_box", "min_size", "min_visible")


@definition
class FieldOptions:
    """What one entry under a pipeline's `fields` says about a field: how it is decoded, moved or padded.

    Attributes:
        kind: An `image` is decoded as by `decode_image`. A `mask` keeps its raw values, and is resized by nearest.
            `boxes` follow the sample's first image, and are clipped to it.
        fill: A mask's value where a step reaches beyond it.
        dtype: A mask's type. By default it is `uint8`, or `int32` if `fill` or the first masks need more.
        pad_to: Pad the field to this length, and not to the longest in its batch. A longer value makes a bad sample.
            For boxes, it also pads the `per_box` fields.
        format: How the boxes are stored. Steps and trainers get `xyxy` in pixels.
        normalized: Whether the boxes are stored as fractions of the image's width and height.
        columns: Four fields to put the boxes together from, in the order of `format`. They are not served
            themselves.
        per_box: The fields that have one value for each box, which is dropped with the box. It is required if any
            field could be one, and `[]` says that none is.
        min_size: A box is dropped once its width or its height is less than this many pixels.
        min_visible: A box is dropped once less than this share of its area is left in the image.
    """

    kind: Literal["image", "mask", "boxes"] | None = None
    _: KW_ONLY
    fill: Annotated[Whole, pydantic.Field(ge=-(2**31), lt=2**31)] = 0
    dtype: Literal["uint8", "uint16", "int32", "int64"] | None = None
    pad_to: Annotated[Count, pydantic.Field(ge=1)] | None = None
    format: BoxFormat = "xyxy"
    normalized: bool = False
    columns: Names | None = None
    per_box: Names | None = None
    min_size: Annotated[float, pydantic.Field(ge=0)] = 1
    min_visible: Fraction = 0

    def __post_init__(self) -> None:
        if self.kind != "mask" and (self.fill or self.dtype):
            raise ValueError("fill and dtype are for a field with `kind: mask`")
        for name in () if self.kind == "boxes" else _FOR_BOXES:
            if getattr(self, name) != getattr(FieldOptions, name):
                raise ValueError(f"{name} is for a field with `kind: boxes`")
        if self.columns is not None and (isinstance(self.columns, str) or len(set(self.columns)) != 4):
            raise ValueError(f"columns must name four fields, in the order of {self.format}")

    def padding(self, name: str, field: Field) -> tuple[Callable[[Slice], None], Field]:
        """Make the stage for `pad_to`, and the field as it is after that stage."""
        if field.is_picture or not field.shape or field.ragged or self.pad_to is None:
            raise PipelineError(f'fields: "{name}" has no length, so it cannot have a pad_to')
        stage = partial(_pad, name, self.pad_to, blank_of(field.dtype))
        return stage, replace(field, shape=(self.pad_to, *field.shape[1:]))


def _pad(name: str, length: int, blank: object, samples: Slice) -> None:
    if (column := samples.fields.get(name)) is not None:
        lengths = lengths_of(samples, name)
        for row in np.flatnonzero(lengths > length).tolist():
            cause = f'"{name}" has the length {lengths[row]}, more than its pad_to of {length}'
            samples.mark_bad(row, "too_large", cause)
        samples.fields[name], samples.lengths[name] = (
            padded(column[:, :length], length, blank),
            lengths.clip(max=length),
        )
