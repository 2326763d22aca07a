"""A tf.data dataset as a pipeline. TensorFlow's own iteration says what the samples must be."""

import gzip
import itertools

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.pipelines.loading import load
from feedline_server.sources.tf_listings import interleave
from tests.folders import noise, save

tf = import_tensorflow()
Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE
plain = tf.autograph.experimental.do_not_convert
heavy = pytest.mark.heavy


def flat(batch):
    return [np.asarray(each).tolist() for each in tf.nest.flatten(batch) if each is not None]


def served(client, name="train", **options):
    return [flat((batch.features, batch.labels)) for batch in client.stream(name, **options)]


def direct(dataset):
    return [flat(batch) for batch in dataset.as_numpy_iterator()]


def values(client, name="train", **options):
    return [value for batch in client.stream(name, **options) for value in batch.features.tolist()]


def shards(root, sizes=(5, 0, 7, 4, 1), compression=""):
    paths = [str(root / f"{compression}part-{number}") for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        with tf.io.TFRecordWriter(path, compression) as writer:
            for row in range(size):
                writer.write(b"%d" % (100 * number + row))
    return paths


def texts(root):
    (root / "a.txt").write_bytes(b"head\r\none\r\n\r\nt\rwo\0\nlast")
    (root / "b.txt").write_bytes(b"head\nthree\n\r")
    (root / "c.gz").write_bytes(gzip.compress(b"four\n\nfive\n"))
    return [str(root / "b.txt"), str(root / "a.txt")]


def counting():
    yield from itertools.count()


def endless():
    return Dataset.from_generator(counting, tf.int64, [])


def rows(count=10):
    return Dataset.range(count).map(plain(lambda n: (tf.range(n % 4 + 1), n)))


def pictures():
    """Only one is wider than the others, and the few that are tried at the start do not show that."""
    return Dataset.range(200).map(plain(lambda n: (tf.ones([n % 3, tf.where(n == 101, 3, 2), 3], tf.uint8), n)))


def with_table(_):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0)
    scale = tf.Variable(3)
    return Dataset.from_tensor_slices(["b", "c", "a"]).map(plain(lambda x: (table.lookup(x) * scale, x))).batch(2)


