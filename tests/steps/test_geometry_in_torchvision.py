"""The geometric steps against torchvision itself, which does all its work in one process."""

import pickle
from importlib.util import find_spec

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.core.keyed import RandomKeys
from feedline_server.kernels.interface import WINDOW
from feedline_server.steps.stages.geometry import Geometry
from tests.kernels.pictures import difference, photo
from tests.processes import run_python
from tests.requirements import require
from tests.steps.test_geometry import windows

pytestmark = pytest.mark.heavy

# With these sizes no pixel's centre falls exactly between two others, where nearest is a matter of rounding.
HEIGHT, WIDTH = 90, 121
IMAGE, MASK = photo(HEIGHT, WIDTH, noise=120), photo(HEIGHT, WIDTH, seed=1, noise=255)[..., 0]
BOXES = np.array([[x, y, x + 17.5, y + 23.25] for x in range(0, 100, 11) for y in range(0, 66, 13)], np.float32)
DRAWS, PHOTO_SIZES = 10_000, [(375, 500), (500, 160)]

IN_TORCHVISION = """
import pickle, sys
import numpy as np, torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

torch.set_num_threads(1)
with open(sys.argv[1], "rb") as file:
    image, mask, boxes, recipes, draws, sizes = pickle.load(file)

def through(value, recipe, interpolation=None):
    for name, options in recipe:
        if "interpolation" in options:
            options = options | {"interpolation": v2.InterpolationMode(interpolation or options["interpolation"])}
        value = getattr(F, name)(value, **options)
    return value

results = {}
for name, recipe in recipes.items():
    moved = through(tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=mask.shape), recipe)
    moved, kept = F.sanitize_bounding_boxes(F.clamp_bounding_boxes(moved))
    results[name] = {
        "pillow": np.asarray(through(Image.fromarray(image), recipe)),
        "tensor": through(torch.tensor(image).permute(2, 0, 1), recipe).permute(1, 2, 0).numpy(),
        "mask": through(torch.tensor(mask)[None], recipe, "nearest-exact")[0].numpy(),
        "boxes": moved.numpy(),
        "kept": np.flatnonzero(kept.numpy()),
    }
torch.manual_seed(0)
crop = v2.RandomResizedCrop(224)
for size in sizes:
    picture = [torch.empty(3, *size)]
    drawn = (crop.make_params(picture) for _ in range(draws))
    results[size] = np.array([[each[key] for key in ("top", "left", "height", "width")] for each in drawn])
with open(sys.argv[1], "wb") as file:
    pickle.dump(results, file)
"""


def window_of(step):
    """The one that the first sample of the first epoch gets."""
    geometry, keys = Geometry(np.array([[HEIGHT, WIDTH]])), RandomKeys(0, 0, np.array([0]))
    step.apply(geometry, lambda count: keys.uniform(f"{step.name} 0", count))
    return dict(zip(("top", "left", "height", "width"), geometry.passes()[0, 0, WINDOW].tolist(), strict=True))


def resize(size, interpolation="bilinear"):
    return "resize", {"size": size, "interpolation": interpolation}


def resized_crop(interpolation):
    step = fs.RandomResizedCrop(64, interpolation=interpolation.removesuffix("-exact"))
    return [step], [("resized_crop", window_of(step) | {"size": [64, 64], "interpolation": interpolation})]


