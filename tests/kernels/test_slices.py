"""The calls that take a whole slice give what those for one image do."""

import ctypes
import mmap
import struct

import numpy as np
import pytest
from PIL import Image

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.header import read_header
from feedline_server.kernels.interface import RAW, EncodedImage
from tests.kernels.pictures import canvas, encode, exif, jpeg, one_pass, photo, render, with_claimed_size


def comparable(result):
    return (result.reason, result.cause) if isinstance(result, BadSampleError) else result


def one_by_one(file):
    try:
        return read_header(file)
    except BadSampleError as error:
        return comparable(error)


def all_at_once(kernel, files):
    images, failures = kernel.read_headers(files)
    good = iter(images)
    return [comparable(failures[index]) if index in failures else next(good) for index in range(len(files))]


def little_endian_exif(kind, value):
    return b"Exif\0\0II*\0" + struct.pack("<IHHHIIHHII", 8, 2, 0x0100, 3, 1, 7, 0x0112, kind, 1, value)


def test_headers_are_those_of_read_header(kernel):
    files = [jpeg(9, 20, exif=exif(orientation)) for orientation in range(10)]
    files += [jpeg(9, 20, exif=little_endian_exif(kind, 6)) for kind in range(11)]
    files += [jpeg(9, 20, exif=little_endian_exif(4, 6)[:size]) for size in range(6, 40)]
    files += [jpeg(9, 20, None), jpeg(9, 20, progressive=True), jpeg(9, 20) + b"more", jpeg(9, 20)[:-2], b"", b"<html>"]
    files += [with_claimed_size(jpeg(8, 8), *size) for size in [(0, 8), (60_000, 60_000)]]
    files += [encode(photo(9, 20), "PNG"), encode(Image.fromarray(photo(9, 20)).convert("CMYK"), "JPEG")]
    assert all_at_once(kernel, files) == list(map(one_by_one, files))


def test_damaged_headers_are_read_as_read_header_does(native, extension):
    file, rng = jpeg(9, 20, exif=exif(6), optimize=True), np.random.default_rng(0)
    files = [file[:size] for size in range(len(file))]
    for at in range(file.index(b"\xff\xda") + 14):
        values = [0, 1, 0xFF, 0xC0, 0xC3, 0xD9, 0xDA, *rng.integers(0, 256, 8)]
        files += [file[:at] + bytes([value]) + file[at + 1 :] for value in values]
    assert all_at_once(native, files) == list(map(one_by_one, files))
    assert extension.read_jpeg_headers([file, b"other"], headers := np.zeros((2, 5), np.int32)) == [1]
    assert headers[0].tolist() == [20, 9, 6, True, False]


def test_headers_take_their_seek_indexes_along(kernel):
    images, _ = kernel.read_headers([jpeg(8, 8), jpeg(8, 8), encode(photo(8, 8), "PNG")], [b"one", None, b"three"])
    assert [image.seek_index for image in images] == [b"one", None, b"three"]


def test_raw_pixels_come_as_bytes_or_as_any_array(kernel, tmp_path):
    pixels, passes = photo(30, 40), [one_pass((2, 3, 28, 37), (16, 16), flip=(0, 1))]
    (tmp_path / "pixels").write_bytes(b"x" + pixels.tobytes())
    mapped = np.memmap(tmp_path / "pixels", np.uint8, "r", offset=1, shape=pixels.shape)
    forms = [pixels, pixels.tobytes(), mapped, mapped.ravel(), np.asfortranarray(pixels)]
    images = [read_header(encode(pixels, "PNG")), *(EncodedImage(form, 30, 40, RAW) for form in forms)]
    out = [canvas(passes) for _ in images]
    assert not kernel.render(images, np.array([passes] * len(images), np.int32), out)
    np.testing.assert_array_equal(out, [render(kernel, encode(pixels, "BMP"), passes)] * len(images))
    assert np.shares_memory(images[3].pixels, mapped)


def test_raw_pixels_of_another_size_are_the_callers_mistake(kernel):
    passes = [one_pass((0, 0, 4, 4))]
    with pytest.raises(ValueError, match="reshape"):
        kernel.render([EncodedImage(photo(4, 4), 5, 4, RAW)], np.array([passes], np.int32), [canvas(passes)])


def test_raw_pixels_are_not_read_past_their_end(native):
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), ctypes.c_size_t(page), 0) == 0
    for height in 1, 2, 5:
        for width in range(1, 60):
            image = EncodedImage(memory[page - height * width * 3 : page], height, width, RAW)
            for resized in (height, 11), (3, 24), (3, width):
                passes = [one_pass((0, 0, height, width), resized)]
                assert not native.render([image], np.array([passes], np.int32), [canvas(passes)])
