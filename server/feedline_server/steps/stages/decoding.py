"""The stage that decodes pictures and applies the geometric steps, in one call of the image kernel for each field."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline import BadDataError
from feedline_server.core.allowance import reserve
from feedline_server.core.columns import value_at
from feedline_server.core.errors import BadSampleError
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Column, SeekIndexes, Slice
from feedline_server.kernels.interface import (
    FLIP,
    KEPT,
    MAX_PIXELS,
    RESIZED,
    EncodedImages,
    Failures,
    Kernel,
    reductions,
    take,
)
from feedline_server.steps.stages.boxes import BoxMover
from feedline_server.steps.stages.geometry import GeometricTransform, Geometry
from feedline_server.steps.stages.pictures import ImageDecoder, MaskDecoder, PictureDecoder

_Passes = NDArray[np.int64]
_MAX_RESIZED_SIDE = 1 << 24
_MASKS_PROBED = 8


class _Prepared(NamedTuple):
    """The good rows of one picture in a slice, with their opened inputs and their passes."""

    rows: list[int]
    inputs: EncodedImages
    passes: _Passes


def sizes_differ(name: str, first: str, size: Sequence[int], second: str, other_size: Sequence[int]) -> BadDataError:
    """Make the error for two samples whose values of a field cannot form a batch."""
    one, other = (" × ".join(map(str, sizes)) for sizes in (size, other_size))
    return BadDataError(
        f'the values of "{name}" differ in size, so they cannot form a batch: {first!r} comes to {one} and '
        f"{second!r} to {other}. Add a step that evens them, such as "
        "`resize: {size: 224}`, `center_crop: {size: 224}` or `random_resized_crop: {size: 224}`"
    )


class DecodeStage:
    """Decodes pictures, and crops, resizes and flips them in the same pass.

    Each picture's passes come from its own size and the sample's draws, so pictures of equal size move alike.

    Args:
        transforms: The geometric steps, each with the purpose that keys its draws.
        uniform: Whether all results must be of one size. Otherwise they may come out as a column of arrays.
        boxes: Moves the boxes with the first picture.
        border: The colour of the padding that the last crop adds round an image, if it is not black.
        bucketed: Whether sizes differ between buckets. Only a slice that has a bucket can then be `uniform`.
    """

    def __init__(
        self,
        pictures: Sequence[PictureDecoder],
        transforms: Sequence[tuple[GeometricTransform, str]],
        uniform: bool,
        boxes: BoxMover | None = None,
        border: int | Sequence[int] | None = None,
        *,
        bucketed: bool = False,
    ) -> None:
        self.pictures = sorted(pictures, key=lambda picture: picture.kind == "mask")
        self.names = [picture.name for picture in self.pictures]
        self._transforms, self._boxes, self._border = transforms, boxes or BoxMover(), border
        self._uniform, self._uniform_in_bucket = uniform and not bucketed, uniform and bucketed
        self._before_buckets = list(takewhile(lambda each: not each[0].goes_by_bucket, transforms))
        self.moves_into_buckets = len(self._before_buckets) < len(transforms)
        sizing = transforms[len(self._before_buckets) :] if self.moves_into_buckets else transforms
        for picture in pictures:
            if (picture.stored_size and not self.moves_into_buckets) or any(each.evens_sizes() for each, _ in sizing):
                any_size, any_key = np.array([picture.stored_size or (1, 1)]), RandomKeys(0, 0, np.zeros(1, np.int64))
                picture.size = _final_sizes(_moved(any_size.clip(1), any_key, transforms).passes())[0]

    def needs(self, wanted: set[str]) -> set[str]:
        wanted = self._boxes.needs(wanted, self.names[0])
        return wanted if wanted.isdisjoint(self.names) else wanted | {self.names[0]}  # Masks need the photo's size.

    @property
    def deferrable(self) -> set[str]:
        """The images that may come as `DeferredPixels`."""
        return {each.name for each in self.pictures if isinstance(each, ImageDecoder) and each.kernel.reads_deferred}

    def learn_from(self, probes: Iterable[Slice]) -> None:
        """Take the sizes and dtypes that the steps leave open from some samples, so that misfits show at start-up."""
        open_sizes = self._uniform and any(picture.size is None for picture in self.pictures)
        if not open_sizes:
            probes = islice(probes, _MASKS_PROBED if self.pictures[-1].kind == "mask" else 0)
        for samples in probes:
            for picture, (rows, inputs, passes) in self._prepare(samples).items():
                if rows and picture.size is None and self._uniform:
                    picture.size, picture.witness = _final_sizes(passes)[0], samples.locate(samples.ids[rows])[0]
                _common_size(picture, samples, rows, passes)
                if rows and isinstance(picture, MaskDecoder):
                    with contextlib.suppress(BadSampleError):
                        picture.learn_dtype(inputs[0])

    def worth_scaling(self, probes: Iterable[Slice]) -> list[str]:
        """List the images that could be decoded at a reduced size in most of these samples, but are not."""
        votes: Counter[str] = Counter()
        for samples in probes:
            for picture, (rows, inputs, passes) in self._prepare(samples).items():
                if rows and isinstance(picture, ImageDecoder) and not picture.scaled:
                    votes[picture.name] += 1 if inputs[0].plain_jpeg and reductions(passes)[0] > 1 else -1
        return list(+votes)

    @property
    def keeps_own_sizes(self) -> bool:
        return not self._uniform and any(picture.size is None for picture in self.pictures)

    def mean_bytes(self, probes: Iterable[Slice]) -> int:
        """Estimate the size of one sample's results, from the headers of these samples."""
        totals = [
            sum(
                math.prod(picture.shape(size)) * picture.dtype.itemsize
                for picture, (_, _, passes) in self._prepare(samples).items()
                for size in _final_sizes(passes)
            )
            for samples in probes
        ]
        return sum(totals) // max(len(totals) - totals.count(0), 1)

    def sizes_before_buckets(self, samples: Slice) -> tuple[list[int], NDArray[np.int64]]:
        """Give the good rows, and the size with which each one's first picture comes to `aspect_buckets`."""
        rows, inputs = self._open(self.pictures[0], samples)
        return rows, _moved(inputs.sizes, samples.keys[np.array(rows, np.int64)], self._before_buckets).sizes

    def __call__(self, samples: Slice) -> None:
        for picture, (rows, inputs, passes) in self._prepare(samples).items():
            out = self._allocate(picture, samples, rows, passes)
            if rows:
                self._mark(samples, picture, rows, picture.render(inputs, passes, take(out, rows)))
            if self._border is not None and picture.kind == "image":
                for row, numbers in zip(rows, passes[:, -1], strict=True):
                    _colour_border(out[row], numbers, self._border)
            if self._boxes and picture is self.pictures[0]:
                self._boxes.follow(samples, rows, inputs.sizes, passes)

    def _allocate(self, picture: PictureDecoder, samples: Slice, rows: list[int], passes: _Passes) -> Column:
        samples.lengths.pop(picture.name, None)
        if self._uniform or picture.size or (self._uniform_in_bucket and samples.bucket and rows):
            size = _common_size(picture, samples, rows, passes)
            return samples.allocate(picture.name, picture.shape(size), picture.dtype, picture.empty)
        shapes = [*map(picture.shape, _final_sizes(passes))]
        reserve(sum(map(math.prod, shapes)) * picture.dtype.itemsize)
        column = samples.fields[picture.name] = np.empty(len(samples), object)
        for row, shape in zip(rows, shapes, strict=True):
            column[row] = np.empty(shape, picture.dtype)
        return column

    def _prepare(self, samples: Slice) -> dict[PictureDecoder, _Prepared]:
        """Open and plan each picture that the slice has."""
        prepared: dict[PictureDecoder, _Prepared] = {}
        for picture in self.pictures:
            if picture.name not in samples.fields:
                continue
            rows, inputs = self._open(picture, samples)
            keys = samples.keys[np.array(rows, np.int64)]
            passes = _moved(inputs.sizes, keys, self._transforms, samples.bucket).passes()
            failures = _too_large(inputs, passes)
            if picture.kind == "mask" and self.pictures[0].kind == "image" and self.pictures[0] in prepared:
                failures |= _unlike_photos(rows, inputs, prepared[self.pictures[0]])
            if failures:
                rows, passes = self._mark(samples, picture, rows, failures), np.delete(passes, list(failures), axis=0)
            prepared[picture] = _Prepared(rows, inputs.without(failures), passes)
        return prepared

    def _open(self, picture: PictureDecoder, samples: Slice) -> tuple[list[int], EncodedImages]:
        name, rows = picture.name, np.flatnonzero(samples.good()).tolist()
        indexes = samples.seek_indexes.pop(name, None)
        if (pixels := samples.deferred.pop(name, None)) is not None:
            return rows, EncodedImages.of_deferred(pixels, rows)
        if name in samples.lengths:
            values = [value_at(samples, name, row) for row in rows]
        else:
            values = [*take(samples.fields[name], rows)]
        inputs, failures = picture.open(values, indexes and take(indexes.found, rows))
        rows = self._mark(samples, picture, rows, failures)
        if indexes is not None and isinstance(picture, ImageDecoder):
            _complete(indexes, rows, inputs, picture.kernel)
        return rows, inputs

    def _mark(self, samples: Slice, picture: PictureDecoder, rows: list[int], failures: Failures) -> list[int]:
        """Mark the `rows` that have failed, which are given by their index in that list, and give the others."""
        which = f'"{picture.name}": ' if len(self.pictures) > 1 else ""
        for index, error in failures.items():
            samples.mark_bad(rows[index], error.reason, which + error.cause)
        return [row for index, row in enumerate(rows) if index not in failures] if failures else rows


