"""Serving fields under other names: `features: {pixel_values: image}`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import feedline
import feedline_server as fs
from feedline._cli import main
from tests.folders import file_of, numbered
from tests.processes import get
from tests.steps.test_boxes import DECLARED, SCENES

ROWS = fs.Rows([{"a": n, "b": -n, "tokens": [n] * n, "label": "xy"[n % 2]} for n in range(1, 5)])
FOR_TRANSFORMERS = {"features": {"pixel_values": "image"}, "labels": {"labels": "label"}}


def plain_and_renamed(serve, source, steps, names, **options):
    client = serve(
        {"plain": fs.Pipeline(source, steps, **options), "new": fs.Pipeline(source, steps, **options | names)}
    )
    return client, client.peek("plain"), client.peek("new")


def test_a_file_renames_the_image_and_the_label_and_keeps_classes_and_states(serve, folder, tmp_path):
    (path := tmp_path / "pipelines.yaml").write_text(f"""
        pipelines:
          plain: &plain {{source: {{type: image_folder, path: {folder}}}, steps: [random_crop: 8]}}
          new: {{<<: *plain, features: {{pixel_values: image}}, labels: {{labels: label}}}}
    """)
    client = serve(path)
    plain, new = client.peek("plain"), client.peek("new")
    np.testing.assert_equal((new.features, new.labels), ({"pixel_values": plain.features}, {"labels": plain.labels}))
    np.testing.assert_equal(client.labels("new"), {"labels": client.labels("plain")})
    before, after = client.pipelines().values()
    assert after.classes == before.classes == ["class0", "class1", "class2"]
    assert after.order_fingerprint == before.order_fingerprint
    assert after.output_fingerprint != before.output_fingerprint

    shown = json.loads(CliRunner().invoke(main, ["peek", client.server.target, "new", "--json"]).stdout)["rows"][0]
    assert (shown["class"], list(shown["fields"])) == ("class0", ["labels", "pixel_values"])


def test_text_gets_classes_and_lengths_go_by_the_new_names(serve):
    client = serve(fs.Pipeline(ROWS, features={"input_ids": "tokens", "copy": "tokens"}, labels={"labels": "label"}))
    batch = client.peek()
    assert (batch.labels["labels"].tolist(), client.pipelines()["train"].classes) == ([1, 0, 1, 0], ["x", "y"])
    assert batch.features["input_ids"][1].tolist() == batch.features["copy"][1].tolist() == [2, 2, 0, 0]
    np.testing.assert_equal(batch.lengths, {"input_ids": [1, 2, 3, 4], "copy": [1, 2, 3, 4]})


def test_fields_can_swap_names(serve, tmp_path):
    np.savez(tmp_path / "data.npz", a=np.arange(3), b=-np.arange(3))
    batch = serve(fs.Pipeline(fs.Numpy(tmp_path / "data.npz"), features={"a": "b", "b": "a"})).peek()
    np.testing.assert_equal(batch.features, {"a": [0, -1, -2], "b": [0, 1, 2]})


def test_stacks_get_names(serve):
    features = {"x": {"stack": ["a", "b"]}, "y": fs.Stack("b", dtype="float64")}
    batch = serve(fs.Pipeline(ROWS, features=features, labels={"a": {"stack": "a"}})).peek(batch_size=1)
    np.testing.assert_equal((batch.features, batch.labels), ({"x": [[1, -1]], "y": [[-1]]}, {"a": [[1]]}))
    assert batch.features["y"].dtype == np.float64


def test_views_stay_a_tuple(serve, folder):
    views = [fs.Views([fs.View([fs.RandomCrop(8)], count=2)])]
    client, plain, new = plain_and_renamed(serve, fs.ImageFolder(folder), views, {"features": {"crops": "image"}})
    np.testing.assert_equal(new.features, {"crops": plain.features})
    assert [spec.name for spec in client.pipelines()["new"].features["crops"]] == ["crops.0", "crops.1"]


def test_boxes_keep_their_lengths_and_format(serve):
    names = {"features": {"pixel_values": "image"}, "labels": {"bbox": "boxes", "class_labels": "labels"}}
    steps = [fs.RandomCrop(32), fs.ConvertBoxes("cxcywh", normalized=True)]
    client, plain, new = plain_and_renamed(serve, SCENES, steps, names, fields=DECLARED)
    for given, renamed in ((plain.labels, new.labels), (plain.lengths, new.lengths)):
        np.testing.assert_equal(renamed, {"bbox": given["boxes"], "class_labels": given["labels"]})
    assert client.pipelines()["new"].box_formats == {"bbox": "cxcywh normalized"}


def test_a_mask_moves_with_its_image(serve, tmp_path):
    images = np.stack([numbered(5 * n) for n in range(4)])
    np.savez(tmp_path / "data.npz", image=images, mask=images[..., 2])
    names = {"features": {"pixel_values": "image"}, "labels": {"labels": "mask"}}
    fields = {"image": {"kind": "image"}, "mask": {"kind": "mask"}}
    batch = serve(fs.Pipeline(fs.Numpy(tmp_path / "data.npz"), [fs.RandomCrop(8)], fields=fields, **names)).peek()
    np.testing.assert_array_equal(batch.labels["labels"], batch.features["pixel_values"][..., 2])


def test_batch_steps_keep_the_names(serve, folder):
    steps = [fs.CutMix(), fs.OneHot(label_smoothing=0.1)]
    _, plain, new = plain_and_renamed(
        serve, fs.ImageFolder(folder), [fs.RandomCrop(8)], FOR_TRANSFORMERS, batch_steps=steps
    )
    np.testing.assert_equal((new.features, new.labels), ({"pixel_values": plain.features}, {"labels": plain.labels}))


def test_composed_batches_have_the_names(serve, folder):
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)], **FOR_TRANSFORMERS))
    named, sent = client.load("train", [["class0/0001.png"], [file_of(folder, 1).read_bytes()]])
    np.testing.assert_array_equal(named.features["pixel_values"], sent.features["pixel_values"])
    assert (named.labels["labels"].tolist(), sent.labels) == ([0], None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": {"stak": ["a", "b"]}}, "write `stack: "),
        ({"features": {"stak": "*"}}, "write `stack: "),
        ({"features": {}}, "at least one name"),
        ({"features": {1: "a"}}, "expected text"),
        ({"features": {"x": "tokenz"}}, 'did you mean "tokens"'),
        ({"features": {"label": "a"}}, '"a" and "label" would both be served as "label"'),
    ],
)
def test_a_renaming_that_cannot_work_is_refused(serve, options, message):
    with pytest.raises((feedline.FeedlineError, ValueError), match=message):
        serve(fs.Pipeline(ROWS, **options))


def test_a_renamed_label_of_a_table_takes_the_training_classes(serve, tmp_path):
    (tmp_path / "a.csv").write_text("x,kind\n1,cat\n2,dog\n")
    (tmp_path / "b.csv").write_text("x,kind\n3,dog\n")
    files = {"train": "a.csv", "test": "b.csv"}
    client = serve({n: fs.Pipeline(fs.Csv(tmp_path / f), labels={"labels": "kind"}) for n, f in files.items()})
    assert client.peek("test").labels["labels"].tolist() == [1]


def test_a_feature_may_take_the_old_name_of_the_label(serve, folder):
    client = serve(
        fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)], features={"label": "image"}, labels={"y": "label"})
    )
    assert client.peek(batch_size=2).features["label"].shape == (2, 8, 8, 3)
    assert np.bincount(client.labels()["y"]).tolist() == [14, 13, 13]


def test_the_status_page_has_the_names(serve, folder):
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)], **FOR_TRANSFORMERS), http_port=0)
    (status,) = json.loads(get(f"{client.server.http_url}/status.json")[1])["pipelines"]
    assert [output["name"] for output in status["outputs"]] == ["pixel_values", "labels"]
