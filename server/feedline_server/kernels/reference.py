"""The kernel of plain TensorFlow ops: the measure for the others, and the fallback where C++ cannot be built.

The ops run eagerly. So nothing is traced, and nothing waits for the thread pool that its caller may be a part of.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import tensorflow as tf

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels import pillow_decode
from feedline_server.kernels.budget import MemoryBudget
from feedline_server.kernels.exif import MIRRORED_AXES, set_upright
from feedline_server.kernels.header import header_or_error
from feedline_server.kernels.interface import (
    FLIP,
    INTERPOLATION,
    INTERPOLATIONS,
    KEPT,
    MAX_PIXELS,
    RESIZED,
    WINDOW,
    EncodedImage,
    Interpolation,
    Passes,
    Pixels,
    reductions,
)
from feedline_server.kernels.jpeg import check_whole
from feedline_server.kernels.masks import render_mask

# TensorFlow resizes in float32, beside the decoded picture and its window.
_BYTES_PER_PIXEL = max(24, pillow_decode.BYTES_PER_PIXEL)


class ReferenceKernel:
    name = "reference"
    pixel_version = ("reference", 1)
    index_version = 0

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self.budget = budget or MemoryBudget()

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        return np.empty(shape, np.uint8)

    def read_headers(
        self, files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
    ) -> list[EncodedImage | BadSampleError]:
        indexes = [None] * len(files) if seek_indexes is None else seek_indexes
        return [header_or_error(file, index) for file, index in zip(files, indexes, strict=True)]

    def index(self, images: Sequence[EncodedImage]) -> list[bytes | None]:
        return [None] * len(images)

    def render(
        self, images: Sequence[EncodedImage], passes: Passes, out: Sequence[Pixels], *, scaled: bool = False
    ) -> dict[int, BadSampleError]:
        failures = {}
        for i, (image, own_passes, target) in enumerate(zip(images, passes, out, strict=True)):
            if target.shape != (*own_passes[-1, KEPT][2:], 3):
                raise ValueError("an output must have the size that its last pass keeps")
            reduction = int(reductions(own_passes[np.newaxis])[0]) if scaled else 1
            try:
                with self.budget.claim(image.height * image.width * _BYTES_PER_PIXEL), tf.device("/CPU:0"):
                    target[...] = _render(image, own_passes, reduction)
            except BadSampleError as error:
                # A fresh one, as a traceback would keep the decoded picture alive.
                failures[i] = BadSampleError(error.reason, error.cause)
        return failures


def _render(image: EncodedImage, passes: Passes, reduction: int) -> Pixels:
    if image.format == "JPEG":
        check_whole(image.file)
    pixels, reduction = _decode(image, reduction)
    for index, numbers in enumerate(passes.tolist()):
        interpolation = INTERPOLATIONS[numbers[INTERPOLATION]]
        if interpolation == "nearest":
            pixels = _by_nearest(pixels, passes[index])
            continue
        if index == 0 and reduction > 1:
            pixels = _resize_reduced(pixels, image, reduction, numbers, interpolation)
        else:
            pixels = _resize_and_keep(_cut(pixels, *numbers[WINDOW]), numbers[RESIZED], numbers[KEPT], interpolation)
        pixels = np.flip(pixels, tuple(axis for axis, flip in enumerate(numbers[FLIP]) if flip))
    return pixels


def _decode(image: EncodedImage, reduction: int) -> tuple[Pixels, int]:
    """The upright picture, and the reduction that it came out with."""
    if image.plain_jpeg:
        # TensorFlow stops at 179 megapixels. If the file is at fault, Pillow says so in better words.
        with suppress(tf.errors.InvalidArgumentError):
            stored = tf.io.decode_jpeg(image.file, channels=3, ratio=reduction, dct_method="INTEGER_ACCURATE")
            return set_upright(stored.numpy(), image.orientation), reduction
    return pillow_decode.decode(image), 1


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadSampleError("too_large", "the steps need a picture of more than 200 megapixels")


def _cut(pixels: Pixels, top: int, left: int, height: int, width: int) -> Pixels:
    inside = pixels[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if inside.shape[:2] == (height, width):
        return inside
    _check_size(height, width)
    result = np.zeros((height, width, 3), np.uint8)
    result[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return result


def _by_nearest(pixels: Pixels, numbers: Passes) -> Pixels:
    """A whole pass, exactly as masks have it."""
    height, width = numbers[KEPT][2:].tolist()
    _check_size(height, width)
    render_mask(pixels, numbers[np.newaxis].astype(np.int64), 0, result := np.empty((height, width, 3), np.uint8))
    return result


def _resize_and_keep(window: Pixels, resized: list[int], kept: list[int], interpolation: Interpolation) -> Pixels:
    if list(window.shape[:2]) == resized:
        return _cut(window, *kept)
    scale = [resized[0] / window.shape[0], resized[1] / window.shape[1]]
    return _resample(window, kept[2:], scale, [-float(kept[0]), -float(kept[1])], interpolation)


def _resize_reduced(
    pixels: Pixels, image: EncodedImage, reduction: int, numbers: list[int], interpolation: Interpolation
) -> Pixels:
    """A pass, up to its flip, on a picture that was decoded smaller. The window's edges fall within its pixels."""
    corner, size = np.reshape(numbers[WINDOW], (2, 2))
    kept_corner, kept_size = np.reshape(numbers[KEPT], (2, 2))
    resized = np.array(numbers[RESIZED])
    # The last stored row and column may reach beyond the picture, and turning it upright may make them the first.
    lead = -np.array([image.height, image.width]) % reduction * MIRRORED_AXES[image.orientation]
    first, phase = np.divmod(corner + lead, reduction)
    touched = _cut(pixels, *first.tolist(), *(-(-(phase + size) // reduction)).tolist())
    scale = resized / size
    result = _resample(
        touched, resized.tolist(), (scale * reduction).tolist(), (-phase * scale).tolist(), interpolation
    )
    return _cut(result, *kept_corner.tolist(), *kept_size.tolist())


def _resample(
    pixels: Pixels, size: list[int], scale: list[float], shift: list[float], interpolation: Interpolation
) -> Pixels:
    if interpolation == "bilinear":
        return _scale_and_translate(pixels, size, scale, shift, "triangle")
    # Across and then down, since Pillow cuts off the overshoot in between.
    across = _scale_and_translate(pixels, [len(pixels), size[1]], [1.0, scale[1]], [0.0, shift[1]], "keyscubic")
    return _scale_and_translate(across, size, [scale[0], 1.0], [shift[0], 0.0], "keyscubic")


def _scale_and_translate(
    pixels: Pixels, size: list[int], scale: list[float], translation: list[float], kernel: str
) -> Pixels:
    """The op behind tf.image.resize(antialias=True). Called directly it makes only `size`, black beyond the edge."""
    _check_size(*size)
    result = tf.raw_ops.ScaleAndTranslate(
        images=pixels[np.newaxis],
        size=size,
        scale=scale,
        translation=translation,
        kernel_type=kernel,
        antialias=True,
    )
    return np.asarray(result.numpy()[0].clip(0, 255) + 0.5, np.uint8)
