"""The steps on pixels, MixUp and CutMix beside torchvision v2. The tolerances are those of docs/performance.md."""

import itertools
import pickle
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import feedline_server as fs
from feedline_server.core.keyed import RandomKeys
from feedline_server.kernels.operations import MATRIX, Kind
from feedline_server.steps.batch.mixing import Blend, Patch, partners_of
from feedline_server.steps.stages.pixels import forward_matrices
from tests.folders import noise
from tests.kernels.pictures import photo
from tests.requirements import require
from tests.steps.painting import painted, planned
from tests.steps.test_mixing import flat

pytestmark = pytest.mark.heavy

IMAGE = photo(97, 130) // np.array([1, 2, 1], np.uint8) // 5 * 4 + 20  # Leaves autocontrast something to stretch.
ROUGH = photo(97, 130, noise=255)
BOXES = [[40.0, 30.0, 70.0, 60.0], [55.5, 41.0, 62.0, 50.0]]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DRAWS = 4000
TIE = 1e-3  # Within so many pixels of the line between two, nearest may take either.

# By name: the step, torchvision's function with its options, and the tolerance in levels.
COLOURS = {
    "grey": (fs.Grayscale(3), "rgb_to_grayscale", {"num_output_channels": 3}, 1),
    "random grey": (fs.RandomGrayscale(1), "rgb_to_grayscale", {"num_output_channels": 3}, 1),
    "solarize": (fs.RandomSolarize(127.5, 1), "solarize", {"threshold": 127.5}, 0),
    "blur": (fs.GaussianBlur(23, 2), "gaussian_blur", {"kernel_size": 23, "sigma": 2.0}, 1),
    "slight blur": (fs.GaussianBlur(5, 0.4), "gaussian_blur", {"kernel_size": 5, "sigma": 0.4}, 1),
    "oblong blur": (fs.GaussianBlur([3, 41], 9), "gaussian_blur", {"kernel_size": [3, 41], "sigma": 9.0}, 1),
}
for change, amount in [
    *itertools.product(["brightness", "contrast", "saturation"], [0.0, 0.37, 1.4, 2.0]),
    *itertools.product(["hue"], [-0.5, -0.13, 0.02, 0.4]),
]:
    jitter = fs.ColorJitter(**{change: [amount, amount]})
    COLOURS[f"{change} {amount}"] = jitter, f"adjust_{change}", {f"{change}_factor": amount}, 1

_AFFINE = {"angle": 20.0, "translate": [13, -10], "scale": 0.8, "shear": [10.0, -7.0]}
_affine = partial(fs.RandomAffine, [20, 20], [0.2, 0.2], [0.8, 0.8], [10, 10, -7, -7])
_SHIFTS = [0.5, 0.75, 0.25]
WARPS = {
    "rotation": (partial(fs.RandomRotation, [33, 33]), "rotate", {"angle": 33.0}),
    "rotation off the middle": (
        partial(fs.RandomRotation, [-14, -14], center=[30, 20]),
        "rotate",
        {"angle": -14.0, "center": [30, 20]},
    ),
    "expanded": (partial(fs.RandomRotation, [-71, -71], expand=True), "rotate", {"angle": -71.0, "expand": True}),
    "right angle": (partial(fs.RandomRotation, [90, 90], expand=True), "rotate", {"angle": 90.0, "expand": True}),
    "affine": (_affine, "affine", _AFFINE),
    "affine off the middle": (partial(_affine, center=[30, 20]), "affine", _AFFINE | {"center": [30, 20]}),
}
POLICIES = list(itertools.product(["RandAugment", "TrivialAugmentWide"], range(14), [0, 9, 17, 30], [-1, 1]))
# Their mean greys lie all between two levels, so they meet any rounding of the mean.
DIMMED = [photo(12, 16, seed) // 4 + np.uint8(90) for seed in range(40)]
RANDOM = {
    "RandomErasing": {"p": 1, "scale": [0.1, 0.7]},
    "ColorJitter": {"brightness": 1.5, "contrast": 0.4, "saturation": [0.5, 0.7], "hue": 0.1},
    "RandomAffine": {"degrees": 30, "translate": [0.1, 0.3], "scale": [0.5, 1.5]},
}
BATCH, LABELS = np.stack([noise(181, 224, seed) for seed in range(5)]), np.array([0, 3, 3, 1, 2])
# Each has the share that is kept, and the centre of the rectangle.
MIXES = [(0.3, 90, 100), (0.62, 0, 223), (0.001, 170, 5), (1.0, 9, 9), (0.0, 90, 112)]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    require(find_spec("torchvision"), "needs torchvision")
    calls = {"normalize": ("normalized", ROUGH, MEAN, STD)}
    for name, (_, *call, _) in COLOURS.items():
        calls |= {(name, n): ("functional", image, *call) for n, image in enumerate((IMAGE, ROUGH))}
    for number, factor in itertools.product(range(len(DIMMED)), (0.0, 2.0)):
        calls["contrast", number, factor] = "functional", DIMMED[number], "adjust_contrast", {"contrast_factor": factor}
    for name, (_, function, options) in WARPS.items():
        calls[name, "nearest"] = "functional", ROUGH, function, options | {"fill": [9, 99, 199]}
        calls[name, "bilinear"] = "functional", ROUGH, function, options | {"interpolation": "bilinear"}
        calls[name, "bicubic"] = "on_pillow", ROUGH, function, options | {"interpolation": "bicubic"}
        calls[name, "boxes"] = "boxes", IMAGE, BOXES, function, options
    calls |= {(*case, way): ("policy", IMAGE, *case, way) for case in POLICIES for way in ("nearest", "bilinear")}
    calls |= {name: ("parameters", IMAGE, name, options, DRAWS) for name, options in RANDOM.items()}
    calls |= {name: ("choices", name, DRAWS) for name in ("RandAugment", "TrivialAugmentWide")}
    calls |= {(name, mix): ("mixed", name, BATCH, LABELS, *mix) for name in ("MixUp", "CutMix") for mix in MIXES}
    calls["kept"] = "kept_by_cutmix", DRAWS
    (path := tmp_path_factory.mktemp("torchvision") / "calls").write_bytes(pickle.dumps(calls))
    subprocess.run([sys.executable, "-P", Path(__file__).with_name("torchvision_twins.py"), path], check=True)
    return pickle.loads(path.read_bytes())


def apart(ours, theirs):
    """For each pixel."""
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(int) - theirs).max(axis=2)


