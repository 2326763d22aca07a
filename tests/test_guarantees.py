"""The guarantees, as properties of streams from a real server."""

import io
import json
import tarfile
from dataclasses import replace
from itertools import pairwise

import hypothesis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import feedline
import feedline_server as fs
from tests.folders import file_of, label_of, numbered, numbered_folder, numbers_in, save, write_examples
from tests.sources.hub.writing import IMAGE, class_label, write_shard
from tests.sources.media.recordings import write_wav
from tests.storage.buckets import upload

pytestmark = [
    pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning"),
    pytest.mark.usefixtures("both_transports"),
]

BAD = {1: set(), 2: {0}, 3: set(), 7: set(), 16: {3, 4, 15}, 45: {20}}  # By the number of samples.
counts = st.sampled_from(list(BAD))
batch_sizes = st.integers(1, 20)
world_sizes = st.integers(1, 5)
remainders = st.sampled_from(["keep", "pad", "drop"])
seeds = st.sampled_from([0, 1, 2**64 - 1])


def image_folder(root, count):
    numbered_folder(root, count)
    for number in BAD[count]:
        file_of(root, number).write_bytes(b"not an image")
    return fs.Pipeline(fs.ImageFolder(root), [fs.RandomResizedCrop(6), fs.RandomFlip()])


def as_png(root, number, count):
    return b"not an image" if number in BAD[count] else save(root / ".png", numbered(number), format="PNG").read_bytes()


