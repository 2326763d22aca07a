"""Each fast path gives the bytes of its plain twin, and no argument can make the module misbehave."""

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.kernels.exif import set_upright
from tests.kernels.pictures import (
    canvas,
    encode,
    examples,
    exif,
    jpeg,
    jpeg_options,
    one_pass,
    passes_for,
    photo,
    pillow_pixels,
    render,
    render_jpeg,
    with_claimed_size,
)

sides = st.integers(1, 90)


@examples(150)
@given(sides, sides, jpeg_options, st.booleans(), st.booleans(), st.data())
def test_a_window_equals_that_part_of_the_full_decode(extension, height, width, options, own_huffman, simd, data):
    file = jpeg(height, width, **options)
    top, left = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
    rows, columns = data.draw(st.integers(1, height - top)), data.draw(st.integers(1, width - left))
    out, _ = render_jpeg(extension, file, [one_pass((top, left, rows, columns))], own_huffman=own_huffman, simd=simd)
    np.testing.assert_array_equal(out, pillow_pixels(file)[top : top + rows, left : left + columns])


@pytest.mark.parametrize("sampling", [(2, 1), (1, 2), (2, 2), (4, 1)])
def test_every_single_row_and_column_equals_the_full_decode(native, sampling):
    file = jpeg(49, 67, sampling, quality=95)
    rows = [render(native, file, [one_pass((y, 0, 1, 67))]) for y in range(49)]
    columns = [render(native, file, [one_pass((0, x, 49, 1))]) for x in range(67)]
    np.testing.assert_array_equal(np.vstack(rows), pillow_pixels(file))
    np.testing.assert_array_equal(np.hstack(columns), pillow_pixels(file))


@pytest.mark.parametrize("interval", range(1, 33))
def test_the_filler_after_a_restart_interval_disturbs_no_block(native, interval):
    """Filler bits are ones, which are no code in tables as short as those of this faint picture."""
    faint = np.random.RandomState(interval).randint(126, 131, (160, 16 * interval, 3)).astype(np.uint8)
    file = encode(faint, "JPEG", quality=90, subsampling=0, optimize=True, restart_marker_blocks=interval)
    np.testing.assert_array_equal(render(native, file), pillow_pixels(file))


@pytest.mark.parametrize("sampling", [None, (1, 1), (2, 2)])
@pytest.mark.parametrize("quality", [5, 100])
def test_a_progressive_window_equals_the_full_decode_with_long_runs_and_with_full_blocks(native, sampling, quality):
    file = jpeg(110, 165, sampling, quality=quality, progressive=True)
    window = render(native, file, [one_pass((40, 70, 60, 90))])
    np.testing.assert_array_equal(window, pillow_pixels(file)[40:100, 70:160])


def test_a_progressive_file_that_is_declined_after_some_scans_still_decodes(extension):
    file = jpeg(40, 60, (2, 2), progressive=True)
    last_scan = file.rindex(b"\xff\xda")
    with_comment = file[:last_scan] + b"\xff\xfe\x00\x04hi" + file[last_scan:]
    out, _ = render_jpeg(extension, with_comment, [one_pass((9, 20, 25, 30))])
    np.testing.assert_array_equal(out, pillow_pixels(file)[9:34, 20:50])


@pytest.mark.parametrize("quantizer", [3, 12, 40, 255])
def test_values_beyond_any_pictures_come_out_as_libjpeg_has_them(extension, quantizer):
    file = bytearray(jpeg(64, 64, None, quality=100))
    table = file.index(b"\xff\xdb") + 5
    file[table : table + 64] = [quantizer] * 64
    ours, libjpegs = (
        render_jpeg(extension, bytes(file), [one_pass((0, 0, 64, 64))], own_huffman=own)[0] for own in (True, False)
    )
    np.testing.assert_array_equal(ours, libjpegs)


