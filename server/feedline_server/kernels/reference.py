"""The kernel of plain TensorFlow ops: the measure for the others, and the fallback where C++ cannot be built.

The ops run eagerly. So nothing is traced, and nothing waits for the thread pool that its caller may be a part of.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from feedline_server.errors import BadSampleError
from feedline_server.kernels import pillow_decode
from feedline_server.kernels.budget import DECODE_BUDGET
from feedline_server.kernels.exif import set_upright
from feedline_server.kernels.interface import FLIP, KEPT, MAX_PIXELS, RESIZED, WINDOW, EncodedImage, Passes, Pixels
from feedline_server.kernels.jpeg_probe import check_whole

__all__ = ["ReferenceKernel"]

# TensorFlow resizes in float32, beside the decoded picture and its window.
_BYTES_PER_PIXEL = max(24, pillow_decode.BYTES_PER_PIXEL)


class ReferenceKernel:
    name = "reference"
    pixel_version = 1

    def render(
        self, images: Sequence[EncodedImage], passes: Passes, out: Sequence[Pixels]
    ) -> dict[int, BadSampleError]:
        failures = {}
        for i, (image, own_passes, target) in enumerate(zip(images, passes, out, strict=True)):
            if target.shape != (*own_passes[-1, KEPT][2:], 3):
                raise ValueError("an output must have the size that its last pass keeps")
            try:
                with DECODE_BUDGET.claim(image.height * image.width * _BYTES_PER_PIXEL), tf.device("/CPU:0"):
                    target[...] = _render(image, own_passes)
            except BadSampleError as error:
                # A fresh one, as a traceback would keep the decoded picture alive.
                failures[i] = BadSampleError(error.reason, error.cause)
        return failures


def _render(image: EncodedImage, passes: Passes) -> Pixels:
    if image.format == "JPEG":
        check_whole(image.data)
    pixels = _decode_jpeg(image) if image.plain_jpeg else pillow_decode.decode(image)
    for numbers in passes.tolist():
        pixels = _resize_and_keep(_cut(pixels, *numbers[WINDOW]), *numbers[RESIZED], *numbers[KEPT])
        pixels = np.flip(pixels, tuple(axis for axis, flip in enumerate(numbers[FLIP]) if flip))
    return pixels


def _decode_jpeg(image: EncodedImage) -> Pixels:
    try:
        stored = tf.io.decode_jpeg(image.data, channels=3, dct_method="INTEGER_ACCURATE").numpy()
    except tf.errors.InvalidArgumentError:
        # TensorFlow stops at 179 megapixels. If the file is at fault, Pillow says so in better words.
        return pillow_decode.decode(image)
    return set_upright(stored, image.orientation)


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


def _resize_and_keep(
    window: Pixels, resized_height: int, resized_width: int, top: int, left: int, height: int, width: int
) -> Pixels:
    if window.shape[:2] == (resized_height, resized_width):
        return _cut(window, top, left, height, width)
    _check_size(height, width)
    # The op behind tf.image.resize(antialias=True). Called directly it makes only the kept part, black beyond the edge.
    kept = tf.raw_ops.ScaleAndTranslate(
        images=window[np.newaxis],
        size=[height, width],
        scale=[resized_height / window.shape[0], resized_width / window.shape[1]],
        translation=[-float(top), -float(left)],
        kernel_type="triangle",
        antialias=True,
    )
    return np.asarray(kept.numpy()[0] + 0.5, np.uint8)
