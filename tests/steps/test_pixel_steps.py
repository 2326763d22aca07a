"""The steps that work on pixels, in pipelines."""

import hashlib
import sys

import numpy as np
import pytest
from PIL import Image

import feedline_server as fs
from feedline_server.kernels.loading import load_kernel, painter_for
from feedline_server.steps import image_steps
from tests.folders import noise, save
from tests.kernels.pictures import photo
from tests.steps.test_boxes import check_against_pixels, scenes

quiet = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")

IMAGES = [photo(24, 32, seed) for seed in range(12)]
UNEVEN = [photo(20 + number % 5, 30 - number % 3, number) for number in range(12)]

# A change of one of these needs a new PIXEL_VERSION.
GOLDEN = {
    "jitter": (fs.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8), "d2b5c71541c7"),
    "grey": (fs.Grayscale(), "48a0810c1bda"),
    "random grey": (fs.RandomGrayscale(0.5), "684d00ee3061"),
    "solarize": (fs.RandomSolarize(128), "6ee560aa2356"),
    "blur": (fs.GaussianBlur(9), "e69418bb83d3"),
    "rotation": (fs.RandomRotation(40, interpolation="bilinear", fill=[1, 2, 3]), "6aa2b06e6587"),
    "affine": (fs.RandomAffine(20, [0.1, 0.2], [0.7, 1.3], [-9, 9, -5, 5], interpolation="bicubic"), "451dbfeb6cc3"),
    "rand": (fs.RandAugment(), "4738c8996922"),
    "trivial": (fs.TrivialAugmentWide(), "6c2cb9a554b8"),
    "erasing": (fs.RandomErasing(value="random"), "08a08fa9b5c8"),
    "normalize": (fs.Normalize([0.4, 0.5, 0.6], 0.25), "70a488afc4c8"),
}
RECIPE = [
    fs.ColorJitter(0.4, 0.4, 0.4, 0.1),
    fs.RandomRotation(30, expand=True, interpolation="bilinear", p=0.7),
    fs.GaussianBlur(5, p=0.5),
    fs.RandomResizedCrop(16),
    fs.RandAugment(),
    fs.RandomFlip(),
    fs.TrivialAugmentWide(),
    fs.Normalize(0.5, 0.25),
    fs.RandomErasing(value="random"),
]


def of(images, *steps):
    return fs.Pipeline(fs.Rows([{"image": image} for image in images]), [fs.DecodeImage(), *steps], features="image")


def in_files(root, images, *steps):
    for number, image in enumerate(images):
        save(root / f"a/{number:02}.png", image)
    return fs.Pipeline(fs.ImageFolder(root), list(steps))


def epoch(client, name=None, batch_size=12, **options):
    batches = client.stream(name, batch_size=batch_size, shuffle=False, **options)
    return np.concatenate([batch.features for batch in batches])


def grey(image):
    return np.asarray(Image.fromarray(image).convert("L"))


@pytest.mark.parametrize("kernel", [None, "reference"])
def test_golden_pixels(serve, kernel):
    client = serve({name.replace(" ", "_"): of(IMAGES, step) for name, (step, _) in GOLDEN.items()}, kernel=kernel)
    found = {name: epoch(client, name.replace(" ", "_"), epochs=8).tobytes() for name in GOLDEN}
    digests = {name: hashlib.sha256(pixels).hexdigest()[:12] for name, pixels in found.items()}
    assert digests == {name: digest for name, (_, digest) in GOLDEN.items()}


def test_they_work_where_the_native_module_is_missing(serve, monkeypatch, tmp_path):
    pipeline = in_files(tmp_path, IMAGES, fs.RandAugment(), fs.Normalize(0.5, 0.25))
    expected = epoch(serve(pipeline))
    monkeypatch.setitem(sys.modules, "feedline_server.kernels._native", None)
    client = serve(pipeline)
    assert client.pipelines()["train"].kernel.startswith("reference")
    assert np.array_equal(epoch(client), expected)


