"""COCO annotation files, against pycocotools."""

import json
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import feedline
import feedline_server as fs
from feedline_server.pipelines.loading import load
from feedline_server.sources.coco import annotations, segments
from tests.folders import noise, save
from tests.kernels.pictures import exif
from tests.requirements import require
from tests.steps.test_boxes import objects_in, quiet

# pycocotools 2.0.11 makes its arrays in a way that NumPy 2 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
CATEGORIES = [{"id": 18, "name": "dog"}, {"id": 3, "name": "car"}, {"id": 90, "name": "toothbrush"}]
ALL = ["boxes", "labels", "area", "iscrowd", "image_id", "size"]


@pytest.fixture
def tools():
    require(find_spec("pycocotools"), "needs pycocotools")
    from pycocotools import mask

    return mask


def rectangle(image, category, x, y, width, height, **more):
    outline = [x, y, x + width, y, x + width, y + height, x, y + height]
    where = {"bbox": [x, y, width, height], "area": width * height, "segmentation": [outline]}
    return {"id": x, "image_id": image, "category_id": category, "iscrowd": 0, **where, **more}


def write(root, objects, count=3, name="a.json", **more):
    """The images have the ids 10, 11 and so on, and are 20 × 30."""
    images = [{"id": 10 + n, "file_name": f"images/{n}.png", "height": 20, "width": 30} for n in range(count)]
    for number in range(count):
        save(root / f"images/{number}.png", noise(20, 30, number))
    (root / name).write_text(json.dumps({"images": images, "annotations": objects, "categories": CATEGORIES} | more))
    return root / name


OBJECTS = [rectangle(12, 90, 4, 4, 2, 3), rectangle(10, 18, 1, 2, 10, 5), rectangle(12, 3, 2, 2, 40, 9, iscrowd=1)]


def test_images_come_with_their_objects(serve, tmp_path):
    path = write(tmp_path, OBJECTS)
    client = serve({"train": fs.Pipeline(fs.Coco(path)), "all": fs.Pipeline(fs.Coco(path), labels=ALL)})
    assert client.pipelines()["train"].classes == ["car", "dog", "toothbrush"]
    assert list(client.peek("train").labels) == ALL[:4]
    batch = client.peek("all")
    np.testing.assert_array_equal(batch.features, [noise(20, 30, number) for number in range(3)])
    assert objects_in(batch) == [[[1, 2, 11, 7]], [], [[4, 4, 6, 7], [2, 2, 30, 11]]]
    assert [objects_in(batch, name) for name in ALL[1:4]] == [
        [[1], [], [2, 0]],
        [[50], [], [6, 360]],
        [[0], [], [0, 1]],
    ]
    assert (batch.labels["image_id"].tolist(), batch.labels["size"].tolist()) == ([10, 11, 12], [[20, 30]] * 3)
    assert client.keys("all", [2]) == ["images/2.png"]


@pytest.mark.parametrize("option", ["masks", "background"])
def test_a_background_may_not_shift_the_classes_of_another_pipeline(serve, tmp_path, option):
    path = write(tmp_path, OBJECTS)
    follower = fs.Pipeline(fs.Coco(path, classes_from="train", **{option: True}))
    with pytest.raises(fs.PipelineError, match=r'"train"\. Set `background: true`'):
        serve({"train": fs.Pipeline(fs.Coco(path)), "test": follower})
    infos = serve({"train": fs.Pipeline(fs.Coco(path, background=True)), "test": follower}).pipelines()
    assert infos["test"].classes == infos["train"].classes


def test_the_options_choose_objects_images_and_classes(serve, tmp_path):
    path = write(tmp_path, OBJECTS)
    sources = {
        "train": fs.Coco(path, crowds=False, skip_empty=True, background=True),
        "follows": fs.Coco(
            write(tmp_path, OBJECTS[:1], name="b.json", categories=CATEGORIES[2:]), classes_from="train"
        ),
        "given": fs.Coco(path, classes=["toothbrush", "cat", "car", "dog"]),
    }
    client = serve({name: fs.Pipeline(source) for name, source in sources.items()})
    assert client.pipelines()["follows"].classes == ["background", "car", "dog", "toothbrush"]
    labels = [objects_in(client.peek(name), "labels") for name in sources]
    assert labels == [[[2], [3]], [[], [], [3]], [[3], [], [0, 2]]]


