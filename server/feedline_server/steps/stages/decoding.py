"""The stage that decodes pictures and applies the geometric steps, in one call of the image kernel for each field."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from feedline import BadDataError
from feedline_server.core.columns import value_at
from feedline_server.core.errors import BadSampleError
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Column, Slice
from feedline_server.kernels.interface import FLIP, KEPT, MAX_PIXELS, RESIZED, EncodedImage, reductions
from feedline_server.steps.stages.boxes import BoxMover
from feedline_server.steps.stages.geometry import GeometricTransform, Geometry
from feedline_server.steps.stages.pictures import ImageDecoder, MaskDecoder, PictureDecoder

_Passes = NDArray[np.int64]
_MAX_RESIZED_SIDE = 1 << 24
_MASKS_PROBED = 8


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
    """

    def __init__(
        self,
        pictures: Sequence[PictureDecoder],
        transforms: Sequence[tuple[GeometricTransform, str]],
        uniform: bool,
        boxes: BoxMover | None = None,
        border: int | Sequence[int] | None = None,
    ) -> None:
        self.pictures = sorted(pictures, key=lambda picture: picture.kind == "mask")
        self.names = [picture.name for picture in self.pictures]
        self._transforms, self._uniform, self._boxes, self._border = transforms, uniform, boxes or BoxMover(), border
        for picture in pictures:
            if picture.stored_size or any(transform.evens_sizes() for transform, _ in transforms):
                any_size, any_key = np.array([picture.stored_size or (1, 1)]), RandomKeys(0, 0, np.zeros(1, np.int64))
                picture.size = _final_sizes(self._plan(any_size.clip(1), any_key))[0]

    def needs(self, wanted: set[str]) -> set[str]:
        wanted = self._boxes.needs(wanted, self.names[0])
        return wanted if wanted.isdisjoint(self.names) else wanted | {self.names[0]}  # Masks need the photo's size.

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

    def __call__(self, samples: Slice) -> None:
        for picture, (rows, inputs, passes) in self._prepare(samples).items():
            out = self._allocate(picture, samples, rows, passes)
            for index, error in (picture.render(inputs, passes, [out[row] for row in rows]) if rows else {}).items():
                self._mark(samples, rows[index], picture, error)
            if self._border is not None and picture.kind == "image":
                for row, numbers in zip(rows, passes[:, -1], strict=True):
                    _colour_border(out[row], numbers, self._border)
            if self._boxes and picture is self.pictures[0]:
                self._boxes.follow(samples, rows, _sizes(inputs), passes)

    def _allocate(self, picture: PictureDecoder, samples: Slice, rows: list[int], passes: _Passes) -> Column:
        samples.lengths.pop(picture.name, None)
        if self._uniform or picture.size:
            size = _common_size(picture, samples, rows, passes)
            return samples.allocate(picture.name, picture.shape(size), picture.dtype, picture.empty)
        column = samples.fields[picture.name] = np.empty(len(samples), object)
        for row, size in zip(rows, _final_sizes(passes), strict=True):
            column[row] = np.empty(picture.shape(size), picture.dtype)
        return column

    def _prepare(self, samples: Slice) -> dict[PictureDecoder, tuple[list[int], list[EncodedImage], _Passes]]:
        """Give the good rows, their opened inputs and their passes, for each picture that the slice has."""
        prepared = {}
        photos: dict[int, EncodedImage] = {}
        for picture in self.pictures:
            if picture.name not in samples.fields:
                continue
            inputs = self._open(picture, samples, photos)
            rows = np.array(list(inputs), np.int64)
            passes = self._plan(_sizes(inputs.values()), samples.keys[rows])

            too_large = (passes[:, :, RESIZED] > _MAX_RESIZED_SIDE).any(axis=(1, 2))
            too_large |= (passes[:, :, KEPT][:, :, 2:].prod(axis=2) > MAX_PIXELS).any(axis=1)
            for row in rows[too_large].tolist():
                image = inputs.pop(row)
                cause = f"the steps would enlarge its {image.height} × {image.width} pixels beyond the limit"
                self._mark(samples, row, picture, BadSampleError("too_large", cause))
            prepared[picture] = list(inputs), list(inputs.values()), passes[~too_large]
            if picture is self.pictures[0] and picture.kind == "image":
                photos = inputs
        return prepared

    def _open(
        self, picture: PictureDecoder, samples: Slice, photos: dict[int, EncodedImage]
    ) -> dict[int, EncodedImage]:
        name, inputs = picture.name, {}
        rows = [row for row in range(len(samples)) if row not in samples.bad]
        indexes = samples.seek_indexes.pop(name, None)
        values = [value_at(samples, name, row) for row in rows]
        opened = picture.open(values, indexes and [indexes[row] for row in rows])
        for row, image in zip(rows, opened, strict=True):
            photo = photos.get(row) if picture.kind == "mask" else None
            if isinstance(image, BadSampleError):
                self._mark(samples, row, picture, image)
            elif photo is not None and (image.height, image.width) != (photo.height, photo.width):
                sizes = f"{image.height} × {image.width}, and its photo {photo.height} × {photo.width}"
                self._mark(samples, row, picture, BadSampleError("corrupt", f"the mask is {sizes}"))
            else:
                inputs[row] = image
        return inputs

    def _mark(self, samples: Slice, row: int, picture: PictureDecoder, error: BadSampleError) -> None:
        which = f'"{picture.name}": ' if len(self.pictures) > 1 else ""
        samples.mark_bad(row, error.reason, which + error.cause)

    def _plan(self, sizes: NDArray[np.int64], keys: RandomKeys) -> _Passes:
        geometry = Geometry(sizes)
        for transform, purpose in self._transforms:
            transform.apply(geometry, partial(keys.uniform, purpose))
        return geometry.passes()


def _common_size(picture: PictureDecoder, samples: Slice, rows: list[int], passes: _Passes) -> tuple[int, int]:
    sizes = _final_sizes(passes)
    size = picture.size or (sizes[0] if sizes else (0, 0))
    for row, other in zip(rows, sizes, strict=True):
        if other != size:
            first, second = samples.locate(samples.ids[[rows[0], row]])
            raise sizes_differ(picture.name, picture.witness or first, size, second, other)
    return size


def _colour_border(pixels: Column, numbers: NDArray[np.int64], colour: int | Sequence[int]) -> None:
    """Colour the padding of an image or a clip. `numbers` is its last pass, which pads but cuts nothing off."""
    (corner, size), resized = numbers[KEPT].reshape(2, 2), numbers[RESIZED]
    start = np.where(numbers[FLIP], size + corner - resized, -corner)
    (top, left), (bottom, right) = start.tolist(), (start + resized).tolist()
    line = np.full((size[1], 3), colour, np.uint8)  # Whole lines are copied far more quickly than single pixels.
    pixels[..., :top, :, :] = pixels[..., bottom:, :, :] = line
    pixels[..., :left, :], pixels[..., right:, :] = line[:left], line[right:]


def _sizes(images: Iterable[EncodedImage]) -> NDArray[np.int64]:
    return np.array([(image.height, image.width) for image in images], np.int64).reshape(-1, 2)


def _final_sizes(passes: _Passes) -> list[tuple[int, int]]:
    return [(height, width) for _, _, height, width in passes[:, -1, KEPT].tolist()]
