"""Reads the TIFFs of scientific programs with tifffile, since Pillow refuses some of them and misreads others.

Such files have bands that are stored apart or have no stated colour, or they have rare types of numbers.
"""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.exif import set_upright
from feedline_server.kernels.interface import MAX_PIXELS
from feedline_server.kernels.pillow_guard import guarded, opened

_WHITE_IS_ZERO, _GREY, _RGB, _CMYK = 0, 1, 2, 5
_COLOURS = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3, _CMYK: 4}
_PREMULTIPLIED, _ALPHAS = 1, (1, 2, 999)  # Corel Draw writes the last.
_ORIENTATION = 274
_MOST_BANDS = 8


class Bands(NamedTuple):
    """A TIFF's values, turned upright and otherwise as they are stored."""

    values: NDArray[Any]
    """The bands other than the alpha, as height × width × bands."""
    alpha: NDArray[Any] | None
    is_premultiplied: bool
    depth: int
    photometric: int

    def picture(self) -> Image.Image:
        """Converts to 8 bits. Three bands are red, green and blue, and a fourth, such as infrared, is not shown."""
        if self.values.dtype.kind not in "ub" or self.depth > 16:
            raise BadSampleError("unsupported", "signed, 32-bit and floating-point pixels have no agreed white")
        count = self.values.shape[2]
        if count > 4 and _COLOURS[self.photometric] == 1:
            raise BadSampleError("unsupported", f"the TIFF has {count} bands, and names none as red, green or blue")
        mode = "CMYK" if self.photometric == _CMYK else "RGB" if count >= 3 else "L"
        colours = self._bytes(self.values[..., : len(mode)])
        colours = ~colours if self.photometric == _WHITE_IS_ZERO else colours
        picture = Image.frombytes(mode, colours.shape[1::-1], colours.tobytes()).convert("RGB")
        if self.alpha is None:
            return picture
        layers = [*picture.split(), Image.fromarray(self._bytes(self.alpha))]
        return Image.merge("RGBa" if self.is_premultiplied else "RGBA", layers)

    def _bytes(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        scaled = values >> (self.depth - 8) if self.depth >= 8 else values * (255 / (2**self.depth - 1)) + 0.5
        return np.asarray(scaled, np.uint8)


def is_for_pillow(data: bytes) -> bool:
    try:
        with opened(data, "TIFF") as file:
            assert isinstance(file, TiffImagePlugin.TiffImageFile)
            return _is_ordinary(file.tag_v2)
    except BadSampleError as error:
        return error.reason == "too_large"


def _is_ordinary(tags: TiffImagePlugin.ImageFileDirectory_v2) -> bool:
    colours = _COLOURS.get(tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, _WHITE_IS_ZERO))
    compression = TiffImagePlugin.COMPRESSION_INFO[tags.get(TiffImagePlugin.COMPRESSION, 1)]
    if colours is None or compression == "tiff_jpeg":
        return True
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    alphas = sum(kind in _ALPHAS for kind in tags.get(TiffImagePlugin.EXTRASAMPLES, ()))
    lie_apart = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and (bands > 1 or compression == "raw")
    is_unsigned = set(tags.get(TiffImagePlugin.SAMPLEFORMAT, ())) <= {1}
    depth = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    return bool(bands == colours + alphas * (colours == 3) and not lie_apart and is_unsigned and depth <= 16)


def read_size(data: bytes) -> tuple[int, int]:
    """Returns the upright height and width."""
    with _first_page(data) as page:
        size: tuple[int, int] = page.imagelength, page.imagewidth
        return (size[1], size[0]) if _orientation(page) >= 5 else size


def read_bands(data: bytes) -> Bands:
    with _first_page(data) as page:
        stored = page.asarray(squeeze=False, maxworkers=1)  # Bands apart × depth × height × width × bands together.
        values = np.moveaxis(stored[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        values, photometric = set_upright(values, _orientation(page)), int(page.photometric)
        # The tag describes the last bands, and they are alpha only if it says so.
        backwards = range(values.shape[2] - 1, _COLOURS[photometric] - 1, -1)
        kinds = dict(zip(backwards, page.extrasamples[::-1], strict=False))
        place = min((place for place, kind in kinds.items() if kind in _ALPHAS), default=None)
        if place is None:
            return Bands(values, None, False, page.bitspersample, photometric)
        colours, alpha = np.delete(values, place, axis=2), values[..., place]
        return Bands(colours, alpha, kinds[place] == _PREMULTIPLIED, page.bitspersample, photometric)


@contextmanager
def _first_page(data: bytes) -> Iterator[Any]:
    import tifffile

    with guarded("TIFF"), tifffile.TiffFile(io.BytesIO(data)) as file:
        if not file.pages:
            raise BadSampleError("corrupt", "the TIFF's header is damaged or cut short")
        page = file.pages.first
        bands, colours = page.samplesperpixel, _COLOURS.get(page.photometric, math.inf)
        if bands > _MOST_BANDS:
            raise BadSampleError("unsupported", f"the TIFF has {bands} bands, which is too many for a picture")
        sizes = (page.imagelength, page.imagewidth, page.bitspersample)
        has_sizes = all(type(size) is int and size for size in sizes)
        if bands < colours or page.imagedepth != 1 or page.dtype is None or not has_sizes:
            raise BadSampleError("corrupt", "the TIFF's header is damaged or of a rare kind")
        if page.tilelength * page.tilewidth > MAX_PIXELS:
            raise BadSampleError("too_large", "the TIFF's tiles have more than 200 megapixels")
        # tifffile would leave black what is missing.
        ends = [start + size for start, size in zip(page.dataoffsets, page.databytecounts, strict=False)]
        if len(ends) < math.prod(page.chunked) or max(ends) > len(data):
            raise BadSampleError("truncated", "the TIFF is cut short")
        yield page


def _orientation(page: Any) -> int:
    value = page.tags.valueof(_ORIENTATION)
    return int(value) if value in range(1, 9) else 1