def _moved(
    sizes: NDArray[np.int64],
    keys: RandomKeys,
    transforms: Sequence[tuple[GeometricTransform, str]],
    bucket: tuple[int, int] | None = None,
) -> Geometry:
    geometry = Geometry(sizes, bucket)
    for transform, purpose in transforms:
        transform.apply(geometry, partial(keys.uniform, purpose))
    return geometry


def _complete(indexes: SeekIndexes, rows: list[int], inputs: EncodedImages, kernel: Kernel) -> None:
    """Make the seek indexes that are wanted. That walks each file to its end, which decoding then need not do."""
    if indexes.keep is not None:
        unknown = [index for index, found in enumerate(inputs.seek_indexes) if found is None]
        for index, made in zip(unknown, kernel.index(inputs.take(unknown)), strict=True):
            inputs.seek_indexes[index] = indexes.found[rows[index]] = made
        indexes.keep(indexes.found)


def _too_large(inputs: EncodedImages, passes: _Passes) -> Failures:
    if int(passes.max(initial=0)) ** 2 <= MAX_PIXELS:
        return {}
    too_large = (passes[:, :, RESIZED] > _MAX_RESIZED_SIDE).any(axis=(1, 2))
    too_large |= (passes[:, :, KEPT][:, :, 2:].prod(axis=2) > MAX_PIXELS).any(axis=1)
    cause = "the steps would enlarge its {} × {} pixels beyond the limit"
    return {i: BadSampleError("too_large", cause.format(*inputs.sizes[i])) for i in np.flatnonzero(too_large).tolist()}