def assert_equal_but_for_ties(step, image, draws, theirs):
    rows, columns = np.nonzero(apart(painted(step, image, draws), theirs))
    places = planned(step, image, draws)[0, 0, MATRIX].reshape(2, 3) @ [columns + 0.5, rows + 0.5, np.ones(len(rows))]
    assert (np.abs(places - places.round()).min(axis=0) < TIE).all()


def drawn(name):
    keys, sizes = RandomKeys(0, 0, np.arange(DRAWS)), np.tile(IMAGE.shape[:2], (DRAWS, 1))
    return getattr(fs, name)(**RANDOM.get(name, {})).operations(sizes, partial(keys.uniform, name))


def assert_one_distribution(ours, theirs):
    """By Kolmogorov and Smirnov. Chance gives this distance once in 10,000 times."""
    both = np.concatenate([ours, theirs])
    below = [np.searchsorted(np.sort(values), both, "right") / len(values) for values in (ours, theirs)]
    assert np.abs(below[0] - below[1]).max() < 2.23 * np.sqrt(1 / len(ours) + 1 / len(theirs))


@pytest.mark.parametrize("name", COLOURS)
def test_colours_and_blur(theirs, name):
    step, _, _, tolerance = COLOURS[name]
    for number, image in enumerate((IMAGE, ROUGH)):
        assert apart(painted(step, image), theirs[name, number]).max() <= tolerance


@pytest.mark.parametrize("factor", [0.0, 2.0])
def test_contrast_whatever_the_mean(theirs, factor):
    step = fs.ColorJitter(contrast=[factor, factor])
    for number, image in enumerate(DIMMED):
        assert apart(painted(step, image), theirs["contrast", number, factor]).max() <= 1


@pytest.mark.parametrize("name", WARPS)
def test_rotation_and_affine(theirs, name):
    step = WARPS[name][0]
    assert_equal_but_for_ties(step(fill=[9, 99, 199]), ROUGH, _SHIFTS, theirs[name, "nearest"])
    assert apart(painted(step(interpolation="bilinear"), ROUGH, _SHIFTS), theirs[name, "bilinear"]).max() <= 1

    bicubic = step(interpolation="bicubic")
    inner = np.pad(np.full((93, 126, 3), 255, np.uint8), [(2, 2), (2, 2), (0, 0)])
    inside = painted(step(), inner, _SHIFTS)[..., 0] > 0  # Pillow repeats the edge, where torchvision blends it.
    assert apart(painted(bicubic, ROUGH, _SHIFTS), theirs[name, "bicubic"])[inside].max() <= 2


@pytest.mark.parametrize("name", WARPS)
def test_boxes_go_where_torchvisions_do(theirs, name):
    (matrix,) = forward_matrices(planned(WARPS[name][0](), IMAGE, _SHIFTS)[:, 0])
    corners = np.array(BOXES)[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:, :2].T + matrix[:, 2]
    ours = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    np.testing.assert_allclose(ours, theirs[name, "boxes"], atol=1 if name == "expanded" else 1e-3)


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
@pytest.mark.parametrize("way", ["nearest", "bilinear"])
def test_each_operation_of_a_policy_at_several_strengths(theirs, name, way):
    for case in (case for case in POLICIES if case[0] == name):
        _, choice, strength, sign = case
        options = {"num_ops": 1, "magnitude": strength} if name == "RandAugment" else {}
        draws = [0, (choice + 0.5) / 14, 0.5 + sign / 4, (strength + 0.5) / 31]
        step, expected = getattr(fs, name)(interpolation=way, **options), theirs[(*case, way)]
        if way == "nearest" and choice in (1, 2, 5):  # The shears and the rotation.
            assert_equal_but_for_ties(step, IMAGE, draws, expected)
        else:
            exact = choice in (0, 3, 4, 10, 11, 13)  # Nothing, the shifts, posterize, solarize and equalize.
            assert apart(painted(step, IMAGE, draws), expected).max() <= (0 if exact else 1), case


