"""TIFFs with bands, against the values that were written into them."""

import io

import numpy as np
import pytest

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.header import read_header
from tests.kernels.pictures import photo, refusal, render

LAYOUTS = [
    {},
    {"byteorder": ">", "bigtiff": True},
    {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
    {"compression": "zlib", "tile": (16, 16)},
    {"tile": (16, 16)},
]


def tiff(bands, planar=False, **options):
    import tifffile

    if bands.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(file := io.BytesIO(), np.moveaxis(bands, -1, 0) if planar else bands, **options)
    return file.getvalue()


def in_every_layout(bands, **options):
    for values in bands, bands.astype(np.uint16) << 8 | 7:
        for planar in False, True:
            yield from (tiff(values, planar, **options, **layout) for layout in LAYOUTS)


@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("count", [3, 4])
def test_the_first_three_bands_are_the_colours_however_they_are_stored(native, photometric, count):
    bands = np.dstack([pixels := photo(20, 30), photo(20, 30, 1)])[..., :count]
    extras = [0] * (count - (3 if photometric == "rgb" else 1))
    for file in in_every_layout(bands, photometric=photometric, extrasamples=extras):
        assert np.array_equal(render(native, file), pixels)


def test_every_kernel_reads_bands(kernel):
    assert np.array_equal(render(kernel, tiff(pixels := photo(6, 8), photometric="minisblack")), pixels)


@pytest.mark.parametrize(("photometric", "colours"), [("rgb", 3), ("minisblack", 3), ("minisblack", 1)])
def test_a_band_that_the_file_calls_alpha_is_composited(native, photometric, colours):
    pixels, alpha = photo(20, 30)[..., :colours], photo(20, 30, 1)[..., :1]
    premultiplied = np.rint(pixels * (alpha / 255)).astype(np.uint8)
    unnamed = [0] * (colours - 1) * (photometric != "rgb")
    for kind, stored in (2, pixels), (1, premultiplied):
        for file in in_every_layout(np.dstack([stored, alpha]), photometric=photometric, extrasamples=[*unnamed, kind]):
            assert np.abs(render(native, file).astype(int) - (255 - alpha.astype(int) + premultiplied)).max() <= 2


def test_a_fourth_band_of_which_the_file_says_nothing_is_no_alpha(native):
    file = tiff(np.dstack([pixels := photo(6, 8), np.zeros((6, 8), np.uint8)]), photometric="rgb", byteorder="<")
    untagged = file.replace(b"\x52\x01\x03\0\x01\0\0\0", b"\xe8\xfd\x03\0\x01\0\0\0")
    assert untagged != file
    assert np.array_equal(render(native, untagged), pixels)


def test_inks_may_lie_apart(native):
    inks = np.dstack([255 - (pixels := photo(20, 30)), np.zeros((20, 30), np.uint8)])
    for file in in_every_layout(inks, photometric="separated"):
        assert np.array_equal(render(native, file), pixels)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_bands_stand_upright(native, orientation, turns):
    file = tiff(pixels := photo(6, 8), True, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(render(native, file), np.rot90(pixels, turns))


def test_bands_that_make_no_picture_are_refused(native):
    for count in 5, 13:
        for planar in False, True:
            assert f"{count} bands" in refusal(native, tiff(np.zeros((6, 8, count), "u1"), planar, photometric=1)).cause
    for dtype in "i1", "i2", "u4", "f8":
        assert "no agreed white" in refusal(native, tiff(np.zeros((6, 8), dtype))).cause


def test_damaged_bands_give_pixels_or_a_bad_sample_and_print_nothing(native, capfd, caplog):
    random = np.random.RandomState(0)
    for file in in_every_layout(photo(20, 30), photometric="minisblack"):
        assert refusal(native, file[:-20]).reason == "truncated"
        for _ in range(20):
            damaged = np.frombuffer(file, np.uint8).copy()
            damaged[random.randint(0, 400, 3)] = random.randint(0, 256, 3)
            try:
                image = read_header(damaged.tobytes())
                if image.height * image.width < 1e6:
                    render(native, image.data)
            except BadSampleError:
                pass
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")
