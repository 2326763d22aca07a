"""Small image files, the passes to put them through, and what Pillow makes of those."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from PIL import Image

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.header import read_header
from feedline_server.kernels.interface import FLIP, INTERPOLATION, INTERPOLATIONS, KEPT, RESIZED, WINDOW

END = b"\xff\xd9"


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def photo(height, width, seed=0, noise=40):
    """Slopes under noise, so that a pixel out of place shows. RandomState's numbers never change."""
    y, x = np.mgrid[:height, :width]
    slopes = np.stack([x * 5 + y, y * 4 + 60, 250 - x * 2 - y * 3], axis=2) % (256 - noise)
    return (slopes + np.random.RandomState(seed).randint(0, noise + 1, slopes.shape)).astype(np.uint8)


def encode(picture, format, **options):
    file = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(file, format, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def jpeg(height, width, sampling=(2, 2), **options):
    """`sampling` is the luma's (horizontal, vertical), or None for grey.

    Pillow writes only three kinds. The others are one of those with as many blocks, under a rewritten header.
    """
    if sampling is None:
        return encode(photo(height, width)[..., 0], "JPEG", **options)
    across, down = sampling
    subsampling, mcu_height, mcu_width = {1: (0, 8, 8), 2: (1, 8, 16), 4: (2, 16, 16)}[across * down]
    if (8 * down, 8 * across) == (mcu_height, mcu_width):
        return encode(photo(height, width), "JPEG", subsampling=subsampling, **options)
    stand_in = photo(-(-height // (8 * down)) * mcu_height, -(-width // (8 * across)) * mcu_width)
    data = bytearray(encode(stand_in, "JPEG", subsampling=subsampling, **{**options, "progressive": False}))
    struct.pack_into(">HHBBB", data, data.index(b"\xff\xc0\x00\x11") + 5, height, width, 3, 1, across << 4 | down)
    return bytes(data)


SAMPLINGS = [None, (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]

_choices = {
    "sampling": st.sampled_from(SAMPLINGS),
    "quality": st.sampled_from([5, 75, 95, 100]),
    "optimize": st.booleans(),
    "restart_marker_blocks": st.sampled_from([0, 0, 1, 3, 7]),
}
baseline_options = st.fixed_dictionaries(_choices)
jpeg_options = st.fixed_dictionaries(_choices | {"progressive": st.sampled_from([False, False, True])})


def with_claimed_size(data, height, width):
    at = data.index(b"\xff\xc0\x00") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


def png_chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def png(samples, depth, colour_type, before=b"", after=b"", size=None):
    """Any depth and colour type, many of which Pillow cannot write. `before` and `after` surround the pixel data."""
    samples = np.asarray(samples)
    bits = samples.reshape(len(samples), -1, 1) >> np.arange(depth)[::-1] & 1
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in bits)
    height, width = size or samples.shape[:2]
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + png_chunk(b"IEND", b"")


def one_pass(window, resized=None, kept=None, flip=(0, 0), interpolation="bilinear"):
    resized = resized or window[2:]
    return [*window, *resized, *(kept or (0, 0, *resized)), *flip, INTERPOLATIONS.index(interpolation)]


@st.composite
def passes_for(draw, height, width, most=3, interpolations=INTERPOLATIONS):
    """Up to `most` passes, whose cuts may lie partly or wholly outside."""

    def cut(height, width):
        if draw(st.booleans()):
            return 0, 0, height, width
        corner = draw(st.integers(-5, height)), draw(st.integers(-5, width))
        return *corner, draw(st.integers(1, height + 8)), draw(st.integers(1, width + 8))

    passes = []
    for _ in range(draw(st.integers(1, most))):
        window = cut(height, width)
        resized = [draw(st.just(side) | st.integers(1, 70)) for side in window[2:]]
        kept = cut(*resized)
        flip = draw(st.integers(0, 1)), draw(st.integers(0, 1))
        passes.append(one_pass(window, resized, kept, flip, draw(st.sampled_from(interpolations))))
        height, width = kept[2:]
    return passes


def canvas(passes):
    return np.full((*passes[-1][KEPT][2:], 3), 0xA5, np.uint8)


def render(kernel, data, passes=None, *, seek_index=None, scaled=False):
    """One file's pixels, by default all of them. Raises what either stage finds wrong."""
    image = read_header(data, seek_index)
    passes = passes or [one_pass((0, 0, image.height, image.width))]
    out = canvas(passes)
    for failure in kernel.render([image], np.array([passes], np.int32), [out], scaled=scaled).values():
        raise failure
    return out


def render_jpeg(extension, data, passes, seek_index=None, reduction=1, **fast_paths):
    """A good JPEG's pixels straight from the native module, and whether the seek index served."""
    out, orientation = canvas(passes), read_header(data).orientation
    faults, served = extension.render_jpegs(
        [data], [orientation], [reduction], [seek_index], np.array([passes], np.int32), [out], **fast_paths
    )
    assert faults == [None]
    return out, bool(served)


def refusal(kernel, data, passes=None):
    with pytest.raises(BadSampleError) as caught:
        render(kernel, data, passes)
    return caught.value


def pillow_pixels(data):
    with Image.open(io.BytesIO(data)) as file:
        return np.asarray(file.convert("RGB"))


def pillow_resize(picture, size, interpolation):
    """`size` is (width, height)."""
    if interpolation != "nearest":
        way = Image.Resampling[interpolation.upper()]  # Across first, which Pillow 13 no longer always does.
        return picture.resize((size[0], picture.height), way).resize(size, way)
    # A hair to the right, since Pillow's rounding is its own where a centre falls exactly between two pixels.
    scales = (picture.width / size[0], 0, 1e-4, 0, picture.height / size[1], 1e-4)
    return picture.transform(size, Image.Transform.AFFINE, scales, Image.Resampling.NEAREST)


def pillow_passes(pixels, passes):
    def cut(picture, top, left, height, width):
        return picture.crop((left, top, left + width, top + height))

    for numbers in passes:
        picture = cut(Image.fromarray(pixels), *numbers[WINDOW])
        picture = pillow_resize(picture, numbers[RESIZED][::-1], INTERPOLATIONS[numbers[INTERPOLATION]])
        pixels = np.asarray(cut(picture, *numbers[KEPT]))
        pixels = np.flip(pixels, [axis for axis in (0, 1) if numbers[FLIP][axis]])
    return pixels


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, int) - np.asarray(b, int))
