import pickle
from itertools import islice

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.folders import label_of


def places(batches):
    return [(batch.epoch, batch.step) for batch in batches]


def test_a_batch_unpacks_into_arrays_that_are_the_callers_own(client):
    batches = list(client.stream(batch_size=16))
    images, labels = batches[0]
    assert (images.dtype, images.shape, labels.dtype, labels.shape) == (np.uint8, (16, 8, 8, 3), np.int64, (16,))
    kept = batches[1].features.copy()
    for array in (images, labels, batches[0].ids, batches[0].valid):
        array[:] = 0
    assert np.array_equal(batches[1].features, kept)


def test_a_second_loop_goes_on_where_the_first_stopped(client):
    stream = client.stream(batch_size=16, epochs=2, first_epoch=5)
    assert (len(stream), stream.steps_per_epoch) == (6, 3)
    assert places(islice(stream, 2)) == [(5, 0), (5, 1)]
    assert places(stream) == [(5, 2), (6, 0), (6, 1), (6, 2)]
    with pytest.raises(StopIteration):
        next(stream)
    with pytest.raises(feedline.InvalidRequestError, match=r"epochs=N.*by_epoch"):
        iter(stream)


def test_by_epoch_skips_the_rest_of_an_epoch_that_was_left_early(client):
    stream = client.stream(batch_size=16, epochs=3)
    next(stream)
    seen = [(epoch.number, len(epoch), places(islice(epoch, 3 - epoch.number))) for epoch in stream.by_epoch()]
    assert seen == [(0, 2, [(0, 1), (0, 2)]), (1, 3, [(1, 0), (1, 1)]), (2, 3, [(2, 0)])]
    assert stream.state_dict()["epoch"] == 3


def test_an_endless_stream_has_no_length(serve):
    stream = serve(fs.Pipeline(fs.Rows([{"x": 1}] * 40))).stream(batch_size=40, epochs=None)
    assert [batch.epoch for batch in islice(stream, 30)] == list(range(30))
    assert stream
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(stream)


def test_a_closed_stream_keeps_its_state_and_gives_no_more(client):
    with client.stream(batch_size=4) as stream:
        next(stream)
    assert (stream.state_dict()["position"], stream.stats().samples) == (4, 4)
    with pytest.raises(feedline.InvalidRequestError, match="closed"):
        next(stream)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(stream)


def test_peek_labels_and_keys_line_up_with_batches(client):
    assert client.peek(batch_size=3).ids.tolist() == [0, 1, 2]
    labels, batch = client.labels(), next(client.stream(batch_size=9))
    assert labels.tolist() == [label_of(number, 40) for number in range(40)]
    assert np.array_equal(labels[batch.ids], batch.labels)
    assert client.keys("train", batch.ids) == [f"class{labels[n]}/{n:04}.png" for n in batch.ids]
    assert len(client.keys("train", [39] * 25_000)) == 25_000
    with pytest.raises(feedline.InvalidRequestError, match="no sample 40"):
        client.keys("train", [40])


def test_labels_touch_no_image(serve, folder):
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop(8), fs.RandomFlip()]))
    for path in folder.glob("*/*"):
        path.unlink()
    assert len(client.labels()) == 40


def test_pipelines_declare_their_fields(serve, folder):
    both = fs.Pipeline(fs.ImageFolder(folder), [fs.Resize([4, 6])], features=["*", "label"])
    client = serve({"both": both, "other": both})
    info = client.pipelines()["both"]
    assert (info.num_samples, info.classes, info.deterministic) == (40, ["class0", "class1", "class2"], True)
    assert (info.features["image"].dtype, info.features["image"].shape, info.labels.shape) == (np.uint8, (4, 6, 3), ())
    features, labels = client.peek("both")
    assert features["image"].shape == (8, 4, 6, 3)
    assert np.array_equal(features["label"], labels)
    assert not np.shares_memory(features["label"], labels)
    with pytest.raises(feedline.InvalidRequestError, match="name one of the pipelines: 'both', 'other'"):
        client.peek()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "trian"}, 'did you mean "train"'),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"rank": 1}, "needs a world_size"),
        ({"world_size": 2}, "needs a rank"),
        ({"remainder": "wrap"}, "remainder must be"),
        ({"shuffle": "no"}, "shuffle must be"),
        ({"batch_size": 2**30, "remainder": "pad"}, "lower batch_size"),
    ],
)
def test_a_wrong_argument_is_named(client, arguments, message):
    with pytest.raises(feedline.InvalidRequestError, match=message):
        next(client.stream(**{"batch_size": 4} | arguments))


def test_under_a_launcher_the_rank_must_be_given(client, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(feedline.InvalidRequestError, match="WORLD_SIZE is 4"):
        client.stream(batch_size=4)
    assert len(client.stream(batch_size=4, rank=0, world_size=1)) == 10
    assert len(client.peek().ids) == 8


def test_a_batch_says_that_it_is_no_dict(client):
    with pytest.raises(TypeError, match=r"fields are in batch\.features"):
        client.peek()["image"]