def test_normalize(theirs, serve):
    steps = [fs.DecodeImage(), fs.Normalize(MEAN, STD)]
    (ours,) = serve(fs.Pipeline(fs.Rows([{"image": ROUGH}]), steps, features="image")).peek().features
    np.testing.assert_allclose(ours, theirs["normalize"], rtol=0, atol=1e-6, strict=True)


def test_erased_rectangles_have_torchvisions_distribution(theirs):
    ours, erased = drawn("RandomErasing")[:, 0], theirs["RandomErasing"]
    ours, fit = ours[ours[:, 0] == Kind.ERASE], erased["h"] < IMAGE.shape[0]
    for place, key in enumerate("ijhw", 1):
        assert_one_distribution(ours[:, place], erased[key][fit])
    assert_one_distribution(ours[:, 3] * ours[:, 4], (erased["h"] * erased["w"])[fit])


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
def test_a_policy_draws_operations_and_strengths_as_torchvision_does(theirs, name):
    ours, (names, magnitudes) = drawn(name), theirs[name]
    assert ours.shape[:2] == names.shape
    kinds = {"Identity": Kind.NOTHING, "Color": Kind.SATURATION}
    kinds = np.vectorize(lambda each: kinds.get(each, Kind.__members__.get(each.upper(), Kind.WARP)))(names)
    for turn in range(names.shape[1]):
        assert_one_distribution(ours[:, turn, 0], kinds[:, turn])
    blends = [Kind.BRIGHTNESS, Kind.SATURATION, Kind.CONTRAST, Kind.SHARPNESS]
    factors = ours[np.isin(ours[..., 0], blends), 1], 1 + magnitudes[np.isin(kinds, blends)]
    assert_one_distribution(*(each.round(4) for each in factors))


def test_jitter_has_torchvisions_distribution(theirs):
    ours, jitter = drawn("ColorJitter"), theirs["ColorJitter"]
    for number, name in enumerate(["brightness", "contrast", "saturation", "hue"]):
        rows, turns = np.nonzero(ours[:, :, 0] == Kind[name.upper()])
        amounts = jitter[f"{name}_factor"]
        assert_one_distribution(ours[rows, turns, 1], amounts % 1 * 6 if name == "hue" else amounts)
        assert_one_distribution(turns, np.nonzero(jitter["fn_idx"] == number)[1])


def test_affine_maps_have_torchvisions_distribution(theirs):
    ours, affine = drawn("RandomAffine")[:, 0], theirs["RandomAffine"]
    cos, sin = ours[:, MATRIX][:, :2].T
    assert_one_distribution(np.degrees(np.arctan2(sin, cos)), affine["angle"])
    assert_one_distribution(1 / np.hypot(sin, cos), affine["scale"])
    shifts = np.rint(forward_matrices(ours) @ [65, 48.5, 1] - [65, 48.5])
    for axis in (0, 1):
        assert_one_distribution(shifts[:, axis], affine["translate"][:, axis])


@pytest.mark.parametrize("mix", MIXES, ids=str)
def test_mixup_and_cutmix(theirs, mix):
    kept, y, x = mix
    partners, floats, hot = partners_of(5, ()), BATCH / np.float32(255), np.eye(4, dtype=np.float32)[LABELS]
    for name, way, exact in (("MixUp", Blend(kept), 0), ("CutMix", Patch.around(y, x, kept, 181, 224), 1)):
        expected, labels = theirs[name, mix]
        assert np.abs(way.apply(floats, partners) - expected).max() <= (0 if exact else 1e-6)
        assert np.abs(way.apply(floats.astype(np.float16), partners) - expected).max() < 1e-3
        assert np.abs(way.apply(BATCH, partners) - expected * 255).max() <= (1e-4 if exact else 1)
        assert Blend(way.kept).apply(hot, partners) == pytest.approx(labels, abs=1e-6)


def test_cutmix_has_torchvisions_distribution(theirs, serve):
    stream = serve(flat(200, fs.CutMix(num_classes=200))).stream(batch_size=2, epochs=15)
    mine, cuts = np.sort([batch.labels[0, batch.ids[0]] for batch in stream]), np.linspace(0.0501, 0.9901, 20)
    assert np.abs(mine.searchsorted(cuts) / 1500 - np.sort(theirs["kept"]).searchsorted(cuts) / DRAWS).max() < 0.05
