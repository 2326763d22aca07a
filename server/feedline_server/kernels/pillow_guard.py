"""Opens untrusted files with Pillow, so that the outcome is always pixels or a `BadSampleError`.

If a program that embeds the server sets Pillow's `LOAD_TRUNCATED_IMAGES`, damaged files other than JPEG can pass as
whole.
"""

import ctypes
import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import cast

from PIL import Image, ImageFile, ImagePalette, UnidentifiedImageError, _imaging, features

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.interface import MAX_PIXELS

_OPTIONAL_CODECS = {"AVIF": "avif", "JPEG2000": "jpg_2000", "WEBP": "webp"}

# Pillow refuses images above twice this, and has no setting per file.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)

# Pillow leaves libtiff printing each error, besides raising it. Its symbols are not visible in every build.
with suppress(AttributeError, OSError):
    ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)

_thread = threading.local()

# These libraries log whatever is odd about a file. What matters, they also raise.
for _library in ("tifffile", "imagecodecs", "PIL.TiffImagePlugin"):
    logging.getLogger(_library).addFilter(lambda record: not getattr(_thread, "open_files", 0))


class _MatchesWhileOpen(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return getattr(_thread, "open_files", 0) > 0


class _AnyWarningWhileOpen(Warning, metaclass=_MatchesWhileOpen):
    """A category that filters one thread's warnings. `catch_warnings` would change, and race over, those of all."""


@contextmanager
def _without_warnings() -> Iterator[None]:
    if not warnings.filters or warnings.filters[0][2] is not _AnyWarningWhileOpen:
        warnings.simplefilter("ignore", _AnyWarningWhileOpen)
    _thread.open_files = getattr(_thread, "open_files", 0) + 1
    try:
        yield
    finally:
        _thread.open_files -= 1


@contextmanager
def opened(data: bytes, format: str) -> Iterator[ImageFile.ImageFile]:
    """Opens a file and reads only its header. The block runs under `guarded`."""
    with guarded(format), closing(_open(io.BytesIO(data), format)) as file:
        yield file


def _open(stream: io.BytesIO, format: str) -> ImageFile.ImageFile:
    if format == "HEIC":
        from pi_heif import HeifImageFile  # Registering it would change Pillow for the whole process.

        return cast(ImageFile.ImageFile, HeifImageFile(stream))
    if format in _OPTIONAL_CODECS and not features.check(_OPTIONAL_CODECS[format]):
        raise BadSampleError("unsupported", f"the installed Pillow was built without {format}")
    file = Image.open(stream, formats=[format])
    if format == "BMP":
        _restore_palette(file, stream.getvalue())
    return file


def _restore_palette(bmp: ImageFile.ImageFile, data: bytes) -> None:
    """Corrects Pillow, which takes a BMP with a black and white palette for 1 bit a pixel, and one with the first greys
    for 8 bits, whatever the header says."""
    depth = data[24 if data[14] == 12 else 28]
    if depth != {"1": 1, "L": 8}.get(bmp.mode, depth):
        greys = (0, 255) if bmp.mode == "1" else range(256)
        bmp._mode, bmp.palette = "P", ImagePalette.raw("RGB", bytes(grey for grey in greys for _ in range(3)))
        (tile,) = bmp.tile
        assert isinstance(tile.args, tuple)
        bmp.tile = [tile._replace(args=("P" if depth == 8 else f"P;{depth}", *tile.args[1:]))]


@contextmanager
def guarded(format: str) -> Iterator[None]:
    """Turns whatever a decoder raises within the block into a `BadSampleError`."""
    try:
        with _without_warnings():
            yield
    except (BadSampleError, MemoryError, ModuleNotFoundError):
        raise
    except Image.DecompressionBombError as error:
        raise BadSampleError("too_large", f"the {format} has more than 200 megapixels") from error
    except UnidentifiedImageError as error:
        raise BadSampleError("corrupt", f"the {format}'s header is damaged, cut short or of a rare kind") from error
    except Exception as error:  # Pillow's plugins raise nearly every built-in kind on damaged files.
        if any(words in str(error).lower() for words in ("truncated", "not enough", "not large enough", "end of file")):
            raise BadSampleError("truncated", f"the {format} is cut short") from error
        raise BadSampleError("corrupt", f"the {format} cannot be decoded: {error}") from error
