"""A field that is named like a mask is never blended, or left behind by its image."""

from dataclasses import replace

import numpy as np
import pytest

import feedline_server as fs
from tests.folders import noise, save

MASK = np.kron([[0, 9], [9, 0]], np.ones((4, 4))).astype(np.uint8)


@pytest.fixture
def paired(tmp_path):
    save(tmp_path / "images/a.png", noise(8, 8))
    save(tmp_path / "masks/a.png", MASK)

    def pipeline(name, *steps):
        source = fs.Join([fs.ImageFolder(tmp_path / "images"), fs.ImageFolder(tmp_path / "masks", field=name)])
        return fs.Pipeline(source, steps, features="image", labels=name)

    return pipeline


@pytest.mark.parametrize("name", ["mask", "gt_masks", "SegMap", "annotation", "target", "y"])
def test_one_that_would_be_resized_is_refused_until_it_is_declared(serve, paired, name):
    pipeline = paired(name, fs.Resize(12))
    with pytest.raises(fs.PipelineError, match=f'"{name}" (is named|looks) like a mask.*kind: mask'):
        serve(pipeline)
    labels = serve(replace(pipeline, fields={name: {"kind": "mask"}})).peek().labels
    assert np.array_equal(labels[0], np.kron([[0, 9], [9, 0]], np.ones((6, 6))))


@pytest.mark.parametrize(
    "steps", [[fs.GaussianBlur(3)], [fs.Resize(12), fs.Cast("float32")], [fs.Views([[fs.RandomResizedCrop(4)]])]]
)
def test_so_is_one_among_the_features_or_under_other_steps(serve, paired, steps):
    with pytest.raises(fs.PipelineError, match="named like a mask"):
        serve(replace(paired("mask", *steps), features=None, labels=None))


def test_photos_and_steps_that_keep_the_values_need_no_setting(serve, paired, tmp_path):
    photos = fs.Zip([fs.ImageFolder(tmp_path / "images", field=name) for name in ("image", "target")])
    client = serve(
        {
            "photo": replace(paired("target", fs.Resize(12)), source=photos),
            "declared": replace(paired("mask", fs.Resize(12)), fields={"mask": {"kind": "image"}}),
            "cropped": paired("mask", fs.CenterCrop(4)),
        }
    )
    assert client.peek("photo").labels.shape == client.peek("declared").labels.shape == (1, 12, 12, 3)
    assert np.array_equal(client.peek("cropped").labels[0, ..., 0], MASK[2:6, 2:6])


def test_an_array_that_would_not_follow_its_image_is_refused(serve):
    source = fs.Rows([{"image": noise(8, 8), "mask": MASK}])
    with pytest.raises(fs.PipelineError, match="would stay as it is"):
        serve(fs.Pipeline(source, [fs.DecodeImage(), fs.RandomFlip()], labels="mask"))
