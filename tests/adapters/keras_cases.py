"""`feedline.keras` on the backend in KERAS_BACKEND. Run by test_frameworks.py."""

from contextlib import nullcontext, suppress
from functools import cache

import keras
import numpy as np
import pytest

import feedline
from feedline import keras as adapter
from feedline.keras import dataset
from tests.adapters.expected import batch_ids, joined, order
from tests.adapters.manual import run_section

pytestmark = [
    pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:keras"),
]

# The other backends would compile for seconds, to go through the same code.
on_one_backend = pytest.mark.skipif(keras.backend.backend() != "torch", reason="the backend plays no part")


class Recorder(keras.layers.Layer):
    """Gives its input back. In training it notes that input, which for `rows` is each sample's id."""

    def build(self, shape):
        self.seen = self.add_weight((256,), "zeros", trainable=False)
        self.count = self.add_weight((), "zeros", "int32", trainable=False)
        self.unused = self.add_weight((), "zeros")

    def call(self, features, training=False):
        if training:
            ones = keras.ops.ones_like(features[:, 0], "int32")
            places = self.count + keras.ops.cumsum(ones) - 1
            self.seen.assign(keras.ops.scatter_update(self.seen, places[:, None], features[:, 0]))
            self.count.assign_add(keras.ops.sum(ones))
        return features + 0 * self.unused

    def compute_output_shape(self, shape):
        return shape


def new_recorder(**options):
    model = keras.Sequential([keras.Input((1,)), Recorder()])
    model.compile("sgd", "mae", jit_compile=keras.backend.backend() == "jax", **options)
    return model


_shared_recorder = cache(new_recorder)


def recorder():
    """A model that has seen nothing. It is the same one each time, so that it is compiled once."""
    model = _shared_recorder()
    for variable in (*model.variables, model.optimizer.iterations):
        variable.assign(np.zeros(variable.shape))
    return model


def trained_on(model):
    return model.layers[0].seen.numpy()[: int(model.layers[0].count.numpy())].astype(int).tolist()


class Crash(keras.callbacks.Callback):
    def __init__(self, steps):
        super().__init__()
        self.left = steps

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise InterruptedError


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 4}])
def test_fit_trains_on_the_epochs_in_the_streams_order(client, options):
    model, rows = new_recorder(**options) if options else recorder(), dataset(client, "rows", batch_size=4)
    assert (len(rows), rows[0][0].shape, next(iter(rows))[0].shape) == (6, (4, 1), (4, 1))
    model.fit(rows, epochs=2, validation_data=dataset(client, "rows", batch_size=4), verbose=0)
    model.fit(rows, verbose=0)
    assert (trained_on(model), rows.epoch) == (order(client, epochs=3), 3)


def test_fit_goes_on_through_the_data_with_fewer_steps_per_epoch(client):
    model = recorder()
    model.fit(dataset(client, "rows", batch_size=4), epochs=4, steps_per_epoch=3, verbose=0)
    assert trained_on(model) == order(client, epochs=2)


@on_one_backend
def test_what_cannot_be_exact_with_fewer_steps_per_epoch_is_refused(client, tmp_path):
    model, rows = recorder(), dataset(client, "rows", batch_size=4)
    model.fit(rows, steps_per_epoch=3, verbose=0)
    with pytest.raises(feedline.InvalidRequestError, match="Keras reads ahead"):
        rows.state_dict()
    with pytest.raises(feedline.InvalidRequestError, match="Leave steps_per_epoch out"):
        model.fit(rows, steps_per_epoch=3, callbacks=[adapter.BackupAndRestore(rows, tmp_path)], verbose=0)


def test_evaluating_a_few_steps_does_not_repeat_one_order_for_ever(client):
    model, rows = recorder(), dataset(client, "more_rows", batch_size=4)
    assert len({model.evaluate(rows, steps=2, verbose=0) for _ in range(7)}) > 2


@pytest.mark.parametrize(
    "arguments", [{"remainder": "pad", "fillers": "drop"}, {"batch_size": 1, "rank": 3, "world_size": 4}]
)
def test_fillers_are_in_no_metric_and_no_prediction(client, arguments):
    stream_arguments = {name: value for name, value in arguments.items() if name != "fillers"}
    ids = np.array(order(client, shuffle=False, **stream_arguments | {"remainder": "pad"}))
    model = new_recorder(metrics=["mse"], weighted_metrics=["mae"])
    rows = dataset(client, "rows", shuffle=False, **{"batch_size": 4} | arguments)
    errors = ids - ids % 3
    expected = {"loss": errors.mean(), "mae": errors.mean(), "mse": np.mean(errors**2)}
    assert model.evaluate(rows, return_dict=True, verbose=0) == pytest.approx(expected)
    assert model.predict(rows, verbose=0)[:, 0].tolist() == rows.ids.tolist() == ids.tolist()


