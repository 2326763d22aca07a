"""Decodes every image that is not a plain JPEG to the upright RGB that a viewer shows. All kernels share this."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels import tiff_bands
from feedline_server.kernels.exif import set_upright
from feedline_server.kernels.formats import check_png_length, check_png_sums, identify, png_chunk
from feedline_server.kernels.interface import RAW, EncodedImage, Pixels
from feedline_server.kernels.pillow_guard import opened

# The peak is Pillow's picture, its converted copy and the white ground at 4 bytes each, and the array twice.
BYTES_PER_PIXEL = 18

_PNG_GREY, _PNG_RGB = 0, 2


def decode(image: EncodedImage) -> Pixels:
    if image.format == RAW:
        return image.pixels
    format = image.format or identify(image.file)
    if format == "TIFF" and not tiff_bands.is_for_pillow(image.file):
        return np.asarray(_on_white(tiff_bands.read_bands(image.file).picture()))
    if format == "PNG":
        check_png_sums(image.file)
    with opened(image.file, format) as file:
        file.load()
        if format == "PNG" and _may_be_unfinished(file):
            check_png_length(image.file)
        hidden = _colour_keyed(image.file, file) if format == "PNG" else None
        if hidden is None:
            pixels = np.asarray(_on_white(_to_eight_bits(file)))
        else:
            del file.info["transparency"]
            pixels = np.array(_to_eight_bits(file).convert("RGB"))
            pixels[hidden] = 255
    pixels = set_upright(pixels, image.orientation)
    if pixels.shape[:2] != (image.height, image.width):
        raise BadSampleError("corrupt", f"the {format}'s picture is not the size that its header gives")
    return pixels


def _may_be_unfinished(png: Image.Image) -> bool:
    return "interlace" in png.info or not np.asarray(png.crop((0, png.height - 1, png.width, png.height))).any()


def _to_eight_bits(file: Image.Image) -> Image.Image:
    """Reduces deep grey to its high byte. Pillow does that for deep colour, but would clip deep grey."""
    if not file.mode.startswith("I"):
        return file
    depth, white_is_zero = 16, False
    if isinstance(file, TiffImagePlugin.TiffImageFile):
        depth = file.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0]
        white_is_zero = file.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    grey = (np.asarray(file) >> (depth - 8)).astype(np.uint8)
    return Image.fromarray(~grey if white_is_zero else grey)


def _on_white(picture: Image.Image) -> Image.Image:
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    ground = Image.new("RGB", picture.size, "white")
    ground.paste(layer, mask=layer)
    return ground


def _colour_keyed(data: bytes, file: Image.Image) -> NDArray[np.bool_] | None:
    """Finds the pixels of a PNG that have its one transparent colour. Pillow compares that rightly only at 8 bits."""
    depth, colour_type = data[24:26]
    if colour_type not in (_PNG_GREY, _PNG_RGB) or "transparency" not in file.info:
        return None
    largest = (1 << depth) - 1
    key = np.frombuffer(png_chunk(data, b"tRNS"), ">u2", count=len(file.getbands())) & largest
    if colour_type == _PNG_GREY:
        if depth == 16:
            return np.asarray(np.asarray(file) == key[0])
        return np.asarray(np.asarray(file.convert("L")) == key[0] * (255 // largest))
    if depth == 8:
        return np.asarray((np.asarray(file) == key).all(axis=2))
    # Pillow drops the low bytes. Told that the byte order is the other one, it drops the high bytes instead.
    with opened(data, "PNG") as low:
        low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
        return np.asarray((np.asarray(file) == key >> 8).all(axis=2) & (np.asarray(low) == key & 255).all(axis=2))
