"""The scaled decode gives nearly the picture of the full one, in the same place."""

import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from feedline_server.kernels.header import read_header
from feedline_server.kernels.interface import reductions
from tests.kernels.pictures import (
    END,
    difference,
    encode,
    examples,
    exif,
    jpeg,
    jpeg_options,
    one_pass,
    photo,
    pillow_pixels,
    render,
    render_jpeg,
)


@pytest.mark.parametrize(
    ("window", "expected"),
    [((100, 100), 1), ((447, 9000), 1), ((448, 448), 2), ((3000, 895), 2), ((896, 1791), 4), ((1792, 9000), 8)],
)
def test_the_reduction_never_goes_below_the_outputs_resolution(window, expected):
    passes = [one_pass((5, 5, *window), (224, 224)), one_pass((0, 0, 224, 224), (8, 8))]
    assert reductions(np.array([passes])).tolist() == [expected]


@pytest.mark.parametrize("reduction", [2, 4, 8])
@pytest.mark.parametrize("sampling", [None, (1, 1), (2, 1), (1, 2), (2, 2), (4, 1)])
def test_a_plain_reduction_is_libjpegs_own(kernel, sampling, reduction):
    file, size = jpeg(64, 96, sampling), (64 // reduction, 96 // reduction)
    with Image.open(io.BytesIO(file)) as opened:
        opened.draft("RGB", size[::-1])
        expected = np.asarray(opened.convert("RGB"))
    np.testing.assert_array_equal(render(kernel, file, [one_pass((0, 0, 64, 96), size)], scaled=True), expected)


def jpeg_of_three_scans(height, width, across, down):
    """Pillow writes few subsamplings, so each component is the scan of a grey JPEG, and they share its tables."""
    sizes = [(height, width), *[(-(-height // down), -(-width // across))] * 2]
    files = [encode(photo(*size, seed=i, noise=120)[..., i], "JPEG") for i, size in enumerate(sizes)]
    frame, scan = files[0].index(b"\xff\xc0"), files[0].index(b"\xff\xda")
    components = bytes([1, across << 4 | down, 0, 2, 0x11, 0, 3, 0x11, 0])
    header = files[0][:frame] + struct.pack(">HHBHHB", 0xFFC0, 17, 8, height, width, 3) + components
    scans = [file[scan : scan + 5] + bytes([i + 1]) + file[scan + 6 : -2] for i, file in enumerate(files)]
    return header + files[0][frame + 13 : scan] + b"".join(scans) + END


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
@pytest.mark.parametrize("across", [1, 2, 3, 4])
@pytest.mark.parametrize("down", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(75, 131), (64, 128), (41, 23)])
def test_a_crop_of_a_jpeg_of_several_scans_is_part_of_the_whole(native, size, down, across, reduction):
    file, (height, width) = jpeg_of_three_scans(*size, across, down), np.array(size) // reduction
    with Image.open(io.BytesIO(file)) as opened:
        opened.draft("RGB", (width, height))
        whole = np.asarray(opened)
    random = np.random.default_rng(0)
    for _ in range(16):
        (top, bottom), (left, right) = (sorted(random.choice(side + 1, 2, replace=False)) for side in (height, width))
        window = top, left, bottom - top, right - left
        found = render(native, file, [one_pass([n * reduction for n in window], window[2:])], scaled=True)
        np.testing.assert_array_equal(found, whole[top:bottom, left:right])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("reduction", [2, 4, 8])
def test_the_crop_stays_in_place_to_a_fraction_of_a_pixel(kernel, reduction, orientation):
    """On these slopes, a crop that is off by one full-size pixel is off by two levels."""
    y, x = np.mgrid[:115, :121]
    file = encode(
        np.dstack([2 * y, 2 * x, x + y]).astype(np.uint8), "JPEG", quality=100, subsampling=0, exif=exif(orientation)
    )
    side = 72 // reduction
    for corner in range(9, 17):
        passes = [one_pass((corner, 27 - corner, 83, 77), (side, side), (1, 1, side - 2, side - 2))]
        assert reductions(np.array([passes])) == reduction
        shift = render(kernel, file, passes, scaled=True).astype(int) - render(kernel, file, passes)
        assert np.abs(shift.mean(axis=(0, 1))).max() < 0.7


@st.composite
def shrinking_passes(draw):
    reduction, resized = draw(st.sampled_from([2, 4, 8])), (draw(st.integers(1, 12)), draw(st.integers(1, 12)))
    size = [side * reduction + draw(st.integers(0, side * reduction - 1)) for side in resized]
    corner, kept = (draw(st.integers(-9, 60)), draw(st.integers(-9, 60))), draw(st.sampled_from([None, (-1, 1, 9, 9)]))
    flip = draw(st.integers(0, 1)), draw(st.integers(0, 1))
    return [one_pass((*corner, *size), resized, kept, flip, draw(st.sampled_from(["bilinear", "bicubic"])))]


sides = st.integers(1, 130)


@examples(100)
@given(sides, sides, jpeg_options, st.integers(1, 8), shrinking_passes())
def test_every_native_path_gives_the_same_bytes(native, extension, height, width, options, orientation, passes):
    file = jpeg(height, width, exif=exif(orientation), comment=bytes(4000), **options)
    (index,), (reduction,) = native.index([read_header(file)]), reductions(np.array([passes])).tolist()
    indexed, served = render_jpeg(extension, file, passes, index, reduction)
    assert served == (not read_header(file).multi_scan)
    np.testing.assert_array_equal(indexed, render(native, file, passes, scaled=True))
    plain, _ = render_jpeg(extension, file, passes, None, reduction, simd=False, own_huffman=False)
    np.testing.assert_array_equal(indexed, plain)


@examples(40)
@given(sides, sides, st.integers(1, 8), shrinking_passes())
def test_the_kernels_agree(native, reference, height, width, orientation, passes):
    file = jpeg(height, width, exif=exif(orientation))
    assert difference(*(render(kernel, file, passes, scaled=True) for kernel in (native, reference))).max() <= 1


def test_small_crops_and_other_formats_are_left_alone(kernel):
    for file, resized in (jpeg(64, 64), (33, 8)), (encode(photo(64, 64), "PNG"), (8, 8)):
        passes = [one_pass((0, 0, 64, 64), resized)]
        np.testing.assert_array_equal(render(kernel, file, passes, scaled=True), render(kernel, file, passes))


def test_nearest_is_left_alone(kernel):
    file, passes = jpeg(64, 64), [one_pass((0, 0, 64, 64), (8, 8), interpolation="nearest")]
    np.testing.assert_array_equal(render(kernel, file, passes, scaled=True), pillow_pixels(file)[4::8, 4::8])


def test_damage_is_found_all_the_same(kernel):
    image, passes = read_header(jpeg(200, 64)[:-300] + END), np.array([[one_pass((0, 0, 32, 32), (4, 4))]], np.int32)
    assert kernel.render([image], passes, [np.zeros((4, 4, 3), np.uint8)], scaled=True)[0].reason == "truncated"
