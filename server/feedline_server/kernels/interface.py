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
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.deferred import DeferredPixels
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
DEFERRED = "DEFERRED"  # Its data is the slice's `DeferredPixels` and its row. All of a slice's images have it, or none.

_REDUCTIONS = np.array([1, 1, 2, 2, 4, 4, 4, 4, 8], np.int64)

Passes = NDArray[np.int32]  # (images, passes, PASS_WIDTH)
Pixels = NDArray[np.uint8]  # (height, width, 3), C-contiguous
Outputs: TypeAlias = Sequence[Pixels] | NDArray[Any]  # An array is a column: of pixels of one size, or of arrays.
Failures: TypeAlias = dict[int, BadSampleError]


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


@dataclass(slots=True)
class EncodedImages:
    """The `EncodedImage`s of a slice as columns, so that ordinary photos take no Python each."""

    data: list[Any]
    formats: list[str]
    headers: NDArray[np.int32]  # Each row has a height, a width, an orientation, `plain_jpeg` and `multi_scan`.
    seek_indexes: list[bytes | None]

    @classmethod
    def of(cls, images: "Self | Sequence[EncodedImage]") -> Self:
        if not isinstance(images, Sequence):
            return images
        headers = np.array([_header_of(image) for image in images], np.int32).reshape(-1, 5)
        data, formats = [image.data for image in images], [image.format for image in images]
        return cls(data, formats, headers, [image.seek_index for image in images])

    @classmethod
    def of_pixels(cls, arrays: list[Any], sizes: NDArray[np.integer]) -> Self:
        headers = np.zeros((len(arrays), 5), np.int32)
        headers[:, :2], headers[:, 2] = sizes, 1
        return cls(arrays, [RAW] * len(arrays), headers, [None] * len(arrays))

    @classmethod
    def of_deferred(cls, pixels: DeferredPixels, rows: Sequence[int]) -> Self:
        images = cls.of_pixels([*zip(repeat(pixels), rows)], pixels.places[rows, 2:])
        images.formats = [DEFERRED] * len(rows)
        return images

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.headers[:, :2].astype(np.int64)

    @property
    def orientations(self) -> NDArray[np.int32]:
        return self.headers[:, 2]

    @property
    def plain_jpeg(self) -> NDArray[np.bool_]:
        return self.headers[:, 3].astype(np.bool_)

    @property
    def multi_scan(self) -> NDArray[np.bool_]:
        return self.headers[:, 4].astype(np.bool_)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[EncodedImage]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, i: int) -> EncodedImage:
        height, width, orientation, plain, multi_scan = self.headers[i].tolist()
        kind = self.formats[i], orientation, bool(plain), bool(multi_scan)
        return EncodedImage(self.data[i], height, width, *kind, self.seek_indexes[i])

    def __setitem__(self, i: int, image: EncodedImage) -> None:
        self.data[i], self.formats[i], self.headers[i] = image.data, image.format, _header_of(image)
        self.seek_indexes[i] = image.seek_index

    def take(self, rows: Sequence[int]) -> Self:
        """Returns the images of some ascending rows."""
        if len(rows) == len(self):
            return self
        data, formats, indexes = take(self.data, rows), take(self.formats, rows), take(self.seek_indexes, rows)
        return type(self)(data, formats, self.headers[list(rows)], indexes)

    def without(self, rows: Iterable[int]) -> Self:
        return self.take(sorted(set(range(len(self))) - left_out)) if (left_out := set(rows)) else self


Images: TypeAlias = EncodedImages | Sequence[EncodedImage]


def _header_of(image: EncodedImage) -> tuple[int, ...]:
    return image.height, image.width, image.orientation, image.plain_jpeg, image.multi_scan


def take(column: Any, rows: Sequence[int]) -> Any:
    """Returns a list or an array itself if the ascending `rows` are all of it, and else a list of those rows' items.

    The items of an array are views, so what is written to them reaches the array.
    """
    return column if len(rows) == len(column) else [*map(column.__getitem__, rows)]


class Kernel(ABC):
    """Decodes images and applies their passes. One kernel serves many threads at once."""

    name: str
    pixel_version: tuple[str, int]  # This is part of the output fingerprint. Kernels that give the same bytes share it.
    index_version = 0  # The version of the kernel's seek indexes, or 0 if it has none.
    reads_deferred = False  # Whether `render` takes `DEFERRED` images. It raises `RereadError` if they are damaged.

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self.budget = budget or MemoryBudget()

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        """Allocates outputs in the memory that `render` writes to fastest. `render` accepts any other array too."""
        return np.empty(shape, np.uint8)

    @abstractmethod
    def read_headers(
        self, files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
    ) -> tuple[EncodedImages, Failures]:
        """Returns the files that `read_header` accepts with their seek indexes, and the others' errors by index."""

    def index(self, images: Images) -> list[bytes | None]:
        """Returns a seek index for each image that can have one. It makes `render` quicker, and changes no pixel.

        Making an index and rendering by it costs little more than rendering without one, since both walk the file once.
        """
        return [None] * len(images)

    @abstractmethod
    def render(self, images: Images, passes: Passes, out: Outputs, *, scaled: bool = False) -> Failures:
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
