import json
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import feedline
import feedline_server as fs
from feedline._cli import main
from feedline_server.host.devices.device import Device
from feedline_server.host.tensorflow import import_tensorflow
from tests.folders import file_of
from tests.processes import run_python

tf = import_tensorflow()
ROWS = [{"x": float(n), "tokens": [n] * (n % 3 + 1), "name": f"é{n}", "label": n} for n in range(12)]


def table(*functions, features="x", **options):
    steps = [fs.BatchMap(function) for function in functions]
    return fs.Pipeline(fs.Rows(ROWS), batch_steps=steps, features=features, shuffle=False, **options)


def photos(folder, *functions, **options):
    steps = [fs.BatchMap(function) for function in functions]
    return fs.Pipeline(fs.ImageFolder(folder, **options), [fs.RandomCrop(8)], batch_steps=steps)


def scale(images, labels):
    return {"pixels": tf.transpose(tf.cast(images, tf.float32), [0, 3, 1, 2]) / 256}, labels


def one_hot(features, labels):
    return features, None if labels is None else tf.one_hot(labels, 3)


def noise(x, labels, seed):
    return tf.random.stateless_uniform(tf.shape(x), seed), labels


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_the_result_is_declared_and_served_with_fillers_in_place(serve, folder, wrap):
    file_of(folder, 3).write_bytes(b"no image")
    client = serve({"plain": photos(folder), "scaled": photos(folder, wrap(scale))})
    plain, info = client.pipelines().values()
    assert str(info.features["pixels"]) == "float32[3, 8, 8]"
    assert (info.classes, info.order_fingerprint) == (plain.classes, plain.order_fingerprint)

    with pytest.warns(feedline.BadSampleWarning):
        scaled, before, after = (
            list(client.stream(name, batch_size=16, remainder="pad")) for name in ("scaled", "plain", "plain")
        )
    for mine, theirs, again in zip(scaled, before, after, strict=True):
        assert np.array_equal(mine.features["pixels"], theirs.features.transpose(0, 3, 1, 2) / 256)
        assert np.array_equal(theirs.features, again.features)
        for part in ("ids", "valid", "labels"):
            assert np.array_equal(getattr(mine, part), getattr(theirs, part))


def test_labels_and_classes_from_are_as_before_the_batch_steps(serve, folder):
    client = serve({"train": photos(folder, one_hot), "test": photos(folder, classes_from="train")})
    train, test = client.pipelines().values()
    assert (train.classes, len(test.classes)) == (None, 3)
    batch = client.peek("train")
    assert np.array_equal(client.labels("train"), client.labels("test"))
    assert np.array_equal(batch.labels, np.eye(3)[client.labels("train")[batch.ids]])


def test_labels_that_a_batch_step_makes_only_come_in_batches(serve):
    client = serve(table(lambda x, labels: (x, x + 1 if labels is None else labels), labels=[]))
    assert client.peek(batch_size=2).labels.tolist() == [1, 2]
    with pytest.raises(feedline.InvalidRequestError, match="made by batch steps"):
        client.labels()


def test_small_batches_that_are_made_together_are_changed_one_by_one(serve):
    client = serve(table(lambda x, labels: (x - tf.reduce_min(x), labels), lambda x, labels: (x * 2, labels)))
    assert [x.tolist() for x, _ in client.stream(batch_size=5)] == [[0, 2, 4, 6, 8]] * 2 + [[0, 2]]


def test_draws_are_keyed_by_seed_epoch_first_position_and_occurrence(serve):
    client = serve({"once": table(noise), "twice": table(noise, noise)})

    def firsts(name="once", batch_size=2, **options):
        return [x[0] for x, _ in client.stream(name, batch_size=batch_size, **options)]

    usual = firsts()
    assert firsts(rank=1, world_size=2) == usual[1::2]
    assert firsts(batch_size=4) == usual[::2]
    assert len({*usual, *firsts(seed=1), *firsts(first_epoch=1), *firsts("twice")}) == 24


