"""The CUDA kernel against the native one, as it is built for the CPU and on a GPU. Both also run all tests of the
`kernel` fixture. Wrong device code cannot hide behind the CPU's path here, since `on_gpu` leaves that out."""

import io
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from feedline_server.core.errors import DeviceError
from feedline_server.kernels.cuda.kernel import CudaKernel, LoopStream
from feedline_server.kernels.cuda.opening import demand_equal_bytes
from feedline_server.kernels.header import read_header
from feedline_server.kernels.interface import INTERPOLATIONS, reductions
from tests.kernels.pictures import (
    SAMPLINGS,
    baseline_options,
    canvas,
    encode,
    examples,
    exif,
    jpeg,
    one_pass,
    passes_for,
    photo,
    render,
)
from tests.requirements import shared_data


@pytest.fixture(scope="module", params=["cuda", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda_kernel(request):
    return request.getfixturevalue(request.param)


def on_gpu(kernel, images, passes, *, scaled=False):
    """Each image's pixels, or None where it is left to the CPU."""
    out, passes = [canvas(each) for each in passes], np.array(passes, np.int32)
    left = kernel.render_on_gpu(images, reductions(passes).tolist() if scaled else [1] * len(images), passes, out)
    return [None if place in left else pixels for place, pixels in enumerate(out)]


def with_and_without_index(native, file):
    image = read_header(file)
    return [replace(image, seek_index=native.index([image])[0]), image]


def padded(file):
    """A small file has no room for a seek index, which may take only a share of its size."""
    return file + bytes(20_000)


def assert_equal_on_gpu(kernel, native, file, passes, *, scaled=False):
    expected = render(native, file, passes, scaled=scaled)
    for pixels in on_gpu(kernel, with_and_without_index(native, file), [passes] * 2, scaled=scaled):
        assert pixels is not None
        np.testing.assert_array_equal(pixels, expected)


def some_crops(count, side=24):
    images = [read_header(encode(photo(60, 70, seed), "JPEG")) for seed in range(count)]
    passes = [[one_pass((seed % 9, seed % 7, 50, 51), (side, side), flip=(0, seed % 2))] for seed in range(count)]
    return images, np.array(passes, np.int32)


def rendered(kernel, images, passes):
    out = kernel.empty((len(images), *canvas(passes[0]).shape))
    failures = kernel.render(images, passes, list(out))
    out[list(failures)] = 0
    return out, {row: (failure.reason, failure.cause) for row, failure in failures.items()}


def assert_rendered_alike(kernel, native, images, passes):
    (pixels, failures), (expected, expected_failures) = (rendered(each, images, passes) for each in (kernel, native))
    assert failures == expected_failures
    np.testing.assert_array_equal(pixels, expected)
    return failures


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_real_jpegs_have_the_native_bytes(cuda_kernel, native, request):
    """A GPU gets every file. The CPU runs the device code slowly, so it gets a quarter of the ordinary photos."""
    every = 1 if request.node.get_closest_marker("gpu") else 4
    rng, decoded = np.random.default_rng(0), 0
    for number, path in enumerate(sorted(shared_data("").rglob("*"))):
        if number % every and path.is_relative_to(shared_data("photos")):
            continue
        if not path.is_file() or not (file := path.read_bytes()).startswith(b"\xff\xd8\xff"):
            continue
        image = read_header(file)
        size = rng.integers(1, (image.height + 1, image.width + 1))
        corner = rng.integers(0, (image.height + 1, image.width + 1) - size)
        crop = one_pass(
            (*corner, *size), (96, 96), flip=rng.integers(0, 2, 2), interpolation=rng.choice(INTERPOLATIONS)
        )
        if image.plain_jpeg and not image.multi_scan:
            whole, decoded = one_pass((0, 0, image.height, image.width)), decoded + 1
            for passes, scaled in (([whole], False), ([crop], False), ([crop], True)):
                assert_equal_on_gpu(cuda_kernel, native, file, passes, scaled=scaled)
        else:
            assert_rendered_alike(cuda_kernel, native, [image], np.array([[crop]], np.int32))
    assert decoded > 1300 // every


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("restart_interval", [0, 1, 3, 50])
def test_each_subsampling_and_restart_interval_in_each_orientation(cuda_kernel, native, sampling, restart_interval):
    for orientation, (height, width) in enumerate([(1, 1), (2, 3), (17, 33), (67, 131)] * 2, 1):
        file = padded(jpeg(height, width, sampling, restart_marker_blocks=restart_interval, exif=exif(orientation)))
        image, _ = with_and_without_index(native, file)
        assert image.seek_index
        for window in (0, 0, image.height, image.width), (image.height // 3, image.width // 2, 19, 21):
            assert_equal_on_gpu(cuda_kernel, native, file, [one_pass(window)])


@examples(100)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 8), baseline_options, st.booleans(), st.data())
def test_any_passes(cuda_kernel, native, height, width, orientation, options, scaled, data):
    image = read_header(file := padded(jpeg(height, width, exif=exif(orientation), **options)))
    assert_equal_on_gpu(cuda_kernel, native, file, data.draw(passes_for(image.height, image.width)), scaled=scaled)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("reduction", [2, 4, 8])
def test_each_scaled_decode(cuda_kernel, native, sampling, reduction):
    passes = [one_pass((3, 5, 12 * reduction, 11 * reduction + 1), (12, 11))]
    assert reductions(np.array([passes])) == reduction
    for orientation in (1, 3, 6):
        file = padded(jpeg(107, 101, sampling, quality=95, exif=exif(orientation)))
        assert_equal_on_gpu(cuda_kernel, native, file, passes, scaled=True)


def test_a_jpeg_that_is_stored_as_rgb(cuda_kernel, native):
    file = encode(photo(40, 44), "JPEG", keep_rgb=True, subsampling=0)
    assert_equal_on_gpu(cuda_kernel, native, file, [one_pass((2, 3, 30, 31), (24, 24))])


def test_damaged_files_get_the_native_verdict_or_the_native_bytes(cuda_kernel, native):
    rng, images = random.Random(0), []
    for number in range(600):
        sound = jpeg(50, 70, SAMPLINGS[number % 7], restart_marker_blocks=number % 3 * 2, quality=(30, 95)[number % 2])
        file, at = bytearray(sound), rng.randrange(20, len(sound) - 2)
        file[at : at + rng.choice([1, 1, 1, 40])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
        image = next(iter(native.read_headers([padded(bytes(file))])[0]), None)
        if image is not None and image.height * image.width < 1 << 20:
            stale, own = native.index([read_header(padded(sound)), image])
            images.append(replace(image, seek_index=rng.choice([None, stale, own])))
    passes = np.array([[one_pass((8, 8, 16, 16))]] * len(images), np.int32)  # Most of the damage lies outside it.
    assert 0.2 < len(assert_rendered_alike(cuda_kernel, native, images, passes)) / len(images) < 0.8


def test_unusual_files_take_the_cpus_path_and_change_no_neighbour(cuda_kernel, native):
    pixels, (images, passes) = photo(60, 70), some_crops(12)
    overflowing = bytearray(encode(pixels, "JPEG", quality=100))
    at = overflowing.index(b"\xff\xdb") + 5
    overflowing[at : at + 64] = b"\xff" * 64  # Only the GPU finds that its coefficients are beyond any picture's.
    images[1] = read_header(encode(pixels, "JPEG", progressive=True))
    images[4] = read_header(bytes(overflowing))
    images[5] = read_header(images[5].file[:-300] + b"\xff\xd9")
    images[7], passes[7] = read_header(jpeg(8, 16_000)), [one_pass((0, 0, 8, 16_000), (24, 24))]
    assert [row for row, made in enumerate(on_gpu(cuda_kernel, images, passes)) if made is None] == [1, 4, 5, 7]

    images[9] = read_header(encode(Image.fromarray(pixels).convert("CMYK"), "JPEG"))
    images[10] = read_header(encode(pixels, "PNG"))
    assert list(assert_rendered_alike(cuda_kernel, native, images, passes)) == [5]


@pytest.mark.parametrize(("count", "side"), [(600, 8), (33, 1200)], ids=["many", "large"])
def test_a_slice_that_does_not_fit_at_once_is_done_in_parts(cuda_kernel, native, count, side):
    images, passes = some_crops(count, side)
    passes[..., -1] = INTERPOLATIONS.index("nearest")
    assert all(map(np.array_equal, on_gpu(cuda_kernel, images, passes), rendered(native, images, passes)[0]))


def test_a_photo_that_does_not_fit_even_alone_takes_the_cpus_path(native):
    kernel, (images, passes) = CudaKernel([LoopStream(100_000, 160_000)]), some_crops(7)
    images[3], passes[3] = read_header(jpeg(200, 200)), [one_pass((0, 0, 200, 200), (24, 24))]
    assert [row for row, made in enumerate(on_gpu(kernel, images, passes)) if made is None] == [3]
    assert not assert_rendered_alike(kernel, native, images, passes)


def test_a_photo_of_12_megapixels_fits(cuda_kernel, native):
    picture = Image.fromarray(photo(300, 400)).resize((4000, 3000))
    picture.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    assert_equal_on_gpu(cuda_kernel, native, file.getvalue(), [one_pass((0, 0, 3000, 4000), (224, 224))])


def test_more_threads_than_streams(cuda_kernel, native):
    images, passes = some_crops(48, side=128)
    expected, _ = rendered(native, images, passes)

    def turned(by):
        return np.roll(rendered(cuda_kernel, images[by:] + images[:by], np.roll(passes, -by, 0))[0], by, 0)

    with ThreadPoolExecutor(8) as pool:
        for pixels in pool.map(turned, range(16)):
            np.testing.assert_array_equal(pixels, expected)


def test_the_self_test_passes(cuda_kernel):
    assert demand_equal_bytes(cuda_kernel) is None


@pytest.mark.parametrize(
    ("fault", "words"), [("one bit", "1 of its bytes .* differ"), ("idle", "differ"), ("declines", "does not decode")]
)
def test_the_self_test_demands_every_byte_from_the_gpu(cuda, fault, words):
    class Faulty(CudaKernel):
        def render_on_gpu(self, images, reductions, passes, out):
            if fault != "idle":
                cuda.render_on_gpu(images, reductions, passes, out)
            out[-1][9, 9, 2] ^= fault == "one bit"
            return [3] * (fault == "declines")

    with pytest.raises(DeviceError, match=words):
        demand_equal_bytes(Faulty([]))
