import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.host.tensorflow import import_tensorflow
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
    assert batch.features["x"][6] == 1


@pytest.mark.parametrize(
    ("draw", "advice"),
    [
        (lambda x: tf.cond(x > 0, lambda: tf.random.normal([]), lambda: 0.0), "tf.random.stateless_normal"),
        (lambda x: tf.image.random_brightness(tf.ones([2, 2, 3]), 0.1), "tf.image.stateless_random_brightness"),
        (lambda x: tf.nn.dropout(tf.ones([4]), 0.5), "stateless_dropout"),
        (lambda x, g=tf.random.Generator.from_seed(1): g.normal([]), "tf.random.Generator"),  # noqa: B008
        (lambda x, layer=tf.keras.layers.Dropout(0.5): layer(tf.ones([4]), training=True), "Keras"),  # noqa: B008
    ],
)
def test_stateful_draws_need_a_pipeline_that_is_not_deterministic(serve, draw, advice):
    def function(record):
        return draw(record["x"]), record["label"]

    with pytest.raises(fs.PipelineError, match=advice):
        serve(mapped(function))
    assert len(serve(mapped(function, deterministic=False)).peek().ids) == 8


def test_mistakes_show_at_start_up(serve):
    def wrong(record):
        return record["x"].numpy()

    with pytest.raises(fs.PipelineError, match=rf"test_map.py:{wrong.__code__.co_firstlineno + 1} .*AttributeError"):
        serve(mapped(wrong))
    with pytest.raises(fs.PipelineError, match="draws at random"):
        serve(mapped(lambda record, seed: tf.random.stateless_normal([], seed), fs.Cache()))
