"""Boxes: how they are declared, how they follow their image, and what goes with them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
import feedline_server as fs
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Slice
from feedline_server.steps.stages.boxes import BoxField, BoxMover
from feedline_server.steps.stages.geometry import Geometry
from tests.folders import save, write_examples
from tests.kernels.pictures import encode, examples
from tests.steps.test_geometry import steps

quiet = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
DECLARED = {"image": {"kind": "image"}, "boxes": {"kind": "boxes", "per_box": "labels"}}
BLANK = np.zeros((40, 80, 3), np.uint8)


def scene(number):
    """Up to three rectangles, each in the channel that is its label, on a black image of a size of its own."""
    rng, image = np.random.default_rng(number), np.zeros((48 + number, 70 - number, 3), np.uint8)
    boxes, labels = [], rng.permutation(3)[: number % 4].tolist()
    for channel in labels:
        (left, top), (width, height) = rng.integers(0, 32, 2).tolist(), rng.integers(6, 16, 2).tolist()
        image[top : top + height, left : left + width, channel] = 255
        boxes.append([left, top, left + width, top + height])
    return {"image": encode(image, "PNG"), "boxes": boxes, "labels": labels}


SCENES = fs.Rows([scene(number) for number in range(12)])


def scenes(chain, fields=DECLARED):
    return fs.Pipeline(SCENES, chain, fields=fields, features="image")


def check_against_pixels(images, boxes, labels, counts, slack=1):
    """Each box lies round the pixels of its label's channel, and a channel without a box has at most a sliver."""
    for image, own_boxes, own_labels, count in zip(images, boxes, labels, counts, strict=True):
        assert not own_boxes[count:].any()
        found = dict(zip(own_labels[:count].tolist(), own_boxes[:count], strict=True))
        for channel in range(3):
            rows, columns = np.nonzero(image[..., channel] > 127)
            if channel in found and len(rows):
                extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                np.testing.assert_allclose(found[channel], extent, atol=slack)
            else:
                assert channel not in found
                assert not len(rows) or min(np.ptp(rows), np.ptp(columns)) < slack


def objects_in(batch, name="boxes"):
    return [values[:length].tolist() for values, length in zip(batch.labels[name], batch.lengths[name], strict=True)]


def test_boxes_and_their_labels_follow_the_pixels(serve):
    chains = {
        "crop": [fs.RandomResizedCrop(64), fs.RandomFlip()],
        "pad": [fs.RandomFlip(), fs.RandomCrop(30, padding=4), fs.Letterbox((48, 64), fill=9), fs.RandomFlip()],
        "cached": [fs.Resize(short_side=60), fs.Cache(), fs.RandomCrop(40)],
        "numpy": [fs.RandomCrop(44), fs.NumpyMap(lambda record: record), fs.RandomCrop(30), fs.RandomFlip()],
        "map": [
            fs.RandomCrop(44),
            fs.Map(lambda r: r | {"boxes": r["boxes"] * 1, "labels": r["labels"] * 1}),
            fs.CenterCrop(24),
        ],
    }
    client = serve({name: scenes(chain) for name, chain in chains.items()})
    for name in chains:
        kept = 0
        for batch in client.stream(name, batch_size=12, epochs=4):
            assert batch.labels["boxes"].dtype == np.float32
            np.testing.assert_array_equal(batch.lengths["boxes"], batch.lengths["labels"])
            check_against_pixels(batch.features, *batch.labels.values(), batch.lengths["boxes"])
            kept += batch.lengths["boxes"].sum()
        assert 0 < kept <= 4 * 18
        assert kept < 4 * 18 or name == "cached", name


class OneBox:
    """Takes the place of a Geometry, and does at once what it is told."""

    def __init__(self, size, box):
        self.sizes, self.box = np.array([size]), np.reshape(box, (2, 2))[:, ::-1].astype(float)

    def crop(self, corners, sizes):
        self.sizes = np.reshape(sizes, (1, 2))
        self.box = (self.box - corners).clip(0, self.sizes)

    def resize(self, sizes, interpolation):
        self.box, self.sizes = self.box * np.reshape(sizes, (1, 2)) / self.sizes, np.reshape(sizes, (1, 2))

    def flip(self, axis, which):
        if which[0]:
            self.box[:, axis] = self.sizes[0, axis] - self.box[::-1, axis]


