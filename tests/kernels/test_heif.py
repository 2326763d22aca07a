"""HEIC photos, put together here from a picture that FFmpeg encodes."""

import re
import struct

import numpy as np
import pytest
from PIL import Image

import feedline_server as fs
from feedline_server.kernels.header import read_header
from tests.kernels.pictures import refusal, render
from tests.sources.media.recordings import ffmpeg

PIXELS = np.full((64, 96, 3), (200, 100, 50), np.uint8)
PIXELS[:32, :32] = (20, 60, 220)


def box(name, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), name) + b"".join(parts)


def heic(folder, turns=0, form="yuv420p"):
    """`turns` are quarter turns anticlockwise, as a phone notes them."""
    Image.fromarray(PIXELS).save(picture := folder / "picture.png")
    options = f"-vf scale=out_range=pc,format={form} -color_range pc -c:v libx265 -x265-params log-level=none:qp=4"
    ffmpeg("-i", picture, *options.split(), video := folder / "picture.mp4")
    data = video.read_bytes()
    settings, coded = (
        data[found.start() - 4 :][: int.from_bytes(data[found.start() - 4 : found.start()])]
        for found in (re.search(b"hvcC", data), re.search(b"mdat", data))
    )
    properties = [settings, box(b"ispe", struct.pack(">3I", 0, 96, 64)), box(b"irot", bytes([turns]))]
    kind = box(b"ftyp", b"heic\0\0\0\0mif1heic")

    def meta(offset):
        return box(
            b"meta",
            bytes(4),
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", bytes(4), b"\0\1"),
            box(b"iloc", struct.pack(">IBBHHHHII", 0, 0x44, 0, 1, 1, 0, 1, offset, len(coded) - 8)),
            box(b"iinf", bytes(4), b"\0\1", box(b"infe", b"\2\0\0\0\0\1\0\0hvc1\0")),
            box(b"iprp", box(b"ipco", *properties), box(b"ipma", struct.pack(">IIH4B", 0, 1, 1, 3, 0x81, 2, 0x83))),
        )

    return kind + meta(len(kind + meta(0)) + 8) + coded


def assert_close(pixels, expected):
    assert np.abs(pixels.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("form", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("turns", range(4))
def test_a_heic_photo_stands_upright(native, tmp_path, turns, form):
    file, expected = heic(tmp_path, turns, form), np.rot90(PIXELS, turns)
    assert (read_header(file).height, read_header(file).width) == expected.shape[:2]
    assert_close(render(native, file), expected)


@pytest.mark.parametrize("form", ["gray", "gray10le"])
def test_a_grey_heic_photo(native, tmp_path, form):
    assert_close(render(native, heic(tmp_path, form=form)), (PIXELS @ [0.299, 0.587, 0.114])[..., None])


def test_a_heic_photo_that_is_cut_short_is_bad(native, tmp_path, capfd):
    file = heic(tmp_path)
    assert {refusal(native, file[:size]).reason for size in (40, len(file) // 2, -9, -1)} <= {"truncated", "corrupt"}
    assert capfd.readouterr() == ("", "")


def test_a_folder_of_heic_photos_is_served(serve, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/IMG_1.HEIC").write_bytes(heic(tmp_path))
    assert_close(serve(fs.Pipeline(fs.ImageFolder(tmp_path / "photos"))).peek().features[0], PIXELS)
