import functools
import itertools
import random
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.host.tensorflow import import_tensorflow

tf = import_tensorflow()
Dataset = tf.data.Dataset


def everything(client):
    return next(client.stream(batch_size=1000, shuffle=True))


def test_elements_keep_their_nesting_and_lost_pieces_are_made_again(serve, tmp_path):
    def make():
        return Dataset.range(7).repeat().take(150).map(lambda n: ({"a": tf.range(n), "b": "x\0"}, n))

    first = everything(client := serve(fs.Pipeline(fs.TFDataset(make)), cache_dir=tmp_path))
    assert sorted(first.ids) == list(range(150))
    assert np.array_equal(first.labels, first.ids % 7)
    assert np.array_equal(first.lengths["features.a"], first.labels)
    assert (first.features["b"][0], client.keys(None, [117])) == (b"x\0", ["element 117"])
    client.server.stop()
    for pack in sorted(tmp_path.rglob("*.pack"))[:3]:
        pack.unlink()
    again = everything(serve(fs.Pipeline(fs.TFDataset(make)), cache_dir=tmp_path))
    assert np.array_equal(again.features["a"], first.features["a"])


def test_a_changed_file_is_read_again(serve, tmp_path):
    def make():
        return Dataset.list_files(str(tmp_path / "*.txt"), shuffle=False).flat_map(tf.data.TextLineDataset)

    (tmp_path / "a.txt").write_text("a\n")
    for text in ("b\n", "b\nc\n"):
        (tmp_path / "b.txt").write_text(text)
        assert len(everything(serve(fs.Pipeline(fs.TFDataset(make)))).ids) == 1 + len(text) // 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Dataset.range(3).shuffle(3), "shuffle"),
        (lambda: Dataset.list_files(__file__), "list_files"),
        (lambda: Dataset.random().take(3), "random"),
        (lambda: Dataset.sample_from_datasets([Dataset.range(3)] * 2), "sample_from_datasets"),
        (lambda: Dataset.range(3).interleave(lambda n: Dataset.range(n).map(lambda _: tf.random.normal([]))), "normal"),
        (lambda: Dataset.range(3).map(abs, num_parallel_calls=2, deterministic=False), "deterministic=False"),
        (lambda: Dataset.range(3).repeat().filter(lambda n: n > 0), "repeat"),
        (lambda: Dataset.range(3).flat_map(lambda n: Dataset.range(n).repeat()), "repeat"),
        (lambda: Dataset.counter().filter(lambda n: n > 0), "counter"),
    ],
)
def test_a_random_or_endless_dataset_is_refused(serve, make, cause):
    with pytest.raises(fs.PipelineError, match=f"because of .*{cause}.*fs.LiveDataset"):
        serve(fs.Pipeline(fs.TFDataset(make)))


def test_python_code_that_changes_only_a_few_elements_at_random_is_refused(serve):
    def rarely(draw):
        for number in range(200):
            drawn = draw()
            yield drawn if number == 150 else 0.0

    def dataset(make_draw):
        return Dataset.from_generator(lambda: rarely(make_draw()), tf.float64, [])

    with pytest.raises(feedline.FeedlineError, match="is random: its Python code"):
        everything(serve(dataset(lambda: random.random)))
    assert len(everything(serve(dataset(lambda: random.Random(1).random))).ids) == 200


def looping(end=None):
    while True:
        yield from range(3)


def breaking():
    while True:
        yield 1
        break


def test_a_generator_that_cannot_return_needs_a_take(serve):
    for function in (looping, functools.partial(looping, 3), lambda: looping(end=3)):
        endless = Dataset.from_generator(function, output_signature=tf.TensorSpec([], tf.int64))
        with pytest.raises(fs.PipelineError, match=r"from_generator never ends, because of .* generator looping"):
            serve(endless.shuffle(5).batch(2))
    joined = endless.take(4)
    for function in (breaking, lambda: itertools.islice(looping(), 1)):
        joined = joined.concatenate(Dataset.from_generator(function, tf.int64, []))
    assert sorted(everything(serve(joined)).features) == [0, 0, 0, 1, 1, 2]


def test_a_generator_that_shows_no_end_leaves_room_on_the_disk(serve, tmp_path, monkeypatch):
    def usage(folder):
        used = sum(pack.stat().st_size for pack in tmp_path.rglob("*.pack"))
        return SimpleNamespace(free=100_000 - used)

    def texts():
        return Dataset.from_generator(lambda: itertools.repeat("a" * 3000), tf.string, [])

    monkeypatch.setattr(shutil, "disk_usage", usage)
    with pytest.raises(feedline.FeedlineError, match=r"has not ended after \d+ elements.* End its generator with take"):
        everything(serve(fs.Pipeline(fs.TFDataset(texts)), cache_dir=tmp_path))
    assert 10_000 < usage(tmp_path).free < 50_000
    assert len(everything(serve(texts().take(3), cache_dir=tmp_path)).ids) == 3


def test_a_batched_dataset_is_refused_until_it_says_what_a_sample_is(serve):
    def served(batched):
        source = fs.TFDataset(lambda: Dataset.range(4).batch(2), batched=batched)
        return sorted(everything(serve(fs.Pipeline(source))).features.tolist())

    with pytest.raises(fs.PipelineError, match=r"ends in batch\(\).*batched=True.*batched=False"):
        served(None)
    assert (served(True), served(False)) == ([0, 1, 2, 3], [[0, 1], [2, 3]])


