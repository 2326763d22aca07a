"""What a pipeline says about single fields, under `fields:`."""

from dataclasses import KW_ONLY
from typing import Annotated, Literal

import pydantic

from feedline._protocol.schema import BoxFormat
from feedline_server.core.definition import Count, Fraction, Number, definition
from feedline_server.core.selection import Names

_FOR_BOXES = ("format", "normalized", "columns", "per_box", "min_size", "min_visible")
_Fill = Annotated[Number, pydantic.Field(ge=-(2**31), lt=2**31)]


@definition
class FieldOptions:
    """What one entry under a pipeline's `fields` says about a field: how it is decoded, moved or padded.

    Attributes:
        kind: An `image` is decoded as by `decode_image`. A `mask` keeps its raw values, and is resized by nearest.
            `boxes` follow the sample's first image, and are clipped to it.
        fill: The number that the field is padded with, or a mask's value where a step reaches beyond it. By default
            it is 0, but for tokens the tokenizer's padding token, and for their labels -100. In a filler row, a field
            with the fill -100 holds nothing else.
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
    fill: _Fill | None = None
    dtype: Literal["uint8", "uint16", "int32", "int64"] | None = None
    pad_to: Annotated[Count, pydantic.Field(ge=1)] | None = None
    format: BoxFormat = "xyxy"
    normalized: bool = False
    columns: Names | None = None
    per_box: Names | None = None
    min_size: Annotated[float, pydantic.Field(ge=0)] = 1
    min_visible: Fraction = 0

    def __post_init__(self) -> None:
        if self.kind != "mask" and self.dtype:
            raise ValueError("dtype is for a field with `kind: mask`")
        if self.kind == "image" and self.fill:
            raise ValueError("fill is for masks and for fields that are padded. Steps that pad an image have their own")
        if self.kind == "mask" and isinstance(self.fill, float):
            raise ValueError(f"a mask's fill is a whole number, not {self.fill}")
        for name in () if self.kind == "boxes" else _FOR_BOXES:
            if getattr(self, name) != getattr(FieldOptions, name):
                raise ValueError(f"{name} is for a field with `kind: boxes`")
        if self.columns is not None and (isinstance(self.columns, str) or len(set(self.columns)) != 4):
            raise ValueError(f"columns must name four fields, in the order of {self.format}")