def test_a_crop_drops_all_of_an_objects_fields_under_a_prefix_too(serve, tmp_path):
    source = fs.Coco(write(tmp_path, OBJECTS), prefix="c_")
    batch = serve(fs.Pipeline(source, [fs.CenterCrop((20, 10))])).peek()
    assert [objects_in(batch, f"c_{name}")[2] for name in ALL[:4]] == [[[0, 2, 10, 11]], [0], [360], [1]]


@pytest.mark.heavy
def test_polygons_have_the_very_pixels_of_pycocotools(tools):
    rng = np.random.default_rng(0)
    for number in range(600):
        height, width = rng.integers(1, 60, 2).tolist()
        shapes = [
            rng.uniform(-8, 68, 2 * rng.integers(3, 12)).round(number % 3).tolist() for _ in range(1 + number % 2)
        ]
        expected = tools.decode(tools.merge(tools.frPyObjects(shapes, height, width)))
        drawn = segments.draw([(segments.pack(shapes), 1)], height, width, np.dtype(np.uint8))
        np.testing.assert_array_equal(drawn, expected, str(shapes))


@pytest.mark.heavy
def test_run_lengths_are_read_as_pycocotools_writes_them(tools):
    rng = np.random.default_rng(0)
    for share in (0, 0.0001, 0.01, 0.5, 0.999, 1):
        mask = (rng.random((200, 310)) < share).astype(np.uint8)
        ends = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0, append=2))
        for counts in tools.encode(np.asfortranarray(mask))["counts"].decode(), np.diff(ends, prepend=0).tolist():
            packed = segments.pack({"size": [200, 310], "counts": counts})
            np.testing.assert_array_equal(segments.draw([(packed, 1)], 200, 310, mask.dtype), mask)


@pytest.mark.heavy
def test_a_whole_file_is_served_as_pycocotools_reads_it(tools, serve, tmp_path):
    from pycocotools.coco import COCO

    rng, objects = np.random.default_rng(0), []
    for number in range(60):
        outline = [(rng.random((5, 2)) * (30, 20)).round(2).ravel().tolist()]
        runs = tools.merge(tools.frPyObjects(outline, 20, 30))
        crowd = {"iscrowd": 1, "segmentation": runs | {"counts": runs["counts"].decode()}}
        image, category = int(rng.integers(10, 22)), CATEGORIES[rng.integers(3)]["id"]
        own = {"id": number, "segmentation": outline, "area": float(tools.area(runs))}
        objects.append(rectangle(image, category, *tools.toBbox(runs).tolist()) | own | (crowd if number % 5 else {}))
    theirs = COCO(path := write(tmp_path, objects, count=13))
    batch = serve(fs.Pipeline(fs.Coco(path, masks=True), labels=[*ALL, "mask"])).peek(batch_size=13)

    ids = [0, *sorted(theirs.getCatIds())]
    listed = [theirs.imgToAnns[image] for image in theirs.getImgIds()]
    assert batch.labels["image_id"].tolist() == theirs.getImgIds()
    served = [[[x, y, right - x, bottom - y] for x, y, right, bottom in row] for row in objects_in(batch)]
    assert served == [[each["bbox"] for each in row] for row in listed]
    assert objects_in(batch, "labels") == [[ids.index(each["category_id"]) for each in row] for row in listed]
    for name in ("area", "iscrowd"):
        assert objects_in(batch, name) == [[each[name] for each in row] for row in listed]
    for mask, row in zip(batch.labels["mask"], listed, strict=True):
        expected = np.zeros((20, 30), np.uint8)
        for each in sorted(row, key=lambda each: -each["area"]):
            expected[theirs.annToMask(each) == 1] = ids.index(each["category_id"])
        np.testing.assert_array_equal(mask, expected)


def test_a_mask_has_each_pixels_class_with_small_objects_in_front(serve, tmp_path):
    column = rectangle(11, 18, 1, 0, 1, 20, segmentation={"size": [20, 30], "counts": [20, 20, 560]})
    source = fs.Coco(write(tmp_path, [*OBJECTS, column]), masks=True)
    pipeline = fs.Pipeline(source, [fs.CenterCrop((22, 30))], fields={"mask": {"kind": "mask", "fill": 255}})
    batch, expected = serve(pipeline).peek(), np.zeros((3, 20, 30), np.uint8)
    expected[0, 2:7, 1:11], expected[1, :, 1], expected[2, 2:11, 2:], expected[2, 4:7, 4:6] = 2, 2, 1, 3
    expected = np.pad(expected, ((0, 0), (1, 1), (0, 0)), constant_values=255)
    np.testing.assert_array_equal(batch.labels["mask"], expected, strict=True)
    assert objects_in(batch, "labels") == [[2], [2], [3, 1]]