@on_one_backend
@pytest.mark.parametrize(
    ("arguments", "sizes"), [({}, [9, 10, 3]), ({"remainder": "pad"}, [10] * 3), ({"remainder": "drop"}, [10] * 2)]
)
def test_batches_hold_only_samples_unless_one_shape_is_asked_for(client, arguments, sizes):
    assert [len(batch[0]) for batch in dataset(client, "damaged", batch_size=10, **arguments)] == sizes


@on_one_backend
@pytest.mark.parametrize("arguments", [{"remainder": "pad"}, {"fillers": "weigh"}])
def test_padded_batches_keep_their_fillers_out_of_weighted_metrics(client, arguments):
    rows = dataset(client, "rows", batch_size=10, **arguments)
    assert [len(features) for features, _, _ in rows] == [10] * 3
    logs = new_recorder(weighted_metrics=["mae"]).evaluate(rows, return_dict=True, verbose=0)
    assert logs["mae"] == pytest.approx(np.mean([number - number % 3 for number in range(23)]))
    assert sorted(rows.ids[rows.valid]) == list(range(23))


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="this test is of JAX's distributions")
def test_a_distribution_gets_fillers_only_when_asked(client):
    with keras.distribution.DataParallel().scope():
        for unchosen in ({}, {"fillers": "drop"}, {"fillers": "weigh", "remainder": "keep"}):
            with pytest.raises(feedline.InvalidRequestError, match='remainder="pad" and compile with `weighted_met'):
                dataset(client, "rows", batch_size=10, **unchosen)
        assert [len(features) for features, _ in dataset(client, "rows", batch_size=10, remainder="drop")] == [10] * 2
        assert [len(features) for features, _, _ in dataset(client, "rows", batch_size=10, fillers="weigh")] == [10] * 3


def test_class_weight_works_in_fit_and_in_the_dataset(client):
    weights, model = {0: 3.0, 2: 0.0}, recorder()
    expected = np.mean([(number - number % 3) * weights.get(number % 3, 1) for number in range(23)])
    in_fit = model.fit(dataset(client, "rows", batch_size=4), class_weight=weights, verbose=0)
    in_dataset = model.fit(dataset(client, "rows", batch_size=4, class_weight=weights), verbose=0)
    assert in_fit.history["loss"] + in_dataset.history["loss"] == pytest.approx([expected] * 2)


def test_a_batch_of_nothing_but_a_filler_is_in_no_metric(client):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, metrics=["accuracy"], weighted_metrics=["accuracy"])
    alone, together = (model.evaluate(dataset(client, "damaged", batch_size=size), verbose=0) for size in (1, 23))
    assert alone == pytest.approx(together, rel=1e-4)


def test_predictions_line_up_with_labels_and_ids_around_a_bad_sample(client):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalMaxPooling2D()])
    photos = dataset(client, "damaged", batch_size=4, shuffle=True)
    outputs, labels, ids = adapter.predict(model, photos)
    assert sorted(ids) == [number for number in range(23) if number != 5]
    assert (outputs[:, 1].tolist(), labels.tolist()) == (ids.tolist(), client.labels("damaged")[ids].tolist())
    assert model.predict(photos, verbose=0)[:, 1].tolist() == photos.ids.tolist() != ids.tolist()