def test_text_stays_text_and_lengths_stay_with_what_is_passed_through(serve):
    def change(features, labels):
        name, tokens = features["name"], features["tokens"]
        return {"name": name + "!", "old": name, "new": name + "?", "tokens": tokens + 1, "kept": tokens}, labels

    def cast(features, labels):
        return features | {"tokens": tf.cast(features["tokens"], tf.int32)}, labels

    client = serve({f.__name__: table(f, features=["name", "tokens"]) for f in (change, cast)})
    batch = client.peek("change", batch_size=3)
    assert [batch.features[key][1] for key in ("name", "old", "new")] == ["é1!", "é1", "é1?".encode()]
    assert client.pipelines()["change"].features["kept"].name == "tokens"
    assert {name: lengths.tolist() for name, lengths in batch.lengths.items()} == {"tokens": [1, 2, 3]}
    assert client.peek("cast").lengths == {}


def test_loaded_batches_go_through_them(serve, folder):
    def double(features, labels):
        return features["x"] * 2, labels

    on_request = fs.Pipeline(fs.OnRequest(folder), batch_steps=[fs.BatchMap(double)])
    client = serve({"photos": photos(folder, scale, one_hot), "items": on_request})
    file = file_of(folder, 0)
    named, sent = client.load("photos", [[str(file.relative_to(folder))], [file.read_bytes()]])
    assert named.features["pixels"].shape == sent.features["pixels"].shape == (1, 3, 8, 8)
    assert (named.labels.shape, sent.labels) == ((1, 3), None)
    (batch,) = client.load("items", [[{"x": 1}, {"x": 2}]])
    assert batch.features.tolist() == [2, 4]