def test_pixels_masks_and_boxes_stay_together_through_crops_warps_and_views(serve, tmp_path):
    path, image = write(tmp_path, [rectangle(10, 3, 6, 4, 14, 10)], 1), np.zeros((20, 30, 3), np.uint8)
    image[4:14, 6:20] = 255
    save(tmp_path / "images/0.png", image)
    own = [fs.RandomRotation(40, expand=True), fs.Letterbox(64, fill=9), fs.RandomFlip(), fs.RandomAffine(0, [0.2] * 2)]
    chain = [fs.Resize(short_side=60), fs.Cache(), fs.RandomCrop(60), fs.Views([fs.View(own, count=2)])]
    pipelines = {"all": None, "boxes": ["boxes"]}
    client = serve({name: fs.Pipeline(fs.Coco(path, masks=True), chain, labels=n) for name, n in pipelines.items()})
    for batch, alone in zip(*(client.stream(name, batch_size=1, epochs=8) for name in pipelines), strict=True):
        np.testing.assert_array_equal(alone.labels["boxes"], batch.labels["boxes"])
        for (pixels,), (mask,), ((box,),) in zip(
            batch.features, batch.labels["mask"], batch.labels["boxes"], strict=True
        ):
            assert ((pixels[..., 0] > 127) != mask).sum() < 0.05 * mask.sum()
            np.testing.assert_allclose(box, Image.fromarray(mask).getbbox(), atol=2)


