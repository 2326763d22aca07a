"""The native conversion of a video's frames, against the standards' formulas in floating point."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.steps.stages.geometry import Geometry

sides, sites = st.integers(1, 70), st.integers(0, 2)


def expected(planes, depth, halved, site, shares, full_range):
    luma, *chroma = (plane.astype(float) for plane in planes)
    for axis in np.flatnonzero(halved):
        places = (np.arange(luma.shape[axis]) - site[axis] / 2) / 2
        chroma = [np.apply_along_axis(lambda v, at: np.interp(at, range(len(v)), v), axis, c, places) for c in chroma]
    step, most = 2 ** (depth - 8), 2**depth - 1
    y = luma / most if full_range else (luma - 16 * step) / (219 * step)
    cb, cr = ((each - 128 * step) / (most if full_range else 224 * step) for each in chroma)
    red, blue = y + 2 * (1 - shares[0]) * cr, y + 2 * (1 - shares[1]) * cb
    green = (y - shares[0] * red - shares[1] * blue) / (1 - sum(shares))
    return 255 * np.stack([red, green, blue], axis=2).clip(0, 1)


def render(extension, planes, geometry, orientation=1, **options):
    out = np.empty((*geometry.sizes[0], 3), np.uint8)
    flat, strides = [plane.view(np.uint8).ravel() for plane in planes], [plane.strides[0] for plane in planes]
    options |= {"passes": geometry.passes().astype(np.int32), "out": [out], "size": planes[0].shape}
    assert extension.render_yuv(flat, strides, orientation=orientation, **options) is None
    return out


@given(
    size=st.tuples(sides, sides),
    corner=st.tuples(st.integers(-3, 40), st.integers(-3, 40)),
    window=st.tuples(sides, sides),
    orientation=st.integers(1, 8),
    form=st.fixed_dictionaries(
        {
            "depth": st.sampled_from([8, 10, 12]),
            "halved": st.tuples(st.booleans(), st.booleans()),
            "site": st.tuples(sites, sites),
            "shares": st.sampled_from([(0.299, 0.114), (0.2126, 0.0722)]),
            "full_range": st.booleans(),
        }
    ),
)
def test_a_frame_follows_the_formulas_and_a_crop_is_a_part_of_it(extension, size, corner, window, orientation, form):
    small = [-(-side // (1 + halved)) for side, halved in zip(size, form["halved"], strict=True)]
    rng, dtype = np.random.default_rng(0), np.uint8 if form["depth"] == 8 else np.uint16
    planes = [rng.integers(2 ** form["depth"], size=shape, dtype=dtype) for shape in (size, small, small)]
    whole = render(extension, planes, Geometry(np.array([size])), **form)
    assert np.abs(whole - expected(planes, **form)).max() < 0.6
    assert np.array_equal(whole, render(extension, planes, Geometry(np.array([size])), simd=False, **form))

    geometry = Geometry(np.array([size[::-1] if orientation > 4 else size]))
    upright = render(extension, planes, geometry, orientation, **form)
    geometry.crop(np.array([corner]), window)
    geometry.resize((9, 11))
    extension.render_pixels([upright], geometry.passes().astype(np.int32), [part := np.empty((9, 11, 3), np.uint8)])
    assert np.array_equal(render(extension, planes, geometry, orientation, **form), part)


def test_planes_that_are_too_small_are_refused(extension):
    planes = [np.zeros(shape, np.uint8) for shape in ((5, 5), (3, 3), (2, 3))]
    form = {"depth": 8, "halved": (True, True), "site": (1, 0), "shares": (0.3, 0.1), "full_range": False}
    with pytest.raises(ValueError, match="too small"):
        render(extension, planes, Geometry(np.array([(5, 5)])), **form)
