"""The default kernel and painter. They call the C++ in server/native, which takes a whole slice at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.deferred import RereadError
from feedline_server.core.errors import BadSampleError, Reason
from feedline_server.kernels import _native, pillow_decode
from feedline_server.kernels.header import header_or_error
from feedline_server.kernels.interface import (
    DEFERRED,
    RAW,
    EncodedImage,
    EncodedImages,
    Failures,
    Images,
    Kernel,
    Outputs,
    Passes,
    Pixels,
    reductions,
    take,
)
from feedline_server.kernels.jpeg import check_whole
from feedline_server.kernels.operations import Operations, Painter


class NativeKernel(Kernel):
    name = "native"
    pixel_version = ("native", 1)
    index_version = _native.SEEK_INDEX_VERSION
    reads_deferred = True

    def read_headers(
        self, files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
    ) -> tuple[EncodedImages, Failures]:
        headers = np.empty((len(files), 5), np.int32)
        unusual = _native.read_jpeg_headers(files, headers)
        images = EncodedImages([*files], ["JPEG"] * len(files), headers, [*(seek_indexes or [None] * len(files))])
        failures = {}
        for i in unusual:
            if isinstance(found := header_or_error(files[i], images.seek_indexes[i]), BadSampleError):
                failures[i] = found
            else:
                images[i] = found
        return images.without(failures), failures

    def index(self, images: Images) -> list[bytes | None]:
        images = EncodedImages.of(images)
        rows = np.flatnonzero(images.plain_jpeg & ~images.multi_scan).tolist()
        with self.budget.claim(int(walk_memory(jpegs := images.take(rows)).max(initial=0))):
            made = dict(zip(rows, _native.index_jpegs(jpegs.data), strict=True))
        return [*map(made.get, range(len(images)))]

    def render(self, images: Images, passes: Passes, out: Outputs, *, scaled: bool = False) -> Failures:
        if not len(images) == len(passes) == len(out):
            raise ValueError("images, passes and outputs must be equally many")
        images, passes = EncodedImages.of(images), np.ascontiguousarray(passes)
        if images.formats[:1] == [DEFERRED]:
            return _render_deferred(images, passes, out)
        is_jpeg, failures = images.plain_jpeg, {}
        if jpegs := np.flatnonzero(is_jpeg).tolist():
            smaller = reductions(passes[jpegs]).tolist() if scaled else [1] * len(jpegs)
            found = self._render_jpegs(images.take(jpegs), smaller, passes[jpegs], take(out, jpegs))
            failures = {jpegs[index]: error for index, error in found.items()}
        if len(jpegs) == len(images):
            return failures
        is_raw = np.array(images.formats, object) == RAW
        if raws := np.flatnonzero(is_raw).tolist():
            faults = _native.render_pixels(_pixels_of(images.take(raws)), passes[raws], take(out, raws))
            failures |= {raws[index]: error for index, error in _failures(faults).items()}
        for i in np.flatnonzero(~is_jpeg & ~is_raw).tolist():
            try:
                with self.budget.claim(images[i].height * images[i].width * pillow_decode.BYTES_PER_PIXEL):
                    _render_with_pillow(images[i], passes[i : i + 1], out[i])
            except BadSampleError as error:
                # The error is copied, since its traceback would keep the decoded picture alive.
                failures[i] = BadSampleError(error.reason, error.cause)
        return failures

    def _render_jpegs(self, images: EncodedImages, reductions: list[int], passes: Passes, out: Outputs) -> Failures:
        # The images are decoded one after another, so the largest sets the claim.
        with self.budget.claim(int(_jpeg_memory(images, reductions).max())):
            faults, _ = _native.render_jpegs(*jpeg_arguments(images, reductions), passes, out)
        return _failures(faults)


def jpeg_arguments(
    images: EncodedImages, reductions: list[int]
) -> tuple[list[bytes], list[int], list[int], list[bytes | None]]:
    """Returns the first four arguments of `_native.render_jpegs`."""
    return images.data, images.orientations.tolist(), reductions, images.seek_indexes


def _failures(faults: Sequence[tuple[Reason, str] | None]) -> Failures:
    return {index: BadSampleError(*fault) for index, fault in enumerate(faults) if fault} if any(faults) else {}


def _render_deferred(images: EncodedImages, passes: Passes, out: Outputs) -> Failures:
    pixels, rows = images.data[0][0], [row for _, row in images.data]
    if (faults := _native.render_deferred(pixels.checked_bytes(), pixels.places[rows], passes, out)) is None:
        raise RereadError
    return _failures(faults)


def _pixels_of(images: EncodedImages) -> list[Pixels]:
    """Returns the C-contiguous pixels of `RAW` images."""
    if [*map(np.shape, images.data)] == [(height, width, 3) for height, width in images.sizes.tolist()]:
        return [*map(np.ascontiguousarray, images.data)]
    return [image.pixels for image in images]


def _jpeg_memory(images: EncodedImages, reductions: list[int]) -> NDArray[np.int64]:
    """Returns an upper bound on the bytes of each decode: the samples, their RGB and its upright copy, and either all
    the coefficients or the memory of a walk."""
    pixels = images.sizes.prod(axis=1)
    decoded: NDArray[np.int64] = pixels * np.where(images.orientations == 1, 6, 9) // np.square(reductions)
    return decoded + np.where(images.multi_scan, pixels * 6, walk_memory(images))


def walk_memory(images: EncodedImages) -> NDArray[np.int64]:
    """Returns an upper bound on the bytes for walking through each scan: a copy of it, and the ends of its blocks."""
    pixels: NDArray[np.int64] = images.sizes.prod(axis=1)
    return np.fromiter(map(len, images.data), np.int64, len(images)) + pixels // 2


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
