"""What every image kernel takes and gives.

A kernel draws nothing. It is told, for each image, a fixed number of *passes*, and runs them in order on the upright
RGB picture. One pass does four things, any of which may change nothing:

1. cut `WINDOW` (top, left, height, width) out of its input;
2. resize that to `RESIZED` (height, width) by its `INTERPOLATION`, which sees nothing outside the window;
3. cut `KEPT` (top, left, height, width) out of the result;
4. mirror it top to bottom and left to right, where `FLIP` (vertical, horizontal) is 1.

Either cut may reach beyond what it is cut from, and is black there. The interpolations are Pillow's, so bilinear and
bicubic are antialiased.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.budget import MemoryBudget

WINDOW = slice(0, 4)
RESIZED = slice(4, 6)
KEPT = slice(6, 10)
FLIP = slice(10, 12)
INTERPOLATION = 12  # Its place among the `INTERPOLATIONS`.
PASS_WIDTH = 13

Interpolation: TypeAlias = Literal["bilinear", "nearest", "bicubic"]
INTERPOLATIONS: tuple[Interpolation, ...] = ("bilinear", "nearest", "bicubic")

MAX_PIXELS = 200_000_000
RAW = "RAW"  # The format of an `EncodedImage` whose data is its RGB pixels.

_REDUCTIONS = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8], np.int64)

Passes = NDArray[np.int32]  # (images, passes, PASS_WIDTH)
Pixels = NDArray[np.uint8]  # (height, width, 3), C-contiguous


@dataclass(slots=True)  # Not frozen, which would take four times as long to make.
class EncodedImage:
    """An image file whose header has been read. `height` and `width` are those of the upright picture."""

    data: bytes | Pixels  # An array only for `RAW`. It is read in place if it is C-contiguous.
    height: int
    width: int
    format: str = ""  # Pillow's name for it, such as "JPEG" or "PNG".
    orientation: int = 1  # The EXIF value, 1 to 8, that is still to be applied to the decoded picture.
    plain_jpeg: bool = False  # An 8-bit grey, YCbCr or RGB JPEG, which kernels decode themselves.
    multi_scan: bool = False  # A JPEG, such as a progressive one, that is only decoded whole.
    seek_index: bytes | None = None  # From `Kernel.index`. One that is damaged or another file's is passed over.

    @property
    def file(self) -> bytes:
        """The data of any image but a `RAW` one."""
        if not isinstance(self.data, bytes):
            raise TypeError("only a RAW image's data may be an array")
        return self.data

    @property
    def pixels(self) -> Pixels:
        """The data of a `RAW` image."""
        array = self.data if isinstance(self.data, np.ndarray) else np.frombuffer(self.data, np.uint8)
        return np.ascontiguousarray(array).reshape(self.height, self.width, 3)


class Kernel(Protocol):
    """Decodes images and applies their passes. One kernel serves many threads at once."""

    name: str
    budget: MemoryBudget
    # Part of the output fingerprint. Kernels of the same bytes share it, and its number changes when those may have.
    pixel_version: tuple[str, int]
    index_version: int  # Of the seek indexes that it makes and uses, or 0. Stored ones of another version are useless.

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        """Unfilled memory for outputs, of the kind that `render` is quickest to write to. It takes any other too."""
        ...

    def read_headers(
        self, files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
    ) -> list[EncodedImage | BadSampleError]:
        """What `read_header` returns or raises for each file, and its seek index if those are given."""
        ...

    def index(self, images: Sequence[EncodedImage]) -> list[bytes | None]:
        """A seek index for each image that can have one. It makes `render` quicker, and changes no pixel."""
        ...

    def render(
        self, images: Sequence[EncodedImage], passes: Passes, out: Sequence[Pixels], *, scaled: bool = False
    ) -> dict[int, BadSampleError]:
        """Write image `i` into `out[i]`, which has the size of its last `KEPT`. Return the failures by index.

        With `scaled`, plain JPEGs are decoded as much smaller as `reductions` gives, which changes their pixels.
        """
        ...


def reductions(passes: NDArray[np.integer]) -> NDArray[np.int64]:
    """For each image 1, 2, 4 or 8: by how much a scaled decode shrinks it, if it is a plain JPEG.

    That is the most that leaves the first pass's window no smaller than its resized size, on either axis. It is 1
    for nearest, which must not mix pixels.
    """
    first = passes[:, 0]
    times = (first[:, WINDOW][:, 2:] // np.maximum(first[:, RESIZED], 1)).min(axis=1)
    times[first[:, INTERPOLATION] == INTERPOLATIONS.index("nearest")] = 1
    return np.asarray(_REDUCTIONS.take(times, mode="clip"))
