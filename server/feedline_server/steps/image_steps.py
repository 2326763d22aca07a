"""The base classes of the steps that change images, and how images are converted to other types."""

from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from feedline_server.core.allowance import reserve
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column, Slice
from feedline_server.kernels.loading import painter_for
from feedline_server.kernels.operations import PIXEL_VERSION, Operations
from feedline_server.sources.context import Context
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.stages.boxes import BoxMover
from feedline_server.steps.stages.geometry import Draw, Geometry, Pairs
from feedline_server.steps.stages.pixels import LevelTableStage, PixelStage, with_size

Change: TypeAlias = Callable[[Column], Column]
"""Maps values to an array of the same shape. Each result depends only on the value and its channel."""
_WIDEST_BYTES = 8  # A change may compute in float64.


class GeometricStep(Step):
    """A crop, resize or flip, which is fused with decoding. One draw moves all images, masks and boxes of a sample."""

    needs_rgb = True
    random: ClassVar[bool] = False
    """Whether the step draws at random."""
    goes_by_bucket: ClassVar[bool] = False
    """Whether the step gives the images of each batch the size of that batch's bucket."""

    def add_to(self, builder: PipelineBuilder) -> None:
        _prepare_to_move(builder, self.name, drawn=self.random)
        builder.images.pending.append((self, builder.draws.purpose(self.name)))
        if self.random:
            builder.draws.add_step(self.name)

    @abstractmethod
    def apply(self, geometry: Geometry, draw: Draw) -> None:
        """Tell `geometry` how to crop, resize or flip each image."""

    def evens_sizes(self) -> bool:
        """Whether all images have one size after the step. They do if the step has been given the option `size`."""
        return getattr(self, "size", None) is not None


class VersionedStep(Step):
    """A step that computes pixels outside the image kernel, so that its recipe needs a version of its own."""

    def recipe(self, context: Context) -> dict[str, Any]:
        return super().recipe(context) | {"pixel steps' version": PIXEL_VERSION}


class PixelStep(VersionedStep):
    """A change to decoded pixels. One draw changes all images of a sample, and a run of such steps is one stage."""

    needs_rgb = True
    warps: ClassVar[bool] = False
    """Whether the step may move pixels, and so masks and boxes."""

    def add_to(self, builder: PipelineBuilder) -> None:
        if self.warps:
            _prepare_to_move(builder, self.name, drawn=self.draws())
        elif not builder.fields_of_kind("image"):
            require_pixels(builder, self.name)
        images, masks = builder.fields_of_kind("image"), builder.fields_of_kind("mask")
        if not images:
            raise no_image(self.name)
        builder.refuse_undeclared_masks(f"changed by {self.name}")

        last = None if builder.images.pending else builder.last_stage
        continues = isinstance(last, PixelStage) and (last.images, list(last.masks)) == (images, masks)
        if not continues:
            builder.decode()
        if isinstance(last, PixelStage) and continues and not self.resizes():
            stage = last
            builder.stages.pop()
        else:
            fills = {name: builder.schema[name].dtype.type(builder.options_of(name).fill or 0) for name in masks}
            stage = PixelStage(painter_for(builder.kernel), [], images, fills, BoxMover(), self.resizes())
        boxes = builder.box_mover(drawn=self.draws()) if self.warps else stage.boxes
        transforms = [*stage.transforms, (self, builder.draws.purpose(self.name))]
        builder.stages.append(replace(stage, transforms=transforms, boxes=boxes))

        for name in [*images, *masks] if self.resizes() else ():
            field = builder.schema[name]
            builder.replace_picture(name, replace(field, shape=with_size(field.shape, (None, None))))
        if self.draws():
            builder.draws.add_step(self.name)

    @abstractmethod
    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        """Give the operations for images of these heights and widths, equally many for each image."""

    def draws(self) -> bool:
        """Whether the step's result depends on its draws."""
        return True

    def resizes(self) -> bool:
        """Whether the step's first operation may be a warp to another size."""
        return False


def _prepare_to_move(builder: PipelineBuilder, step: str, *, drawn: bool) -> None:
    require_pixels(builder, step)
    builder.unmoved = builder.unmoved.after_move(step, builder.schema, builder.box_fields, drawn=drawn)


def require_pixels(
    builder: PipelineBuilder, step: str, advice: str = "Put the steps that crop, resize, flip or recolour first"
) -> None:
    if (name := builder.images.no_longer_pixels) is not None:
        raise PipelineError(f'{step}: a step before it has made "{name}" something other than uint8 pixels. {advice}')
    builder.find_image()


def no_image(step: str) -> PipelineError:
    return PipelineError(f"{step}: no field is an image. Begin with `decode_image`")


def finish_images(builder: PipelineBuilder, step: str) -> list[str]:
    """Decode the images for the last time, before a step converts them. List them, with those converted already."""
    if not (converted := builder.converted_images()) and not builder.fields_of_kind("image"):
        require_pixels(builder, step)
    builder.decode(final=not any(isinstance(later, Step) and later.reshapes for later in builder.following))
    if not (names := [*converted, *builder.fields_of_kind("image")]):
        raise no_image(step)
    return names


def finish_grey(builder: PipelineBuilder) -> None:
    """Reduce grey images to one channel, unless a later step needs three."""
    awaited = any(isinstance(later, Step) and later.needs_rgb for later in builder.following)
    if builder.images.grey and not awaited and builder.fields_of_kind("image"):
        convert(builder, finish_images(builder, "grayscale"), lambda levels: levels)


def convert(builder: PipelineBuilder, names: Collection[str], change: Change) -> None:
    """Add the stages that apply `change` to some fields. Images must be decoded, and count as data afterwards."""
    last = builder.last_stage
    tables = dict(last.tables) if isinstance(last, LevelTableStage) else {}
    stages = []
    for name in names:
        field = builder.schema[name]
        if field.kind == "image":
            tables[name] = np.arange(256, dtype=np.uint8)[:, None].repeat(1 if builder.images.grey else 3, axis=1)
        if name in tables:
            tables[name] = table = change(tables[name])
            shape = (*field.shape[:-1], table.shape[1])
            builder.replace_picture(name, replace(field, dtype=table.dtype, shape=shape, kind="data"))
        else:
            dtype = change(np.zeros((0, *(size or 1 for size in field.shape)), field.dtype)).dtype
            builder.schema[name] = replace(field, dtype=dtype, classes=field.classes if dtype.kind in "iu" else None)
            builder.computed.add(name)
            stages.append(partial(_change_values, name, change))
    if isinstance(last, LevelTableStage):
        builder.stages.pop()
    builder.stages += [LevelTableStage(painter_for(builder.kernel), tables), *stages] if tables else stages


def _change_values(name: str, change: Change, samples: Slice) -> None:
    column: Column | None = samples.fields.get(name)
    with np.errstate(all="ignore"):  # Bad rows hold anything.
        if column is not None and column.dtype == object:
            changed = samples.fields[name] = np.empty(len(samples), object)
            for row in np.flatnonzero(samples.good()).tolist():
                reserve(column[row].size * _WIDEST_BYTES)
                changed[row] = change(column[row])
        elif column is not None:
            reserve(column.size * _WIDEST_BYTES)
            samples.fields[name] = change(column)
