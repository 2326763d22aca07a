"""Every kind of file gives what a viewer shows, under both kernels."""

import struct
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from feedline_server.kernels.header import read_header
from tests.kernels.pictures import (
    difference,
    encode,
    exif,
    jpeg,
    one_pass,
    photo,
    pillow_pixels,
    png,
    png_chunk,
    render,
)
from tests.requirements import shared_data

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
WHITE = [255, 255, 255]


def as_rgb(grey):
    return np.dstack([np.asarray(grey)] * 3)


def turned_by_pillow(pixels, orientation):
    picture = Image.fromarray(pixels)
    picture.getexif()[0x0112] = orientation
    return np.asarray(ImageOps.exif_transpose(picture))


def tiff(samples, depth, photometric):
    height, width, channels = samples.shape
    bits = samples.reshape(height, -1, 1) >> np.arange(depth)[::-1] & 1
    strip = samples.astype("<u2").tobytes() if depth == 16 else b"".join(np.packbits(row).tobytes() for row in bits)
    tags = {256: width, 257: height, 258: depth, 259: 1, 262: photometric, 273: 8, 277: channels, 279: len(strip)}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP", "TIFF", "PPM", "JPEG2000"])
def test_lossless_formats_give_their_pixels(kernel, format):
    pixels = photo(13, 17)
    np.testing.assert_array_equal(render(kernel, encode(pixels, format, lossless=True)), pixels)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True, "subsampling": 0}])
def test_a_jpeg_gives_pillows_pixels(kernel, options):
    file = encode(photo(33, 47), "JPEG", **options)
    np.testing.assert_array_equal(render(kernel, file), pillow_pixels(file))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_upright_before_the_crop(kernel, format, orientation):
    pixels = photo(24, 40)
    upright = turned_by_pillow(pillow_pixels(encode(pixels, format)), orientation)
    file = encode(pixels, format, exif=exif(orientation))
    assert (read_header(file).height, read_header(file).width) == upright.shape[:2]
    np.testing.assert_array_equal(render(kernel, file, [one_pass((2, 3, 17, 11))]), upright[2:19, 3:14])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "tags", [exif(0), exif(9), exif(6)[:20], b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\xff"]
)
def test_an_invalid_orientation_means_upright(kernel, format, tags):
    pixels = photo(8, 16)
    expected = pillow_pixels(encode(pixels, format))
    np.testing.assert_array_equal(render(kernel, encode(pixels, format, exif=tags)), expected)


def test_a_pngs_orientation_is_found_wherever_it_is_kept(kernel):
    pixels, text = photo(8, 16), PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif(6))}\n{exif(6).hex()}\n")
    for file in png(pixels, 8, RGB, after=png_chunk(b"eXIf", exif(6)[6:])), encode(pixels, "PNG", pnginfo=text):
        np.testing.assert_array_equal(render(kernel, file), turned_by_pillow(pixels, 6))


def test_real_photos_in_every_orientation(kernel):
    paths = sorted(shared_data("images/exif").glob("*.jpg"))
    assert len(paths) == 9
    for path in paths:
        with Image.open(path) as file:
            expected = np.asarray(ImageOps.exif_transpose(file).convert("RGB"))[101:400, 203:500]
        np.testing.assert_array_equal(render(kernel, path.read_bytes(), [one_pass((101, 203, 299, 297))]), expected)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("L", "PNG"), ("1", "PNG"), ("1", "TIFF"), ("1", "BMP"), ("P", "PNG"), ("P", "GIF"), ("P", "BMP")],
)
def test_grey_palette_and_one_bit_images(kernel, mode, format):
    file = encode(Image.fromarray(photo(16, 16)).convert(mode), format)
    np.testing.assert_array_equal(render(kernel, file), pillow_pixels(file))


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_not_inverted(kernel, format):
    file = encode(Image.new("CMYK", (8, 8), (0, 255, 255, 55)), format, quality=100 if format == "JPEG" else None)
    assert difference(render(kernel, file)[4, 4], [200, 0, 0]).max() <= 1


