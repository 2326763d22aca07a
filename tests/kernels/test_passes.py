import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.kernels.header import read_header
from tests.kernels.pictures import (
    END,
    canvas,
    difference,
    encode,
    examples,
    exif,
    jpeg,
    one_pass,
    passes_for,
    photo,
    pillow_passes,
    pillow_pixels,
    refusal,
    render,
)
from tests.requirements import shared_data

sides = st.integers(1, 60)


@examples(60)
@given(sides, sides, st.data())
def test_any_passes_match_pillow_to_a_level_per_rounding(kernel, height, width, data):
    pixels, passes = photo(height, width), data.draw(passes_for(height, width))
    rendered = render(kernel, encode(pixels, "BMP"), passes)
    assert difference(rendered, pillow_passes(pixels, passes)).max() <= len(passes) + 1


@examples(40)
@given(sides, sides, st.data())
def test_the_kernels_agree(native, reference, height, width, data):
    file, passes = jpeg(height, width), data.draw(passes_for(height, width, most=1))
    assert difference(render(native, file, passes), render(reference, file, passes)).max() <= 1


def test_the_validation_recipe_is_close_to_pillow_on_real_photos(kernel):
    means = []
    for path in sorted(shared_data("photos/clothing").rglob("*.jpg"))[::60]:
        pixels = pillow_pixels(path.read_bytes())
        height, width = (side * 256 // min(pixels.shape[:2]) for side in pixels.shape[:2])
        centre = ((height - 224) // 2, (width - 224) // 2, 224, 224)
        passes = [one_pass((0, 0, *pixels.shape[:2]), (height, width), centre)]
        means.append(difference(render(kernel, path.read_bytes(), passes), pillow_passes(pixels, passes)).mean())
    assert max(means) < 0.3


@pytest.mark.parametrize("size", [(23, 31), (97, 150)])
@pytest.mark.parametrize(("interpolation", "most"), [("nearest", 0), ("bicubic", 2)])
def test_the_other_interpolations_are_pillows_at_sharp_edges(kernel, interpolation, most, size):
    file = encode(np.where(photo(48, 64, noise=255) > 127, 255, 0).astype(np.uint8), "PNG")
    passes = [one_pass((0, 0, 48, 64), size, interpolation=interpolation)]
    assert difference(render(kernel, file, passes), pillow_passes(pillow_pixels(file), passes)).max() <= most


def test_an_image_smaller_than_the_crop_is_padded_with_black(kernel):
    file = jpeg(10, 12)
    expected = np.pad(pillow_pixels(file), [(3, 3), (2, 2), (0, 0)])
    np.testing.assert_array_equal(render(kernel, file, [one_pass((-3, -2, 16, 16))]), expected)
    np.testing.assert_array_equal(render(kernel, file, [one_pass((0, 0, 10, 12), kept=(-3, -2, 16, 16))]), expected)


@pytest.mark.parametrize("level", [1, 128, 255])
def test_a_flat_colour_survives_any_reduction(kernel, level):
    file = encode(np.full((2, 40_000, 3), level, np.uint8), "PNG")
    assert (render(kernel, file, [one_pass((0, 0, 2, 40_000), (3, 1))]) == level).all()


def test_only_the_kept_part_of_a_huge_resize_is_made(kernel):
    pixels = np.zeros((1, 20_000, 3), np.uint8)
    pixels[:, 10_000:] = 255
    passes = [one_pass((0, 0, 1, 20_000), (256, 5_120_000), (16, 2_559_888, 224, 224))]
    ramp = np.broadcast_to(((np.arange(224) + 16.5) / 256 * 255)[:, np.newaxis], (224, 224, 3))
    assert difference(render(kernel, encode(pixels, "PNG"), passes), ramp.round()).max() <= 1


def test_the_native_kernel_makes_only_what_the_next_pass_reads(native):
    file, resize, centre = jpeg(1, 20_000), ((0, 0, 1, 20_000), (256, 5_120_000)), (16, 2_559_888, 224, 224)
    in_one = render(native, file, [one_pass(*resize, centre)])
    np.testing.assert_array_equal(render(native, file, [one_pass(*resize), one_pass(centre)]), in_one)


def test_a_huge_picture_between_passes_makes_a_bad_sample(kernel):
    passes = [one_pass((0, 0, 8, 8), (30_000, 30_000)), one_pass((0, 0, 30_000, 30_000), (8, 8))]
    assert refusal(kernel, jpeg(8, 8), passes).reason == "too_large"


def test_a_slice_keeps_its_order_and_survives_bad_samples(kernel):
    cut_short = jpeg(64, 64)[:-400] + END
    files = [encode(photo(30, 30), "PNG"), cut_short, jpeg(40, 50), encode(photo(40, 40), "BMP")[:-9], jpeg(20, 90)]
    passes = [[one_pass((i, i, 16, 16), (8, 8))] for i in range(len(files))]
    batch = np.zeros((len(files), 8, 8, 3), np.uint8)
    failures = kernel.render([read_header(file) for file in files], np.array(passes, np.int32), list(batch))
    assert {i: failure.reason for i, failure in failures.items()} == {1: "truncated", 3: "truncated"}
    for i in (0, 2, 4):
        np.testing.assert_array_equal(batch[i], render(kernel, files[i], passes[i]))


def test_threads_do_not_disturb_each_other(kernel):
    files = [jpeg(90 + i, 120 - i, optimize=True) if i % 4 else encode(photo(90, 90, i), "PNG") for i in range(16)]
    passes = [one_pass((5, 5, 80, 80), (48, 48))]
    alone = [render(kernel, file, passes) for file in files]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda file: render(kernel, file, passes), files * 4)), alone * 4)