@examples(60)
@given(sides, sides, jpeg_options, st.integers(1, 8), st.data())
def test_a_jpeg_renders_as_its_upright_pixels_do(native, height, width, options, orientation, data):
    file = jpeg(height, width, exif=exif(orientation), **options)
    upright = set_upright(pillow_pixels(file), orientation)
    passes = data.draw(passes_for(*upright.shape[:2]))
    np.testing.assert_array_equal(render(native, file, passes), render(native, encode(upright, "BMP"), passes))


@examples(80)
@given(sides, st.integers(1, 400), st.data())
def test_vector_and_portable_code_give_the_same_bytes(extension, height, width, data):
    if extension.INSTRUCTIONS == "portable":
        pytest.skip("this processor has neither AVX2 nor NEON")
    pixels, passes = photo(height, width, noise=255), np.array(data.draw(passes_for(height, width)), np.int32)
    vector, portable = canvas(passes), canvas(passes)
    assert extension.render_pixels([pixels], passes[np.newaxis], [vector]) == [None]
    assert extension.render_pixels([pixels], passes[np.newaxis], [portable], simd=False) == [None]
    np.testing.assert_array_equal(vector, portable)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"files": []}, ValueError),
        ({"files": [bytearray(9)]}, TypeError),
        ({"orientations": [9]}, ValueError),
        ({"reductions": [0]}, ValueError),
        ({"reductions": [2]}, ValueError),
        ({"reductions": [3], "passes": np.array([[one_pass((0, 0, 40, 40), (4, 4))]], np.int32)}, ValueError),
        ({"seek_indexes": []}, ValueError),
        ({"seek_indexes": ["index"]}, TypeError),
        ({"passes": np.zeros((1, 0, 13), np.int32)}, ValueError),
        ({"passes": np.ones((1, 1, 11), np.int32)}, TypeError),
        ({"passes": np.array([[one_pass((0, 0, 4, 4))]], np.int64)}, TypeError),
        ({"passes": np.array([[one_pass((0, 0, 0, 4), (4, 4))]], np.int32)}, ValueError),
        ({"passes": np.array([[one_pass((0, 0, 4, 4), (-1, 4), (0, 0, 4, 4))]], np.int32)}, ValueError),
        ({"passes": np.array([[one_pass((0, 0, 4, 4), flip=(2, 0))]], np.int32)}, ValueError),
        ({"passes": np.array([[[*one_pass((0, 0, 4, 4))[:-1], 3]]], np.int32)}, ValueError),
        ({"out": [np.zeros((4, 3, 3), np.uint8)]}, ValueError),
        ({"out": [np.zeros((4, 4, 4), np.uint8)]}, TypeError),
        ({"out": [np.zeros((4, 4, 3), np.float32)]}, TypeError),
        ({"out": [np.zeros((4, 8, 3), np.uint8)[:, ::2]]}, TypeError),
        ({"out": [read_only(np.zeros((4, 4, 3), np.uint8))]}, TypeError),
        ({"out": [None]}, TypeError),
    ],
)
def test_wrong_arguments_are_refused(extension, change, error):
    passes = np.array([[one_pass((0, 0, 4, 4))]], np.int32)
    arguments = {"files": [jpeg(8, 8)], "orientations": [1], "passes": passes, "out": [canvas(passes[0])]}
    arguments |= {"reductions": [1], "seek_indexes": [None]}
    assert extension.render_jpegs(**arguments) == ([None], 0)
    with pytest.raises(error):
        extension.render_jpegs(**arguments | change)


def test_the_module_checks_files_for_itself(extension):
    assert extension.verify_jpeg(with_claimed_size(jpeg(8, 8), 60_000, 60_000))[0] == "too_large"
    assert extension.verify_jpeg(jpeg(8, 8)[:-2])[0] == "truncated"
    assert extension.verify_jpeg(b"")[0] == "corrupt"


def test_memory_is_given_back_after_a_huge_image(native):
    file = encode(np.zeros((5000, 6000), np.uint8), "JPEG", exif=exif(3))
    before = psutil.Process().memory_info().rss
    render(native, file, [one_pass((0, 0, 5000, 6000), (8, 8))])
    assert psutil.Process().memory_info().rss - before < 40e6  # Each of its two pictures took 90 MB.