def records(root, count):
    """Two shards and an empty one, so that there are often fewer shards than ranks."""
    for shard, numbers in enumerate([range(count // 2), (), range(count // 2, count)]):
        write_examples(
            root / f"part-{shard}.tfrecord", [{"jpg": as_png(root, n, count), "y": label_of(n, count)} for n in numbers]
        )
    steps = [fs.DecodeImage("jpg"), fs.RandomResizedCrop(6), fs.RandomFlip()]
    return fs.Pipeline(fs.TFRecord(root), steps, features="jpg", labels="y")


def shards(root, count):
    with tarfile.open(root / "shard.tar", "w") as tar:
        for number in range(count):
            for suffix, content in {"png": as_png(root, number, count), "cls": b"%d" % label_of(number, count)}.items():
                (member := tarfile.TarInfo(f"{number}.{suffix}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return fs.Pipeline(fs.WebDataset(root), [fs.RandomResizedCrop(6), fs.RandomFlip()], features="image")


def in_blocks(root, count):
    """Most counts leave a short block and a short window, and some have less than a block."""
    return replace(shards(root, count), shuffle={"block": 4, "window": 3})


def in_blocks_in_a_bucket(root, count):
    return replace(in_blocks(root, count), source=fs.WebDataset(upload(root)))


def large_cells(root, count):
    """Images that stay in a Parquet file's compressed pages, with labels from an Arrow stream."""
    table = pa.table({"png": [as_png(root, n, count) + bytes(9000) for n in range(count)]})
    pq.write_table(table, root / "images.parquet", row_group_size=5)
    labels = pa.table({"y": [label_of(n, count) for n in range(count)]})
    with pa.ipc.new_stream(root / "labels.arrow", labels.schema) as stream:
        stream.write_table(labels, max_chunksize=4)
    steps = [fs.DecodeImage("png"), fs.RandomResizedCrop(6), fs.RandomFlip()]
    return fs.Pipeline(fs.Zip([fs.Parquet(root), fs.Arrow(root)]), steps, features="png", labels="y")


def zipped_tables(root, count):
    """Without images, so that several steps are made at once. The bad samples are rows of the label file."""
    np.save(root / "pixels.npy", np.stack([numbered(number)[:6, :6] for number in range(count)]))
    rows = [f"{n},class{label_of(n, count)}" + ",extra" * (n in BAD[count]) for n in range(count)]
    (root / "labels.csv").write_text("\n".join(["n,label", *rows]))
    labels = fs.Csv(
        root / "labels.csv", header=True, delimiter=",", skip_rows=0, classes=["class0", "class1", "class2"]
    )
    return fs.Pipeline(fs.Zip([fs.Numpy(root / "pixels.npy", field="pixels"), labels]), features="pixels")


def hub_dataset(root, count):
    columns = {
        "image": [{"bytes": as_png(root, number, count), "path": None} for number in range(count)],
        "kind": [label_of(number, count) for number in range(count)],
    }
    write_shard(root / "data/train-00000-of-00001.parquet", columns, {"image": IMAGE, "kind": class_label(*"abc")})
    return fs.Pipeline(fs.HuggingFace(root), [fs.RandomResizedCrop(6), fs.RandomFlip()])


def described_folder(root, count):
    """The bad samples are the files that have no row."""
    for number in range(count):
        save(root / f"{number:04}.png", numbered(number))
    rows = [f"{n:04}.png,{label_of(n, count)}" for n in reversed(range(count)) if n not in BAD[count]]
    (root / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    return fs.Pipeline(fs.ImageFolder(root), [fs.RandomResizedCrop(6), fs.RandomFlip()])


def truncated_tables(root, count):
    plain = zipped_tables(root, count)
    np.save(root / "pixels.npy", np.stack([numbered(number)[:9, :6] for number in range(count)]))
    return replace(plain, steps=[fs.Truncate(6, fields="pixels", side="left")])


def tokenized_lines(root, count):
    """A line repeats its sample's number, which is a token. The bad samples are rows of the label file."""
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(count)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(root / "tokenizer.json"))
    (root / "lines.txt").write_text("\n".join(f"{number} " * (1 + number % 9) for number in range(count)))
    source = fs.Zip([fs.Text(root / "lines.txt"), zipped_tables(root, count).source.sources[1]])
    steps = [fs.Tokenize(root / "tokenizer.json"), fs.Truncate(6)]
    return fs.Pipeline(source, steps, features="input_ids", fields={"input_ids": {"pad_to": 6}})


def cached_folder(root, count):
    plain = image_folder(root, count)
    return fs.Pipeline(plain.source, [fs.Cache(), *plain.steps])


def generated(root, count):
    """Inputs of three samples, of none, and of one, which is what a bad sample needs."""

    def pictures(numbers, count):
        for number in numbers:
            if number in BAD[count]:
                raise ValueError("this one is unreadable")
            yield numbered(number), label_of(number, count)

    bounds = sorted({*range(0, count, 3), *BAD[count], *(number + 1 for number in BAD[count]), count})
    inputs = [(range(start, end), count) for start, end in [(0, 0), *pairwise(bounds)]]
    return fs.Pipeline(fs.Generated(inputs, pictures), [fs.RandomResizedCrop(6), fs.RandomFlip()])


def filtered_and_mapped(root, count):
    def jitter(record, rng):
        record["image"][..., 2] += np.uint8(rng.integers(256))
        return record

    plain = image_folder(root, count)
    save(root / "class0/0000-unwanted.png", np.zeros((3, 3, 3), np.uint8))
    return fs.Pipeline(plain.source, [fs.Filter(lambda r: len(r["image"]) > 3), fs.NumpyMap(jitter), *plain.steps])


def jpeg_folder(root, count):
    """JPEG keeps no exact colours, so the number is in the tint, with noise in the brightness."""
    for number in range(count):
        luma = numbered(number)[..., 2] // 5 + 100
        planes = [luma, np.full_like(luma, 128), np.full_like(luma, 84 + 2 * number)]
        (path := root / f"class{label_of(number, count)}" / f"{number:04}.jpg").parent.mkdir(exist_ok=True)
        Image.merge("YCbCr", list(map(Image.fromarray, planes))).save(path, quality=100, subsampling=0)
        if number in BAD[count]:  # Only reading all of it shows that.
            path.write_bytes(path.read_bytes()[:-60] + b"\xff\xd9")
    return fs.Pipeline(fs.ImageFolder(root), [fs.RandomResizedCrop(6), fs.RandomFlip()])


def numbers_in_tint(images):
    return ((images[..., 0].astype(int) - images[..., 2]).mean(axis=(1, 2)) / 2.804 + 22).round().astype(int)


def random_clips(root, count):
    """A lossless video for each sample, whose frames differ in their noise."""
    import av  # The machines of `make gpu-check` lack it.

    for number in range(count):
        (path := root / f"class{label_of(number, count)}" / f"{number:04}.mkv").parent.mkdir(exist_ok=True)
        with av.open(path, "w") as video:
            stream = video.add_stream("libx264rgb", 10, {"qp": "0", "g": "3", "preset": "ultrafast", "threads": "1"})
            stream.height, stream.width, stream.pix_fmt = 20, 24, "rgb24"
            for shift in range(6):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(numbered(number)[:20], shift, axis=1))))
            video.mux(stream.encode())
        if number in BAD[count]:
            path.write_bytes(b"not a video")
    return fs.Pipeline(fs.VideoFolder(root, clip_length=2, clips="random"), [fs.RandomResizedCrop(6), fs.RandomFlip()])


def as_wav(path, numbers, count):
    """A tenth of a second for each sample, with its number in the first channel and noise in the others."""
    values = np.random.default_rng(numbers[0]).integers(-9999, 9999, (800 * len(numbers), 3))
    values[:, 0] = np.repeat(numbers, 800)
    write_wav(path, values)
    if numbers[0] in BAD[count]:
        path.write_bytes(path.read_bytes()[:-60])
    return path.read_bytes()


def sound_pieces(root, count):
    """Files of up to three samples. A bad file is one sample."""
    changes = [n for n in range(count) if n % 3 == 0 or label_of(n, count) != label_of(n - 1, count)]
    for start, end in pairwise(sorted({*changes, *BAD[count], *(number + 1 for number in BAD[count]), count})):
        as_wav(root / f"class{label_of(start, count)}" / f"{start:04}.wav", range(start, end), count)
    return fs.Pipeline(fs.AudioFolder(root, channels=3, duration=0.1), [fs.RandomAudioCrop(36)])


def sounds_in_a_bucket(root, count):
    for number in range(count):
        as_wav(root / f"class{label_of(number, count)}" / f"{number:04}.wav", [number], count)
    return fs.Pipeline(fs.AudioFolder(upload(root), channels=3), [fs.RandomAudioCrop(36)])


def sounds_in_a_table(root, count):
    files = [as_wav(root / "a.wav", [number], count) for number in range(count)]
    pq.write_table(pa.table({"audio": files, "y": [label_of(n, count) for n in range(count)]}), root / "a.parquet")
    steps = [fs.DecodeAudio(channels=3), fs.RandomAudioCrop(36)]
    return fs.Pipeline(fs.Parquet(root / "a.parquet"), steps, features="audio", labels="y")


SOUNDS = [sound_pieces, sounds_in_a_bucket, sounds_in_a_table]
SOURCES = [image_folder, records, shards, in_blocks, zipped_tables, cached_folder, generated, filtered_and_mapped]
SOURCES += [hub_dataset, described_folder]


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param((source, {}), id=source.__name__) for source in SOURCES),
        pytest.param((in_blocks_in_a_bucket, {}), id="bucket", marks=pytest.mark.heavy),
        pytest.param((truncated_tables, {}), id="truncated", marks=pytest.mark.heavy),
        pytest.param((tokenized_lines, {}), id="tokens", marks=pytest.mark.heavy),
        pytest.param((large_cells, {}), id="large_cells", marks=pytest.mark.heavy),
        pytest.param((random_clips, {}), id="clips", marks=pytest.mark.heavy),
        pytest.param((jpeg_folder, {"kernel": "cuda"}), id="cuda"),
        pytest.param((jpeg_folder, {"device": "gpu"}), id="gpu", marks=pytest.mark.gpu),
        *(pytest.param((source, {}), id=source.__name__, marks=pytest.mark.heavy) for source in SOUNDS),
    ],
)
def clients(request, tmp_path_factory):
    """Two servers, with different numbers of threads, on two copies of the data."""
    source, settings = request.param

    def serve(threads):
        pipelines = {str(count): source(tmp_path_factory.mktemp("data"), count) for count in BAD}
        return fs.serve(pipelines, threads=threads, cache_dir=tmp_path_factory.mktemp("cache"), **settings)

    with serve(3) as one, serve(1) as other, feedline.connect(one.target) as a, feedline.connect(other.target) as b:
        a.seed = request.param_index
        a.draws = source not in (zipped_tables, truncated_tables, tokenized_lines)
        a.numbers_in = numbers_in_tint if source is jpeg_folder else numbers_in
        a.shape = (6, 6, 3)
        if source is random_clips:
            a.shape, a.numbers_in = (2, 6, 6, 3), lambda clips: numbers_in(clips[:, 0])
        if source is tokenized_lines:
            a.shape, a.numbers_in = (6,), lambda tokens: tokens[:, 0]
        if source in SOUNDS:
            a.shape, a.numbers_in = (36, 3), lambda sounds: (sounds[:, 0, 0] * 32768).astype(int)
        yield a, b