@pytest.mark.parametrize(
    ("name", "fillers"),
    [
        pytest.param("views", "drop", marks=on_one_backend),
        pytest.param("mixed", "weigh", marks=on_one_backend),
        ("masks", "weigh"),
        ("boxes", "drop"),
        ("buckets", "drop"),
    ],
)
def test_every_kind_of_output_can_be_trained_on(client, name, fillers):
    inputs = tuple(keras.Input((None, None, 3)) for _ in range(1 + (name == "views")))
    pixels = keras.layers.Dense(3)(inputs[-1]) / 255
    scores, loss = keras.ops.softmax(keras.ops.mean(pixels, (1, 2))), "sparse_categorical_crossentropy"
    if name == "views":
        scores = keras.ops.softmax(scores + keras.ops.mean(inputs[0], (1, 2)) / 255)
    elif name == "mixed":
        loss = "categorical_crossentropy"
    elif name == "masks":
        scores, loss = pixels[..., :1], "mse"
    elif name == "boxes":
        scores = {"boxes": scores[:, None, :1], "kinds": scores[:, :1]}
        loss = dict.fromkeys(scores, lambda true, guess: keras.ops.mean(true) * keras.ops.mean(guess))
    model = keras.Model(inputs if name == "views" else inputs[0], scores)
    model.compile("sgd", loss)
    batches = dataset(client, name, batch_size=2 if name == "boxes" else 4, fillers=fillers)
    assert model.fit(batches, verbose=0).history["loss"][0] > 0
    assert model.optimizer.iterations.numpy() == len(batches)


@pytest.mark.parametrize("taken", [2, 5])
def test_a_state_leaves_out_what_keras_has_read_ahead(client, taken):
    model, rows = recorder(), dataset(client, "rows", batch_size=4)
    with suppress(InterruptedError):
        model.fit(rows, callbacks=[adapter.Progress(rows), Crash(taken)], verbose=0)
    # With one batch left, building the new model takes all of the epoch.
    model, resumed = new_recorder(), dataset(client, "rows", batch_size=4, state=rows.state_dict())
    model.fit(resumed, initial_epoch=resumed.epoch, epochs=2, verbose=0)
    assert trained_on(model) == joined(batch_ids(client, epochs=2)[taken:])


@on_one_backend
def test_a_state_within_an_epoch_is_refused_if_nothing_follows_the_training(client):
    model, rows = recorder(), dataset(client, "rows", batch_size=4)
    model.fit(rows, initial_epoch=3, epochs=4, callbacks=[adapter.Progress(rows)], verbose=0)
    model.fit(rows, verbose=0)
    assert (trained_on(model), rows.state_dict()["epoch"]) == (order(client, epoch=3, epochs=2), 5)
    with suppress(InterruptedError):
        model.fit(rows, callbacks=[Crash(2)], verbose=0)
    with pytest.raises(feedline.InvalidRequestError, match="Progress"):
        rows.state_dict()


def test_a_backup_resumes_at_the_next_sample_wherever_it_was_made(client, tmp_path):
    for steps in (2, 4, 5, None):  # Ends within the first epoch, at its last batch, within the second, and at the end.
        model, rows = recorder() if steps else new_recorder(), dataset(client, "rows", batch_size=4)
        callbacks = [adapter.BackupAndRestore(rows, tmp_path, save_freq=1), Crash(steps or -1)]
        with pytest.raises(InterruptedError) if steps else nullcontext():
            model.fit(rows, epochs=3, callbacks=callbacks, verbose=0)
    assert trained_on(model) == order(client, epochs=3)
    assert not list(tmp_path.iterdir())


@on_one_backend
def test_a_backup_that_does_not_fit_is_refused_and_kept(client, tmp_path):
    rows, other = dataset(client, "rows", batch_size=23), keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    other.compile("sgd", "mae")
    backup = adapter.BackupAndRestore(rows, tmp_path, delete_checkpoint=False)
    recorder().fit(rows, callbacks=[backup], verbose=0)
    with pytest.raises(feedline.StateMismatchError, match=r"backup\.npz is a backup of another model"):
        other.fit(rows, callbacks=[backup], verbose=0)
    whole = (path := tmp_path / "backup.npz").read_bytes()
    for damaged in (b"", b"text", whole[: len(whole) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(feedline.InvalidRequestError, match=r"backup\.npz is damaged"):
            other.fit(rows, callbacks=[backup], verbose=0)
        assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("live", {}, "is a live dataset"),
        ("rows", {"fillers": "keep"}, "fillers must be"),
        ("masks", {"class_weight": {0: 2}}, "class_weight needs labels"),
    ],
)
def test_a_mistake_is_explained(client, name, arguments, message):
    with pytest.raises(feedline.InvalidRequestError, match=message):
        dataset(client, name, batch_size=4, **arguments)


@on_one_backend
def test_the_guides_fit_runs(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    names = run_section("Keras", page="guides/keras-tensorflow-jax", client=client, model=model)
    assert (names["train"].epoch, names["outputs"].shape, names["ids"].tolist()) == (3, (23, 3), list(range(23)))
