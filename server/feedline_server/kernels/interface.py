"""What every image kernel takes and gives.

A kernel draws nothing. It is told, for each image, a fixed number of *passes*, and runs them in order on the upright
RGB picture. One pass does four things, any of which may change nothing:

1. cut `WINDOW` (top, left, height, width) out of its input;
2. resize that to `RESIZED` (height, width) with an antialiased bilinear filter, which sees nothing outside the window;
3. cut `KEPT` (top, left, height, width) out of the result;
4. mirror it top to bottom and left to right, where `FLIP` (vertical, horizontal) is 1.

Either cut may reach beyond what it is cut from, and is black there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from feedline_server.errors import BadSampleError

__all__ = [
    "FLIP",
    "KEPT",
    "MAX_PIXELS",
    "PASS_WIDTH",
    "RAW",
    "RESIZED",
    "WINDOW",
    "EncodedImage",
    "Kernel",
    "Passes",
    "Pixels",
]

WINDOW = slice(0, 4)
RESIZED = slice(4, 6)
KEPT = slice(6, 10)
FLIP = slice(10, 12)
PASS_WIDTH = 12

MAX_PIXELS = 200_000_000
RAW = "RAW"  # The format of an `EncodedImage` whose data is its RGB pixels.

Passes = NDArray[np.int32]  # (images, passes, PASS_WIDTH)
Pixels = NDArray[np.uint8]  # (height, width, 3), C-contiguous


@dataclass(frozen=True, slots=True)
class EncodedImage:
    """An image file whose header has been read. `height` and `width` are those of the upright picture."""

    data: bytes
    height: int
    width: int
    format: str = ""  # Pillow's name for it, such as "JPEG" or "PNG".
    orientation: int = 1  # The EXIF value, 1 to 8, that is still to be applied to the decoded picture.
    plain_jpeg: bool = False  # An 8-bit grey, YCbCr or RGB JPEG, which kernels decode themselves.
    multi_scan: bool = False  # A JPEG, such as a progressive one, that is only decoded whole.


class Kernel(Protocol):
    """Decodes images and applies their passes. One kernel serves many threads at once."""

    name: str
    pixel_version: int  # Part of the output fingerprint: changes when, and only when, the golden pixels do.

    def render(
        self, images: Sequence[EncodedImage], passes: Passes, out: Sequence[Pixels]
    ) -> dict[int, BadSampleError]:
        """Write image `i` into `out[i]`, which has the size of its last `KEPT`. Return the failures by index."""
        ...
