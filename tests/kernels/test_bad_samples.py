import re

import numpy as np
import pytest
from PIL import Image

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.formats import looks_like_image
from feedline_server.kernels.header import read_header
from tests.kernels.pictures import END, encode, jpeg, one_pass, photo, png, refusal, render, with_claimed_size

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000"]
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(40)
CROPS = [[one_pass(window)] for window in [(0, 0, 4, 4), (30, 30, 9, 9), (0, 0, 64, 64), (-9, -9, 4, 4)]]
JPEGS = {
    "baseline": jpeg(64, 64),
    "grey": jpeg(64, 64, None, optimize=True),
    "restarts": jpeg(64, 64, (1, 1), restart_marker_blocks=3),
    "progressive": jpeg(64, 64, progressive=True),
    "cmyk": encode(Image.fromarray(photo(64, 64)).convert("CMYK"), "JPEG"),
}


def header_refusal(data):
    with pytest.raises(BadSampleError) as caught:
        read_header(data)
    return caught.value


def in_scan(file, fraction):
    start = file.index(b"\xff\xda")
    return start + int((len(file) - start) * fraction)


@pytest.mark.parametrize(
    ("data", "reason", "words"),
    [
        (b"", "empty", "empty"),
        (b"just some text", "unsupported", "not an image.*just some"),
        (b"\n<!DOCTYPE html><title>404</title>", "unsupported", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "unsupported", "git lfs pull"),
        (b'<?xml version="1.0"?>\n<svg/>', "unsupported", "SVG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "unsupported", "PostScript"),
        (bytes(4096), "unsupported", "zeros"),
        (HEIC, "corrupt", "HEIC"),
        (b"8BPS\0\1", "unsupported", "Photoshop"),
        (jpeg(8, 8).replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "unsupported", "12-bit"),
        (with_claimed_size(jpeg(8, 8), 0, 8), "corrupt", "no size"),
        (with_claimed_size(jpeg(8, 8), 10_000, 20_001), "too_large", "20001 × 10000"),
        (png([[0]], 8, 0, size=(10_000, 20_001)), "too_large", "200 megapixels"),
        (b"P6 99999 99999 255\n", "too_large", "200 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_header_says_what_is_wrong(data, reason, words):
    error = header_refusal(data)
    assert error.reason == reason
    assert re.search(words, error.cause)


def test_images_are_known_by_their_first_bytes():
    for format in FORMATS:
        assert looks_like_image(encode(photo(8, 8), format)[:32]), format
    assert looks_like_image(HEIC[:32])
    for other in (
        b"",
        b"BMW,Audi,Opel\n1,2,3\n4,5,6\n",
        b"P1 is a label",
        b"RIFF\0\0\0\0WAVEfmt ",
        b"\0\0\0\x18ftypmp42",
    ):
        assert not looks_like_image(other)


def test_a_jpeg_cut_anywhere_is_refused_by_its_header_even_with_a_whole_thumbnail():
    file = jpeg(16, 16, exif=b"Exif\0\0" + jpeg(8, 8))
    assert {header_refusal(file[:size]).reason for size in range(3, len(file))} == {"truncated"}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.6, 0.98])
def test_a_file_cut_short_is_a_bad_sample_in_any_format(kernel, format, fraction):
    file = encode(photo(64, 64), format)
    error = refusal(kernel, file[: max(int(len(file) * fraction), 20)], CROPS[0])
    assert error.reason in ("truncated", "corrupt")


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_cut_after_its_first_frame_is_truncated(format):
    frames = [Image.fromarray(photo(32, 32, seed)) for seed in range(3)]
    assert (
        header_refusal(encode(frames[0], format, save_all=True, append_images=frames[1:])[:-60]).reason == "truncated"
    )


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.97])
def test_a_jpeg_cut_short_and_closed_again_is_bad_wherever_the_crop_falls(kernel, kind, fraction):
    file = JPEGS[kind][: in_scan(JPEGS[kind], fraction)] + END
    assert {refusal(kernel, file, crop).reason for crop in CROPS} == {"truncated"}


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lost_its_middle_is_bad_wherever_the_crop_falls(kernel, kind):
    file = JPEGS[kind][: in_scan(JPEGS[kind], 0.4)] + JPEGS[kind][in_scan(JPEGS[kind], 0.6) :]
    assert len({refusal(kernel, file, crop).cause for crop in CROPS}) == 1