@examples(150)
@given(st.lists(steps, max_size=5), st.integers(0, 30), st.integers(0, 20))
def test_folded_steps_move_a_box_as_the_steps_one_by_one(chain, left, top):
    box, keys = [left, top, left + 14, top + 11], RandomKeys(0, 0, np.array([0]))
    geometry, expected = Geometry(sizes := np.array([[31, 44]])), OneBox((31, 44), box)
    for number, step in enumerate(chain):
        for target in (geometry, expected):
            step.apply(target, lambda count, number=number: keys.uniform(str(number), count))
    samples = Slice(keys.positions, keys, {"boxes": np.array([[box]], np.float32)})
    BoxMover([BoxField("boxes")]).follow(samples, [0], sizes, geometry.passes())
    stays = (expected.box[1] - expected.box[0]).min() > 0.999
    np.testing.assert_allclose(
        samples.fields["boxes"].ravel(), expected.box[:, ::-1].ravel() if stays else [], atol=1e-4
    )


def test_a_turned_box_is_the_one_round_its_corners():
    keys = RandomKeys(0, 0, np.arange(2))
    fields = {
        "boxes": np.array([[[0, 0, 2, 2], [4, 0, 8, 4]]] * 2, np.float32),
        "names": np.array([["a", "b"]] * 2, object),
    }
    samples = Slice(keys.positions, keys, fields)
    diagonal, shift = [[1, -1, 0], [1, 1, 0]], [[1, 0, -3], [0, 1, 0]]
    BoxMover([BoxField("boxes", ("names",))]).move(samples, np.array([diagonal, shift], float), (10, 20))
    assert samples.fields["boxes"].tolist() == [[[0, 0, 2, 4], [0, 4, 8, 10]], [[1, 0, 5, 4], [0, 0, 0, 0]]]
    assert samples.fields["names"].tolist() == [["a", "b"], ["b", ""]]
    assert samples.lengths["names"].tolist() == [2, 1]


def test_a_rows_boxes_do_not_depend_on_its_batch_or_on_what_else_is_served(serve):
    chain = [fs.RandomResizedCrop(32), fs.RandomFlip()]
    alone = fs.Pipeline(SCENES, chain, fields=DECLARED, features="image", labels=["labels"])
    client = serve({"all": scenes(chain), "labels": alone}, shared_cache=0)
    (whole,) = client.stream("all", batch_size=12)
    assert [boxes for batch in client.stream("all", batch_size=1) for boxes in objects_in(batch)] == objects_in(whole)
    assert objects_in(next(client.stream("labels", batch_size=12)), "labels") == objects_in(whole, "labels")
    for name in ("all", "labels"):
        with pytest.raises(feedline.InvalidRequestError, match="only come in batches"):
            client.labels(name)


def one_image(row, options, chain=()):
    fields = {"image": {"kind": "image"}, "boxes": {"kind": "boxes", **options}}
    rows = [{"image": BLANK} | each for each in (row if isinstance(row, list) else [row])]
    return fs.Pipeline(fs.Rows(rows), chain, fields=fields, features="image")


def test_every_way_of_storing_a_box_gives_the_same_one(serve):
    columns = {"columns": ["a", "b", "c", "d"]}
    ways = [
        ({"boxes": [[10, 5, 30, 35]]}, {}),
        ({"boxes": [10, 5, 30, 35]}, {}),
        ({"boxes": [[5, 10, 35, 30]]}, {"format": "yxyx"}),
        ({"boxes": [[10, 5, 20, 30]]}, {"format": "xywh"}),
        ({"boxes": [[20, 20, 20, 30]]}, {"format": "cxcywh"}),
        ({"boxes": [[0.25, 0.5, 0.25, 0.75]]}, {"format": "cxcywh", "normalized": True}),
        ({"boxes": [[0.125, 0.125, 0.875, 0.375]]}, {"format": "yxyx", "normalized": True}),
        ({"d": 30, "c": 20, "b": 5, "a": 10}, columns | {"format": "xywh"}),
        ({"a": [10], "b": [5], "c": [30], "d": [35]}, columns),
    ]
    client = serve({f"p{number}": one_image(*way) for number, way in enumerate(ways)})
    for number in range(len(ways)):
        labels = client.peek(f"p{number}").labels
        assert {name: values.tolist() for name, values in labels.items()} == {"boxes": [[[10, 5, 30, 35]]]}