def test_a_stream_that_reads_along_gets_them(serve, tmp_path):
    def numbers(start, gate):
        import os
        import time

        while start and not os.path.exists(gate):
            time.sleep(0.05)
        yield from ((float(n), n) for n in range(start, start + 4))

    source = fs.Generated([(0, str(tmp_path / "go")), (4, str(tmp_path / "go"))], numbers)
    client = serve(fs.Pipeline(source, batch_steps=[fs.BatchMap(lambda x, y: ({"minus": -x}, y))], shuffle=False))
    stream = client.stream(batch_size=2)
    assert next(stream).features["minus"].tolist() == [0, -1]
    (tmp_path / "go").touch()
    assert [x["minus"].tolist() for x, _ in stream] == [[-2, -3], [-4, -5], [-6, -7]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x, "must be a tuple of two"),
        (lambda x, y: (tf.reduce_sum(x), y), r'"features" the shape \[\] for any batch'),
        (lambda x, y: (x, tf.zeros([4, 2])), r'"labels" the shape \[4, 2\] for any batch'),
        (lambda x, y: (tf.numpy_function(abs, [x], x.dtype), y), "tf.ensure_shape"),
        (lambda x, y: (tf.cast(x, tf.bfloat16), y), "bfloat16, which cannot be served"),
        (lambda x, y: (x.numpy(), y), r"test_batch_steps.py:\d+ while it was traced.*labels int64\[\?\]"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(serve, function, message):
    with pytest.raises(fs.PipelineError, match=rf"train: .*BatchMap\(.*{message}"):
        serve(table(function))


def test_stateful_draws_are_keyed_unless_the_pipeline_is_not_deterministic(serve):
    client = serve(table(lambda x, y: (tf.random.uniform(tf.shape(x)), y)))
    assert np.array_equal(client.peek().features, client.peek().features)
    client = serve(table(lambda x, y: (tf.random.uniform(tf.shape(x)), y), deterministic=False))
    assert not np.array_equal(client.peek().features, client.peek().features)


def test_rows_are_counted_in_every_batch(serve):
    stream = serve(table(lambda x, y: (x[x < 5], y))).stream(batch_size=4)
    assert len(next(stream).ids) == 4
    with pytest.raises(feedline.BadDataError, match=r'BatchMap.* gave "x" the shape \[1\], not 4 rows'):
        next(stream)


def test_an_exception_names_the_step_after_the_batches_before_it(serve, caplog):
    def picky(x, labels):
        tf.debugging.assert_less(labels, tf.constant(8, tf.int64), "too many")
        return x, labels

    stream = serve(table(picky)).stream(batch_size=4)
    assert [next(stream).ids[0], next(stream).ids[0]] == [0, 4]
    with pytest.raises(feedline.BadDataError, match=r"train: the batch .* BatchMap\(picky\) raised .*too many"):
        next(stream)
    assert "Traceback" in caplog.text


def test_running_out_of_memory_says_what_to_change(serve):
    def greedy(x, labels):
        return x + tf.cast(tf.fill([tf.size(x, tf.int64) * 2**55], x[0])[labels[1]], x.dtype), labels

    with pytest.raises(feedline.InvalidRequestError, match=r"greedy.*out of memory.*batch_size.*--gpu-memory"):
        serve(table(greedy)).peek()


def test_a_larger_result_counts_towards_the_limit_of_a_batch(serve):
    client = serve(table(lambda x, labels: (x, tf.one_hot(labels, 1 << 26))))
    with pytest.raises(feedline.InvalidRequestError, match=r"would take 3,072\.0 MiB"):
        client.peek(batch_size=12)


def test_slow_steps_show_progress_and_leave_the_server_responsive(serve):
    def wait(x):
        threading.Event().wait(0.25)
        return x

    def slow(x, labels):
        return tf.ensure_shape(tf.numpy_function(wait, [x], x.dtype), [None]), labels

    assert len(list(serve(table(slow), timeout=2).stream(batch_size=1))) == 12


def test_the_fingerprint_has_the_code_and_the_device_only_with_batch_steps(serve, monkeypatch):
    def versioned(version):
        return fs.Pipeline(fs.Rows(ROWS), batch_steps=[fs.BatchMap(noise, version=version)], features="x")

    def fingerprints():
        plus = {f"plus {n}": table(lambda x, y, n=n: (x + n, y)) for n in (1, 2)}
        pipelines = {"none": table(), "a": versioned("a"), "b": versioned("b"), **plus}
        return [info.output_fingerprint for info in serve(pipelines).pipelines().values()]

    here = fingerprints()
    assert len(set(here)) == 5
    assert fingerprints() == here
    monkeypatch.setattr(Device, "model", "another")
    assert set(fingerprints()) & set(here) == {here[0]}


@pytest.mark.heavy  # TensorFlow's devices can be set up only in a new process.
def test_several_places_take_turns():
    code = """
import feedline, feedline_server as fs, tensorflow as tf
from feedline_server.steps.batch import batch_map

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
batch_map.places_on = lambda device: ["/CPU:0", "/CPU:1"]

def where(x, labels):  # A handle is a text that has the name of the device on which it was made.
    handle = tf.raw_ops.IteratorToStringHandle(
        resource_handle=tf.raw_ops.AnonymousIteratorV3(output_types=[tf.int32], output_shapes=[[]]))
    return tf.fill(tf.shape(x), handle), labels

pipeline = fs.Pipeline(fs.Rows([{"x": n} for n in range(4)]), features="x", batch_steps=[fs.BatchMap(where)])
with fs.serve({"train": pipeline}) as server, feedline.connect(server.target) as client:
    print(*sorted(b"CPU:1" in handles[0] for handles, _ in client.stream(batch_size=1)))
"""
    assert run_python(code).split() == ["False", "False", "True", "True"]


def test_a_step_in_the_wrong_list_is_told_where_it_belongs(serve, tmp_path):
    with pytest.raises(ValueError, match="BatchMap works on a whole batch, so it belongs under `batch_steps`"):
        fs.Pipeline(fs.Rows(ROWS), [fs.BatchMap(noise)])
    file = tmp_path / "pipelines.yaml"
    file.write_text("pipelines: {train: {source: {type: csv, path: a.csv}, batch_steps: [random_flip]}}")
    with pytest.raises(fs.PipelineError, match=r"train.batch_steps\[0\]: random_flip .* belongs under `steps`"):
        serve(file)


def test_a_live_dataset_has_none(serve):
    live = fs.LiveDataset(lambda rank, world_size: tf.data.Dataset.range(4))
    with pytest.raises(fs.PipelineError, match="no batch_steps"):
        serve(fs.Pipeline(live, batch_steps=[fs.BatchMap(noise)]))


def test_check_counts_the_classes_from_before_them(folder, tmp_path):
    (file := tmp_path / "pipelines.py").write_text(
        "import feedline_server as fs, tensorflow as tf\n"
        "steps = [fs.BatchMap(lambda x, y: (x, tf.one_hot(y, 3)))]\n"
        f"pipelines = {{'train': fs.Pipeline(fs.ImageFolder({str(folder)!r}), [fs.CenterCrop(8)], batch_steps=steps)}}"
    )
    report = json.loads(CliRunner().invoke(main, ["check", str(file), "--json"]).stdout)["pipelines"]["train"]
    assert sum(report["class_counts"].values()) == 40
