"""How the status page and `feedline peek --image` draw a batch."""

from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import feedline_server as fs
from feedline._display import samples as _samples
from feedline._display.drawing import colour_of
from tests.api.status.watching import route
from tests.commands.test_commands import feedline_command
from tests.folders import noise
from tests.kernels.pictures import encode

CLASSES = ["cat", "dog", "fox"]
BLACK = np.zeros((1, 16, 16, 3), np.uint8)


def show(features, labels, lengths, classes):
    return _samples.display_samples(features, labels, lengths, classes, {})


@pytest.mark.parametrize(
    ("value", "classes", "label"),
    [
        (1, CLASSES, "dog"),
        (-1, CLASSES, "-1"),
        ([0, 0, 1], CLASSES, "fox"),
        ([0.05, 0.9, 0.05], CLASSES, "dog 90%"),
        ([0.3, 0, 0.7], CLASSES, "fox 70%, cat 30%"),
        ([0.3, 0, 0.7], None, "2 70%, 0 30%"),
        ([1, 0, 1], CLASSES, "cat, fox"),
        ([0.3, 0.1, 0.1], None, ""),
    ],
)
def test_labels_may_be_numbers_or_weights(value, classes, label):
    (shown,) = show({"image": BLACK}, {"label": np.array([value])}, {}, classes)
    assert (shown.label, list(shown.values)) == (label, [] if label else ["label"])


def test_floats_come_out_as_the_picture_that_they_were():
    images = np.stack([noise(32, 32, seed) for seed in range(4)])
    normalized = ((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float16)
    for given in (images / 255, images.astype(np.float32), normalized, np.moveaxis(normalized, -1, 1)):
        drawn = [sample.pictures[0] for sample in show({"image": given}, {}, {}, None)]
        assert np.abs(np.array(drawn, int) - images).max() <= 3


def test_a_mask_tints_its_classes_and_leaves_the_rest():
    mask = np.zeros((1, 16, 16), np.uint8)
    mask[0, 4:12, 4:12], mask[0, 14:] = 2, 255
    (shown,) = show({"image": BLACK}, {"mask": mask}, {}, CLASSES)
    assert np.array_equal(shown.pictures[0].any(axis=2), mask[0] == 2)
    assert (tuple(shown.pictures[0][4, 8]), list(shown.legend), BLACK.any()) == (colour_of(2), ["fox"], False)
    (both,) = show({"image": BLACK}, {"mask": mask, "label": np.array([0])}, {}, CLASSES)
    assert (both.label, list(both.legend)) == ("cat", ["2"])


def test_each_view_gets_its_own_boxes_and_none_of_the_padding():
    features = {f"image.{view}": BLACK for view in range(5)}
    labels = {f"boxes.{view}": np.float32([[[view, 2, 10, 99], [12, 0, 16, 16]]]) for view in range(5)}
    labels |= {f"labels.{view}": np.array([[view, 0]]) for view in range(5)}
    (shown,) = show(features, labels, dict.fromkeys(labels, np.array([1])), None)
    assert (len(shown.pictures), shown.values) == (4, {})
    for view, picture in enumerate(shown.pictures):
        assert np.flatnonzero(picture[8].any(axis=1)).tolist() == [view, 9]
        assert tuple(picture[2, 5]) == colour_of(view)


def test_clips_show_some_frames_grey_features_are_pictures_and_tables_are_values():
    clip = np.arange(10, dtype=np.uint8).reshape(1, 10, 1, 1, 1) + BLACK
    assert [frame[0, 0, 0] for frame in show({"clip": clip}, {}, {}, None)[0].pictures] == [0, 3, 6, 9]
    assert show({"digit": BLACK[..., 0]}, {}, {}, None)[0].pictures[0].shape == (16, 16, 3)
    (row,) = show({"x": np.float32([[0.5, 9]]), "name": np.array(["Bo"], object)}, {}, {"x": np.array([1])}, None)
    assert (row.pictures, row.values) == ([], {"x": [0.5], "name": "Bo"})


AFTERWARDS = {
    "as they are": [],
    "converted": [fs.ConvertBoxes("yxyx")],
    "normalized": [fs.Normalize([0] * 3, [1] * 3), fs.ConvertBoxes("cxcywh", normalized=True)],
    "through code": [fs.ConvertBoxes("xywh"), fs.NumpyMap(lambda record: record)],
    "in a view": [fs.Views([[fs.ConvertBoxes("xywh", normalized=True)]])],
}


@pytest.mark.parametrize("case", AFTERWARDS)
def test_peek_and_the_page_draw_boxes_where_the_steps_have_moved_them(serve, tmp_path, case):
    rows = fs.Rows([{"image": encode(BLACK[0], "PNG"), "boxes": [[2, 4, 6, 8]], "labels": [1]}])
    fields = {"image": {"kind": "image"}, "boxes": {"kind": "boxes", "per_box": "labels"}}
    steps = [fs.Resize((32, 48)), *AFTERWARDS[case]]
    server = serve(fs.Pipeline(rows, steps, fields=fields, features="image", labels=["boxes", "labels"])).server
    feedline_command("peek", server.target, "--image", tmp_path / "batch.png")
    (address,) = route(server, "/samples.json?pipeline=train")["samples"][0]["pictures"]
    with Image.open(tmp_path / "batch.png") as sheet, Image.open(BytesIO(b64decode(address.split(",")[1]))) as on_page:
        for picture in (sheet.crop((4, 4, 52, 36)), on_page):
            assert (picture.getbbox(), picture.getpixel((6, 8))) == ((6, 8, 18, 16), colour_of(1))