def test_the_records_of_tensorflows_object_detection_api(serve, tmp_path):
    sides = {"xmin": [0.0, 0.5], "ymin": [0.0, 0.25], "xmax": [0.125, 0.75], "ymax": [0.5, 1.0]}
    image = {"image/encoded": encode(BLANK, "JPEG")}
    record = image | {f"bbox/{side}": values for side, values in sides.items()} | {"class": [7, 8]}
    boxes = {"kind": "boxes", "columns": [f"bbox/{side}" for side in sides], "normalized": True, "per_box": "class"}
    source = fs.TFRecord(write_examples(tmp_path / "a.tfrecord", [record, image]))
    batch = serve(
        fs.Pipeline(source, [fs.DecodeImage("image/encoded"), fs.CenterCrop(40)], fields={"boxes": boxes})
    ).peek()
    assert list(batch.features) == ["image/encoded"]
    assert (objects_in(batch), objects_in(batch, "class")) == ([[[20, 10, 40, 40]], []], [[8], []])


def test_a_table_with_one_box_in_each_row_may_lack_some(serve, tmp_path):
    save(tmp_path / "a.png", BLANK)
    (tmp_path / "boxes.csv").write_text("file,x,y,w,h,kind\na.png,1,2,3,4,cat\na.png,,,,,\n")
    (path := tmp_path / "pipelines.yaml").write_text("""
        pipelines:
          train:
            source: {type: csv, path: boxes.csv}
            fields: {file: {kind: image}, boxes: {kind: boxes, format: xywh, columns: [x, y, w, h], per_box: kind}}
    """)
    batch = serve(path).peek()
    assert (objects_in(batch), objects_in(batch, "kind")) == ([[[1, 2, 4, 6]], []], [["cat"], []])


def test_boxes_from_users_code(serve):
    def samples(_):
        yield BLANK, {"boxes": [[30, 0, 50, 10], [0, 0, 5, 5]], "names": ["in", "out"]}

    fields = {"labels.boxes": {"kind": "boxes", "per_box": "labels.names"}}
    _, labels = serve(fs.Pipeline(fs.Generated([0], samples), [fs.CenterCrop(40)], fields=fields)).peek()
    assert (labels["boxes"].tolist(), labels["names"].tolist()) == ([[[10, 0, 30, 10]]], [["in"]])


def test_boxes_that_a_trainer_sends(serve):
    client = serve(fs.Pipeline(fs.OnRequest(), [fs.Resize((20, 20))], fields={"boxes": DECLARED["boxes"]}))
    item = {
        "image": encode(BLANK, "PNG"),
        "boxes": np.array([[8, 8, 9, 9], [40, 0, 80, 20]]),
        "labels": np.array([3, 4]),
    }
    (batch,) = client.load("train", [[item]])
    assert (objects_in(batch), objects_in(batch, "labels")) == ([[[10, 0, 20, 10]]], [[4]])


def test_a_filter_sees_the_labels_that_are_left(serve):
    rows = [{"boxes": [box], "labels": [1]} for box in ([0, 0, 9, 9], [30, 0, 50, 9])]
    chain = [fs.CenterCrop(40), fs.Filter(lambda record: len(record["labels"]) > 0)]
    assert objects_in(serve(one_image(rows, {"per_box": "labels"}, chain)).peek()) == [[[10, 0, 30, 9]]]


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, [0, 1, 2]), ({"min_size": 0}, [0, 1, 2, 3]), ({"min_size": 5}, [0, 1]), ({"min_visible": 0.5}, [0, 2])],
)
def test_what_is_too_small_or_mostly_cut_off_is_dropped(serve, options, kept):
    boxes = [[10, 0, 30, 9], [0, 0, 26, 9], [30, 0, 31, 9], [40, 0, 40.5, 9], [0, 0, 20, 9], [30, 3, 50, 3]]
    pipeline = one_image({"boxes": boxes, "labels": [*range(6)]}, options | {"per_box": "labels"}, [fs.CenterCrop(40)])
    assert objects_in(serve(pipeline).peek(), "labels") == [kept]


def test_pad_to_gives_boxes_and_labels_one_length(serve):
    client = serve(scenes([fs.Resize(32)], DECLARED | {"boxes": DECLARED["boxes"] | {"pad_to": 5}}))
    assert {name: spec.shape for name, spec in client.pipelines()["train"].labels.items()} == {
        "boxes": (5, 4),
        "labels": (5,),
    }
    batch = client.peek(batch_size=4)
    assert (batch.labels["boxes"].shape, batch.lengths["labels"].tolist()) == ((4, 5, 4), [0, 1, 2, 3])