def test_ycck(kernel):
    # Stored inverted, as Adobe does: Y = 76, Cb = 85 and Cr = 255 are full cyan ink, and K = 255 is no black.
    file = bytearray(encode(Image.new("CMYK", (8, 8), (255 - 76, 255 - 85, 0, 0)), "JPEG", quality=100))
    file[file.index(b"Adobe") + 11] = 2
    assert difference(render(kernel, bytes(file))[4, 4], [0, 255, 255]).max() <= 2


def test_sixteen_bits_are_scaled_not_clipped(kernel):
    colour = photo(6, 10).astype(np.uint16) * 257
    grey, opaque = colour[..., :1], np.full((6, 10, 1), 0xFFFF)
    for file in png(colour, 16, RGB), png(np.dstack([colour, opaque]), 16, RGBA), tiff(colour, 16, 2):
        np.testing.assert_array_equal(render(kernel, file), colour // 257)
    for file in (
        png(grey, 16, GREY),
        png(np.dstack([grey, opaque]), 16, GREY_ALPHA),
        tiff(grey, 16, 1),
        tiff(0xFFFF - grey, 16, 0),
        tiff(grey >> 4, 12, 1),
        b"P5 10 6 65535\n" + grey.astype(">u2").tobytes(),
    ):
        np.testing.assert_array_equal(render(kernel, file), as_rgb(grey // 257))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_alpha_is_composited_on_white(kernel, format):
    file = encode(np.array([[[200, 0, 40, alpha] for alpha in (0, 51, 255)]], np.uint8), format, lossless=True)
    assert render(kernel, file).tolist() == [[WHITE, [244, 204, 212], [200, 0, 40]]]


@pytest.mark.parametrize("depth", [8, 16])
def test_grey_with_alpha_is_composited_on_white(kernel, depth):
    samples = np.array([[[0, 0], [0, 51], [0, 255]]]) * (257 if depth == 16 else 1)
    np.testing.assert_array_equal(render(kernel, png(samples, depth, GREY_ALPHA)), as_rgb([[255, 204, 0]]))


def test_transparent_palette_entries_are_composited_on_white(kernel):
    chunks = png_chunk(b"PLTE", bytes([200, 0, 40] * 3)) + png_chunk(b"tRNS", bytes([0, 51]))
    assert render(kernel, png([[0, 1, 2]], 2, PALETTE, chunks)).tolist() == [[WHITE, [244, 204, 212], [200, 0, 40]]]

    picture = Image.frombytes("P", (2, 1), bytes([0, 1]))
    picture.putpalette([9, 9, 9, 200, 0, 40])
    assert render(kernel, encode(picture, "GIF", transparency=0)).tolist() == [[WHITE, [200, 0, 40]]]


@pytest.mark.parametrize(
    ("depth", "key", "other", "shown"),
    [
        (1, 0, 1, 255),
        (1, 1, 0, 0),
        (2, 1, 2, 170),
        (4, 3, 4, 68),
        (8, 7, 8, 8),
        (16, 0x0707, 0x0708, 7),
        (16, 7, 0x707, 7),
    ],
)
def test_a_grey_colour_key_hides_that_value_alone(kernel, depth, key, other, shown):
    file = png([[key, other]], depth, GREY, png_chunk(b"tRNS", struct.pack(">H", key)))
    np.testing.assert_array_equal(render(kernel, file), as_rgb([[255, shown]]))


@pytest.mark.parametrize(("depth", "unit", "shown"), [(8, 1, [1, 2, 4]), (16, 257, [1, 2, 3])])
def test_an_rgb_colour_key_hides_that_colour_alone(kernel, depth, unit, shown):
    key = [unit, 2 * unit, 3 * unit]
    file = png([[key, [*key[:2], key[2] + 1]]], depth, RGB, png_chunk(b"tRNS", struct.pack(">3H", *key)))
    assert render(kernel, file).tolist() == [[WHITE, shown]]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(kernel, format):
    first, second = Image.new("RGB", (8, 8), (250, 0, 0)), Image.new("RGB", (8, 8), (0, 0, 250))
    file = encode(first, format, save_all=True, append_images=[second], lossless=True)
    assert difference(render(kernel, file)[4, 4], [250, 0, 0]).max() <= 2


def test_pngsuite_matches_libpng(kernel):
    paths = sorted(shared_data("images/pngsuite").glob("*.png"))
    import tensorflow as tf  # After the skip: the machines of `make gpu-check` have neither.

    assert len(paths) > 150
    for path in paths:
        file = path.read_bytes()
        rgba = tf.io.decode_png(file, channels=4).numpy() / 255
        if file[25] < GREY_ALPHA and b"tRNS" not in file:
            rgba[..., 3] = 1  # Below 8 bits, the alpha that TensorFlow adds is not opaque.
        expected = (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]) * 255
        assert difference(render(kernel, file), expected.round()).max() <= 1, path.name


def test_an_image_above_pillows_own_limit_opens_without_a_warning():
    for file in png([[0]], 1, GREY, size=(10_000, 20_000)), encode(Image.new("1", (20_000, 10_000)), "TIFF"):
        assert (read_header(file).height, read_header(file).width) == (10_000, 20_000)


@pytest.mark.heavy
@pytest.mark.parametrize(("mode", "format"), [("L", "JPEG"), ("1", "TIFF")])
def test_an_image_of_200_megapixels_renders(kernel, mode, format):
    file = encode(Image.new(mode, (20_000, 10_000), 255), format)
    assert (render(kernel, file, [one_pass((9000, 19_000, 1000, 1000), (8, 8))]) == 255).all()


def test_pillows_warnings_are_hidden_and_nobody_elses(kernel):
    file = png(photo(4, 4), 8, RGB, png_chunk(b"acTL", bytes(8)))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        np.testing.assert_array_equal(render(kernel, file), photo(4, 4))
        assert not seen
        pillow_pixels(file)
        assert "APNG" in str(seen[0].message)


@pytest.mark.parametrize(
    "blemish",
    [
        pytest.param(lambda file: file + b"\0\xff\xd8 more", id="bytes after the end"),
        pytest.param(lambda file: file[:-2] + bytes(30) + file[-2:], id="bytes before the end marker"),
        pytest.param(lambda file: file[:-2] + b"\xff\xff" + file[-2:], id="fill before the end marker"),
        pytest.param(lambda file: file.replace(b"\xff\xdb", b"junk\xff\xdb", 1), id="bytes between segments"),
        pytest.param(lambda file: file.replace(b"JFIF\0\1", b"JFIF\0\7", 1), id="unknown JFIF version"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_harmless_blemishes_change_nothing(kernel, blemish, options):
    file = jpeg(40, 40, **options)
    np.testing.assert_array_equal(render(kernel, blemish(file)), pillow_pixels(file))


def test_a_motion_jpeg_frame_gets_the_standard_huffman_tables(kernel):
    file = jpeg(40, 40)
    frame = file[: file.index(b"\xff\xc4")] + file[file.index(b"\xff\xda") :]
    np.testing.assert_array_equal(render(kernel, frame), pillow_pixels(file))


@pytest.mark.parametrize("greys", [[0, 255], [0, 1, 2]])
def test_a_bmp_with_a_short_palette_of_greys_keeps_its_depth(kernel, greys):
    picture = Image.fromarray(indices := photo(6, 8)[..., 0] % len(greys))
    picture.putpalette(np.repeat(greys, 3).tolist())
    file = encode(picture, "BMP")
    rows = (indices[::-1, ::2] << 4 | indices[::-1, 1::2]).tobytes()
    for data in file, file[:28] + b"\4" + file[29:-48] + rows:
        assert np.array_equal(render(kernel, data)[..., 1], np.take(greys, indices))
