"""MixUp and CutMix. Their results are new arrays, since other streams may share a batch's memory."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from types import EllipsisType
from typing import Annotated

import numpy as np
import pydantic

from feedline import BadDataError, FieldSpec
from feedline._protocol.schema import leaves
from feedline_server.core.definition import Fraction, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column, Field, Ids, Slice
from feedline_server.steps.batch.base import BatchBuilder, BatchStage, BatchStep
from feedline_server.steps.batch.one_hot import ClassVectors, NumClasses

_Alpha = Annotated[float, pydantic.Field(gt=0, le=1e6)]
_CHUNK = 1 << 18  # So many elements are blended at a time, so that they stay in the processor's cache.
_USUAL_CHANNELS = 4


@definition
class _MixingStep(BatchStep):
    """A step that mixes each row of a batch with another.

    Attributes:
        num_classes: The number of classes. It is needed if the labels have no class names.
        p: The chance that a batch is mixed. Labels become a `float32` for each class in every batch.
    """

    _: KW_ONLY
    num_classes: NumClasses | None = None
    p: Fraction = 1.0

    def _add_mixer(self, builder: BatchBuilder, cutmix_p: float, mixup_alpha: float, cutmix_alpha: float) -> None:
        labels = ClassVectors(self.name, builder, self.num_classes)
        images = _images(self.name, builder, cuts=cutmix_p > 0)
        mixer = _Mixer(self, list(images), labels, builder.purpose(self.name), cutmix_p, mixup_alpha, cutmix_alpha)
        passed = frozenset(spec.name for spec in leaves(builder.features) if spec.name not in images)
        stage = BatchStage(self.name, mixer, images | {labels.name: labels.field}, passed, mixes_rows=True)
        builder.add(stage, builder.features, labels.structure)


@definition
class MixUp(_MixingStep, name="mixup"):
    """Blend each image, and its label, with the one before it in the batch.

    The features must be `uint8` or floats, without masks or boxes. A single array, such as a stack, is mixed whatever
    it holds.

    Attributes:
        alpha: The share that an image keeps is drawn from Beta(alpha, alpha), once for each batch.
    """

    alpha: _Alpha = 1.0

    def add_to(self, builder: BatchBuilder) -> None:
        self._add_mixer(builder, cutmix_p=0, mixup_alpha=self.alpha, cutmix_alpha=self.alpha)


@definition
class CutMix(_MixingStep, name="cutmix"):
    """Give each image a rectangle of the one before it in the batch, and mix their labels by area.

    Attributes:
        alpha: The share that an image keeps is drawn from Beta(alpha, alpha), once for each batch. The rectangle is
            then clipped to the image.
    """

    alpha: _Alpha = 1.0

    def add_to(self, builder: BatchBuilder) -> None:
        self._add_mixer(builder, cutmix_p=1, mixup_alpha=self.alpha, cutmix_alpha=self.alpha)


@definition
class MixUpOrCutMix(_MixingStep, name="mixup_or_cutmix"):
    """Apply either `mixup` or `cutmix`, chosen at random for each batch.

    Attributes:
        mixup_alpha, cutmix_alpha: The `alpha` of each step.
        cutmix_p: The chance that a mixed batch gets `cutmix`.
    """

    mixup_alpha: _Alpha = 1.0
    cutmix_alpha: _Alpha = 1.0
    _: KW_ONLY
    cutmix_p: Fraction = 0.5

    def add_to(self, builder: BatchBuilder) -> None:
        self._add_mixer(builder, self.cutmix_p, self.mixup_alpha, self.cutmix_alpha)


def _images(step: str, builder: BatchBuilder, *, cuts: bool) -> dict[str, Field]:
    """Find the features to mix: a single array whatever it holds, or else those that are images."""
    fields = {spec.name: builder.schema[spec.name] for spec in leaves(builder.features)}
    if others := [name for name, field in fields.items() if field.kind not in ("data", "image")]:
        raise PipelineError(f'{step} cannot mix masks or boxes, and "{others[0]}" would no longer fit its image')
    images = {name: f for name, f in fields.items() if isinstance(builder.features, FieldSpec) or _is_image(f)}
    if not images:
        raise builder.misfit(
            f"{step}: none of the features is an image. To mix numbers, make them one array with `stack`"
        )
    for name, field in images.items():
        if not _can_be_mixed(field) or field.varies:
            raise builder.misfit(f'{step}: "{name}" is {field.spec(name)}, not uint8 or floats of one shape')
        if cuts and (len(field.shape) < 2 or 0 in field.shape):
            raise builder.misfit(f'{step}: "{name}" is {field.spec(name)}, and CutMix needs a height and a width')
    shapes = {name: tuple(filter(None, field.shape)) for name, field in images.items() if None not in field.shape}
    if cuts and (obstacle := _obstacle(step, shapes)):
        raise PipelineError(obstacle)
    return images


def _can_be_mixed(field: Field) -> bool:
    return field.dtype == np.uint8 or field.dtype.kind == "f"


def _is_image(field: Field) -> bool:
    """Whether a field is an image. One that has become floats is no longer marked as such, so its shape counts too."""
    has_channels = len(field.shape) in (3, 4) and not {1, 3}.isdisjoint((field.shape[-1], field.shape[-3]))
    return field.kind == "image" or (has_channels and _can_be_mixed(field))


def _size(shape: tuple[int, ...]) -> tuple[int, int]:
    axis = height_axis(shape)
    return shape[axis], shape[axis + 1]


def _obstacle(step: str, shapes: dict[str, tuple[int, ...]]) -> str | None:
    """Say why no rectangle can be cut from images of these shapes, if that is so."""
    for name, shape in shapes.items():
        if hides_channels(shape):
            return f'{step}: the shape {list(shape)} of "{name}" does not show whether its channels come first or last'
    sizes = {name: _size(shape) for name, shape in shapes.items()}
    if len(set(sizes.values())) <= 1:
        return None
    listed = ", ".join(f'"{name}" is {height} × {width}' for name, (height, width) in sizes.items())
    return f"{step}: one rectangle cannot fit images of different sizes: {listed}"


def partners_of(rows: int, fillers: Sequence[int]) -> Ids:
    """Pair each valid row with the valid row before it, and the first with the last. A filler is paired with itself."""
    partners = np.arange(rows)
    valid = np.delete(partners, np.array(fillers, np.int64))
    partners[valid] = np.roll(valid, 1)
    return partners


@dataclass(frozen=True)
class Blend:
    """MixUp: each row keeps the share `kept`, and takes the rest from its partner."""

    kept: float

    def apply(self, values: Column, partners: Ids) -> Column:
        result = np.empty(values.shape, values.dtype)
        size, whole = max(_CHUNK // max(values[0].size, 1), 1), values.dtype == np.uint8
        # Bytes are blended in 256ths, which fit 16 bits. Half floats have no quick arithmetic of their own.
        work = np.dtype(np.uint16) if whole else np.promote_types(values.dtype, np.float32)
        kept, taken = (round(self.kept * 256), 256 - round(self.kept * 256)) if whole else (self.kept, 1 - self.kept)
        scratch = np.empty((2, min(size, len(values)), *values.shape[1:]), work)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(values), size):
                rows = slice(start, start + size)
                own, other = scratch[:, : len(partners[rows])]
                own[...], other[...] = values[rows], values[partners[rows]]
                own *= kept
                other *= taken
                own += other
                if whole:
                    own += 128
                    own >>= 8
                result[rows] = own
        alone = partners == np.arange(len(partners))
        result[alone] = values[alone]  # Rounding would change floats a little.
        return result


@dataclass(frozen=True)
class Patch:
    """CutMix: each row takes one rectangle from its partner."""

    rows: slice
    columns: slice
    kept: float
    """The share of the image that lies outside the rectangle."""

    @classmethod
    def around(cls, y: int, x: int, kept: float, height: int, width: int) -> "Patch":
        """Make the rectangle round a point that leaves the share `kept` of the image, and clip it at the edges."""
        reach = math.sqrt(1 - kept) / 2
        down, across = int(reach * height), int(reach * width)
        top, bottom, left, right = max(y - down, 0), min(y + down, height), max(x - across, 0), min(x + across, width)
        return cls(slice(top, bottom), slice(left, right), 1 - (bottom - top) * (right - left) / (height * width))

    def apply(self, values: Column, partners: Ids) -> Column:
        channels = [slice(None)] * (-2 - height_axis(values.shape[1:]))
        window: tuple[EllipsisType | slice, ...] = (..., self.rows, self.columns, *channels)
        result = values.copy()
        result[window] = values[window][partners]
        return result


def height_axis(shape: Sequence[int]) -> int:
    """Find the height's axis. Channels come last if the last axis is short, or shorter than the third last."""
    return -3 if len(shape) > 2 and (shape[-1] <= _USUAL_CHANNELS or shape[-1] < shape[-3]) else -2