def test_boxes_can_be_served_in_other_formats(serve):
    expected = {
        fs.ConvertBoxes("xywh"): [5, 5, 10, 30],
        fs.ConvertBoxes("yxyx"): [5, 5, 35, 15],
        fs.ConvertBoxes("cxcywh", normalized=True): [0.5, 0.5, 0.5, 0.75],
    }
    chains = [[fs.CenterCrop((40, 20)), step, fs.Cache()] for step in expected]
    client = serve({f"p{n}": one_image({"boxes": [[35, 5, 45, 35]]}, {}, chain) for n, chain in enumerate(chains)})
    assert [objects_in(client.peek(f"p{n}")) for n in range(3)] == [[[box]] for box in expected.values()]


@quiet
def test_faulty_boxes_make_bad_samples(serve, tmp_path):
    save(tmp_path / "a.png", BLANK)
    faults = {
        '"boxes": the box [0.5, 0.5, 0.1, 0.1] ends before it starts. Is its format not xyxy?': [0.5, 0.5, 0.1, 0.1],
        '"boxes": the box [0, 0, 30, 30] is not normalized': [0, 0, 30, 30],
        '"boxes": the box [0, nan, 1, 1] is not four finite numbers': [0, None, 1, 1],
        '"boxes" has 5 numbers, and each box takes four': [0, 0, 1, 1, 1],
        '"boxes" has the length 2, and "labels" the length 1': [0, 0, 1, 1] * 2,
    }
    lines = [
        json.dumps({"image": "a.png", "boxes": boxes, "labels": [1]}) for boxes in (*faults.values(), [0, 0, 1, 1])
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines + lines[-1:] * 30))
    fields = DECLARED | {"boxes": DECLARED["boxes"] | {"normalized": True}}
    batch = serve(fs.Pipeline(fs.Jsonl(path), fields=fields)).peek(batch_size=6)
    assert [error.cause for error in batch.errors] == list(faults)
    assert objects_in(batch) == [[[0, 0, 80, 40]]]


@pytest.mark.parametrize(
    ("row", "options", "chain", "message"),
    [
        ({"boxes": [[0, 0, 9, 9]], "labels": [1]}, {}, [], r"`per_box: \[labels\]`, or `per_box: \[\]`"),
        ({"boxes": [[0, 0, 9, 9]], "labels": [1]}, {"per_box": "lables"}, [], 'per_box: .*did you mean "labels"'),
        ({"boxes": [[0, 0, 9, 9]] * 2, "n": 1}, {"per_box": "n"}, [], "not one value for each box"),
        ({"boxes": [[0, 0, 9, 9, 1]]}, {}, [], "should hold four numbers for each box"),
        ({"boxes": [[0, 0, 9, 9], [0, 0, 9]]}, {}, [], "fewer than four numbers"),
        ({"boxes": "0 0 9 9"}, {}, [], "should hold four numbers for each box"),
        ({"boxes": [[0, 0, 0.5, 1]]}, {}, [], "Add `normalized: true`"),
        ({"boxes": [[0, 0, 9, 9]]}, {}, [fs.ConvertBoxes("xywh"), fs.RandomFlip()], "before convert_boxes"),
        ({"boxes": [[0, 0, 9, 9]]}, {}, [fs.ConvertBoxes("xywh")] * 2, "converted the boxes already"),
        ({"boxes": [[0, 0, 9, 9]]}, {}, [fs.NumpyMap(lambda r: r | {"boxes": 1}), fs.RandomFlip()], "other than four"),
    ],
)
def test_mistakes_are_named_at_start_up(serve, row, options, chain, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(one_image(row, options, chain))


def test_boxes_need_an_image_and_their_options_need_boxes(serve):
    with pytest.raises(fs.PipelineError, match='"boxes" holds boxes, but no field is an image'):
        serve(scenes([], {"boxes": DECLARED["boxes"]}))
    with pytest.raises(ValueError, match="format is for a field with `kind: boxes`"):
        fs.FieldOptions(format="xywh")
    with pytest.raises(ValueError, match="columns must name four fields"):
        fs.FieldOptions("boxes", columns=["a", "b"])