@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_annotations_stay_on_their_object_whatever_exif_says(serve, tmp_path, drawn_on):
    """From orientation 5 on the listed size decides, and `drawn_on` does not matter."""
    stored, images, objects = np.zeros((20, 30, 3), np.uint8), [], []
    stored[2:7, 1:11] = 255
    turns = [
        None,
        None,
        "FLIP_LEFT_RIGHT",
        "ROTATE_180",
        "FLIP_TOP_BOTTOM",
        "TRANSPOSE",
        "ROTATE_270",
        "TRANSVERSE",
        "ROTATE_90",
    ]
    for orientation in range(1, 9):
        save(tmp_path / f"{orientation}.png", stored, exif=exif(orientation))
        for frame in [drawn_on] if orientation < 5 else ["upright", "stored"]:
            seen = Image.fromarray(stored)
            if frame == "upright" and turns[orientation]:
                seen = seen.transpose(Image.Transpose[turns[orientation]])
            left, top, right, bottom = seen.getbbox()
            objects.append(rectangle(len(images), 3, left, top, right - left, bottom - top))
            images.append(
                {"id": len(images), "file_name": f"{orientation}.png", "height": seen.height, "width": seen.width}
            )
    source = fs.Coco(write(tmp_path, objects, 0, images=images), masks=True, drawn_on=drawn_on)
    batch = serve(fs.Pipeline(source, [fs.CenterCrop(30)])).peek(batch_size=12)
    np.testing.assert_array_equal(batch.labels["mask"], batch.features[..., 0] // 255)
    assert objects_in(batch) == [[list(Image.fromarray(image).getbbox())] for image in batch.features]
    assert batch.valid.tolist() == [True] * 12


@quiet
def test_a_fault_spoils_only_its_own_image(serve, tmp_path):
    faults = {
        "the annotation 1: its bbox is not [x, y, width, height]": {"bbox": [1, 2, 3]},
        "the annotation 1: its bbox [5, 5, -2, 2] has a negative width or height": {"bbox": [5, 5, -2, 2]},
        "the annotation 1: its bbox has None, which is not a finite number": {"bbox": [1, None, 2, 2]},
        "an annotation has the unknown category 4": {"category_id": 4},
        "the annotation 1: its segmentation is neither polygons of x, y pairs nor run lengths": {
            "segmentation": [[1] * 7]
        },
        "the annotation 1: its segmentation's counts do not add up to 20 × 30": {
            "segmentation": {"size": [20, 30], "counts": "4"}
        },
        "a segmentation is 2 × 3, and its image 20 × 30": {"segmentation": {"size": [2, 3], "counts": [6]}},
        "the annotations are for an image of 20 × 30, and the file is 10 × 15": {},
        "images/8.png: there is no such file": {},
    }
    path = write(tmp_path, [rectangle(10 + n, 3, 1, 1, 2, 2) | more for n, more in enumerate(faults.values())], 60)
    save(tmp_path / "images/7.png", noise(10, 15))
    (tmp_path / "images/8.png").unlink()
    batch = serve(fs.Pipeline(fs.Coco(path, masks=True))).peek(batch_size=10)
    assert [error.cause for error in batch.errors] == list(faults)
    assert batch.ids.tolist() == [9]


def test_the_habits_of_other_tools(serve, tmp_path):
    images = [
        {"id": "first", "file_name": "images\\0.png"},
        {"id": 7, "coco_url": "http://images.example/images/1.png", "height": "20", "width": 30.0},
    ]
    objects = [
        {"image_id": "first", "category_id": "3", "bbox": ["1.5", "2", 3, 4]},
        {"image_id": 7.0, "category_id": 0, "bbox": [], "segmentation": [2, 2, 9, 3, 4, 8], "iscrowd": False},
        {"image_id": 99, "category_id": 3, "bbox": [1, 1, 1, 1]},
    ]
    path = write(tmp_path, objects, images=images, categories=[{"id": 0, "name": "car"}, *CATEGORIES])
    path.write_text(path.read_text(), "utf-8-sig")
    client = serve(fs.Pipeline(fs.Coco(path), labels=ALL))
    batch = client.peek()
    assert (objects_in(batch), objects_in(batch, "labels")) == ([[[1.5, 2, 4.5, 6]], [[2, 2, 9, 8]]], [[0], [0]])
    assert (batch.labels["image_id"].tolist(), batch.labels["size"].tolist()) == (["first", "7"], [[20, 30]] * 2)
    _, facts = annotations.AnnotationParser("", False, True, False).parse(path.read_bytes(), lambda count: None)
    assert facts["notes"] == [
        "categories that are merged with another of the same name: 1",
        "annotations of images that are not listed: 1",
    ]


def test_a_test_set_has_no_annotations(serve, tmp_path):
    batch = serve(fs.Pipeline(fs.Coco(write(tmp_path, None), masks=True), [fs.RandomFlip()])).peek()
    assert (batch.labels["boxes"].shape, batch.labels["mask"].any()) == ((3, 0, 4), False)


def test_the_file_is_parsed_once_until_it_changes(serve, tmp_path, monkeypatch):
    pipeline = fs.Pipeline(fs.Coco(path := write(tmp_path, OBJECTS)), [fs.Cache()])
    client = serve(pipeline)
    assert client.peek().lengths["boxes"].tolist() == [1, 0, 2]
    before = client.pipelines()["train"]
    with monkeypatch.context() as patch:
        patch.delattr(annotations.AnnotationParser, "parse")
        assert serve(pipeline).pipelines()["train"] == before
    path.write_text(json.dumps(json.loads(path.read_text()) | {"annotations": OBJECTS[:1]}))
    client = serve(pipeline)
    assert client.peek().lengths["boxes"].tolist() == [0, 0, 1]
    assert client.pipelines()["train"].order_fingerprint != before.order_fingerprint


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ('{"images": [', {}, r"a\.json: line 1, column 13: it is not JSON"),
        ("[]", {}, r"a\.json: it is not a COCO annotation file"),
        ({"annotations": [{"image_id": 10, "caption": "a dog"}]}, {}, "not its captions"),
        ({"categories": []}, {}, 'no "categories"'),
        ({"categories": CATEGORIES * 2}, {}, r"categories\[3\] has no id of its own"),
        ({"images": []}, {}, "it has no images"),
        ({"images": [{"id": 1, "file_name": "a"}] * 2}, {}, r"images\[1\] has the id 1, like"),
        ({"images": [{"id": 1}]}, {}, r"images\[0\] has no file_name"),
        ({"annotations": [OBJECTS[0] | {"segmentation": []}]}, {"masks": True}, "no annotation has a segmentation"),
        ({}, {"root": "/nowhere"}, r"such as /nowhere/images/0\.png\. Set `root:`"),
        ({}, {"classes": ["dog"]}, 'the class "car", "toothbrush" is not among'),
    ],
)
def test_a_file_that_cannot_be_served_is_named_with_the_cause(serve, tmp_path, change, options, message):
    path = write(tmp_path, OBJECTS, **(change if isinstance(change, dict) else {}))
    if isinstance(change, str):
        path.write_text(change)
    with pytest.raises(fs.PipelineError, match=message):
        serve(fs.Pipeline(fs.Coco(path, **options)))


def test_served_without_a_pipeline_file_it_is_pointed_to_its_source(tmp_path, caplog):
    (tmp_path / "table.json").write_text(json.dumps({"image_id": 1, "images": ["a.png"], "categories": ["cat"]}))
    load(tmp_path / "table.json")
    assert not caplog.messages
    for path in write(tmp_path / "export/train", OBJECTS), tmp_path / "export":
        with pytest.raises(fs.PipelineError, match=r"train/a\.json looks like COCO.*type: coco, path: a\.json, root:"):
            load(path)


