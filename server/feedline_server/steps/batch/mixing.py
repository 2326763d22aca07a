"""MixUp and CutMix, which mix each sample and its label with another of the batch."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import numpy as np
import pydantic

from feedline import BadDataError, FieldSpec
from feedline._protocol.schema import leaves
from feedline_server.core.definition import Fraction, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column, Field, Slice
from feedline_server.steps.batch.base import BatchStep
from feedline_server.steps.batch.blends import Blend, Patch, height_axis, hides_channels, partners_of
from feedline_server.steps.batch.class_vectors import ClassVectors, NumClasses
from feedline_server.steps.batch.draft import BatchDraft
from feedline_server.steps.batch.stages import BatchStage

_Alpha = Annotated[float, pydantic.Field(gt=0, le=1e6)]


@definition
class MixUp(BatchStep, name="mixup"):
    """Blend each image with the one before it, and their labels alike. Each batch has one draw.

    Attributes:
        alpha: The share that an image keeps is drawn from Beta(alpha, alpha).
        num_classes: By default as many as the labels have names.
        p: The chance that a batch is mixed. Its labels get a value for each class either way.
    """

    alpha: _Alpha = 1.0
    _: KW_ONLY
    num_classes: NumClasses | None = None
    p: Fraction = 1.0

    def add_to(self, draft: BatchDraft) -> None:
        _add(self.name, draft, self.num_classes, _Odds(self.p, 0.0, self.alpha, self.alpha))


@definition
class CutMix(BatchStep, name="cutmix"):
    """Give each image a rectangle of the one before it, and mix their labels by area. Each batch has one draw.

    Attributes:
        alpha: The share that an image keeps is drawn from Beta(alpha, alpha), before the rectangle is clipped.
        num_classes: By default as many as the labels have names.
        p: The chance that a batch is mixed. Its labels get a value for each class either way.
    """

    alpha: _Alpha = 1.0
    _: KW_ONLY
    num_classes: NumClasses | None = None
    p: Fraction = 1.0

    def add_to(self, draft: BatchDraft) -> None:
        _add(self.name, draft, self.num_classes, _Odds(self.p, 1.0, self.alpha, self.alpha))


@definition
class MixUpOrCutMix(BatchStep, name="mixup_or_cutmix"):
    """One of the two, chosen anew for each batch.

    Attributes:
        num_classes: By default as many as the labels have names.
        p: The chance that a batch is mixed at all.
        cutmix_p: The chance that it is then mixed by CutMix.
    """

    mixup_alpha: _Alpha = 1.0
    cutmix_alpha: _Alpha = 1.0
    _: KW_ONLY
    num_classes: NumClasses | None = None
    p: Fraction = 1.0
    cutmix_p: Fraction = 0.5

    def add_to(self, draft: BatchDraft) -> None:
        _add(self.name, draft, self.num_classes, _Odds(self.p, self.cutmix_p, self.mixup_alpha, self.cutmix_alpha))


@dataclass(frozen=True)
class _Odds:
    mixed: float
    cut: float
    mixup_alpha: float
    cutmix_alpha: float


def _add(step: str, draft: BatchDraft, num_classes: int | None, odds: _Odds) -> None:
    labels = ClassVectors(step, draft, num_classes)
    images = _images(step, draft, cuts=odds.cut > 0)
    mixer = _Mixer(step, list(images), labels, odds, draft.purpose(step))
    passed = frozenset(spec.name for spec in leaves(draft.features) if spec.name not in images)
    stage = BatchStage(step, mixer, images | {labels.name: labels.field}, passed, mixes_rows=True)
    draft.add(stage, draft.features, labels.structure)


def _images(step: str, draft: BatchDraft, *, cuts: bool) -> dict[str, Field]:
    """The features if they are one array, and otherwise those of them that are images."""
    fields = {spec.name: draft.schema[spec.name] for spec in leaves(draft.features)}
    if others := [name for name, field in fields.items() if field.kind not in ("data", "image")]:
        raise PipelineError(f'{step} cannot mix masks or boxes, and "{others[0]}" would no longer fit its image')
    images = {name: f for name, f in fields.items() if isinstance(draft.features, FieldSpec) or _is_image(f)}
    if not images:
        raise draft.misfit(
            f"{step}: none of the features is an image. To mix numbers, make them one array with `stack`"
        )
    for name, field in images.items():
        if not _can_be_mixed(field) or field.varies:
            raise draft.misfit(f'{step}: "{name}" is {field.spec(name)}, not uint8 or floats of one shape')
        if cuts and (len(field.shape) < 2 or 0 in field.shape):
            raise draft.misfit(f'{step}: "{name}" is {field.spec(name)}, and CutMix needs a height and a width')
    shapes = {name: tuple(filter(None, field.shape)) for name, field in images.items() if None not in field.shape}
    if cuts and (obstacle := _obstacle(step, shapes)):
        raise PipelineError(obstacle)
    return images


def _can_be_mixed(field: Field) -> bool:
    return field.dtype == np.uint8 or field.dtype.kind == "f"


def _is_image(field: Field) -> bool:
    """Steps that make floats do not say that those are still an image."""
    has_channels = len(field.shape) in (3, 4) and not {1, 3}.isdisjoint((field.shape[-1], field.shape[-3]))
    return field.kind == "image" or (has_channels and _can_be_mixed(field))


def _size(shape: tuple[int, ...]) -> tuple[int, int]:
    axis = height_axis(shape)
    return shape[axis], shape[axis + 1]


def _obstacle(step: str, shapes: dict[str, tuple[int, ...]]) -> str | None:
    """Why no rectangle can be cut from images of these shapes."""
    for name, shape in shapes.items():
        if hides_channels(shape):
            return f'{step}: the shape {list(shape)} of "{name}" does not show whether its channels come first or last'
    sizes = {name: _size(shape) for name, shape in shapes.items()}
    if len(set(sizes.values())) <= 1:
        return None
    listed = ", ".join(f'"{name}" is {height} × {width}' for name, (height, width) in sizes.items())
    return f"{step}: one rectangle cannot fit images of different sizes: {listed}"


@dataclass(frozen=True)
class _Mixer:
    step: str
    images: list[str]
    labels: ClassVectors
    odds: _Odds
    purpose: str

    def __call__(self, batch: Slice) -> dict[str, Column]:
        images, labels = {name: batch.fields[name] for name in self.images}, self.labels.of(batch)
        if (way := self._draw(batch)) is not None:
            partners = partners_of(len(batch), batch.fillers)
            images = {name: way.apply(values, partners) for name, values in images.items()}
            labels = Blend(way.kept).apply(labels, partners)
        return images | {self.labels.name: labels}

    def _draw(self, batch: Slice) -> Blend | Patch | None:
        keys, odds = batch.keys[:1], self.odds
        mixed, cut, y, x = keys.uniform(self.purpose, 4)[0].tolist()
        if mixed >= odds.mixed:
            return None
        kept = float(keys.beta(f"{self.purpose} share", odds.cutmix_alpha if cut < odds.cut else odds.mixup_alpha)[0])
        if cut >= odds.cut:
            return Blend(kept)
        shapes = {name: batch.fields[name].shape[1:] for name in self.images}
        if obstacle := _obstacle(self.step, shapes):
            raise BadDataError(obstacle)
        height, width = _size(shapes[self.images[0]])
        return Patch.around(int(y * height), int(x * width), kept, height, width)
