import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code import tf_function
from tests.folders import file_of, numbered

tf = import_tensorflow()
ROWS = [{"x": float(n), "tokens": [n] * (n % 3 + 1), "name": f"é{n}", "label": n} for n in range(12)]


def mapped(function, *more, deterministic=True, **options):
    return fs.Pipeline(fs.Rows(ROWS), [fs.Map(function, **options), *more], shuffle=False, deterministic=deterministic)


def test_draws_are_keyed_and_independent_of_the_batch(serve, folder):
    @tf.function
    def augment(record, seed):
        one, other = tf.unstack(tf.random.split(seed))
        image = tf.image.stateless_random_crop(record["image"], [8, 8, 3], one)
        return tf.image.stateless_random_contrast(image / 255, 0.5, 2, other), record["label"]

    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.Map(augment)], shuffle=False))

    def images(**options):
        return np.concatenate([images for images, _ in client.stream(**options)]).tobytes()

    assert images(batch_size=1) == images(batch_size=40) != images(batch_size=40, seed=1)
    assert len(client.labels()) == 40


def test_text_and_lengths_survive_also_in_a_cache(serve):
    def change(record):
        twice = tf.concat([record["tokens"]] * 2, 0) if record["x"] > 0 else record["tokens"]
        return record | {"name": record["name"] + "!", "new": record["name"] + "?", "tokens": twice}

    for more in ([], [fs.Cache()]):
        client = serve(mapped(change, *more))
        assert client.labels().tolist() == list(range(12))
        batch = client.peek(batch_size=3)
        assert (batch.features["name"][1], batch.features["new"][1]) == ("é1!", "é1?".encode())
        assert batch.lengths["tokens"].tolist() == [1, 4, 6]


def test_pictures_of_differing_sizes_go_on_to_a_crop_and_can_be_loaded(serve, folder):
    steps = [fs.Map(lambda record: record | {"image": 255 - record["image"]}), fs.CenterCrop(20)]
    client = serve(fs.Pipeline(fs.ImageFolder(folder), steps))
    assert np.array_equal(client.peek().features[0], 255 - numbered(0)[:, 2:22])
    (batch,) = client.load(None, [[file_of(folder, 0).read_bytes()]])
    assert np.array_equal(batch.features[0], 255 - numbered(0)[:, 2:22])


def test_an_unknown_rank_comes_from_samples(serve):
    client = serve(mapped(lambda r: {"y": tf.numpy_function(lambda n: np.full((2, 3), n), [r["label"]], tf.int64)}))
    assert client.pipelines()["train"].features["y"].shape == (2, 3)
    assert client.peek().features["y"][:, 1, 2].tolist() == list(range(8))


def test_the_sample_that_raised_is_found(serve):
    def picky(record):
        return record | {"x": tf.debugging.check_numerics(1 / (record["x"] - 5), "no five")}

    with pytest.raises(feedline.BadDataError, match=r"5.* raised InvalidArgumentError: no five : Tensor had Inf \w+$"):
        serve(mapped(picky)).peek()
    with pytest.warns(feedline.BadSampleWarning):
        batch = serve(mapped(picky, on_error="fill")).peek()
    assert [error.id for error in batch.errors] == [5]
    assert batch.features["x"][batch.ids == 6] == 1


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: tf.cond(x >= 0, lambda: tf.random.normal([]), lambda: 0.0),
        lambda x, g=tf.random.Generator.from_seed(1): g.normal([]),  # noqa: B008
        lambda x, layer=tf.keras.layers.Dropout(0.5): layer(tf.ones([64]), training=True),  # noqa: B008
    ],
)
def test_stateful_draws_are_keyed_unless_the_pipeline_is_not_deterministic(serve, draw):
    def function(record):
        return draw(record["x"]), record["label"]

    client = serve({"keyed": mapped(function), "free": mapped(function, deterministic=False)})
    drawn = client.peek("keyed").features
    assert np.array_equal(drawn[:3], client.peek("keyed", 3).features)
    assert len(np.unique(drawn, axis=0)) == 8
    assert not np.array_equal(drawn, next(client.stream("keyed", batch_size=8, seed=1)).features)
    assert not np.array_equal(client.peek("free").features, client.peek("free").features)


def test_a_variable_that_changes_needs_a_pipeline_that_is_not_deterministic(serve):
    count = tf.Variable(0)
    with pytest.raises(fs.PipelineError, match=r"a variable that changes.*deterministic=False"):
        serve(mapped(lambda record: count.assign_add(1)))


def test_mistakes_show_at_start_up(serve):
    def wrong(record):
        return record["x"].numpy()

    with pytest.raises(fs.PipelineError, match=rf"test_map.py:{wrong.__code__.co_firstlineno + 1} .*AttributeError"):
        serve(mapped(wrong))
    with pytest.raises(fs.PipelineError, match="draws at random"):
        serve(mapped(lambda record, seed: tf.random.stateless_normal([], seed), fs.Cache()))


@pytest.mark.parametrize("branches", [False, True])
def test_a_map_runs_within_one_graph_and_rounds_as_a_tf_function_does(serve, monkeypatch, branches):
    """A `tf.function` multiplies by the reciprocal, as the first release did. Left alone, tf.data would divide."""
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["é1"], [7]), 0)
    offset, graphs, map_rows = tf.Variable(0.0), [], tf_function.map_rows
    monkeypatch.setattr(
        tf_function, "map_rows", lambda *given: graphs.append(tf.compat.v1.get_default_graph()) or map_rows(*given)
    )

    def scale(record):
        x = tf.cast(record["x"], tf.float32) + tf.range(256.0) + offset
        x = tf.cond(record["label"] < 0, lambda: -x, lambda: x) if branches else x
        return {"x": x / 255, "word": table.lookup(record["name"]), "tokens": -record["tokens"]}

    batch = serve(mapped(scale)).peek()
    numbers = np.add.outer(np.arange(8), np.arange(256)).astype(np.float32)
    assert batch.features["x"].tobytes() == (numbers * np.float32(1 / 255)).tobytes() != (numbers / 255).tobytes()
    assert batch.features["word"][:3].tolist() == [0, 7, 0]
    assert batch.features["tokens"][1:3].tolist() == [[-1, -1, 0], [-2, -2, -2]]
    assert ("While" if branches else "MapDataset") in {op.type for op in graphs[0].get_operations()}


def test_a_check_whose_result_is_not_used_still_runs(serve):
    def checked(record):
        tf.debugging.check_numerics(1 / (record["x"] - 5), "no five")
        return record

    with pytest.raises(feedline.BadDataError, match=r"'rows:5'.*no five"):
        serve(mapped(checked)).peek()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layer=tf.keras.layers.Dense(1, kernel_initializer="ones"): layer(x[None, None])[0, 0],  # noqa: B008
        lambda x: tf.py_function(lambda value: value, [x], tf.float64),
        lambda x: tf.function(lambda value: value + 0, jit_compile=True)(x),
        lambda x: tf.data.Dataset.range(3).reduce(x, lambda total, _: total),
        lambda x: tf.map_fn(lambda each: tf.cond(each > 0, lambda: each, lambda: -each), x[None])[0],
        lambda x: tf.sparse.from_dense(x[None]),
    ],
    ids=["a Keras layer", "Python", "XLA", "a dataset", "a branch in a loop", "a sparse tensor"],
)
def test_every_kind_of_graph_runs_for_many_threads_at_once(serve, function):
    client = serve(mapped(lambda record: {"y": function(record["x"])}), threads=8)
    assert [batch.features["y"].item() for batch in client.stream(batch_size=1)] == list(range(12))
