"""The default kernel and painter. They call the C++ in server/native, which takes a whole slice at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError, Reason
from feedline_server.kernels import _native, pillow_decode
from feedline_server.kernels.header import header_or_error
from feedline_server.kernels.interface import RAW, EncodedImage, Kernel, Passes, Pixels, reductions
from feedline_server.kernels.jpeg import check_whole
from feedline_server.kernels.operations import Operations, Painter


class NativeKernel(Kernel):
    name = "native"
    pixel_version = ("native", 1)
    index_version = _native.SEEK_INDEX_VERSION

    def read_headers(
        self, files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
    ) -> list[EncodedImage | BadSampleError]:
        indexes = [None] * len(files) if seek_indexes is None else seek_indexes
        return [
            EncodedImage(file, header[0], header[1], "JPEG", header[2], True, header[3], index)
            if header
            else header_or_error(file, index)
            for file, header, index in zip(files, _native.read_jpeg_headers(files), indexes, strict=True)
        ]

    def index(self, images: Sequence[EncodedImage]) -> list[bytes | None]:
        jpegs = {i: image for i, image in enumerate(images) if image.plain_jpeg and not image.multi_scan}
        with self.budget.claim(max(map(walk_memory, jpegs.values()), default=0)):
            made = dict(zip(jpegs, _native.index_jpegs([image.file for image in jpegs.values()]), strict=True))
        return [made.get(i) for i in range(len(images))]

    def render(
        self, images: Sequence[EncodedImage], passes: Passes, out: Sequence[Pixels], *, scaled: bool = False
    ) -> dict[int, BadSampleError]:
        if not len(images) == len(passes) == len(out):
            raise ValueError("images, passes and outputs must be equally many")
        passes = np.ascontiguousarray(passes)
        jpegs: list[int] = []
        raws: list[int] = []
        others: list[int] = []
        for i, image in enumerate(images):
            (jpegs if image.plain_jpeg else raws if image.format == RAW else others).append(i)

        failures: dict[int, BadSampleError] = {}
        if jpegs:
            smaller = reductions(passes[jpegs]).tolist() if scaled else [1] * len(jpegs)
            found = self._render_jpegs([images[i] for i in jpegs], smaller, passes[jpegs], [out[i] for i in jpegs])
            failures |= {jpegs[index]: BadSampleError(*fault) for index, fault in found.items()}
        if raws:
            faults = _native.render_pixels([images[i].pixels for i in raws], passes[raws], [out[i] for i in raws])
            failures |= {i: BadSampleError(*fault) for i, fault in zip(raws, faults, strict=True) if fault}
        for i in others:
            try:
                with self.budget.claim(images[i].height * images[i].width * pillow_decode.BYTES_PER_PIXEL):
                    _render_with_pillow(images[i], passes[i : i + 1], out[i])
            except BadSampleError as error:
                # The error is copied, since its traceback would keep the decoded picture alive.
                failures[i] = BadSampleError(error.reason, error.cause)
        return failures

    def _render_jpegs(
        self, images: list[EncodedImage], reductions: list[int], passes: Passes, out: list[Pixels]
    ) -> dict[int, tuple[Reason, str]]:
        # The images are decoded one after another, so the largest sets the claim.
        with self.budget.claim(max(map(_jpeg_memory, images, reductions))):
            faults, _ = _native.render_jpegs(*jpeg_arguments(images, reductions), passes, out)
        return {index: fault for index, fault in enumerate(faults) if fault}


def jpeg_arguments(
    images: list[EncodedImage], reductions: list[int]
) -> tuple[list[bytes], list[int], list[int], list[bytes | None]]:
    """Returns the first four arguments of `_native.render_jpegs`."""
    files, orientations = [image.file for image in images], [image.orientation for image in images]
    return files, orientations, reductions, [image.seek_index for image in images]


def _jpeg_memory(image: EncodedImage, reduction: int) -> int:
    """Returns an upper bound on the bytes of a decode: the samples, their RGB and its upright copy, and either all the
    coefficients or the memory of a walk."""
    pixels = image.height * image.width
    decoded = pixels * (6 if image.orientation == 1 else 9) // (reduction * reduction)
    return decoded + (pixels * 6 if image.multi_scan else walk_memory(image))


def walk_memory(image: EncodedImage) -> int:
    """Returns an upper bound on the bytes for walking through a scan: a copy of it, and the ends of its blocks."""
    return len(image.data) + image.height * image.width // 2


def _render_with_pillow(image: EncodedImage, passes: Passes, out: Pixels) -> None:
    # Pillow paints the lost part of a JPEG grey without a word.
    if image.format == "JPEG" and (fault := _native.verify_jpeg(image.file)):
        if fault[0] != "unsupported":
            raise BadSampleError(*fault)
        check_whole(image.file)  # Pillow may still read it: a lossless JPEG, say.
    if fault := _native.render_pixels([pillow_decode.decode(image)], passes, [out])[0]:
        raise BadSampleError(*fault)


class NativePainter(Painter):
    def paint(self, images: Sequence[Pixels], operations: Operations, out: Sequence[Pixels]) -> None:
        with self.budget.claim(_largest(out)):
            _native.paint(images, np.ascontiguousarray(operations), out)

    def move(
        self, masks: Sequence[NDArray[Any]], operations: Operations, out: Sequence[NDArray[Any]], fill: np.generic
    ) -> None:
        with self.budget.claim(_largest(out)):
            sources, targets = [*map(_bytes_of_items, masks)], [*map(_bytes_of_items, out)]
            _native.move_masks(sources, np.ascontiguousarray(operations), targets, fill.tobytes())

    def look_up(self, images: Sequence[Pixels], table: NDArray[Any], out: Sequence[NDArray[Any]]) -> None:
        _native.look_up(images, _bytes_of_items(np.ascontiguousarray(table)), [each.view(np.uint8) for each in out])


def _largest(pictures: Sequence[NDArray[Any]]) -> int:
    """Returns the bytes of the largest picture. An operation that moves pixels works on a copy of its picture."""
    return max((picture.nbytes for picture in pictures), default=0)


def _bytes_of_items(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array[..., None].view(np.uint8)