number, third = plain(lambda text: tf.strings.to_number(text)), plain(lambda n: tf.cast(n, tf.float32) / 255)
odd, square = plain(lambda n: n % 2 == 1), plain(lambda n: tf.numpy_function(np.square, [n], tf.int64))
parse = plain(lambda text: tf.numpy_function(lambda each: np.int64(each), [text], tf.int64))
RAGGED = tf.ragged.constant([[1, 2], [3], []])
IN_ORDER = {
    "slices": lambda _: Dataset.from_tensor_slices(({"b": [1, 2, 3], "a": np.eye(3)}, ["x", "y", "x"])).batch(2),
    "subsets": lambda _: Dataset.range(3, 90, 2).skip(2).shard(3, 1).take(9).batch(4, drop_remainder=True),
    "rounding": lambda _: Dataset.range(256).map(third, AUTOTUNE).batch(100).map(third).prefetch(1),
    "interleave": lambda root: (
        Dataset.from_tensor_slices(shards(root)[::-1]).interleave(tf.data.TFRecordDataset, 3, 2, AUTOTUNE).batch(4)
    ),
}
MORE_IN_ORDER = {
    "static batches": lambda _: (
        Dataset.range(9).batch(4, drop_remainder=True).map(plain(lambda x: (tf.reshape(x, [4, 1]), x)))
    ),
    "subsets of batches": lambda _: Dataset.range(50).batch(4).skip(1).shard(2, 1).take(9),
    "default cycle": lambda root: Dataset.from_tensor_slices(shards(root)).interleave(tf.data.TFRecordDataset).batch(4),
    "parallel reads": lambda root: tf.data.TFRecordDataset(shards(root), num_parallel_reads=AUTOTUNE).batch(4),
    "fixed shuffle": lambda _: Dataset.range(50).shuffle(20, 7, reshuffle_each_iteration=False).skip(30).batch(8),
    "repeat and take": lambda _: Dataset.range(5).repeat().batch(4).take(3),
    "finite repeat and take": lambda _: Dataset.range(5).repeat(2).take(99).batch(4),
    "two takes": lambda _: Dataset.range(5).repeat().take(12).take(9).batch(4, drop_remainder=True).take(7),
    "repeat of whole batches": lambda _: Dataset.range(10).batch(4, drop_remainder=True).repeat().take(5),
    "one pass of a repeat": lambda _: Dataset.range(10).batch(4).repeat().take(3),
    "zip of batches": lambda _: Dataset.zip(
        Dataset.range(10).map(third).batch(4).map(plain(lambda x: {"x": x, "y": x + 1})),
        rows().map(plain(lambda x, n: (n, x[-1]))).batch(4).map(plain(lambda n, last: 10 * n + last)),
    ),
    "zip of padded batches": lambda _: Dataset.zip(
        rows().padded_batch(3), pictures().padded_batch(3, drop_remainder=True).take(3)
    ).map(plain(lambda first, second: (first[0], second[0]))),
    "from_tensors with a count": lambda _: Dataset.from_tensors(([1, 2], 3)).repeat(10).batch(4),
    "from_tensors without end": lambda _: Dataset.from_tensors(7).repeat().map(third).batch(4).take(3),
    "python with errors": lambda _: (
        Dataset.from_tensor_slices(["1", "x", "3", "4"]).map(parse).map(third).ignore_errors().batch(2)
    ),
    "from_tensor_slices of ragged rows": lambda _: (
        Dataset.from_tensor_slices(RAGGED).batch(2).map(plain(lambda x: x.row_lengths())).unbatch().batch(2)
    ),
    "branch": lambda _: (
        Dataset.range(256).map(plain(lambda n: tf.cond(n > 9, lambda: third(n), lambda: 0.0))).batch(99)
    ),
    "filter": lambda _: Dataset.range(40).map(plain(lambda n: n * 3)).filter(odd).skip(2).map(third).batch(4),
    "cache": lambda _: rows().cache().filter(plain(lambda x, n: n > 2)).map(plain(lambda x, n: x[-1])).batch(4),
    "zip": lambda root: Dataset.zip(
        tf.data.TFRecordDataset(shards(root)).map(number), rows(12).map(plain(lambda x, n: n)).skip(1)
    ).batch(4),
    "enumerate": lambda root: tf.data.TFRecordDataset(shards(root, compression="GZIP"), "GZIP").enumerate(5).batch(4),
    "lines": lambda root: tf.data.TextLineDataset(texts(root)).skip(1).batch(3),
    "packed lines": lambda root: tf.data.TextLineDataset(texts(root) and str(root / "c.gz"), "GZIP").batch(3),
    "headers": lambda root: (
        Dataset.from_tensor_slices(texts(root))
        .interleave(plain(lambda path: tf.data.TextLineDataset(path).skip(1).map(tf.strings.length)), 2)
        .batch(3)
    ),
    "labels by file": lambda root: (
        Dataset.from_tensor_slices((shards(root), range(5)))
        .flat_map(plain(lambda path, n: tf.data.TFRecordDataset(path).map(plain(lambda record: (record, n)))))
        .batch(3)
    ),
    "padding": lambda _: rows().padded_batch(3),
    "padding values": lambda _: (
        rows().padded_batch(3, padding_values=(np.int64(-1), np.int64(0))).map(plain(lambda x, n: (x + 1, n)))
    ),
    "padded shapes": lambda _: rows().padded_batch(3, ([6], []), (np.int64(7), np.int64(0))),
    "padded pictures": lambda _: pictures().padded_batch(3, padding_values=(np.uint8(7), np.int64(0))),
    "padded cached pictures": lambda _: (
        pictures().cache().padded_batch(3, ([5, None, 3], [])).map(plain(lambda x, n: ({"x": x + 1}, n)))
    ),
    "padded words": lambda _: (
        rows()
        .map(plain(lambda x, n: ({"words": tf.fill([n % 2, n % 3], "a"), "x": x}, n)))
        .padded_batch(2, padding_values=({"words": "-", "x": np.int64(-1)}, np.int64(0)))
    ),
    "pictures one by one": lambda _: pictures().batch(1),
    "ragged between maps": lambda _: (
        Dataset.from_tensor_slices(["a b\nc", "d"])
        .map(plain(lambda text: tf.strings.split(tf.strings.split(text, "\n"))))
        .map(plain(lambda words: words.nrows()))
        .batch(2)
    ),
    "table and variable": with_table,
    "unbatch": lambda _: Dataset.range(9).batch(4).unbatch().batch(2),
    "windows": lambda _: Dataset.range(20).batch(3, drop_remainder=True).map(plain(lambda x: (x[:2], x[2]))).batch(4),
    "endless generator": lambda _: endless().map(third).take(7).batch(2),
    "endless generator in parts": lambda _: endless().skip(3).map(third).cache().batch(3).shard(4, 3).skip(2).take(5),
    "endless generator filtered": lambda _: endless().skip(3).filter(odd).map(third).batch(2).take(7),
    "endless generator in one order": lambda _: endless().shuffle(30, 7, False).skip(4).take(40).batch(8),
    "endless generator numbered": lambda _: endless().enumerate(3).take(7).batch(2),
    "flat_map": lambda _: Dataset.range(5).flat_map(Dataset.range).batch(4),
    "python": lambda _: Dataset.range(5).map(square).batch(4),
    "python in a split": lambda _: Dataset.range(20).shuffle(9, 3, False).take(8).map(square).batch(4),
    "python before a split": lambda _: Dataset.range(20).shuffle(9, 3, False).map(square).take(8).batch(4),
}