def given(*strategies):
    """Checks a property on a few examples for each kind of source. Each kind has a seed of its own."""

    def decorate(check):
        def test(clients):
            examples = hypothesis.settings(max_examples=8)(hypothesis.given(*strategies)(check))
            hypothesis.seed(clients[0].seed)(examples)(clients)

        return test

    return decorate


def streams(client, count, world_size, **settings):
    settings |= {"world_size": world_size, "_masked": True}
    return [client.stream(str(count), rank=rank, **settings) for rank in range(world_size)]


def steps_of(*arguments, **settings):
    """For each step, the batches of all ranks. Fails unless all ranks have equally many."""
    return list(zip(*streams(*arguments, **settings), strict=True))


def valid_rows(steps):
    return [
        (batch.epoch, int(batch.ids[row]), batch.features[row].tobytes())
        for step in steps
        for batch in step
        for row in np.flatnonzero(batch.valid)
    ]


def assert_fillers_only_where_there_is_no_row(steps, samples_left, batch_size):
    for batch in (batch for step in steps for batch in step):
        assert 1 <= len(batch.ids) <= batch_size
        if not batch.valid.all():
            assert batch.valid.tolist() == [False]
            assert batch.errors or batch_size == 1 or samples_left < len(steps[0])


@given(counts, batch_sizes, world_sizes, remainders, seeds)
def test_an_epoch_is_synchronized_in_lockstep_and_has_each_sample_once(
    clients, count, batch_size, world_size, remainder, seed
):
    settings = {"batch_size": batch_size, "remainder": remainder, "seed": seed}
    whole_steps, rest = divmod(count, batch_size * world_size)
    if remainder == "drop" and not whole_steps:
        with pytest.raises(feedline.InvalidRequestError, match="no steps"):
            streams(clients[0], count, world_size, **settings)
        return
    steps = steps_of(clients[0], count, world_size, **settings)
    batches = [batch for step in steps for batch in step]

    assert len(steps) == whole_steps + (rest > 0 and remainder != "drop")
    assert [batch.step for batch in batches] == np.repeat(range(len(steps)), world_size).tolist()
    for batch in batches:
        assert batch.features.shape == (len(batch.ids), *clients[0].shape)
        assert clients[0].numbers_in(batch.features).tolist() == batch.ids.tolist()
        assert batch.labels.tolist() == [label_of(number, count) for number in batch.ids]
        assert not BAD[count].intersection(batch.ids)

    served = [number for _, number, _ in valid_rows(steps)]
    reported = [error.id for batch in batches for error in batch.errors]
    assert set(reported) <= BAD[count]
    assert len({*served, *reported}) == len(served + reported) == count - (rest if remainder == "drop" else 0)

    if remainder == "keep":
        assert_fillers_only_where_there_is_no_row(steps, count, batch_size)
    else:
        assert {len(batch.ids) for batch in batches} == {batch_size}