def _unlike_photos(rows: list[int], masks: EncodedImages, photos: _Prepared) -> Failures:
    """Find the masks whose size is not their photo's. Each of their `rows` has a good photo."""
    sizes, wanted = masks.sizes, photos.inputs.sizes[np.searchsorted(photos.rows, rows)]
    cause, unlike = "the mask is {} × {}, and its photo {} × {}", np.flatnonzero((sizes != wanted).any(axis=1))
    return {i: BadSampleError("corrupt", cause.format(*sizes[i], *wanted[i])) for i in unlike.tolist()}


def _common_size(picture: PictureDecoder, samples: Slice, rows: list[int], passes: _Passes) -> tuple[int, int]:
    size = picture.size or (_final_sizes(passes[:1])[0] if rows else (0, 0))
    if (differs := passes[:, -1, KEPT][:, 2:] != size).any():
        index = int(differs.any(axis=1).argmax())
        first, second = samples.locate(samples.ids[[rows[0], rows[index]]])
        raise sizes_differ(picture.name, picture.witness or first, size, second, _final_sizes(passes)[index])
    return size


def _colour_border(pixels: Column, numbers: NDArray[np.int64], colour: int | Sequence[int]) -> None:
    """Colour the padding of an image or a clip. `numbers` is its last pass, which pads but cuts nothing off."""
    (corner, size), resized = numbers[KEPT].reshape(2, 2), numbers[RESIZED]
    start = np.where(numbers[FLIP], size + corner - resized, -corner)
    (top, left), (bottom, right) = start.tolist(), (start + resized).tolist()
    line = np.full((size[1], 3), colour, np.uint8)  # Whole lines are copied far more quickly than single pixels.
    pixels[..., :top, :, :] = pixels[..., bottom:, :, :] = line
    pixels[..., :left, :], pixels[..., right:, :] = line[:left], line[right:]


def _final_sizes(passes: _Passes) -> list[tuple[int, int]]:
    return [(height, width) for _, _, height, width in passes[:, -1, KEPT].tolist()]
