"""What a step is: a definition that becomes part of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from feedline_server.core.errors import PipelineError
from feedline_server.kernels.operations import PIXEL_VERSION, Operations
from feedline_server.kernels.painters import painter_for
from feedline_server.sources.base import Context
from feedline_server.steps.boxes import Boxes
from feedline_server.steps.conversion import convert
from feedline_server.steps.draft import Draft
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.geometry import Draw, Geometry, Pairs
from feedline_server.steps.named import NamedStep
from feedline_server.steps.paint import Paint, with_size


class Step(NamedStep, ABC):
    types: ClassVar[dict[str, type["Step"]]] = {}
    reshapes: ClassVar[bool] = False
    """Whether it may give any field any shape."""
    needs_rgb: ClassVar[bool] = False
    """Whether it hands the images to a kernel."""

    def __init_subclass__(cls, name: str | None = None, aliases: Sequence[str] = ()) -> None:
        super().__init_subclass__(name)
        Step.types.update(dict.fromkeys(aliases, cls))

    @abstractmethod
    def add_to(self, draft: Draft) -> None: ...


class GeometricStep(Step):
    """Acts on all of a sample's images and masks with one draw. It is a `Move`."""

    needs_rgb: ClassVar[bool] = True
    random: ClassVar[bool] = False

    def add_to(self, draft: Draft) -> None:
        draft.add_move(self, self.name, drawn=self.random)
        if self.random:
            draft.random_step = draft.random_step or self.name

    @abstractmethod
    def apply(self, geometry: Geometry, draw: Draw) -> None: ...

    @abstractmethod
    def evens_sizes(self) -> bool: ...


class VersionedStep(Step):
    """Computes pixels outside the image kernel, so that kernel's version does not vouch for them."""

    def recipe(self, context: Context) -> dict[str, Any]:
        return super().recipe(context) | {"pixel steps' version": PIXEL_VERSION}


class PixelStep(VersionedStep):
    """Acts on the decoded pixels of all of a sample's images with one draw. It is a `Stroke`."""

    needs_rgb: ClassVar[bool] = True
    warps: ClassVar[bool] = False

    def add_to(self, draft: Draft) -> None:
        if self.warps:
            draft.expect_move(self.name, drawn=self.draws())
        elif not _named(draft, "image"):
            draft.expect_pixels(self.name)
        images, masks = _named(draft, "image"), _named(draft, "mask")
        if not images:
            raise _no_image(self.name)
        draft.refuse_undeclared_masks(f"changed by {self.name}")

        last = draft.last_stage
        follows = isinstance(last, Paint) and not draft.moves and (last.images, list(last.masks)) == (images, masks)
        if not follows:
            draft.render()
        if isinstance(last, Paint) and follows and not self.resizes():
            paint = last
            draft.stages.pop()
        else:
            fills = {n: draft.schema[n].dtype.type(draft.options.get(n, FieldOptions()).fill) for n in masks}
            paint = Paint(painter_for(draft.kernel), [], images, fills, Boxes(), self.resizes())
        boxes = draft.boxes(drawn=self.draws()) if self.warps else paint.boxes
        draft.stages.append(replace(paint, strokes=[*paint.strokes, (self, draft.purpose(self.name))], boxes=boxes))

        for name in [*images, *masks] if self.resizes() else ():
            draft.restate(name, replace(draft.schema[name], shape=with_size(draft.schema[name].shape, (None, None))))
        if self.draws():
            draft.random_step = draft.random_step or self.name

    @abstractmethod
    def operations(self, sizes: Pairs, draw: Draw) -> Operations:
        """Equally many for each image, of these heights and widths."""

    def draws(self) -> bool:
        """Whether its result depends on its draws."""
        return True

    def resizes(self) -> bool:
        """Whether its first operation may be a warp to another size."""
        return False


def finished_images(draft: Draft, step: str) -> list[str]:
    """Render the images for the last time, for a step that converts them. Gives those converted already too."""
    if not (converted := draft.converted_images()) and not _named(draft, "image"):
        draft.expect_pixels(step)
    draft.render(final=not any(isinstance(later, Step) and later.reshapes for later in draft.following))
    if not (names := [*converted, *_named(draft, "image")]):
        raise _no_image(step)
    return names


def finish_grey(draft: Draft) -> None:
    """The kernels work on three channels, so a grey image keeps them until the last step that needs a kernel."""
    awaited = any(isinstance(later, Step) and later.needs_rgb for later in draft.following)
    if draft.grey and not awaited and _named(draft, "image"):
        convert(draft, finished_images(draft, "grayscale"), lambda levels: levels)


def _named(draft: Draft, kind: str) -> list[str]:
    return [name for name, field in draft.schema.items() if field.kind == kind]


def _no_image(step: str) -> PipelineError:
    return PipelineError(f"{step}: no field is an image. Begin with `decode_image`")
