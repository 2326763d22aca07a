"""Steps against Pillow, applied one after another as a user would read them."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline
import feedline_server as fs
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import ENCODED_IMAGE, Slice
from feedline_server.kernels.interface import WINDOW
from feedline_server.kernels.loading import load_kernel
from feedline_server.steps.stages import pictures
from feedline_server.steps.stages.decoding import DecodeStage
from feedline_server.steps.stages.geometry import Geometry
from tests.folders import noise, save
from tests.kernels.pictures import pillow_resize
from tests.requirements import shared_data

sides = st.integers(1, 40)
interpolations = st.sampled_from(["bilinear", "bicubic"])  # Ties of nearest fall the other way in a mirror.
steps = st.one_of(
    st.builds(fs.Resize, st.tuples(sides, sides), interpolation=interpolations),
    st.builds(fs.Letterbox, st.tuples(sides, sides), align=st.sampled_from(["center", "top_left"])),
    st.builds(fs.Resize, short_side=st.integers(1, 20)),
    st.builds(fs.CenterCrop, st.tuples(sides, sides)),
    st.builds(fs.RandomCrop, st.tuples(sides, sides), padding=st.integers(0, 3)),
    st.builds(fs.RandomCrop, fraction=st.just(0.7)),
    st.builds(fs.RandomResizedCrop, sides, interpolation=interpolations),
    st.builds(fs.RandomFlip, st.just(1), direction=st.sampled_from(["horizontal", "vertical"])),
)


class InPillow:
    """Takes the place of a Geometry, and does at once what it is told."""

    def __init__(self, image):
        self.image = image

    @property
    def sizes(self):
        return np.array([self.image.size[::-1]])

    def crop(self, corners, sizes):
        (top, left), (height, width) = corners[0], np.ravel(sizes)
        self.image = self.image.crop((left, top, left + width, top + height))

    def resize(self, sizes, interpolation):
        self.image = pillow_resize(self.image, np.ravel(sizes)[::-1].tolist(), interpolation)

    def flip(self, axis, which):
        if which[0]:
            self.image = Image.fromarray(np.flip(self.image, axis))


@given(st.lists(steps, max_size=5))
def test_folded_steps_equal_the_steps_one_by_one(tmp_path, chain):
    pixels, keys = noise(31, 44), RandomKeys(0, 0, np.array([0]))
    keyed = [(step, str(number)) for number, step in enumerate(chain)]
    samples = Slice(keys.positions, keys, {"image": np.array([save(tmp_path / "a.png", pixels).read_bytes()], object)})
    DecodeStage([pictures.ImageDecoder("image", ENCODED_IMAGE, load_kernel())], keyed, uniform=True)(samples)

    expected = InPillow(Image.fromarray(pixels))
    for step, purpose in keyed:
        step.apply(expected, lambda count, purpose=purpose: keys.uniform(purpose, count))
    assert samples.fields["image"][0].shape == np.asarray(expected.image).shape
    assert np.abs(samples.fields["image"][0].astype(int) - expected.image).max() <= len(chain)


def windows(step, height, width, count=20_000):
    geometry, keys = Geometry(np.tile([height, width], (count, 1))), RandomKeys(0, 0, np.arange(count))
    step.apply(geometry, lambda draws: keys.uniform("test", draws))
    return geometry.passes()[:, 0, WINDOW]


@pytest.mark.parametrize(("height", "width"), [(375, 500), (60, 500)])
def test_random_resized_crops_are_distributed_as_by_rejection_sampling(height, width):
    rng = random.Random(0)

    def one():
        for _ in range(10):
            area, ratio = height * width * rng.uniform(0.08, 1), math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if h <= height and w <= width:
                return rng.randint(0, height - h), rng.randint(0, width - w), h, w
        return 0, (width - round(height * 4 / 3)) // 2, height, round(height * 4 / 3)

    drawn, expected = windows(fs.RandomResizedCrop(224), height, width), np.array([one() for _ in range(20_000)])
    assert (drawn[:, :2] >= 0).all()
    assert (drawn[:, :2] + drawn[:, 2:] <= (height, width)).all()
    for ours, theirs in zip(np.sort(drawn.T), np.sort(expected.T), strict=True):
        assert np.abs(ours.searchsorted(range(500)) - theirs.searchsorted(range(500))).max() < 0.02 * 20_000


def test_a_random_crop_reaches_every_corner():
    assert {tuple(w) for w in windows(fs.RandomCrop([3, 4]), 4, 6)} == {(t, x, 3, 4) for t in (0, 1) for x in (0, 1, 2)}
    assert set(windows(fs.RandomCrop(4, padding=2), 4, 4)[:, 0]) == {-2, -1, 0, 1, 2}


def test_a_fraction_is_rounded_down_from_its_exact_value():
    assert windows(fs.RandomCrop(fraction=0.29), 100, 10, 1)[0, 2:].tolist() == [29, 2]


def test_an_image_smaller_than_the_crop_is_padded_with_black(serve, tmp_path):
    save(tmp_path / "small.png", pixels := noise(5, 12))
    (image,) = serve(fs.Pipeline(fs.ImageFolder(tmp_path), [fs.CenterCrop(8)])).peek().features
    assert np.array_equal(image, np.pad(pixels[:, 2:10], ((1, 2), (0, 0), (0, 0))))


@pytest.mark.parametrize(
    ("options", "fitted", "padding"),
    [
        ({"fill": 114}, (6, 16), ((3, 4), (0, 0))),
        ({"fill": [1, 2, 3], "enlarge": False}, (4, 11), ((4, 5), (2, 3))),
        ({"align": "top_left", "interpolation": "bicubic"}, (6, 16), ((0, 7), (0, 0))),
    ],
)
def test_a_letterbox_keeps_the_aspect_ratio_and_pads_the_rest(serve, tmp_path, options, fitted, padding):
    save(tmp_path / "wide.png", pixels := noise(4, 11))
    letterbox, flip = fs.Letterbox((13, 16), **options), fs.RandomFlip(1, direction="vertical")
    chains = {"plain": [letterbox], "before": [flip, letterbox], "after": [letterbox, flip]}
    client = serve({name: fs.Pipeline(fs.ImageFolder(tmp_path), chain) for name, chain in chains.items()})

    def expected(pixels):
        resized = np.asarray(pillow_resize(Image.fromarray(pixels), fitted[::-1], letterbox.interpolation))
        levels = enumerate(np.broadcast_to(letterbox.fill, 3))
        return np.dstack([np.pad(resized[..., channel], padding, constant_values=level) for channel, level in levels])

    for name, image in zip(chains, (expected(pixels), expected(pixels[::-1]), expected(pixels)[::-1]), strict=True):
        assert np.abs(client.peek(name).features[0].astype(int) - image).max() <= 1


@pytest.mark.parametrize("fill", [256, -1, True, "grey", [1, 2], 0.5])
def test_a_letterbox_refuses_what_is_no_colour(fill):
    with pytest.raises(ValueError, match="from 0 to 255"):
        fs.Letterbox(8, fill=fill)


def test_adding_a_step_of_another_kind_moves_no_crop(serve, folder):
    crop = fs.RandomCrop(8)
    chains = {"plain": [crop], "more": [fs.RandomFlip(0), crop, fs.RandomFlip()]}
    client = serve({name: fs.Pipeline(fs.ImageFolder(folder), chain) for name, chain in chains.items()})
    plain, more = (client.peek(name, 40).features for name in chains)
    same, mirrored = ((plain == images).all(axis=(1, 2, 3)) for images in (more, more[:, :, ::-1]))
    assert (same ^ mirrored).all()
    assert 10 <= mirrored.sum() <= 30


def test_images_of_one_size_need_no_steps(serve, tmp_path):
    images = [noise(5, 7, seed) for seed in range(3)]
    for number, pixels in enumerate(images):
        save(tmp_path / f"{number}.png", pixels)
    client = serve(fs.Pipeline(fs.ImageFolder(tmp_path)))
    assert client.pipelines()["train"].features.shape == (5, 7, 3)
    assert np.array_equal(client.peek().features, images)


def test_images_of_different_sizes_are_named_at_start_up(serve, folder):
    with pytest.raises(fs.PipelineError, match=r"0000\.png.*20 × 24.*0001\.png.*21 × 24.*`resize: "):
        serve(fs.Pipeline(fs.ImageFolder(folder), [fs.RandomFlip()]))


def test_a_rare_image_of_another_size_is_named_when_it_comes(serve, tmp_path):
    for number in range(200):
        save(tmp_path / f"{number:03}.png", noise(4, 5 if number == 1 else 4))
    with pytest.raises(feedline.BadDataError, match=r"000\.png.*001\.png.*`resize: "):
        serve(fs.Pipeline(fs.ImageFolder(tmp_path))).peek()


@pytest.mark.parametrize("kernel", [None, "reference"])
def test_the_validation_recipe_is_within_one_level_of_pillow(serve, kernel):
    root = shared_data("photos/clothing")
    client = serve(root, kernel=kernel, jpeg_index=False)
    batch = next(client.stream("validation", batch_size=16, shuffle=True))
    for served, key in zip(batch.features, client.keys("validation", batch.ids), strict=True):
        with Image.open(root / "validation" / key) as image:
            width, height = (256 * side // min(image.size) for side in image.size)
            resized = np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))
        top, left = round((height - 224) / 2), round((width - 224) / 2)
        assert np.abs(served.astype(int) - resized[top : top + 224, left : left + 224]).mean() < 0.5