@pytest.mark.parametrize("name", [*IN_ORDER, *(pytest.param(name, marks=heavy) for name in MORE_IN_ORDER)])
def test_a_dataset_without_shuffle_gives_its_own_batches(serve, tmp_path, name):
    dataset = (IN_ORDER | MORE_IN_ORDER)[name](tmp_path)
    client = serve({"train": dataset})
    is_cached = name.startswith(("labels by file", "windows", "endless generator", "flat_map", "python", "from_"))
    len(client.stream(shuffle=True))  # This waits for any cache.
    assert served(client) == direct(dataset)
    assert ("read once, into the cache" in client.server.summary) == is_cached


@pytest.mark.parametrize(("cycle", "block"), [(1, 2), (2, 1), (3, 2), (4, 4), (9, 3)])
def test_interleave_has_tensorflows_order(cycle, block):
    sizes = np.array([4, 0, 7, 2, 8, 1, 0, 6])
    runs = Dataset.from_tensor_slices((100 * np.arange(8), 100 * np.arange(8) + sizes))
    theirs = runs.interleave(plain(lambda *ends: Dataset.range(*ends)), cycle, block, cycle).batch(99)
    parts = [100 * number + np.arange(size) for number, size in enumerate(sizes)]
    assert interleave(parts, cycle, block).tolist() == theirs.get_single_element().numpy().tolist()


def test_an_unshuffled_repeat_loses_no_samples_to_drop_remainder(serve):
    assert values(serve(Dataset.range(10).repeat().batch(4, drop_remainder=True))) == [*range(10)]


@heavy
def test_a_take_of_repeated_batches_counts_the_short_ones(serve):
    batches = Dataset.range(10).batch(4)
    client = serve({"long": batches.repeat().take(7), "shuffled": batches.shuffle(3).repeat().take(3)})
    assert values(client, "long") == [*range(10), *range(10), *range(4)]
    assert sorted(values(client, "shuffled")) == [*range(10)]