def test_the_pixel_version_is_in_the_fingerprint_of_just_the_pipelines_that_need_it(serve, monkeypatch):
    steps = {"flip": fs.RandomFlip(), "blur": fs.GaussianBlur(3), "cast": fs.Cast("float32")}
    pipelines = {name: of(IMAGES, step) for name, step in steps.items()}
    before = serve(pipelines).pipelines()
    monkeypatch.setattr(image_steps, "PIXEL_VERSION", image_steps.PIXEL_VERSION + 1)
    after = serve(pipelines).pipelines()
    assert [name for name in steps if before[name].output_fingerprint == after[name].output_fingerprint] == ["flip"]


def test_a_rows_bytes_depend_on_seed_epoch_and_position_alone(serve, tmp_path):
    pipeline = in_files(tmp_path, UNEVEN, *RECIPE)
    whole = epoch(client := serve(pipeline, threads=1))
    assert (whole.shape, whole.dtype) == ((12, 16, 16, 3), np.float32)
    for size in (1, 5):
        assert np.array_equal(epoch(serve(pipeline, threads=3), batch_size=size), whole)
    for other in ({"seed": 1}, {"first_epoch": 1, "epochs": 2}):
        assert (epoch(client, **other)[:12] != whole).any(axis=(1, 2, 3)).all()


def test_a_run_of_steps_is_one_call_in_the_batch_and_gives_what_they_give_apart(serve, monkeypatch):
    steps = [fs.ColorJitter(0.4, 0.4), fs.RandAugment(), fs.GaussianBlur(3), fs.RandomErasing()]
    apart = [each for step in steps for each in (step, fs.RandomFlip(0))]
    client, painter = serve({"run": of(IMAGES, *steps), "apart": of(IMAGES, *apart)}), type(painter_for(load_kernel()))
    calls, paint = [], painter.paint

    def spy(self, images, operations, out):
        calls.append(all(map(np.shares_memory, images, out)))
        paint(self, images, operations, out)

    monkeypatch.setattr(painter, "paint", spy)
    together = epoch(client, "run")
    assert calls == [True]
    assert np.array_equal(together, epoch(client, "apart"))


def test_a_step_on_pixels_moves_no_crop_and_spoils_no_source_or_cache(serve):
    crop, invert = fs.RandomCrop(8), fs.RandomSolarize(0, 1)
    steps = {"plain": [crop], "first": [invert, crop], "cached": [fs.Cache(), invert, crop]}
    client = serve({name: of(IMAGES, *listed) for name, listed in steps.items()})
    for seed in (0, 1):
        plain, first, cached = (epoch(client, name, seed=seed) for name in steps)
        assert np.array_equal(first, 255 - plain)
        assert np.array_equal(cached, 255 - plain)


@pytest.mark.parametrize("batch_size", [1, 12])
def test_erasing_floats_spoils_no_cache(serve, batch_size):
    normalize, erasing = fs.Normalize(2, 1), fs.RandomErasing(1)
    client = serve({"plain": of(IMAGES, normalize, erasing), "cached": of(IMAGES, normalize, fs.Cache(), erasing)})
    assert np.array_equal(epoch(client, "cached", batch_size, epochs=2), epoch(client, "plain", epochs=2))