def test_its_boxes_cannot_be_declared_to_be_in_the_files_format(serve, tmp_path):
    with pytest.raises(fs.PipelineError, match="already xyxy in pixels"):
        serve(fs.Pipeline(fs.Coco(write(tmp_path, OBJECTS)), fields={"boxes": {"kind": "boxes", "format": "xywh"}}))


@pytest.mark.parametrize("ids", [[-1, 1, 2], [-10, -2, 0], ["-1", "02", "3"], [0.5, 2, 10]])
def test_categories_are_in_the_order_of_their_ids_values(serve, tmp_path, ids):
    categories = [{"id": id, "name": name} for id, name in zip(ids, "zyx", strict=True)]
    path = write(tmp_path, [rectangle(10, id, 1, 1, 5, 5) for id in ids], 1, categories=categories[::-1])
    client = serve(fs.Pipeline(fs.Coco(path)))
    assert (client.pipelines()["train"].classes, objects_in(client.peek(), "labels")) == ([*"zyx"], [[0, 1, 2]])


@pytest.mark.parametrize("name", ["_background_", "__background__", "Background", "BG"])
def test_a_category_for_the_background_is_the_one_background(serve, tmp_path, name):
    categories = [{"id": 0, "name": name}, {"id": 1, "name": "car"}]
    path = write(tmp_path, [rectangle(10, 1, 0, 0, 4, 4), rectangle(10, 0, 0, 0, 1, 1)], 1, categories=categories)
    sources = {
        "train": fs.Coco(path, masks=True),
        "listed": fs.Coco(path, masks=True, classes=[name, "car"]),
        "follows": fs.Coco(path, masks=True, classes_from="train"),
        "follows_boxes": fs.Coco(path, masks=True, classes_from="boxes"),
    }
    pipelines = {key: fs.Pipeline(source, labels=["mask", "labels"]) for key, source in sources.items()}
    client = serve(pipelines | {"boxes": fs.Pipeline(fs.Coco(path, classes=[name, "car"]))})
    for key in sources:
        assert client.pipelines()[key].classes == [name if key == "follows_boxes" else "background", "car"]
        assert np.bincount(client.peek(key).labels["mask"].ravel()).tolist() == [585, 15]


def test_a_rotated_box_is_served_as_the_box_round_it(serve, tmp_path):
    def turned(degrees, **more):
        return rectangle(10, 3, 8, 8, 12, 4, attributes={"rotation": degrees}) | {"segmentation": []} | more

    diamond = [[8, 10, 14, 8, 20, 10, 14, 12]]
    objects = [*map(turned, [90.0, "270", 30, 180, "left"]), turned(40, segmentation=diamond)]
    client = serve(fs.Pipeline(fs.Coco(write(tmp_path, objects, 1))))
    across, down = 3 * 3**0.5 + 1, 3 + 3**0.5
    expected = [*[[12, 4, 16, 16]] * 2, [14 - across, 10 - down, 14 + across, 10 + down], *[[8, 8, 20, 12]] * 3]
    np.testing.assert_allclose(objects_in(client.peek()), [expected], atol=1e-4)
    assert "rotated boxes" in client.pipelines()["train"].order_fingerprint


def test_an_outline_that_repeats_a_rotated_box_turns_with_it(serve, tmp_path):
    path = write(tmp_path, [rectangle(10, 3, 8, 8, 12, 4, attributes={"rotation": 90})], 1)
    expected = np.zeros((20, 30))
    expected[4:16, 12:16] = 1
    assert np.array_equal(serve(fs.Pipeline(fs.Coco(path, masks=True))).peek().labels["mask"][0], expected)


@pytest.mark.parametrize(("lacking", "holds"), [("toothbrush", True), ("car", False)])
def test_a_held_out_files_state_holds_beside_training_if_its_labels_stay(serve, tmp_path, lacking, holds):
    categories = [category for category in CATEGORIES if category["name"] != lacking]
    val = fs.Pipeline(fs.Coco(write(tmp_path, OBJECTS[1:2], name="val.json", categories=categories)))
    state = serve({"val": val}).peek("val", 1).state
    client = serve({"train": fs.Pipeline(fs.Coco(write(tmp_path, OBJECTS))), "val": val})
    with nullcontext() if holds else pytest.raises(feedline.FeedlineError, match="labels"):
        client.stream("val", batch_size=1, state=state).close()
