"""Defines the *kernel*, which is the object that decodes, crops and resizes images.

A kernel draws no random numbers. It is told, for each image, a fixed number of *passes*, and runs them in order on
the upright RGB picture. One pass does four things, any of which may change nothing:

1. cut `WINDOW` (top, left, height, width) out of its input;
2. resize that to `RESIZED` (height, width) by its `INTERPOLATION`, which sees nothing outside the window;
3. cut `KEPT` (top, left, height, width) out of the result;
4. mirror it top to bottom and left to right, where `FLIP` (vertical, horizontal) is 1.

Either cut may reach beyond what it is cut from, and is black there. The interpolations are Pillow's, so bilinear and
bicubic are antialiased.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.budget import MemoryBudget

WINDOW = slice(0, 4)
RESIZED = slice(4, 6)
KEPT = slice(6, 10)
FLIP = slice(10, 12)
INTERPOLATION = 12  # This column holds an index into `INTERPOLATIONS`.
PASS_WIDTH = 13

Interpolation: TypeAlias = Literal["bilinear", "nearest", "bicubic"]
INTERPOLATIONS: tuple[Interpolation, ...] = ("bilinear", "nearest", "bicubic")

MAX_PIXELS = 200_000_000
RAW = "RAW"  # The format of an `EncodedImage` whose data is its RGB pixels.

_REDUCTIONS = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8], np.int64)

Passes = NDArray[np.int32]  # (images, passes, PASS_WIDTH)
Pixels = NDArray[np.uint8]  # (height, width, 3), C-contiguous


@dataclass(slots=True)  # A frozen class would take four times as long to make.
class EncodedImage:
    """An image file whose header has been read. `height` and `width` are those of the upright picture."""

    data: bytes | Pixels  # Only a `RAW` image has an array, which is read in place if it is C-contiguous.
    height: int
    width: int
    format: str = ""  # Pillow's name for it, such as "JPEG" or "PNG".
    orientation: int = 1  # The EXIF value, 1 to 8, that is still to be applied to the decoded picture.
    plain_jpeg: bool = False  # An 8-bit grey, YCbCr or RGB JPEG, which kernels decode themselves.
    multi_scan: bool = False  # A JPEG, such as a progressive one, that is only decoded whole.
    # `Kernel.index` makes this. An index that is damaged or belongs to another file is ignored.
    seek_index: bytes | None = None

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


class Kernel(ABC):
    """Decodes images and applies their passes. One kernel serves many threads at once."""

    name: str
    pixel_version: tuple[str, int]  # This is part of the output fingerprint. Kernels that give the same bytes share it.
    index_version = 0  # The version of the kernel's seek indexes, or 0 if it has none.

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self.budget = budget or MemoryBudget()

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        """Allocates outputs in the memory that `render` writes to fastest. `render` accepts any other array too."""
        return np.empty(shape, np.uint8)

    @abstractmethod
    def read_headers(
        self, files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
    ) -> list[EncodedImage | BadSampleError]:
        """Returns each file's header with its seek index attached, or the error that `read_header` raises for it."""

    def index(self, images: Sequence[EncodedImage]) -> list[bytes | None]:
        """Returns a seek index for each image that can have one. It makes `render` quicker, and changes no pixel."""
        return [None] * len(images)

    @abstractmethod
    def render(
        self, images: Sequence[EncodedImage], passes: Passes, out: Sequence[Pixels], *, scaled: bool = False
    ) -> dict[int, BadSampleError]:
        """Writes image `i` into `out[i]`, which has the size of its last `KEPT`. Returns the failures by index.

        With `scaled`, plain JPEGs are decoded as much smaller as `reductions` gives, which changes their pixels.
        """


def reductions(passes: NDArray[np.integer]) -> NDArray[np.int64]:
    """Returns 1, 2, 4 or 8 for each image: the factor by which a scaled decode shrinks it, if it is a plain JPEG.

    The factor is the largest that leaves the first pass's window no smaller than its resized size, on either axis. It
    is 1 for nearest, which must not mix pixels.
    """
    first = passes[:, 0]
    times = (first[:, WINDOW][:, 2:] // np.maximum(first[:, RESIZED], 1)).min(axis=1)
    times[first[:, INTERPOLATION] == INTERPOLATIONS.index("nearest")] = 1
    return np.asarray(_REDUCTIONS.take(times, mode="clip"))