@heavy
def test_an_element_that_repeats_without_end_fills_a_batch_with_draws_of_its_own(serve):
    assert len(set(values(serve(Dataset.from_tensors(0).repeat().map(plain(noisy)).batch(4))))) == 4


@heavy
def test_a_take_may_follow_another(serve):
    some = Dataset.range(20).shuffle(20).take(6)
    client = serve({"few": some.batch(2).take(2), "all": some.take(9).batch(2), "more": some.repeat().batch(2).take(5)})
    assert [len(values(client, name)) for name in ("few", "all", "more")] == [4, 6, 10]


def test_shuffle_repeat_and_batch_pass_to_the_order_and_the_stream(serve):
    client = serve(Dataset.range(50).shuffle(2).repeat().batch(8, drop_remainder=True).prefetch(1).map(third))
    first, second = (values(client, first_epoch=epoch, remainder="keep") for epoch in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == direct(Dataset.range(50).batch(50).map(third))[0][0]
    assert [len(batch.ids) for batch in client.stream()] == [8] * 6
    assert values(client, batch_size=19, remainder="keep") == first
    for op in ("range", "shuffle", "repeat", "batch", "prefetch", "map"):
        assert f"\n  {op}: " in client.server.summary


def test_a_final_take_limits_each_epoch(serve):
    shuffled = Dataset.range(20).shuffle(20)
    client = serve({"short": shuffled.batch(3).take(2), "long": shuffled.repeat().take(50).batch(7)})
    epochs = [values(client, "short", first_epoch=epoch) for epoch in range(30)]
    assert {len(set(epoch)) for epoch in epochs} == {6}
    assert set().union(*epochs) == set(range(20))
    long = values(client, "long")
    assert (len(long), sorted(long[:20]), sorted(long[20:40])) == (50, [*range(20)], [*range(20)])
    assert long[:20] != long[20:40]


@heavy
@pytest.mark.parametrize(
    "make",
    [
        lambda: endless().shuffle(4).map(plain(noisy)).batch(2).take(3),
        lambda: endless().batch(2).shuffle(2).unbatch().shuffle(2).take(6),
        lambda: endless().shuffle(4).filter(plain(lambda n: n >= 0)).take(6),
    ],
)
def test_a_shuffled_generator_is_read_as_far_as_tensorflow_would_for_a_take(serve, make):
    client = serve(make())
    epochs = [[*map(int, values(client, batch_size=6, first_epoch=epoch))] for epoch in range(20)]
    assert {len(set(epoch)) for epoch in epochs} == {6}
    assert set().union(*epochs) == set(range(9))


def test_a_stream_needs_a_batch_size_unless_the_dataset_has_one(serve):
    live = fs.Pipeline(fs.LiveDataset(lambda rank, world_size: Dataset.range(5).batch(3)))
    client = serve({"single": Dataset.range(5), "live": live})
    assert served(client, "live") == [[[0, 1, 2]], [[3, 4]]]
    with pytest.raises(feedline.InvalidRequestError, match="give a batch_size"):
        client.stream("single")
    with pytest.raises(fs.PipelineError, match=r"takes a function.*serve the dataset itself"):
        fs.LiveDataset(Dataset.range(5))


def test_a_file_that_fails_to_decode_is_a_named_bad_sample(serve, tmp_path):
    for index in range(6):
        save(tmp_path / f"{index}.png", noise(4, 4, index))
    (tmp_path / "3.png").write_bytes(b"no picture")
    decode = plain(lambda path: tf.image.resize(tf.io.decode_png(tf.io.read_file(path), 3), (2, 2)))
    client = serve(Dataset.list_files(str(tmp_path / "*.png")).map(decode).batch(6))
    with pytest.warns(Warning, match=r"3\.png"):
        (batch,) = client.stream()
    assert sorted(batch.ids) == [0, 1, 2, 4, 5]
    assert [error.key for error in batch.errors] == [str(tmp_path / "3.png")]


def noisy(n):
    return tf.cast(n, tf.float32) + tf.random.uniform([])


def counter():
    count = tf.Variable(0)
    return Dataset.range(5).map(plain(lambda n: count.assign_add(1)))


SHUFFLED = Dataset.range(9).shuffle(9)
REFUSED = {
    "skip .*SkipDataset.* leak": lambda: SHUFFLED.batch(2).skip(1),
    "shard .*ShardDataset.* after a shuffle": lambda: SHUFFLED.shard(2, 0),
    "shuffle .* one order of whole batches": lambda: Dataset.range(9).batch(2).shuffle(9, 3, False).take(2),
    "PyFunc.* a shuffle without a seed": lambda: Dataset.range(9).shuffle(9, None, False).map(square).take(2),
    "zip .*ZipDataset.* shuffled": lambda: Dataset.zip(SHUFFLED, Dataset.range(9)),
    "cache .* after a random map": lambda: SHUFFLED.map(plain(noisy)).cache(),
    "zip .* shuffled.* MixUp": lambda: Dataset.zip(SHUFFLED.batch(2), SHUFFLED.batch(2)),
    "zip .* differ in size": lambda: Dataset.zip(Dataset.range(9).batch(2), Dataset.range(9).batch(3)),
    "zip .* that is repeated,": lambda: Dataset.zip(Dataset.range(9).repeat(), Dataset.range(9).repeat()),
    "cache .* comes after a random map": lambda: Dataset.zip(Dataset.range(9).map(plain(noisy)), rows()).cache(),
    "runs Python .* Map before batch": lambda: SHUFFLED.batch(2).map(square),
    "bucket_by_sequence_length .* Use padded_batch": lambda: (
        rows().shuffle(9).bucket_by_sequence_length(plain(lambda x, n: tf.size(x)), [2], [2, 2])
    ),
    "rebatch .* Give the stream": lambda: SHUFFLED.batch(4).rebatch(2),
    "batch .* gets ragged .* Make them plain": lambda: (
        Dataset.from_tensor_slices(RAGGED).batch(2).map(plain(lambda x: x.to_tensor()))
    ),
    "after prefetch_to_device": lambda: SHUFFLED.apply(tf.data.experimental.prefetch_to_device("/CPU:0")),
    "served: a part of it is a NoneType": lambda: SHUFFLED.map(plain(lambda n: (n, None))),
    'served: "labels" is empty': lambda: SHUFFLED.map(plain(lambda n: (n, {}))),
    "cache .* after a random take": lambda: SHUFFLED.take(3).cache(),
    "WindowDataset.* random, because of shuffle.*LiveDataset": lambda: SHUFFLED.window(2).flat_map(plain(lambda w: w)),
    "keeps state in the op AssignAddVariableOp.*LiveDataset": counter,
    "ScanDataset.* never ends.*LiveDataset": lambda: Dataset.counter().batch(2),
    "sample_from_datasets .*DirectedInterleaveDataset.* fs.Mix": lambda: Dataset.sample_from_datasets(
        [Dataset.range(2)] * 2
    ),
    "filter .* between a generator and a take.* random": lambda: (
        endless().map(plain(lambda n: (noisy(n), n))).filter(plain(lambda x, n: odd(n))).take(3)
    ),
    "take .* how much of a generator": lambda: endless().shuffle(3).flat_map(Dataset.range).take(3),
    "filter .* after batch.* batches cannot become": lambda: (
        Dataset.range(9).batch(2).filter(plain(lambda x: x[0] > 0))
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_lose_a_guarantee_is_refused_by_name(message):
    with pytest.raises(fs.PipelineError, match=f"train: .*{message}"):
        load({"train": REFUSED[message]()})


@heavy
def test_a_filter_may_follow_a_draw_only_if_it_does_not_look_at_it(serve):
    drawn = Dataset.range(10).map(plain(lambda n: (noisy(n), n)))
    client = serve(drawn.filter(plain(lambda x, n: odd(n))).batch(5))
    first, second = (values(client, seed=seed) for seed in range(2))
    assert first != second
    assert [*map(int, first)] == [*map(int, second)] == [1, 3, 5, 7, 9]
    with pytest.raises(fs.PipelineError, match=r"filter .* depends on a random draw"):
        serve(drawn.filter(plain(lambda x, n: x > 4.5)))


@heavy
def test_a_map_may_rely_on_the_full_batches_of_an_endless_dataset(serve):
    client = serve(
        Dataset.range(10).repeat().batch(4).map(plain(lambda x: tf.reshape(x, [4, 1])[:, 0] + tf.zeros_like(x)))
    )
    assert values(client) == values(client, batch_size=9) == [*range(10)]


@heavy
def test_a_shuffle_with_one_order_and_no_seed_splits_and_pairs_as_it_would(serve):
    once, other = (Dataset.range(30).shuffle(30, reshuffle_each_iteration=False) for _ in range(2))
    client = serve({"a": once.take(20), "b": once.skip(20), "pairs": Dataset.zip(once, once, other)})
    assert sorted(values(client, "a", batch_size=9) + values(client, "b", batch_size=9)) == [*range(30)]
    ((first, again, second),) = served(client, "pairs", batch_size=30)
    assert first == again != second


@heavy
def test_loaders_take_the_datasets_batch_size_and_remainder(serve):
    import feedline.tensorflow
    import feedline.torch

    client = serve(Dataset.range(10).map(plain(lambda n: (n, n))).batch(4, drop_remainder=True))
    loader = feedline.torch.DataLoader(client)
    assert (loader.batch_size, loader.drop_last, len(loader)) == (4, True, 2)
    assert feedline.tensorflow.dataset(client).element_spec[0].shape == [4]


@heavy
def test_a_shuffle_before_what_is_cached_passes_to_the_order(serve):
    client = serve(Dataset.range(6).shuffle(6).repeat().flat_map(Dataset.range).batch(4))
    first, second = (values(client, seed=seed) for seed in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(n for end in range(6) for n in range(end))


@heavy
def test_caches_follow_generators_functions_and_files(serve, tmp_path):
    def generated(step):
        return Dataset.from_generator(lambda: range(0, 6, step), tf.int64, []).batch(9)

    def read(more):
        return Dataset.from_tensor_slices([str(tmp_path / "a")]).map(plain(lambda p: tf.io.read_file(p) + more)).cache()

    assert [values(serve(generated(step))) for step in (2, 3)] == [[0, 2, 4], [0, 3]]
    for text, more in (("1", "!"), ("1", "?"), ("22", "?")):
        if not (file := tmp_path / "a").exists() or file.read_text() != text:
            file.write_text(text)
        assert values(serve(read(more)), batch_size=1) == [(text + more).encode()]


@heavy
def test_fingerprints_follow_what_decides_the_samples(serve):
    def make(names, scale):
        variable = tf.Variable(scale)
        return Dataset.from_tensor_slices(names).shuffle(3).map(plain(lambda x: noisy(tf.strings.length(x)) * variable))

    given = [(["a", "bb"], 1.0), (["bb", "a"], 1.0), (["a", "bb"], 2.0), (["a", "cc"], 1.0)]
    infos = serve({str(n): make(*each) for n, each in enumerate(given)}).pipelines().values()
    outputs, orders = [info.output_fingerprint for info in infos], [info.order_fingerprint for info in infos]
    assert [*map(outputs.index, outputs)] == [0, 0, 2, 3]
    assert [*map(orders.index, orders)] == [0, 0, 0, 3]