RECIPES = {
    "resize": ([fs.Resize((64, 32))], [resize([64, 32])]),
    "enlarge by bicubic": ([fs.Resize((128, 256), interpolation="bicubic")], [resize([128, 256], "bicubic")]),
    "resize by nearest": ([fs.Resize(64, interpolation="nearest")], [resize([64, 64], "nearest-exact")]),
    "validation": (
        [fs.Resize(short_side=64, interpolation="bicubic"), fs.CenterCrop(55)],
        [resize([64], "bicubic"), ("center_crop", {"output_size": [55, 55]})],
    ),
    # With 101, torchvision would pad its image by 5 and move its boxes by 6.
    "pad": ([fs.CenterCrop((103, 50))], [("center_crop", {"output_size": [103, 50]})]),
    "random_crop": ([fs.RandomCrop(40)], [("crop", window_of(fs.RandomCrop(40)))]),
    "random_resized_crop": resized_crop("bilinear"),
    "random_resized_crop by bicubic": resized_crop("bicubic"),
    "random_resized_crop by nearest": resized_crop("nearest-exact"),
    "flips": (
        [fs.RandomFlip(1), fs.RandomFlip(1, direction="vertical")],
        [("horizontal_flip", {}), ("vertical_flip", {})],
    ),
    "letterbox": ([fs.Letterbox(64, fill=114)], [resize([48, 64]), ("pad", {"padding": [0, 8], "fill": 114})]),
}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    require(find_spec("torchvision"), "needs torchvision")
    path, recipes = tmp_path_factory.mktemp("torchvision") / "work", {name: r for name, (_, r) in RECIPES.items()}
    path.write_bytes(pickle.dumps((IMAGE, MASK, BOXES, recipes, DRAWS, PHOTO_SIZES)))
    run_python(IN_TORCHVISION, path)
    return pickle.loads(path.read_bytes())


def test_images_masks_and_boxes_come_out_as_in_torchvision(theirs, tmp_path):
    source = fs.Rows([{"image": IMAGE, "mask": MASK, "boxes": BOXES, "kept": np.arange(len(BOXES))}])
    fields = {
        "image": {"kind": "image"},
        "boxes": {"kind": "boxes", "per_box": "kept"},
    }
    pipelines = {
        f"p{number}": fs.Pipeline(
            source,
            steps,
            features="image",
            fields=fields | {"mask": {"kind": "mask", "fill": 114 * (name == "letterbox")}},
        )
        for number, (name, (steps, _)) in enumerate(RECIPES.items())
    }
    with fs.serve(pipelines, cache_dir=tmp_path) as server, feedline.connect(server.target) as client:
        for pipeline, name in zip(pipelines, RECIPES, strict=True):
            ((image,), labels), expected = client.peek(pipeline, 1), theirs[name]
            most = 0 if "nearest" in name or name in ("pad", "random_crop", "flips") else 2
            # Pillow 13 may resize down before across, and so cut off other overshoots of bicubic.
            assert difference(image, expected["pillow"]).max() <= most or "bicubic" in name, name
            assert difference(image, expected["pillow"]).mean() < 0.35, name
            assert difference(image, expected["tensor"]).max() <= most, name
            np.testing.assert_array_equal(labels["mask"][0], expected["mask"], name)
            np.testing.assert_array_equal(labels["kept"][0], expected["kept"], name)
            np.testing.assert_allclose(labels["boxes"][0], expected["boxes"], atol=1e-4, err_msg=name)


def distances(ours, theirs):
    """Kolmogorov and Smirnov's, for the windows' areas, aspect ratios, tops and lefts."""

    def measures(drawn):
        return np.sort([drawn[:, 2] * drawn[:, 3], drawn[:, 3] / drawn[:, 2], drawn[:, 0], drawn[:, 1]])

    for one, other in zip(measures(ours), measures(theirs), strict=True):
        values = np.concatenate([one, other])
        yield np.abs(one.searchsorted(values, "right") - other.searchsorted(values, "right")).max() / DRAWS


@pytest.mark.parametrize("size", PHOTO_SIZES, ids=str)
def test_random_resized_crops_have_torchvisions_distribution(theirs, size):
    critical = 1.63 * (2 / DRAWS) ** 0.5  # At the level of 1%. Both sides are seeded, so it cannot fail by chance.
    assert max(distances(windows(fs.RandomResizedCrop(224), *size, DRAWS), theirs[size])) < critical
    for slightly_off in fs.RandomResizedCrop(224, scale=(0.11, 1)), fs.RandomResizedCrop(224, ratio=(0.77, 4 / 3)):
        assert max(distances(windows(slightly_off, *size, DRAWS), theirs[size])) > critical
