"""The default kernel: the C++ in server/native, which takes a whole slice of JPEGs in one call."""

from collections.abc import Sequence

import numpy as np

from feedline_server.errors import BadSampleError
from feedline_server.kernels import _native, pillow_decode
from feedline_server.kernels.budget import DECODE_BUDGET
from feedline_server.kernels.interface import EncodedImage, Passes, Pixels
from feedline_server.kernels.jpeg_probe import check_whole

__all__ = ["NativeKernel"]


class NativeKernel:
    name = "native"
    pixel_version = 1

    def render(
        self, images: Sequence[EncodedImage], passes: Passes, out: Sequence[Pixels]
    ) -> dict[int, BadSampleError]:
        if not len(images) == len(passes) == len(out):
            raise ValueError("images, passes and outputs must be equally many")
        passes = np.ascontiguousarray(passes)
        failures = {}
        if jpegs := [i for i, image in enumerate(images) if image.plain_jpeg]:
            # They are decoded one after another, so the largest sets the claim.
            with DECODE_BUDGET.claim(max(_jpeg_memory(images[i]) for i in jpegs)):
                faults = _native.render_jpegs(
                    [images[i].data for i in jpegs],
                    [images[i].orientation for i in jpegs],
                    passes[jpegs],
                    [out[i] for i in jpegs],
                )
            failures = {i: BadSampleError(*fault) for i, fault in zip(jpegs, faults, strict=True) if fault}
        for i, image in enumerate(images):
            if not image.plain_jpeg:
                try:
                    with DECODE_BUDGET.claim(image.height * image.width * pillow_decode.BYTES_PER_PIXEL):
                        _render_with_pillow(image, passes[i], out[i])
                except BadSampleError as error:
                    # A fresh one, as a traceback would keep the decoded picture alive.
                    failures[i] = BadSampleError(error.reason, error.cause)
        return failures


def _jpeg_memory(image: EncodedImage) -> int:
    """At most: the pixels, their upright copy, and either all the coefficients or a copy of the scan."""
    pixels = image.height * image.width
    return pixels * (3 if image.orientation == 1 else 6) + (pixels * 6 if image.multi_scan else len(image.data))


def _render_with_pillow(image: EncodedImage, passes: Passes, out: Pixels) -> None:
    # Pillow paints the lost part of a JPEG grey without a word.
    if image.format == "JPEG" and (fault := _native.verify_jpeg(image.data)):
        if fault[0] != "unsupported":
            raise BadSampleError(*fault)
        check_whole(image.data)  # Pillow may still read it: a lossless JPEG, say.
    if fault := _native.render_pixels(pillow_decode.decode(image), passes, out):
        raise BadSampleError(*fault)