def test_a_jpeg_that_lost_whole_restart_intervals_is_bad(kernel):
    file = JPEGS["restarts"]
    marks = [match.start() for match in re.finditer(rb"\xff[\xd0-\xd7]", file)]
    for lost in 1, 8:  # After eight, the markers' numbers are in step again.
        assert refusal(kernel, file[: marks[2]] + file[marks[2 + lost] :], CROPS[0]).reason == "truncated"
    assert refusal(kernel, file[: marks[-1]] + END, CROPS[0]).reason == "truncated"


def test_a_progressive_jpeg_cut_between_scans_is_truncated(kernel):
    file = JPEGS["progressive"]
    for scan in list(re.finditer(rb"\xff\xda", file))[1:]:
        assert refusal(kernel, file[: scan.start()] + END, CROPS[0]).reason == "truncated"


def test_a_lossless_jpeg_is_read_whole_or_not_at_all(kernel):
    def segment(marker, *content):
        return bytes([0xFF, marker, 0, len(content) + 2, *content])

    # 16 × 16 grey. The codes 0 and 10 are a difference of none and of one bit: each byte is +1, -1, 0, 0.
    frame, scan = segment(0xC3, 8, 0, 16, 0, 16, 1, 1, 0x11, 0), segment(0xDA, 1, 1, 0, 1, 0, 0)
    header = b"\xff\xd8" + frame + segment(0xC4, 0, 1, 1, *bytes(14), 0, 1) + scan
    assert render(kernel, header + b"\xb0" * 64 + END)[0, :5, 0].tolist() == [129, 128, 128, 128, 129]
    assert refusal(kernel, header + b"\xb0" * 40 + END).reason == "truncated"


def test_bits_that_are_no_huffman_code_are_corrupt_wherever_the_crop_falls(native):
    file, at = JPEGS["baseline"], in_scan(JPEGS["baseline"], 0.8)
    assert {refusal(native, file[:at] + b"\xff\0" * 6 + file[at:], crop).reason for crop in CROPS} == {"corrupt"}


def test_a_png_that_fails_its_checksum_is_corrupt(kernel):
    file = bytearray(encode(photo(16, 16), "PNG", compress_level=0))
    file[200] ^= 1
    assert refusal(kernel, bytes(file)).reason == "corrupt"


def test_a_sound_png_with_too_few_rows_is_truncated(kernel):
    assert refusal(kernel, png(photo(8, 8), 8, 2, size=(9, 8))).reason == "truncated"
    assert not render(kernel, png(np.zeros((9, 8, 3), int), 8, 2)).any()


def test_floating_point_pixels_are_not_guessed_at(kernel):
    assert refusal(kernel, encode(np.full((4, 4), 0.5, np.float32), "TIFF")).reason == "unsupported"


def test_damage_anywhere_gives_pixels_or_a_bad_sample_and_prints_nothing(native, capfd):
    random = np.random.RandomState(0)
    files = [*JPEGS.values(), *(encode(photo(24, 24), format) for format in FORMATS)]
    files += [encode(photo(24, 24), "TIFF", compression=name) for name in ("tiff_lzw", "jpeg")]
    refused = 0
    for file in files * 60:
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[random.randint(0, random.choice([64, len(file)]), 3)] = random.randint(0, 256, 3)
        try:
            image = read_header(damaged.tobytes())
            if image.height * image.width < 1e6:
                render(native, image.data, CROPS[0])
        except BadSampleError:
            refused += 1
    assert refused > len(files) * 10
    assert capfd.readouterr() == ("", "")