def test_all_frames_of_a_clip_get_what_an_image_would(serve):
    clips = [np.stack([image, image[::-1]]) for image in IMAGES]
    frames = {str(number): of([clip[number] for clip in clips], *RECIPE) for number in (0, 1)}
    client = serve({"clips": of(clips, *RECIPE), **frames})
    assert np.array_equal(epoch(client, "clips"), np.stack([epoch(client, name) for name in frames], axis=1))


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_a_mask_follows_its_image_and_keeps_its_classes(serve, tmp_path, dtype):
    for number, image in enumerate(UNEVEN):
        save(tmp_path / f"images/{number}.png", image // 64 * 64 + 1)
        save(tmp_path / f"masks/{number}.png", image[..., 0] // 64 * 64 + 1)
    source = fs.Join([fs.ImageFolder(tmp_path / "images"), fs.ImageFolder(tmp_path / "masks", field="mask")])
    fields = {"mask": {"kind": "mask", "fill": 200, "dtype": dtype}}
    warps = [fs.RandomRotation(60, expand=True), fs.RandomAffine(10, [0.2, 0.2], shear=20), fs.CenterCrop(24)]
    steps = {"warps": warps, "policy": [fs.CenterCrop(20), fs.RandAugment(3, 20, interpolation="bicubic")]}
    client = serve(
        {n: fs.Pipeline(source, s, fields=fields, features="image", labels="mask") for n, s in steps.items()}
    )

    images, masks = client.peek("warps", 12)
    assert masks.dtype == dtype
    assert np.array_equal(masks, np.where(images[..., 0] == 0, 200, images[..., 0]))
    assert np.unique(client.peek("policy", 12).labels).tolist() == [1, 65, 129, 200]


def test_boxes_and_their_labels_follow_the_pixels(serve):
    chains = {
        "turned": [fs.RandomRotation([90, 90], expand=True, p=0.5), fs.RandomSolarize(255, 0), fs.RandomCrop(44)],
        "shifted": [fs.RandomCrop(44), fs.RandomAffine(0, [0.5, 0.5], [0.8, 1.3]), fs.RandomRotation([180, 180])],
    }
    client = serve({name: scenes(chain) for name, chain in chains.items()})
    for name in chains:
        for batch in client.stream(name, batch_size=5, epochs=3):
            check_against_pixels(batch.features, batch.labels["boxes"], batch.labels["labels"], batch.lengths["boxes"])


def test_a_policy_moves_boxes_with_what_they_hold(serve):
    image = np.zeros((64, 80, 3), np.uint8)
    image[24:40, 28:50] = 255
    steps = [fs.RandAugment(1, 6), fs.Normalize(0, 1), fs.ConvertBoxes(normalized=True)]
    fields = {"image": {"kind": "image"}, "boxes": {"kind": "boxes"}}
    source = fs.Rows([{"image": image, "boxes": [[28, 24, 50, 40]]}] * 100)
    images, labels = serve(fs.Pipeline(source, steps, fields=fields, features="image")).peek(batch_size=100)
    boxes = labels["boxes"][:, 0] * [80, 64, 80, 64]
    assert len(np.unique(boxes.round(1), axis=0)) > 8
    for moved, box in zip(images, boxes, strict=True):
        if (moved > 0.5).any():  # Solarize turns white to black.
            rows, columns = np.nonzero(moved[..., 0] > 0.5)
            np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.1)


def test_each_view_paints_its_own_copy_with_draws_of_its_own(serve):
    invert, scaled = fs.RandomSolarize(0, 1), fs.Cast("float32", scale=True)
    views = fs.Views([[invert], [], [invert, fs.Grayscale(), scaled], fs.View([fs.ColorJitter(0.9)], count=2)])
    grey_views = [fs.Grayscale(), fs.Views([[], [fs.Letterbox([26, 32], fill=7)]]), fs.Cast("int16")]
    client = serve({"colour": of(IMAGES, invert, views), "grey": of(IMAGES, *grey_views)})
    images, greys = np.stack(IMAGES), np.stack([*map(grey, IMAGES)])[..., None]

    back, inverted, floats, one, other = client.peek("colour", 12).features
    assert np.array_equal(back, images)
    assert np.array_equal(inverted, 255 - images)
    np.testing.assert_allclose(floats, greys / 255, atol=1e-6)
    assert (one != other).any(axis=(1, 2, 3)).all()

    plain, boxed = client.peek("grey", 12).features
    assert np.array_equal(plain, greys)
    assert np.array_equal(boxed, np.pad(greys, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=7))


def test_grey_is_pillows_and_keeps_one_channel_through_later_steps(serve):
    steps = {
        "last": [fs.Grayscale()],
        "first": [fs.Grayscale(), fs.CenterCrop(20), fs.Cache(), fs.RandomFlip(1), fs.RandomErasing(0)],
        "three": [fs.Grayscale(3), fs.Grayscale(3)],
        "floats": [fs.Grayscale(), fs.RandomFlip(0), fs.Normalize(0.5, 0.5), fs.RandomErasing(0)],
    }
    client = serve({name: of(IMAGES, *listed) for name, listed in steps.items()})
    expected = np.stack([*map(grey, IMAGES)])[..., None]
    assert np.array_equal(epoch(client, "last"), expected)
    assert np.array_equal(epoch(client, "first"), expected[:, 2:22, 6:26][:, :, ::-1])
    assert client.pipelines()["first"].features.shape == (20, 20, 1)
    assert np.array_equal(epoch(client, "three"), expected.repeat(3, axis=3))
    np.testing.assert_allclose(epoch(client, "floats"), expected / 127.5 - 1, atol=1e-6)


def test_users_code_may_give_a_grey_image_three_channels_again(serve):
    spread = fs.NumpyMap(lambda record: {"image": record["image"].repeat(3, axis=2)})
    found = epoch(serve(of(IMAGES, fs.Grayscale(), spread, fs.Normalize([0, 1, 2], 1))))
    np.testing.assert_allclose(found, np.stack([*map(grey, IMAGES)])[..., None] / 255 - [0, 1, 2], atol=1e-6)


def test_cast_and_normalize(serve):
    scaled, images = fs.Cast("float32", scale=True), np.stack(IMAGES)
    cases = {
        "unscaled": ([fs.Cast("float16")], images.astype(np.float16)),
        "scaled": ([scaled], (images / 255).astype(np.float32)),
        "back": ([scaled, fs.Cache(), fs.Cast("uint8", scale=True)], images),
        "no_change": ([fs.Cast("uint8", scale=True), fs.RandomFlip(1)], images[:, :, ::-1]),
        "in_levels": ([fs.Cast("float64"), fs.Normalize([1, 2, 3], 2)], (images - [1, 2, 3]) / 2),
        "halves": ([scaled, fs.Normalize(0.5, 0.5), fs.Cast("float16")], (images / 127.5 - 1).astype(np.float16)),
    }
    client = serve({name: of(IMAGES, *steps) for name, (steps, _) in cases.items()})
    for name, (_, expected) in cases.items():
        np.testing.assert_allclose(epoch(client, name), expected, atol=1e-3, strict=True)


def test_cast_takes_other_fields_to_the_nearest_value_that_fits(serve):
    rows = [{"x": x, "n": n} for x, n in [(-1e30, -5), (2.9, 7), (np.nan, 300), (np.inf, 255)]]
    steps = [fs.Cast("int16", fields="x"), fs.Cast("uint8", fields="n")]
    found = serve(fs.Pipeline(fs.Rows(rows, defaults={"x": np.nan}), steps)).peek()
    assert found.features["x"].tolist() == [-32768, 2, 0, 32767]
    assert found.features["n"].tolist() == [0, 7, 255, 255]


def test_users_code_may_even_the_sizes_of_floats(serve, tmp_path):
    corner = fs.NumpyMap(lambda record: record | {"image": record["image"][:8, :8]})
    steps = [fs.Cast("float32"), fs.Cache(), fs.Normalize(1, 2), fs.RandomErasing(1), corner, fs.RandomErasing(0)]
    found, expected = epoch(serve(in_files(tmp_path, UNEVEN, *steps))), np.stack([image[:8, :8] for image in UNEVEN])
    assert ((found == (expected - 1.0) / 2) | (found == 0)).all()
    assert 0.02 < (found == 0).mean() < 0.5


def test_floats_that_users_code_made_of_an_image_are_normalized_and_erased(serve):
    scaled, after = fs.Cast("float32", scale=True), [fs.Normalize([0.1, 0.2, 0.3], 0.5), fs.RandomErasing(1)]
    own = fs.NumpyMap(lambda record: {"image": record["image"] / np.float32(255)})
    client = serve({"own": of(IMAGES, own, *after), "cast": of(IMAGES, scaled, *after)})
    np.testing.assert_allclose(epoch(client, "own"), epoch(client, "cast"), atol=1e-6, strict=True)


def test_erasing_takes_the_same_rectangle_before_and_after_normalize(serve):
    images, normalize = [np.full((60, 80, 3), 255, np.uint8)] * 12, fs.Normalize(0, 0.1)
    steps = {
        "bytes": [fs.RandomErasing(value=[1, 2, 3])],
        "floats": [normalize, fs.RandomErasing(value=-0.5)],
        "noise": [normalize, fs.RandomErasing(value="random")],
    }
    client = serve({name: of(images, *listed) for name, listed in steps.items()})
    in_bytes, in_floats, noisy = (epoch(client, name, epochs=20) for name in steps)
    erased = in_bytes[..., 0] != 255
    assert 0.4 < erased.any(axis=(1, 2)).mean() < 0.6
    assert (in_bytes[erased] == [1, 2, 3]).all()
    assert np.array_equal(in_floats, np.where(erased[..., None], -0.5, in_floats.max()).repeat(3, axis=3))
    assert np.array_equal(noisy[..., 0] < 9, erased)
    assert (noisy[erased].mean(), noisy[erased].std()) == pytest.approx((0, 1), abs=0.01)


@quiet
@pytest.mark.parametrize("batch_size", [1, 6])
def test_a_bad_sample_is_passed_over(serve, tmp_path, batch_size):
    pipeline = in_files(tmp_path, UNEVEN[:6], *RECIPE)
    (tmp_path / "a/02.png").write_bytes(b"no image")
    batches = serve(pipeline).stream(batch_size=batch_size, shuffle=False, remainder="pad")
    assert [valid for batch in batches for valid in batch.valid] == [True, True, False, True, True, True]


def test_images_on_request_may_change_their_size(serve, tmp_path):
    save(tmp_path / "a.png", small := noise(5, 6))
    save(tmp_path / "b.png", large := noise(9, 7))
    client = serve(fs.Pipeline(fs.OnRequest(tmp_path), [fs.RandomSolarize(0, 1), fs.Cast("int16")]))
    for batch, image in zip(client.load("train", [["a.png"] * 2, ["b.png"]]), (small, large), strict=True):
        assert np.array_equal(batch.features[0], 255 - image)


def test_an_item_on_request_gets_the_draws_of_its_position(serve, tmp_path):
    streamed = in_files(tmp_path, UNEVEN, *RECIPE)
    client = serve({"streamed": streamed, "picked": fs.Pipeline(fs.OnRequest(tmp_path), RECIPE)})
    names = [f"a/{number:02}.png" for number in range(12)]
    batches = client.load("picked", [names[:5], names[5:]], position=0)
    assert np.array_equal(np.concatenate([batch.features for batch in batches]), epoch(client, "streamed"))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("color_jitter: {hue: 0.6}", "hue: expected numbers from 0 to 0.5"),
        ("color_jitter: {contrast: [2, 1]}", r"contrast: expected \[least, greatest\]"),
        ("gaussian_blur: 4", "expected odd numbers"),
        ("random_rotation: .nan", "degrees: expected one number or"),
        ("random_rotation: {degrees: 5, fill: 0.5}", "fill: .* in whole numbers"),
        ("random_rotation: {degrees: 5, expand: true, center: [1, 1]}", "leave that out"),
        ("random_rotation: {degrees: 45, expand: true}", "differ in size"),
        ("random_affine: {degrees: 0, shear: [1, 2, 3]}", "shear: expected"),
        ("rand_augment: {interpolation: lanczos}", "or 'bicubic', not 'lanczos'"),
        ("rand_augment: {magnitude: 31}", "magnitude must be below num_magnitude_bins"),
        ("random_erasing: {value: 0.5}", "put the step after `normalize`"),
        ("normalize: {mean: 0, std: 0}", "std: expected numbers from"),
        ("grayscale, normalize: {mean: [0, 0, 0], std: 1}", "the image has one channel"),
        ("cast: float32, rand_augment", "something other than uint8 pixels"),
        ("cast: float32, random_flip", "something other than uint8 pixels"),
        ("cast: {dtype: int32, scale: true}", "scale is between uint8 and floats"),
        ("gaussian_blur: 3, cache", "cannot come after gaussian_blur"),
    ],
)
def test_a_mistake_is_named(serve, tmp_path, steps, message):
    in_files(tmp_path / "photos", UNEVEN[:3])
    pipeline = f"{{source: {{type: image_folder, path: photos}}, steps: [center_crop: 16, {steps}]}}"
    (path := tmp_path / "pipelines.yaml").write_text(f"pipelines: {{train: {pipeline}}}")
    with pytest.raises(fs.PipelineError, match=message):
        serve(path)


def test_a_table_has_no_image_to_work_on(serve):
    for step in (fs.ColorJitter(0.1), fs.Normalize(0, 1), fs.Cast("float32"), fs.Cast("uint8")):
        with pytest.raises(fs.PipelineError, match="no field is an image"):
            serve(fs.Pipeline(fs.Rows([{"x": 1}]), [step]))