@given(counts, batch_sizes, world_sizes, st.sampled_from(["keep", "pad"]), seeds, st.booleans())
def test_rows_depend_on_seed_epoch_and_position_alone(clients, count, batch_size, world_size, remainder, seed, shuffle):
    settings = {"seed": seed, "shuffle": shuffle, "first_epoch": 3}
    expected = valid_rows(steps_of(clients[0], count, 1, batch_size=count, **settings))
    steps = steps_of(clients[1], count, world_size, batch_size=batch_size, remainder=remainder, **settings)
    assert valid_rows(steps) == expected


@given(counts, st.tuples(batch_sizes, batch_sizes), st.tuples(world_sizes, world_sizes), seeds, st.data())
def test_a_state_continues_at_the_next_sample_under_any_layout(clients, count, batch_size, world_size, seed, data):
    expected = valid_rows(steps_of(clients[0], count, 1, batch_size=count, seed=seed, epochs=2))
    ranks = streams(clients[0], count, world_size[0], batch_size=batch_size[0], seed=seed, epochs=2)
    before = [[next(stream) for stream in ranks] for _ in range(data.draw(st.integers(0, len(ranks[0]))))]

    (saved,) = {json.dumps(stream.state_dict()) for stream in ranks}
    assert len(saved) < 1000
    assert not before or before[-1][0].state == json.loads(saved)
    after = steps_of(clients[1], count, world_size[1], batch_size=batch_size[1], epochs=2, state=json.loads(saved))
    assert valid_rows(before) + valid_rows(after) == expected


@given(counts, st.integers(1, 6), st.integers(1, 3), remainders, st.data())
def test_a_resumed_stream_equals_an_unbroken_one_fillers_included(
    clients, count, batch_size, world_size, remainder, data
):
    assume(remainder != "drop" or batch_size * world_size <= count)
    settings = {"batch_size": batch_size, "remainder": remainder, "epochs": 2, "_masked": True}
    settings |= {"world_size": world_size, "rank": data.draw(st.integers(0, world_size - 1))}

    def contents(batches):
        return [(b.epoch, b.step, b.ids.tolist(), b.valid.tolist(), b.errors, b.features.tobytes()) for b in batches]

    unbroken = list(clients[0].stream(str(count), **settings))
    cut = data.draw(st.integers(0, len(unbroken) - 1))
    resumed = clients[1].stream(str(count), state=unbroken[cut].state, **settings)
    assert contents(resumed) == contents(unbroken[cut + 1 :])


@pytest.mark.parametrize("other", [{"seed": 1}, {"first_epoch": 1}])
def test_another_seed_or_epoch_gives_another_order_and_other_draws(clients, other):
    def epoch(**settings):
        return next(clients[0].stream("45", batch_size=45, **settings))

    assert (epoch().ids != epoch(**other).ids).mean() > 0.8
    first, second = epoch(shuffle=False), epoch(shuffle=False, **other)
    assert first.ids.tolist() == second.ids.tolist() == sorted(set(range(45)) - BAD[45])
    assert ((first.features != second.features).reshape(44, -1).any(axis=1).mean() > 0.8) == clients[0].draws
