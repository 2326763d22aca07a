"""The native painter and the one in NumPy, operation by operation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.kernels.loading import painter_for
from feedline_server.kernels.operations import MAX_ENTRY, Kind, operation
from feedline_server.kernels.reference_painter import ReferencePainter
from tests.kernels.pictures import examples, photo

levels = st.integers(0, 255)
sizes = st.tuples(st.integers(1, 30), st.integers(1, 4) | st.integers(1, 90))


def warps(size):
    entry = st.floats(-2, 2) | st.sampled_from([0, 1, MAX_ENTRY, -MAX_ENTRY])
    pixels = st.integers(-12, 12) | st.sampled_from([0.5, 100, MAX_ENTRY, -MAX_ENTRY])
    shifts = st.builds(lambda x, y: (1, 0, x, 0, 1, y), pixels, pixels)
    matrices = st.tuples(*[entry, entry, st.floats(-20, 40)] * 2) | shifts
    styles = st.tuples(levels, levels, levels, st.sampled_from([1, 2, 4]))
    return st.builds(lambda matrix, style: (Kind.WARP, *matrix, *size, *style), matrices, styles)


@st.composite
def operations_for(draw, size):
    top, left = (draw(st.integers(0, side)) for side in size)
    window = top, left, draw(st.integers(0, size[0] - top)), draw(st.integers(0, size[1] - left))
    if (kind := draw(st.sampled_from(Kind))) == Kind.WARP:
        return draw(warps(size))
    arguments = {
        Kind.HUE: [st.floats(0, 6)],
        Kind.POSTERIZE: [st.integers(0, 8)],
        Kind.SOLARIZE: [st.integers(0, 256)],
        Kind.BLUR: [st.floats(0.001, 5) | st.just(10_000), st.integers(0, 127), st.integers(0, 12)],
        Kind.ERASE: [*map(st.just, window), levels, levels, levels],
        Kind.NOISE: [*map(st.just, window), st.integers(0, 2**32 - 1)],
    }
    return kind, *map(draw, arguments.get(kind, [st.floats(0, 2) | st.floats(0, 256)]))


@st.composite
def jobs(draw):
    """A picture's size, its operations, and the size that they lead to."""
    before = draw(sizes)
    after = draw(st.just(before) | sizes)
    listed = [draw(warps(after))] if after != before else []
    listed += draw(st.lists(operations_for(after), min_size=1, max_size=4))
    return before, np.hstack([operation(1, *numbers) for numbers in listed]), after


@pytest.fixture(scope="module")
def painter(native):
    chosen = painter_for(native)
    assert not isinstance(chosen, ReferencePainter)
    return chosen


@examples(120)
@given(job=jobs(), noise=st.sampled_from([0, 40, 255]))
def test_numpy_portable_code_and_vector_code_give_the_same_bytes(extension, job, noise):
    before, operations, after = job
    image = photo(*before, noise=noise)
    ReferencePainter().paint([image], operations, [expected := np.empty((*after, 3), np.uint8)])
    for simd in (True, False):
        source = image.copy()
        out = source if before == after and simd else np.empty_like(expected)
        extension.paint([source], operations, [out], simd=simd)
        assert np.array_equal(out, expected)


@examples(40)
@given(job=jobs(), dtype=st.sampled_from(["uint8", "uint16", "int32", "int64"]))
def test_masks_of_any_type_move_alike_and_keep_their_values(painter, job, dtype):
    before, operations, after = job
    mask, fill = photo(*before)[..., 0].astype(dtype) * (np.iinfo(dtype).max // 255), np.dtype(dtype).type(3)
    moved, expected = np.empty((2, *after), dtype)
    painter.move([mask], operations, [moved], fill)
    ReferencePainter().move([mask], operations, [expected], fill)
    assert np.array_equal(moved, expected)
    assert np.isin(moved, [fill, *mask.flat]).all()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_a_table_is_looked_up_by_level_and_channel(painter, dtype, channels):
    image, table = photo(5, 7), np.random.default_rng(0).uniform(0, 255, (256, channels)).astype(dtype)
    for each in (painter, ReferencePainter()):
        each.look_up([image], table, [out := np.empty((5, 7, channels), dtype)])
        assert np.array_equal(out, table[image[..., :channels], range(channels)])


@pytest.mark.parametrize(
    ("numbers", "size"),
    [
        ((99,), 8),
        ((Kind.BRIGHTNESS, np.nan), 8),
        ((Kind.ERASE, 4, 4, 5, 1), 8),
        ((Kind.BLUR, 1, 128, 0), 8),
        ((Kind.WARP, 1, 0, 0, 0, 1, 0, 9, 9), 8),
        ((Kind.EQUALIZE,), 7),
    ],
)
def test_the_native_painter_refuses_what_would_reach_beyond_a_picture(painter, numbers, size):
    with pytest.raises(ValueError, match=r"out of range|size"):
        painter.paint([photo(8, 8)], operation(1, *numbers), [np.empty((size, size, 3), np.uint8)])