def test_a_file_in_another_of_tensorflows_file_systems_is_watched(serve):
    source = fs.TFDataset(lambda: tf.data.TextLineDataset("ram://watched/a.txt"))
    for lines in (1, 2):
        tf.io.write_file("ram://watched/a.txt", "a\n" * lines)
        assert len(everything(serve(fs.Pipeline(source))).ids) == lines


def test_a_draw_in_python_code_is_refused(serve):
    def numbers():
        yield from np.random.default_rng().random(5)

    source = fs.TFDataset(lambda: Dataset.from_generator(numbers, output_signature=tf.TensorSpec((), tf.float64)))
    with pytest.raises((fs.PipelineError, feedline.FeedlineError), match="is random: its Python code"):
        everything(serve(fs.Pipeline(source)))


def test_an_error_names_its_element(serve, caplog):
    def numbers():
        yield from range(3)
        raise ValueError("no more")

    source = fs.TFDataset(lambda: Dataset.from_generator(numbers, output_signature=tf.TensorSpec((), tf.int64)))
    with pytest.raises(feedline.FeedlineError, match=r"at element 3: ValueError: no more$"):
        everything(serve(fs.Pipeline(source)))
    assert "in numbers" in caplog.text


def test_a_dataset_that_is_made_anew_finds_its_cache(serve, tmp_path):
    def make():
        entries = tf.lookup.KeyValueTensorInitializer([f"k{n}" for n in range(50)], list(range(50)))
        words = Dataset.from_generator(lambda: ["k7"], output_signature=tf.TensorSpec((), tf.string))
        return words.map(tf.lookup.StaticHashTable(entries, -1).lookup).cache()

    for _ in range(2):
        assert everything(serve(fs.Pipeline(fs.TFDataset(make)), cache_dir=tmp_path)).features.tolist() == [7]
        assert len(list(tmp_path.rglob("*.pack"))) == 2


@pytest.mark.parametrize(("lost", "changed"), [(-2, 0), (-2, 145), (0, 1)])
def test_two_passes_that_differ_are_not_spliced(serve, tmp_path, monkeypatch, lost, changed):
    def numbers():
        return (-1 if n == getattr(np, "changed_by_test", None) else n for n in range(150))

    source = fs.TFDataset(lambda: Dataset.from_generator(numbers, output_signature=tf.TensorSpec((), tf.int64)))
    everything(client := serve(fs.Pipeline(source), cache_dir=tmp_path))
    client.server.stop()
    sorted(tmp_path.rglob("*.pack"), key=lambda pack: pack.stat().st_mtime_ns)[lost].unlink()
    monkeypatch.setattr(np, "changed_by_test", changed, raising=False)  # Nothing watches a library's variables.
    with pytest.raises((fs.PipelineError, feedline.FeedlineError), match=r"from pass to pass.*`version`.*LiveDataset"):
        everything(serve(fs.Pipeline(source), cache_dir=tmp_path))


def test_the_ops_of_a_captured_dataset_count(serve, tmp_path):
    def served(function):
        dataset = Dataset.from_tensor_slices([2.0]).map(function)
        return everything(serve(fs.Pipeline(fs.TFDataset(lambda: dataset)), cache_dir=tmp_path)).features.item()

    assert [*map(served, [tf.negative, tf.square, lambda x: x - 3, lambda x: 3 - x])] == [-2, 4, -1, 1]


def test_a_dataset_that_was_saved_again_is_read_again(serve, tmp_path):
    source = fs.TFDataset(lambda: Dataset.load(str(tmp_path)))
    for value, packs in ((1, 2), (None, 2), (5, None)):
        if value:
            Dataset.from_tensor_slices([expected := value]).save(str(tmp_path))
        assert everything(serve(fs.Pipeline(source), cache_dir=tmp_path / "cache")).features.item() == expected
        assert packs in (None, len(list(tmp_path.rglob("*.pack"))))


STAMPING = """
import pathlib, tensorflow as tf
from feedline_server.user_code.tf_graphs import Graph
from feedline_server.user_code.tf_stamp import stamp_of
def stamp():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([*"abcdef"], [*range(6)]), -1)
    scale = tf.Variable(2)
    def parse(text):
        n = table.lookup(tf.strings.split(text, "/")[0]) * scale
        n = tf.while_loop(lambda n: n < 5, lambda n: [n + 1], [n])[0]
        return tf.cond(n > 1, lambda: tf.py_function(abs, [n], tf.int32), lambda: tf.numpy_function(abs, [n], tf.int32))
    words = tf.data.Dataset.from_generator(lambda: "a", output_signature=tf.TensorSpec((), tf.string))
    dataset = words.interleave(lambda word: tf.data.Dataset.from_tensors(word).map(parse)).cache().prefetch(1)
    return stamp_of(Graph.of_dataset(dataset), pathlib.Path("cache"), lambda count: None).hex()
if __name__ == "__main__":
    print(stamp())
"""


@pytest.mark.heavy  # It imports TensorFlow in a new process.
def test_processes_agree_on_a_stamp_whatever_they_have_traced(tmp_path):
    (script := tmp_path / "script.py").write_text(STAMPING)
    stamp = runpy.run_path(str(script))["stamp"]
    assert stamp() == stamp() == subprocess.check_output([sys.executable, script], text=True).strip() != ""