def hides_channels(shape: Sequence[int]) -> bool:
    """Whether the axis that is taken for the channels could as well be the height or the width."""
    channels = min(shape[-1], shape[-3]) if len(shape) > 2 else 0
    return channels > _USUAL_CHANNELS and shape[-3:].count(channels) > 1


@dataclass(frozen=True)
class _Mixer:
    step: _MixingStep
    images: list[str]
    labels: ClassVectors
    purpose: str
    cutmix_p: float
    mixup_alpha: float
    cutmix_alpha: float

    def __call__(self, batch: Slice) -> dict[str, Column]:
        images, labels = {name: batch.fields[name] for name in self.images}, self.labels.of(batch)
        if (mixing := self._draw(batch)) is not None:
            partners = partners_of(len(batch), batch.fillers)
            images = {name: mixing.apply(values, partners) for name, values in images.items()}
            labels = Blend(mixing.kept).apply(labels, partners)
        return images | {self.labels.name: labels}

    def _draw(self, batch: Slice) -> Blend | Patch | None:
        keys = batch.keys[:1]
        mixed, cut, y, x = keys.uniform(self.purpose, 4)[0].tolist()
        if mixed >= self.step.p:
            return None
        is_cut = cut < self.cutmix_p
        kept = float(keys.beta(f"{self.purpose} share", self.cutmix_alpha if is_cut else self.mixup_alpha)[0])
        if not is_cut:
            return Blend(kept)
        shapes = {name: batch.fields[name].shape[1:] for name in self.images}
        if obstacle := _obstacle(self.step.name, shapes):
            raise BadDataError(obstacle)
        height, width = _size(shapes[self.images[0]])
        return Patch.around(int(y * height), int(x * width), kept, height, width)
