"""Batches that the trainer composes."""

import os
from itertools import count, islice

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.folders import file_of, noise, numbered, numbered_folder, numbers_in, save
from tests.processes import eventually, metric

A, B = "class0/0003.png", "class2/0039.png"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return numbered_folder(tmp_path_factory.mktemp("load") / "photos", 40)


@pytest.fixture(scope="module")
def loader(root):
    sources = {"listed": fs.ImageFolder(root), "any": fs.OnRequest(root)}
    pipelines = {name: fs.Pipeline(source, [fs.RandomCrop(8), fs.RandomFlip()]) for name, source in sources.items()}
    with fs.serve(pipelines, cache_dir=root.parent / "cache") as server, feedline.connect(server.target) as client:
        os.mkfifo(root / "pipe.png")
        client.server = server
        yield client


def pixels(batches):
    return np.concatenate([batch.features for batch in batches])


@pytest.mark.parametrize("name", ["listed", "any"])
def test_names_bytes_and_dicts_give_the_same_batches_in_order(loader, root, name):
    content = (root / B).read_bytes()
    by_name = pixels(loader.load(name, [[A, B], [B]], position=0))
    assert numbers_in(by_name).tolist() == [3, 39, 39]
    assert np.array_equal(pixels(loader.load(name, [[A, content], [content]], position=0)), by_name)
    rows = [{"image": A, "weight": 0.5}, {"image": content, "weight": 2}]
    assert np.array_equal(pixels(loader.load(name, [rows], position=0)), by_name[:2])


def test_named_samples_of_a_folder_keep_their_ids_and_labels_unless_labels_are_sent(loader):
    own, sent = loader.load("listed", [[B, A], ([B, A], [[0.5, 1], [2, 3]])])
    assert (own.ids.tolist(), own.labels.tolist(), sent.labels.tolist()) == ([39, 3], [2, 0], [[0.5, 1], [2, 3]])
    assert next(loader.load("any", [(A, B)])).labels is None


def test_pixels_and_class_names_in_a_dict_come_back_like_files(loader):
    images, labels = next(loader.load("listed", [[{"label": "class1", "image": numbered(9)}]]))
    assert (numbers_in(images).tolist(), labels.tolist()) == ([9], [1])
    with pytest.raises(feedline.BadDataError, match="no pixels"):
        next(loader.load("any", [[{"image": numbered(9)[:0]}]]))


def test_draws_follow_the_running_index_whatever_the_batching_and_prefetch(loader):
    expected = pixels(loader.load("any", [[A] * 6], position=0))
    assert len({image.tobytes() for image in expected}) == 6
    first = pixels(islice(loader.load("any", ([A] for _ in count()), position=0, prefetch=3), 2))
    assert np.array_equal(np.concatenate([first, pixels(loader.load("any", [[A], [A] * 3], prefetch=0))]), expected)
    assert not np.array_equal(pixels(loader.load("any", [[A] * 6], position=0, seed=1)), expected)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_requests_are_read_no_further_ahead_than_prefetch(loader, prefetch):
    asked = []
    batches = loader.load("any", (asked.append(1) or [A] for _ in count()), prefetch=prefetch)
    assert not asked
    assert [len(asked) for _ in islice(batches, 3)] == [1 + prefetch, 2 + prefetch, 3 + prefetch]
    batches.close()
    eventually(lambda: metric(loader.server, "queue_depth") == 0)


