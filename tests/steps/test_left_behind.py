"""Fields that would stay as they are while their image moves."""

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.folders import noise
from tests.steps.test_boxes import DECLARED, check_against_pixels, scenes

PAIRED = fs.NumpyMap(lambda r: (r["image"], {"boxes": r["boxes"], "labels": r["labels"], "size": [1, 2]}))
SAME = fs.NumpyMap(lambda record: record)
TWINS = fs.Rows([{"image": noise(8, 8), "target": noise(8, 8), "mask": noise(8, 8)[..., 0]}])


def renaming(old, new):
    return fs.NumpyMap(lambda record: {new if name == old else name: value for name, value in record.items()})


@pytest.mark.parametrize(
    ("chain", "names"),
    [
        ([PAIRED, fs.RandomFlip()], '"boxes" to "labels.boxes"'),
        ([renaming("boxes", "bbox"), SAME, fs.RandomRotation(9)], '"boxes" to "bbox"'),
        ([renaming("boxes", "a"), renaming("a", "b"), fs.Resize(8)], '"a" to "b"'),
        ([fs.Views([[renaming("labels", "kinds"), fs.CenterCrop(8)]])], '"labels" to "kinds"'),
    ],
)
def test_no_move_follows_renamed_boxes_or_values(serve, chain, names):
    with pytest.raises(fs.PipelineError, match=f"renamed {names}"):
        serve(scenes(chain))


def test_a_cache_hides_no_renaming(serve):
    with pytest.raises((fs.PipelineError, feedline.FeedlineError), match='renamed "labels" to "kinds"'):
        serve(scenes([renaming("labels", "kinds"), fs.Cache(), fs.CenterCrop(8)])).peek()


def test_no_move_follows_a_renamed_mask(serve):
    fields = {"image": {"kind": "image"}, "mask": {"kind": "mask"}}
    with pytest.raises(fs.PipelineError, match='renamed "mask" to "seg"'):
        serve(fs.Pipeline(TWINS, [renaming("mask", "seg"), fs.RandomFlip()], fields=fields))


def test_renamed_boxes_move_once_declared_and_dropped_ones_stop_nothing(serve):
    fields = DECLARED | {"labels.boxes": {"kind": "boxes", "per_box": "labels.labels"}}
    tagged = fs.NumpyMap(lambda r: {"image": r["image"], "label": np.isin(range(3), r["labels"])})
    paired = fs.Pipeline(scenes([]).source, [PAIRED, fs.RandomCrop(30), fs.RandomFlip()], fields=fields)
    client = serve({"paired": paired, "tagged": scenes([tagged, fs.RandomCrop(30)])})
    batch = client.peek("paired", 12)
    check_against_pixels(batch.features, batch.labels["boxes"], batch.labels["labels"], batch.lengths["labels.boxes"])
    assert client.peek("tagged", 4).labels.sum(axis=1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "between",
    [[fs.RandomFlip()], [fs.RandomRotation(90)], [fs.CenterCrop(4), fs.RandomSolarize(9)], [fs.RandomFlip(), SAME]],
)
def test_an_image_is_not_decoded_after_another_has_moved(serve, between):
    with pytest.raises(fs.PipelineError, match='"target" must be decoded before'):
        serve(fs.Pipeline(TWINS, [fs.DecodeImage(), *between, fs.DecodeImage("target")]))


def test_an_image_may_be_decoded_after_a_cache_of_resized_ones(serve):
    chain = [fs.DecodeImage(), fs.Resize((4, 4)), fs.Cache(), fs.DecodeImage("target"), fs.Resize((4, 4))]
    batch = serve(fs.Pipeline(TWINS, chain, features="image", labels="target")).peek()
    np.testing.assert_array_equal(batch.features, batch.labels)
