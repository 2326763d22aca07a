import itertools
import threading
import time

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.sources import live_dataset
from tests.processes import eventually, metric

tf = import_tensorflow()
Dataset = tf.data.Dataset


def live(make, **options):
    return fs.Pipeline(fs.LiveDataset(lambda rank, world_size: make().shard(world_size, rank)), **options)


def generated(numbers):
    return live(lambda: Dataset.from_generator(numbers, output_signature=tf.TensorSpec((), tf.int64)))


def test_each_epoch_is_a_new_pass_with_the_datasets_own_batches(serve):
    client = serve(live(lambda: Dataset.range(20).shuffle(20, seed=1).map(lambda n: (n, -n, 0.5)).batch(8)))
    first, second = map(list, client.stream(batch_size=3, epochs=2).by_epoch())
    assert [(batch.step, batch.ids[0], len(batch.ids)) for batch in second] == [(0, 0, 8), (1, 8, 8), (2, 16, 4)]
    assert first[0].features.tolist() != second[0].features.tolist()
    assert all(np.array_equal(x, -y) and weights[0] == 0.5 for x, (y, weights) in first)
    assert metric(client.server, "samples_total") == 40
    eventually(lambda: metric(client.server, "active_trainers") == 0)


def test_the_server_batches_pads_and_stacks(serve):
    def make():
        return Dataset.range(10).map(lambda n: {"x1": n, "x2": n, "tokens": tf.range(n)})

    client = serve(live(make, features=fs.Stack("x*"), labels="tokens"))
    _, last = client.stream(batch_size=3, rank=1, world_size=2, remainder="pad")
    assert last.features.tolist() == [[7, 7], [9, 9], [7, 7]]
    assert (last.valid.tolist(), last.lengths["tokens"].tolist()) == ([True, True, False], [7, 9, 7])
    assert len(list(client.stream(batch_size=3, remainder="drop"))) == 3


def test_ragged_batches_are_padded(serve):
    batch = serve(live(lambda: Dataset.range(4).map(tf.range).ragged_batch(4))).peek()
    assert (batch.features.shape, batch.lengths["features"].tolist()) == ((4, 3), [0, 1, 2, 3])


def test_an_endless_dataset_is_bounded_and_released(serve, monkeypatch):
    made, ended = [], threading.Event()

    def numbers():
        try:
            for number in itertools.count():
                made.append(number)
                yield number
        finally:
            ended.set()

    monkeypatch.setattr(live_dataset, "MAX_PASSES", 1)
    client = serve(generated(numbers))
    for _ in client.stream(batch_size=2):
        with pytest.raises(feedline.UnavailableError, match="as many passes"):
            client.peek()
        time.sleep(0.3)
        break
    assert ended.wait(10)
    assert len(made) <= 32


def test_slow_elements_are_progress_and_a_hang_is_not(serve):
    go_on = threading.Event()

    def numbers():
        for number in range(6):
            time.sleep(0.4)
            yield number
        go_on.wait(30)
        raise ValueError("no more")

    client = serve(generated(numbers), timeout=2)
    next(stream := client.stream(batch_size=6))
    with pytest.raises(feedline.StalledError, match=f'{client.server.target} .* stage "dataset"'):
        next(stream)
    go_on.set()
    with pytest.raises(feedline.BadDataError, match="ValueError: no more"):
        next(stream)


def test_a_lost_server_and_an_empty_dataset_are_errors(serve):
    client = serve({"endless": live(Dataset.counter), "empty": live(lambda: Dataset.range(0))})
    with pytest.raises(feedline.BadDataError, match="no samples"):
        next(client.stream("empty", batch_size=2, epochs=None))
    next(stream := client.stream("endless", batch_size=2))
    client.server.stop()
    with pytest.raises(feedline.UnavailableError, match="was lost"):
        list(stream)
