"""Decodes masks to their raw class numbers, and applies their image's passes by nearest. All kernels share this."""

import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels import tiff_bands
from feedline_server.kernels.exif import set_upright
from feedline_server.kernels.formats import check_png_length, check_png_sums
from feedline_server.kernels.interface import FLIP, KEPT, RESIZED, WINDOW, EncodedImage
from feedline_server.kernels.pillow_guard import opened

_BYTES_PER_PIXEL = 24
_Stored: TypeAlias = tuple[NDArray[Any], NDArray[Any] | None]
"""A file's channels as height × width × channels, and its alpha if it has one."""
_PNG_GREY, _PNG_CHANNELS = 0, {2: 3, 4: 2, 6: 4}
_NETPBM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\r\n]*)++(\d+)){3}\s")
_ONE_NUMBER = "a mask holds one class number for each pixel"


def mask_memory(image: EncodedImage) -> int:
    """Returns the most bytes that `decode_mask` holds at once, which its caller claims from the kernel's budget."""
    return image.height * image.width * _BYTES_PER_PIXEL


def decode_mask(image: EncodedImage) -> NDArray[Any]:
    """Returns a mask as height × width. A palette gives its indices, and nothing is scaled or composited."""
    return set_upright(_whole_numbers(_one_channel(*_stored(image))), image.orientation)


def _stored(image: EncodedImage) -> _Stored:
    data, format = image.file, image.format
    if format == "TIFF" and not tiff_bands.is_for_pillow(data):
        return tiff_bands.read_bands(data)[:2]
    if format == "HEIC":
        raise BadSampleError("unsupported", "a HEIC file does not keep class numbers; save masks as PNG")
    if format == "PNG":
        check_png_sums(data)
    with opened(data, format) as file:
        if file.mode not in ("1", "L", "P", "LA", "PA", "RGB", "RGBA") and not file.mode.startswith("I"):
            raise BadSampleError("unsupported", f"it is in colour; {_ONE_NUMBER}")
        depth, white_is_zero = data[24] if format == "PNG" else 8, False
        if isinstance(file, TiffImagePlugin.TiffImageFile):
            depth = file.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
            white_is_zero = file.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, 0) == 0
            if depth > 8 and len(file.getbands()) > 1:
                return tiff_bands.read_bands(data)[:2]
        file.load()
        if format == "PNG":
            check_png_length(data)
        values = _exact(data, file)
        if values is None:
            values = np.asarray(file)
            if file.mode in ("1", "L"):  # Pillow has scaled these values for display.
                values = np.asarray(file.convert("L"))
                largest = 1 if file.mode == "1" else 2**depth - 1
                values = (~values if white_is_zero else values) // (255 // largest)
    values = np.atleast_3d(values)
    return (values[..., :-1], values[..., -1]) if values.shape[2] in (2, 4) else (values, None)


def _exact(data: bytes, file: Image.Image) -> NDArray[Any] | None:
    """Decodes the formats whose bit depth Pillow may reduce, which would turn small class numbers into zeros."""
    if file.format == "PPM" and (header := _NETPBM_HEADER.match(data)):
        dtype, body = np.dtype(np.uint8 if int(header[2]) < 256 else ">u2"), data[header.end() :]
        as_text = header[1] in b"23"
        numbers = np.array(re.sub(rb"#[^\r\n]*", b"", body).split(), dtype) if as_text else body
        count = file.height * file.width * len(file.getbands())
        return np.frombuffer(numbers, dtype, count).reshape(file.height, file.width, -1)
    is_deep_png = file.format == "PNG" and data[24] == 16 and data[25] != _PNG_GREY
    if not is_deep_png and file.format not in ("JPEG2000", "AVIF"):
        return None
    import imagecodecs

    if is_deep_png:  # A colour key would come as one more channel.
        return np.asarray(imagecodecs.png_decode(data)[..., : _PNG_CHANNELS[data[25]]])
    if file.format == "AVIF":
        return np.asarray(imagecodecs.avif_decode(data, index=0))
    return None if file.mode in ("P", "PA") else np.asarray(imagecodecs.jpeg2k_decode(data))


def _one_channel(channels: NDArray[Any], alpha: NDArray[Any] | None) -> NDArray[Any]:
    """Picks the channel that holds the classes. Drawing programs put a mask into the alpha of one colour, or draw its
    classes on a transparent ground."""
    if alpha is not None and (channels == channels[0, 0]).all() and (alpha.min() != alpha.max() or not alpha.any()):
        return alpha
    grey = channels[..., 0]
    if channels.shape[2] > 1 and (channels != channels[..., :1]).any():
        raise BadSampleError("unsupported", f"it is in colour; {_ONE_NUMBER}")
    if alpha is not None and alpha.min() != alpha.max() and np.isin(grey[alpha == 0], grey[alpha != 0]).any():
        raise BadSampleError("unsupported", f"its alpha and its grey values show different things; {_ONE_NUMBER}")
    return grey


def _whole_numbers(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind in "fc":
        if not ((np.abs(values) < np.float64(2**63)).all() and (values == np.rint(values.real)).all()):
            raise BadSampleError("unsupported", f"it holds fractions or NaN; {_ONE_NUMBER}")
        return values.real.astype(np.int64)
    # A mask of one byte a pixel is taken to fit uint8.
    return values.astype({"b1": np.uint8, "i1": np.int16}.get(values.dtype.str[1:], values.dtype), copy=False)


def render_mask(mask: NDArray[Any], passes: NDArray[Any], fill: int, out: NDArray[Any]) -> None:
    """Applies the passes of one image to its mask, with `fill` wherever they reach beyond it."""
    (rows, rows_inside), (columns, columns_inside) = (_sources(passes, axis, mask.shape[axis]) for axis in (0, 1))
    out[:] = mask.take(rows, axis=0).take(columns, axis=1)
    out[~rows_inside] = fill
    out[:, ~columns_inside] = fill


def _sources(passes: NDArray[Any], axis: int, size: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the mask's coordinate for each coordinate of the output along one axis, and whether it is in the mask."""
    input_sizes = [size, *passes[:-1, KEPT][:, 2 + axis].tolist()]
    places = np.arange(passes[-1, KEPT][2 + axis])
    inside = np.ones(len(places), np.bool_)
    for numbers, input_size in zip(passes[::-1].tolist(), input_sizes[::-1], strict=True):
        (start, length), (kept_start, kept_length) = numbers[WINDOW][axis::2], numbers[KEPT][axis::2]
        resized = numbers[RESIZED][axis]
        places = kept_start + (kept_length - 1 - places if numbers[FLIP][axis] else places)
        inside &= (places >= 0) & (places < resized)
        places = start + (2 * places + 1) * length // (2 * resized)  # The pixel under this one's centre.
        inside &= (places >= 0) & (places < input_size)
        places = places.clip(0, input_size - 1)
    return places, inside
