"""A mask's values, against those that were written into its file."""

import numpy as np
import pytest
from PIL import Image

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.header import read_header
from feedline_server.kernels.masks import decode_mask
from tests.kernels.pictures import encode, png, png_chunk
from tests.kernels.test_pixels import tiff as packed_tiff
from tests.kernels.test_tiff import tiff

CLASSES = np.arange(48).reshape(6, 8) % 4
SHAPE = np.where(CLASSES == 3, 255, 0)
GREY_ALPHA, RGB, RGBA = 4, 2, 6


def assert_mask(file, expected):
    values = decode_mask(read_header(file))
    assert (values.dtype.kind in "ui", values.tolist()) == (True, expected.tolist())


def layers(*values):
    return np.dstack([np.broadcast_to(each, CLASSES.shape) for each in values])


@pytest.mark.parametrize("values", [CLASSES, CLASSES * 1000])
def test_sixteen_bits_in_several_channels_keep_their_values(values):
    rgb = layers(values, values, values)
    assert_mask(png(rgb, 16, RGB), values)
    assert_mask(png(rgb, 16, RGB, png_chunk(b"tRNS", bytes(6))), values)
    assert_mask(png(layers(values, 65535), 16, GREY_ALPHA), values)
    assert_mask(png(layers(values, values, values, 65535), 16, RGBA), values)
    assert_mask(b"P6 8 6 65535\n" + rgb.astype(">u2").tobytes(), values)
    for planar in False, True:
        assert_mask(tiff(rgb.astype(np.uint16), planar, photometric="rgb"), values)


def test_colours_that_differ_only_in_their_low_bytes_are_colours():
    with pytest.raises(BadSampleError, match="in colour"):
        decode_mask(read_header(png(layers(CLASSES, 0, 0), 16, RGB)))


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (255, 0, 0)])
@pytest.mark.parametrize("alpha", [SHAPE, CLASSES, 0 * SHAPE])
def test_a_mask_may_be_the_alpha_of_one_colour(colour, alpha):
    pixels = layers(*colour, alpha).astype(np.uint8)
    files = [png(pixels, 8, RGBA), png(pixels, 16, RGBA), png(pixels[..., 2:], 8, GREY_ALPHA)]
    for file in *files, encode(pixels, "TIFF"), encode(pixels, "WEBP", lossless=True, exact=True):
        assert_mask(file, alpha)


@pytest.mark.parametrize("alpha", [255, 128, 0, np.where(CLASSES, 255, 0), CLASSES * 80])
def test_an_alpha_that_adds_nothing_is_passed_over(alpha):
    assert_mask(png(layers(CLASSES, alpha), 8, GREY_ALPHA), CLASSES)


def test_an_opaque_mask_of_one_class_keeps_it():
    assert_mask(png(layers(3, 255), 8, GREY_ALPHA), np.full_like(CLASSES, 3))


def test_a_mask_with_one_picture_in_grey_and_another_in_alpha_is_refused():
    with pytest.raises(BadSampleError, match="alpha"):
        decode_mask(read_header(png(layers(CLASSES, np.where(np.eye(6, 8), 0, 255)), 8, GREY_ALPHA)))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "?"])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "zlib"}, {"photometric": "miniswhite"}])
def test_a_tiff_mask_may_have_any_type(dtype, options):
    values = (CLASSES - 1).astype(dtype)  # That is the largest number of an unsigned type.
    assert_mask(tiff(values, **options), values if dtype[0] in "ui" else values.astype(int))


@pytest.mark.parametrize("odd", [0.5, np.nan, np.inf])
def test_fractions_are_no_classes(odd):
    with pytest.raises(BadSampleError, match="fractions"):
        decode_mask(read_header(tiff(np.where(CLASSES, CLASSES, odd))))


@pytest.mark.parametrize("depth", [2, 4, 12])
def test_no_depth_is_stretched(depth):
    import imagecodecs

    largest, stored = 2**depth - 1, CLASSES.astype(">u2" if depth > 8 else "u1")
    assert_mask(packed_tiff(CLASSES[..., None], depth, 1), CLASSES)
    assert_mask(b"P5\n# 9 9\n8 6\n%d\n" % largest + stored.tobytes(), CLASSES)
    assert_mask(b"P2 8 6 %d\n" % largest + b" ".join(b"%d" % value for value in CLASSES.ravel()), CLASSES)
    native = stored.astype(stored.dtype.newbyteorder("="))
    for values in native, layers(native, native, native):
        assert_mask(imagecodecs.jpeg2k_encode(values, level=0, bitspersample=depth), CLASSES)


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize("greys", [[0, 255], [0, 85, 170, 255], [0, 1, 2, 3], [255, 0]])
def test_a_palette_of_greys_gives_its_indices(format, greys):
    picture = Image.fromarray((values := CLASSES % len(greys)).astype(np.uint8))
    picture.putpalette(np.repeat(greys, 3).tolist())
    assert_mask(encode(picture, format), values)
