"""Reads an image's upright size without decoding it. The steps need that size to draw their crops."""

from collections.abc import Sequence

from PIL import Image

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels import tiff_bands
from feedline_server.kernels.exif import read_orientation
from feedline_server.kernels.formats import check_complete, identify, png_chunk
from feedline_server.kernels.interface import MAX_PIXELS, EncodedImage, EncodedImages, Failures
from feedline_server.kernels.jpeg import read_frame
from feedline_server.kernels.pillow_guard import opened


def read_header(data: bytes, seek_index: bytes | None = None) -> EncodedImage:
    """Reads a file's header, and raises `BadSampleError` for damage that shows there. `Kernel.render` may find more."""
    format = "JPEG" if data.startswith(b"\xff\xd8\xff") else identify(data)
    plain_jpeg = multi_scan = False
    if format == "JPEG":
        frame = read_frame(data)
        height, width, orientation = frame.height, frame.width, frame.orientation
        plain_jpeg, multi_scan = frame.plain, frame.multi_scan
    elif format == "TIFF" and not tiff_bands.is_for_pillow(data):
        (height, width), orientation = tiff_bands.read_size(data), 1
    else:
        check_complete(data, format)
        with opened(data, format) as file:
            height, width, orientation = file.height, file.width, _orientation(data, file)

    if height * width > MAX_PIXELS:
        raise BadSampleError("too_large", f"the {format} claims {width} × {height} pixels, more than 200 megapixels")
    # The search starts at the scan, since a thumbnail in the header has an end marker of its own.
    if format == "JPEG" and data.rfind(b"\xff\xd9", frame.scan_start) < 0:
        raise BadSampleError("truncated", "the JPEG is cut short")
    if orientation >= 5:
        height, width = width, height
    return EncodedImage(data, height, width, format, orientation, plain_jpeg, multi_scan, seek_index)


def header_or_error(data: bytes, seek_index: bytes | None) -> EncodedImage | BadSampleError:
    try:
        return read_header(data, seek_index)
    except BadSampleError as error:
        # The error is copied, since its traceback would keep the file alive.
        return BadSampleError(error.reason, error.cause)


def read_headers(
    files: Sequence[bytes], seek_indexes: Sequence[bytes | None] | None = None
) -> tuple[EncodedImages, Failures]:
    """Does the work of `Kernel.read_headers`, one file at a time."""
    found = [*map(header_or_error, files, seek_indexes or [None] * len(files))]
    failures = {index: error for index, error in enumerate(found) if isinstance(error, BadSampleError)}
    return EncodedImages.of([image for image in found if isinstance(image, EncodedImage)]), failures


def _orientation(data: bytes, file: Image.Image) -> int:
    """Returns the orientation that is still to be applied. XMP's orientation counts only in a TIFF, and the rotation of
    a HEIC or AVIF file comes before its EXIF."""
    if file.format in ("TIFF", "HEIF"):
        return 1  # The decoders of these formats turn the picture themselves, and give its upright size.
    if file.format != "PNG":
        return read_orientation(file.info.get("exif") or b"")
    # Pillow would decode the whole picture to get at a chunk behind it.
    if exif := png_chunk(data, b"eXIf"):
        return read_orientation(exif)
    try:  # ImageMagick's way: three lines of heading, and then hexadecimal digits.
        return read_orientation(bytes.fromhex(file.info.get("Raw profile type exif", "").split("\n", 3)[-1]))
    except ValueError:
        return 1