def test_an_error_in_the_requests_comes_after_the_batches_before_it(loader):
    batches = loader.load("any", ([A] * (1 // number) for number in (1, 1, 0)))
    assert [next(batches).step, next(batches).step] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_on_request_reads_files_that_appear_later(loader, root):
    save(root / "new.png", numbered(77))
    assert numbers_in(pixels(loader.load("any", [["new.png"]]))).tolist() == [77]
    with pytest.raises(feedline.BadDataError, match=r"new\.png.*not a sample of this pipeline"):
        next(loader.load("listed", [["new.png"]]))
    with pytest.raises(feedline.InvalidRequestError, match=r"use client\.load"):
        loader.stream("any", batch_size=1)


@pytest.mark.parametrize("name", ["listed", "any"])
def test_a_name_that_leaves_the_root_is_refused(serve, folder, tmp_path, name):
    secret = save(tmp_path / "outside/secret.png")
    (folder / "class0/link.png").symlink_to(secret)
    (folder / "class0/up").symlink_to(secret.parent)
    (folder / "class0/inside.png").symlink_to(file_of(folder, 5))
    source = fs.ImageFolder(folder) if name == "listed" else fs.OnRequest(folder)
    client = serve(fs.Pipeline(source, [fs.CenterCrop(8)]))
    escapes = ["../outside/secret.png", "../outside/absent.png", "class0/../../outside/secret.png", secret]
    for escape in [*escapes, "class0/link.png", "class0/up/secret.png", "class0/up/absent.png"]:
        with pytest.raises(feedline.InvalidRequestError, match="leads out of the source's root"):
            next(client.load("train", [[A, escape]]))
    assert numbers_in(pixels(client.load("train", [["class0/inside.png", f"class1/../{A}"]]))).tolist() == [5, 3]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("absent.png", r"'absent\.png' is bad: there is no such file"),
        ("a\0b", "there is no such file"),
        ("x" * 300, "there is no such file"),
        (f"{A}/", "there is no such file"),
        ("class0", "not a regular file"),
        ("pipe.png", "not a regular file"),
        (b"<html>", "'item 1' is bad"),
        (7, "item 1 is 7"),
        ({"other": 1}, "item 1 and item 0 have different fields"),
    ],
)
def test_a_bad_item_is_named(loader, item, message):
    with pytest.raises(feedline.BadDataError, match=message):
        next(loader.load("any", [[A, item]]))


@pytest.mark.parametrize("requests", [A, [A], [[]], [([A, B], [1])], 3])
def test_a_request_of_the_wrong_form_is_refused(loader, requests):
    with pytest.raises(feedline.InvalidRequestError, match="request"):
        next(loader.load("any", requests))


def test_the_size_may_change_between_batches_but_not_within_one(serve, tmp_path):
    save(tmp_path / "a.png", noise(40, 60))
    save(tmp_path / "b.png", noise(20, 20))
    client = serve(fs.Pipeline(fs.OnRequest(tmp_path), [fs.RandomCrop(fraction=0.95)]))
    shapes = [batch.features.shape for batch in client.load(None, [["a.png"] * 70, ["b.png"]])]
    assert shapes == [(70, 38, 57, 3), (1, 19, 19, 3)]
    for request in (["a.png", "b.png"], ["a.png"] * 64 + ["b.png"]):
        with pytest.raises(feedline.BadDataError, match=r"(?=.*a\.png)(?=.*b\.png).*`resize: "):
            next(client.load(None, [request]))


def test_dict_rows_go_through_the_pipelines_selection(serve):
    client = serve(
        {
            "stacked": fs.Pipeline(fs.OnRequest(), features=fs.Stack("x*"), labels=fs.Stack("y*")),
            "plain": fs.Pipeline(fs.OnRequest()),
        }
    )
    ((features, labels),) = client.load("stacked", [[{"x0": 1, "x1": 2.5, "y0": 3}, {"y0": 6, "x1": 5, "x0": 4}]])
    assert (features.tolist(), labels.tolist()) == ([[1, 2.5], [4, 5]], [[3], [6]])
    (batch,) = client.load(
        "plain", [[{"tokens": [1, 2], "text": "é", "label": 1}, {"tokens": [], "text": "", "label": 0}]]
    )
    np.testing.assert_array_equal(batch.features["tokens"], np.int64([[1, 2], [0, 0]]), strict=True)
    assert (batch.lengths["tokens"].tolist(), batch.features["text"].tolist()) == ([2, 0], ["é", ""])
    with pytest.raises(feedline.BadDataError, match=r'do not fit.*"x\*"'):
        next(client.load("stacked", [[{"z": 1}]]))
    with pytest.raises(feedline.BadDataError, match="item 1 has None as 'x0'"):
        next(client.load("stacked", [[{"x0": 1}, {"x0": None}]]))


def test_an_upload_above_grpcs_default_limit_works_and_other_sources_refuse(serve, tmp_path):
    content = save(tmp_path / "big.bmp", noise(1400, 1400)).read_bytes()
    client = serve({"a": fs.Pipeline(fs.OnRequest(), [fs.Resize(4)]), "b": fs.Pipeline(fs.Rows([{"x": 1}]))})
    assert next(client.load("a", [[content]])).features.shape == (1, 4, 4, 3)
    with pytest.raises(feedline.InvalidRequestError, match="has no `path`"):
        next(client.load("a", [["big.bmp"]]))
    with pytest.raises(feedline.InvalidRequestError, match="image_folder or the on_request source"):
        next(client.load("b", [[{"x": 1}]]))
