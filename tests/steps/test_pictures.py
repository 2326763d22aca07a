"""Images from manifests and arrays, and masks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline
import feedline_server as fs
from feedline_server.core.keyed import RandomKeys
from feedline_server.kernels.header import read_header
from feedline_server.kernels.masks import decode_mask, render_mask
from feedline_server.steps.stages.geometry import Geometry
from tests.folders import noise, numbered, numbers_in, save
from tests.steps.test_geometry import InPillow, steps

quiet = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")


def pairs(root, steps, **mask_options):
    sides = [fs.ImageFolder(root / "images"), fs.ImageFolder(root / "masks", field="mask", strip_suffix="_mask")]
    fields = {"mask": {"kind": "mask", **mask_options}}
    return fs.Pipeline(fs.Join(sides), steps, fields=fields, features="image", labels="mask")


def test_one_crop_and_flip_moves_a_photo_and_its_mask(serve, tmp_path):
    for number in range(6):
        save(tmp_path / f"images/{number}.png", pixels := noise(20 + number, 30, number) | 1)
        save(tmp_path / f"masks/{number}_mask.png", pixels[..., 0])
    client = serve(pairs(tmp_path, [fs.RandomCrop(16, padding=4), fs.RandomFlip()], fill=254))
    for images, masks in client.stream(batch_size=6, epochs=3):
        np.testing.assert_array_equal(masks, np.where(images[..., 0] == 0, 254, images[..., 0]), strict=True)
    assert (masks == 254).any()
    with pytest.raises(feedline.InvalidRequestError, match="only comes in batches"):
        client.labels()


class InPillowByNearest(InPillow):
    def resize(self, sizes, interpolation):
        super().resize(sizes, "nearest")


@given(st.lists(steps, max_size=5))
def test_a_mask_moves_as_by_pillows_nearest(chain):
    mask, keys = noise(31, 44)[..., 0], RandomKeys(0, 0, np.array([0]))
    geometry, expected = Geometry(np.array([mask.shape])), InPillowByNearest(Image.fromarray(mask))
    for number, step in enumerate(chain):
        if not isinstance(step, fs.RandomFlip) or number == len(chain) - 1:  # Ties fall the other way in a mirror.
            for target in (geometry, expected):
                step.apply(target, lambda count, number=number: keys.uniform(str(number), count))
    render_mask(mask, geometry.passes()[0], 0, out := np.empty(geometry.sizes[0], np.uint8))
    assert np.array_equal(out, expected.image)


@pytest.mark.parametrize("form", ["L", "P", "RGB", "LA", "1", "I;16"])
def test_a_mask_keeps_its_raw_values(tmp_path, form):
    values = np.arange(12).reshape(3, 4) % {"1": 2}.get(form, 12) * {"I;16": 1000}.get(form, 1)
    image = Image.fromarray(values.astype({"1": bool, "I;16": np.uint16}.get(form, np.uint8)))
    if form == "P":
        image.putpalette(noise(1, 12).tobytes())
    image.convert(form).save(tmp_path / "mask.png")
    assert np.array_equal(decode_mask(read_header((tmp_path / "mask.png").read_bytes())), values)


def test_deep_masks_and_a_negative_fill_widen_the_dtype(serve, tmp_path):
    save(tmp_path / "images/1.png", noise(2, 2))
    save(tmp_path / "masks/1_mask.png", np.full((2, 2), 40_000, np.uint16))
    client = serve({"deep": pairs(tmp_path, []), "ignore": pairs(tmp_path, [fs.CenterCrop([1, 4])], fill=-100)})
    assert client.peek("deep").labels.tolist() == [[[40_000] * 2] * 2]
    assert client.peek("ignore").labels.tolist() == [[[-100, 40_000, 40_000, -100]]]


@quiet
def test_a_mask_of_another_size_or_in_colour_is_a_bad_sample(serve, tmp_path):
    for number, mask in enumerate([noise(8, 8)[..., 0], noise(8, 9)[..., 0], noise(8, 8)]):
        save(tmp_path / f"images/{number}.png")
        save(tmp_path / f"masks/{number}_mask.png", mask)
    assert [error.cause for error in serve(pairs(tmp_path, [fs.Resize(4)])).peek().errors] == [
        '"mask": the mask is 8 × 9, and its photo 8 × 8',
        '"mask": it is in colour; a mask holds one class number for each pixel',
    ]


@pytest.mark.parametrize("kernel", [None, "reference"])
def test_arrays_of_pixels_can_be_images_and_masks(serve, kernel):
    rows = [{"image": (pixels := noise(5, 6, seed)), "mask": pixels[..., 1].astype(np.int16)} for seed in range(3)]
    pipeline = fs.Pipeline(fs.Rows(rows), [fs.DecodeImage(), fs.RandomFlip(1)], fields={"mask": {"kind": "mask"}})
    features, _ = serve(pipeline, kernel=kernel).peek()
    for name in ("image", "mask"):
        np.testing.assert_array_equal(features[name], np.stack([row[name][:, ::-1] for row in rows]), strict=True)


@pytest.fixture
def manifest(tmp_path):
    for number in range(3):
        save(tmp_path / f"photos/{number}.png", numbered(number))
    (tmp_path / "list.csv").write_text("file,label\n2.png,two\n9.png,nine\n0.png,zero\n")
    return fs.Csv(tmp_path / "list.csv")


@quiet
def test_a_manifest_serves_the_images_that_it_names(serve, manifest, tmp_path):
    steps = [fs.DecodeImage("file", root=tmp_path / "photos"), fs.CenterCrop(4)]
    client = serve(fs.Pipeline(manifest, steps, features="file"), shared_cache=0)
    batch = client.peek()
    assert (numbers_in(batch.features[batch.valid]).tolist(), batch.labels[batch.valid].tolist()) == ([2, 0], [1, 2])
    assert [(error.key, error.cause) for error in batch.errors] == [("list.csv:1", "9.png: there is no such file")]
    (tmp_path / "photos/0.png").unlink()
    with pytest.raises(feedline.UnavailableError, match="vanished"):
        client.peek()


def test_a_manifest_whose_names_start_elsewhere_says_so(serve, manifest, tmp_path):
    with pytest.raises(fs.PipelineError, match=rf"such as {tmp_path}/2\.png\. Set `root:`"):
        serve(fs.Pipeline(manifest, [fs.DecodeImage("file")]))


def test_file_names_start_from_their_own_root(serve, tmp_path):
    for folder, value in {"x": 1, "y": 2, "masks": 3}.items():
        save(tmp_path / folder / "a.png", np.full((4, 4), value, np.uint8))
    (tmp_path / "x/rows.csv").write_text("mask,n\na.png,1\n")
    (tmp_path / "y/rows.csv").write_text("photo,m\na.png,1\n")
    source = fs.Zip([fs.Csv(tmp_path / "x/rows.csv"), fs.Csv(tmp_path / "y/rows.csv")])
    steps = [fs.DecodeImage("photo"), fs.DecodeImage("mask", root=tmp_path / "masks")]
    features, _ = serve(fs.Pipeline(source, steps, fields={"mask": {"kind": "mask"}})).peek()
    assert (features["photo"].max(), features["mask"].max(), features["mask"].shape) == (2, 3, (1, 4, 4))
