"""A seek index makes a render quicker, and nothing else: no index, good or bad, changes a pixel or a verdict."""

import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.exif import set_upright
from feedline_server.kernels.header import read_header
from feedline_server.kernels.interface import RAW, EncodedImage
from tests.kernels.pictures import (
    END,
    SAMPLINGS,
    baseline_options,
    encode,
    examples,
    exif,
    jpeg,
    one_pass,
    passes_for,
    photo,
    pillow_pixels,
    render,
    render_jpeg,
)
from tests.requirements import shared_data

WINDOW = [one_pass((20, 30, 40, 50))]


def index_of(kernel, file):
    return kernel.index([read_header(file)])[0]


@examples(120)
@given(st.integers(1, 90), st.integers(1, 200), baseline_options, st.integers(1, 8), st.booleans(), st.data())
def test_an_index_changes_no_pixel(native, extension, height, width, options, orientation, simd, data):
    # The comment makes room for marks, which a file this small would have few of.
    file = jpeg(height, width, exif=exif(orientation), comment=bytes(data.draw(st.integers(2000, 9000))), **options)
    image = read_header(file)
    passes = data.draw(passes_for(image.height, image.width))
    pixels, served = render_jpeg(extension, file, passes, index_of(native, file), simd=simd)
    assert served
    np.testing.assert_array_equal(pixels, render(native, file, passes))


@pytest.mark.parametrize("restarts", [0, 1, 5, 40])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_row_and_column_by_the_index_equals_the_full_decode(native, extension, sampling, restarts):
    file = jpeg(35, 131, sampling, quality=100, restart_marker_blocks=restarts)
    index = index_of(native, file)
    rows = [render_jpeg(extension, file, [one_pass((y, 0, 1, 131))], index) for y in range(35)]
    columns = [render_jpeg(extension, file, [one_pass((0, x, 35, 1))], index) for x in range(131)]
    assert all(served for _, served in rows + columns)
    np.testing.assert_array_equal(np.vstack([pixels for pixels, _ in rows]), pillow_pixels(file))
    np.testing.assert_array_equal(np.hstack([pixels for pixels, _ in columns]), pillow_pixels(file))


@pytest.mark.parametrize("every", [25, pytest.param(1, marks=pytest.mark.heavy)])
def test_real_photos_are_the_same_cold_indexed_and_decoded(native, extension, every):
    paths = sorted(shared_data("photos").rglob("*.jpg"))[::every] + sorted(shared_data("images").rglob("*.jpg"))
    rng = np.random.default_rng(0)
    for path in paths:
        file = path.read_bytes()
        image, index = read_header(file), index_of(native, file)
        assert image.multi_scan or len(index) <= 0.07 * len(file)
        size = np.array([image.height, image.width])
        corner = rng.integers(0, size)
        passes = [one_pass((*corner, *rng.integers(1, size - corner + 1)), (224, 224), flip=(0, 1))]

        indexed, served = render_jpeg(extension, file, passes, index)
        assert served == (index is not None)
        np.testing.assert_array_equal(indexed, render(native, file, passes))
        decoded = EncodedImage(set_upright(pillow_pixels(file), image.orientation), *size, RAW)
        out = np.zeros_like(indexed)
        assert not native.render([decoded], np.array([passes], np.int32), [out])
        np.testing.assert_array_equal(indexed, out)


def test_only_whole_baseline_jpegs_get_an_index(native, reference):
    files = [
        jpeg(64, 64, progressive=True),
        jpeg(64, 64)[:-400] + END,
        encode(Image.fromarray(photo(64, 64)).convert("CMYK"), "JPEG"),
        encode(photo(64, 64), "PNG"),
        encode(np.zeros((4000, 8), np.uint8), "JPEG"),  # One mark a row would outweigh the file.
        jpeg(64, 64),
    ]
    images = [EncodedImage(photo(4, 4), 4, 4, RAW), *map(read_header, files)]
    assert [index is not None for index in native.index(images)] == [False] * 6 + [True]
    assert reference.index(images) == [None] * 7
    assert native.index([]) == []


def test_a_damaged_index_is_passed_over(native, extension):
    file = jpeg(80, 100, quality=95)
    index, expected = index_of(native, file), render(native, file, WINDOW)
    flipped = [index[:at] + bytes([index[at] ^ 1 << at % 8]) + index[at + 1 :] for at in range(len(index))]
    for damaged in [*flipped, *(index[:size] for size in range(len(index))), index + b"\0"]:
        pixels, served = render_jpeg(extension, file, WINDOW, damaged)
        assert not served
        np.testing.assert_array_equal(pixels, expected)


def test_any_change_to_the_file_is_noticed(native, extension):
    file = jpeg(48, 48)
    index, passes, out = index_of(native, file), np.array([WINDOW], np.int32), [np.zeros((40, 50, 3), np.uint8)]
    for at in range(len(file)):
        changed = file[:at] + bytes([file[at] ^ 1 << at % 8]) + file[at + 1 :]
        assert extension.render_jpegs([changed], [1], [1], [index], passes, out)[1] == 0


def test_an_old_index_does_not_hide_damage_below_the_crop(kernel, native):
    file = jpeg(200, 100)
    with pytest.raises(BadSampleError) as caught:
        render(kernel, file[:-300] + END, WINDOW, seek_index=index_of(native, file))
    assert caught.value.reason == "truncated"


def test_the_format_is_that_of_its_version(native):
    """Indexes are stored. If this digest changes, so must the version."""
    index = index_of(native, jpeg(48, 200, quality=95, restart_marker_blocks=5))
    assert (native.index_version, hashlib.sha256(index).hexdigest()[:16]) == (1, "add6245e4b7a8e52")
