"""`feedline.tensorflow` in one process with two devices. Run by test_frameworks.py."""

import json
from itertools import islice

import keras
import numpy as np
import pytest
import tensorflow as tf

import feedline
import feedline_server as fs
from feedline.tensorflow import dataset
from tests.adapters.expected import batch_ids, joined, order
from tests.adapters.manual import run_section
from tests.processes import eventually

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def rows_of(elements):
    return [features.numpy()[:, 0].tolist() for features, _, _ in elements]


def test_evaluate_gives_the_exact_accuracy(serve):
    rows = [{"scores": [0.9, 0.1], "label": int(20 <= number < 40)} for number in range(100)]
    client = serve(fs.Pipeline(fs.Rows(rows), features="scores", shuffle=False))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    logs = model.evaluate(dataset(client, batch_size=32), return_dict=True, verbose=0)
    assert logs == pytest.approx({"accuracy": 0.8, "loss": -0.8 * np.log(0.9) - 0.2 * np.log(0.1)})


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_a_batch_with_nothing_readable_is_in_no_metric_and_no_step_of_the_state(client):
    photos = dataset(client, "damaged", batch_size=1)  # A photo's green is its id, and photo 5 is bad.
    greens = photos.map(lambda images, labels, weights: (images[:, 0, 0, 1], 0 * labels, weights))
    model = keras.Sequential([keras.Input(()), keras.layers.Identity()])
    model.compile(loss="mae", metrics=["mae"])
    assert model.evaluate(greens, verbose=0) == pytest.approx([(sum(range(23)) - 5) / 22] * 2)
    assert [photos.state_dict(steps)["position"] for steps in (0, 5, 6, 21)] == [0, 5, 7, 22]

    one_of_two = dataset(client, "damaged", batch_size=1, shuffle=True, rank=0, world_size=2)
    the_other = dataset(client, "damaged", batch_size=1, shuffle=True, rank=1, world_size=2)
    weights = [[float(weights[0]) for _, _, weights in rank] for rank in (one_of_two, the_other)]
    assert (list(map(len, weights)), np.sum(weights)) == ([12, 12], 22)


def test_shapes_are_static_when_asked_for_and_the_cardinality_is_known(client):
    images, labels, weights = (train := dataset(client, "train", batch_size=4, remainder="pad")).element_spec
    assert (images, labels, weights) == (
        tf.TensorSpec((4, 8, 8, 3), tf.uint8),
        tf.TensorSpec(4, tf.int64),
        tf.TensorSpec(4, tf.float32),
    )
    assert (len(train), len(dataset(client, "train", batch_size=4, epochs=3))) == (6, 18)
    assert dataset(client, "train", batch_size=4, epochs=None).cardinality() == tf.data.INFINITE_CARDINALITY
    assert dataset(client, "train", batch_size=4).element_spec[0].shape[0] is None
    assert [weights.numpy().tolist() for _, _, weights in train][-2:] == [[1, 1, 1, 1], [1, 1, 1, 0]]


@pytest.mark.parametrize("name", ["large", "normalized", "views", "mixed", "masks", "boxes"])
def test_elements_are_the_streams_batches_even_if_they_are_kept(client, name):
    kept = list(dataset(client, name, batch_size=2, details=True))
    for element, batch in zip(kept, client.stream(name, batch_size=2), strict=True):
        expected = *batch, {"ids": batch.ids, "valid": batch.valid, "lengths": batch.lengths}
        tf.nest.map_structure(np.testing.assert_array_equal, element, expected)


def test_text_and_live_datasets_are_served(client):
    ((features, labels, _),) = dataset(client, "text", batch_size=3)
    assert (features["word"].numpy().tolist(), labels) == ([b"a", "bé".encode(), b"c"], ())
    assert joined(rows_of(dataset(client, "live", batch_size=4))) == list(range(10))


def test_each_iterator_gives_an_epoch_and_a_peek_leaves_no_trace(client):
    rows = dataset(client, "more_rows", batch_size=10)
    next(iter(rows.prefetch(2)))
    assert rows_of(rows.repeat(2)) == batch_ids(client, "more_rows", batch_size=10, epochs=2)
    assert len({str(rows_of(rows.take(2))) for _ in range(6)}) == 3
    rows.set_epoch(7)
    assert rows_of(rows) == batch_ids(client, "more_rows", batch_size=10, epoch=7)


@pytest.mark.parametrize(("arguments", "left"), [({}, 6), ({"epochs": 2}, 10)])
def test_a_state_leaves_out_what_tf_data_has_read_ahead(client, arguments, left):
    rows = dataset(client, "rows", batch_size=4, **arguments)
    before = rows_of(islice(elements := iter(rows.prefetch(3)), 2))
    eventually(lambda: has_given(rows, 5))
    resumed = dataset(client, "rows", batch_size=4, state=rows.state_dict(2), **arguments)
    assert (before + rows_of(resumed), len(resumed)) == (batch_ids(client, **arguments), left)
    del elements


def has_given(rows, steps):
    try:
        return rows.state_dict(steps)
    except feedline.InvalidRequestError:
        return False


def test_the_rank_comes_from_tf_config(client, monkeypatch):
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2", "127.0.0.1:3"]}
    with monkeypatch.context() as patch:
        patch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}}))
        rows = dataset(client, "rows", batch_size=4)
    assert rows_of(rows) == batch_ids(client, rank=2, world_size=3)


def test_a_strategy_shares_each_batch_among_its_replicas(client):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    rows = strategy.experimental_distribute_dataset(dataset(client, "rows", batch_size=4))

    @tf.function
    def step(features, labels, weights):
        assert features.shape[1:] == (1,)
        return features, labels, weights

    padded = strategy.experimental_distribute_dataset(dataset(client, "rows", batch_size=4, remainder="pad"))
    assert [part.shape for part in padded.element_spec[0]._value_specs] == [(2, 1)] * 2
    for epoch in range(2):
        # Not `strategy.gather`, whose collective would clash with those of the next test's strategy.
        by_replica = [strategy.experimental_local_results(strategy.run(step, element)) for element in rows]
        gathered = [[tf.concat(parts, 0) for parts in zip(*replicas, strict=True)] for replicas in by_replica]
        assert rows_of(gathered) == batch_ids(client, epoch=epoch)


def test_keras_trains_on_either_dataset_under_a_strategy(client):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"])
    error = np.mean([number - number % 3 for number in range(23)])
    history = model.fit(dataset(client, "rows", batch_size=4), epochs=2, shuffle=False, verbose=0).history
    assert history["mae"] == pytest.approx([error] * 2)
    rows = feedline.keras.dataset(client, "rows", batch_size=4)
    assert model.fit(rows, epochs=2, verbose=0).history["mae"] == pytest.approx([error] * 2)
    assert rows.ids.tolist() == order(client, epoch=1)


def test_the_guides_loop_runs(client):
    steps = []
    given = {"page": "guides/keras-tensorflow-jax", "client": client, "train_step": lambda *batch: steps.append(batch)}
    checkpoint = run_section("TensorFlow", checkpoint={}, **given)["checkpoint"]
    assert ([len(labels) for _, labels in steps], checkpoint["data"]["epoch"]) == ([23] * 3, 3)