def test_an_output_of_the_wrong_size_is_the_callers_mistake(kernel):
    passes = [one_pass((0, 0, 1, 1))]
    with pytest.raises(ValueError, match="size that its last pass keeps"):
        kernel.render([read_header(jpeg(8, 8))], np.array([passes], np.int32), [canvas([one_pass((0, 0, 4, 4))])])


# If one of these changes, so must the kernel's pixel_version: servers that differ may not feed one stream.
GOLDEN = {
    ("native", 1): "0cbaa380b4637b51",
    ("reference", 1): "c09109330080ff01",
}


def test_golden_pixels(kernel):
    # Halving, away from the edges, is exact in floating point. Only integers give the same bytes at any scale.
    recipes = [[one_pass((3, 1, 40, 44), (20, 22), (1, 1, 18, 20), (0, 1))]]
    if kernel.name != "reference":
        recipes += [[one_pass((-2, 5, 47, 31), (13, 50)), one_pass((1, 1, 11, 47), (29, 9), (-1, 0, 30, 9), (1, 0))]]
    see_through = np.dstack([photo(48, 56), photo(48, 56, seed=1)[..., 0]])
    files = [
        jpeg(48, 56),
        jpeg(56, 48, (1, 1), progressive=True, exif=exif(6)),
        jpeg(48, 56, None),
        encode(see_through, "PNG"),
        encode(photo(48, 56)[..., 0].astype(np.uint16) * 251, "PNG"),
    ]
    pixels = b"".join(render(kernel, file, passes).tobytes() for file in files for passes in recipes)
    assert hashlib.sha256(pixels).hexdigest()[:16] == GOLDEN[kernel.pixel_version]


def test_golden_pixels_of_the_other_interpolations(native):
    recipes = [
        [
            one_pass((-2, 5, 47, 31), (13, 50), interpolation=first),
            one_pass((1, 1, 11, 47), (29, 9), interpolation=then),
        ]
        for first, then in (("bicubic", "nearest"), ("nearest", "bicubic"))
    ]
    pixels = b"".join(render(native, encode(photo(48, 56), "PNG"), passes).tobytes() for passes in recipes)
    assert (native.pixel_version, hashlib.sha256(pixels).hexdigest()[:16]) == (("native", 1), "0e13e50a976ddcaa")
