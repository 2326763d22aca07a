"""Tables and records: Feedline, once indexed, beside tf.data in the trainer's process on the same files."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import yaml
from PIL import Image

import feedline
from benchmarks import photos
from benchmarks.crops import train_windows
from benchmarks.peers import tf_data
from benchmarks.processes import cap_memory, feedline_server, peak_memory
from benchmarks.race import Batches, race, race_options
from benchmarks.trainer import feedline_batches
from feedline_server.host.tensorflow import import_tensorflow

COLUMNS = [f"x{number}" for number in range(19)]  # And the label.
BATCH_SIZE = 1024
_SHUFFLE_BUFFER = 10_000  # The peers shuffle only within this. Feedline shuffles all rows.
_SHARDS = 8


def write_csv(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        print(*COLUMNS, "label", sep=",", file=file)
        for start in range(0, rows, 100_000):
            count = min(100_000, rows - start)
            np.savetxt(
                file, np.c_[rng.normal(size=(count, 19)), rng.integers(0, 10, count)], ["%.5f"] * 19 + ["%d"], ","
            )
    return path


def write_records(folder: Path, rows: list[dict[str, Any]]) -> Path:
    tf = import_tensorflow()
    folder.mkdir()
    for shard in range(_SHARDS):
        with tf.io.TFRecordWriter(str(folder / f"part-{shard}.tfrecord")) as writer:
            for row in rows[shard::_SHARDS]:
                example = tf.train.Example()
                for name, value in row.items():
                    kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(value)]
                    getattr(example.features.feature[name], kind).value.append(value)
                writer.write(example.SerializeToString())
    return folder


def csv_peer(path: Path, shuffle: bool) -> Batches:
    tf = import_tensorflow()

    def parse(lines: Any) -> Any:
        *features, label = tf.io.decode_csv(lines, [0.0] * 19 + [tf.constant(0, tf.int64)])
        return tf.stack(features, axis=1), label

    lines = tf.data.TextLineDataset(str(path), buffer_size=8 << 20).skip(1).repeat()
    lines = lines.shuffle(_SHUFFLE_BUFFER) if shuffle else lines
    yield from tf_data.consume(lines.batch(BATCH_SIZE).map(parse, num_parallel_calls=tf.data.AUTOTUNE))


def scalars_peer(folder: Path, shuffle: bool) -> Batches:
    tf = import_tensorflow()
    schema = dict.fromkeys(COLUMNS, tf.io.FixedLenFeature((), tf.float32)) | {
        "label": tf.io.FixedLenFeature((), tf.int64)
    }

    def parse(records: Any) -> Any:
        features = tf.io.parse_example(records, schema)
        return features, features.pop("label")

    batches = (_records(folder).shuffle(_SHUFFLE_BUFFER) if shuffle else _records(folder)).batch(BATCH_SIZE)
    yield from tf_data.consume(batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE))


def jpegs_peer(folder: Path, sizes: Any) -> Batches:
    """Each record finds its next crop by its number, so the peer reads no header and draws nothing."""
    tf = import_tensorflow()
    schema = {"jpeg": tf.io.FixedLenFeature((), tf.string), "label": tf.io.FixedLenFeature((), tf.int64)}
    windows = tf.constant(train_windows(np.tile(sizes, (100, 1))).reshape(100, -1, 4))

    def load(step: Any, record: Any) -> Any:
        features = tf.io.parse_single_example(record, schema)
        window = windows[step // len(sizes) % 100, features["label"]]
        return tf_data.train_recipe(features["jpeg"], window), features["label"]

    records = _records(folder).shuffle(256).enumerate()
    yield from tf_data.consume(records.map(load, num_parallel_calls=tf.data.AUTOTUNE).batch(64))


def _records(folder: Path) -> Any:
    return import_tensorflow().data.TFRecordDataset(sorted(map(str, folder.iterdir())), buffer_size=8 << 20).repeat()


def _served(path: Path, batch_size: int, kind: str, *flags: str, **options: Any) -> "partial[Batches]":
    file = path.with_suffix(".yaml")
    file.write_text(yaml.dump({"pipelines": {"train": {"source": {"type": kind, "path": path.name}, **options}}}))
    return partial(feedline_batches, file, batch_size, "--cache-dir", str(path.with_suffix(".cache")), *flags)


def indexing(scratch: Path, sizes: list[int]) -> None:
    """The time to index is that of the first start, less that of a start with the index in place."""
    print("\n| CSV rows | Seconds to index | Index | Server's peak memory |\n|---|---|---|---|")
    for rows in sizes:
        path, cache = write_csv(scratch / "indexed.csv", rows), scratch / f"cache-{rows}"
        starts = []
        for _ in ("first", "again"):
            began = time.perf_counter()
            with feedline_server(path, "--cache-dir", str(cache)) as (target, server):
                seconds = time.perf_counter() - began
                with feedline.connect(target) as client:
                    sum(1 for _ in client.stream(batch_size=BATCH_SIZE))
                starts.append((seconds, peak_memory(server)))
        (first, memory), (again, _) = starts
        index = sum(file.stat().st_size for file in cache.rglob("*"))
        print(f"| {rows:,} | {first - again:.1f} | {index / 1e6:,.0f} MB | {memory / 1e6:,.0f} MB |", flush=True)


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", type=click.Choice(["csv", "scalars", "jpegs", "indexing"]), multiple=True)
@race_options
def main(data: Path | None, only: tuple[str, ...], rounds: int, seconds: float) -> None:
    def against(title: str, ours: Any, peer: Any) -> None:
        peers = {"tf.data, with a shuffle buffer": partial(peer, True), "tf.data, not shuffled": partial(peer, False)}
        race(title, {"Feedline": ours, **peers}, rounds, seconds)

    cap_memory()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if "csv" in only or not only:
            path = write_csv(scratch / "rows.csv", 1_000_000)
            ours = _served(path, BATCH_SIZE, "csv", features={"stack": "x*"})
            against("A CSV of 1,000,000 rows of 20 numbers, batch 1,024", ours, partial(csv_peer, path))
        if "scalars" in only or not only:
            values = np.random.default_rng(0).normal(size=(200_000, 19)).tolist()
            path = write_records(scratch / "scalars", [dict(zip(COLUMNS, row, strict=True), label=1) for row in values])
            ours = _served(path, BATCH_SIZE, "tfrecord")
            against("200,000 tf.Example records of 20 scalars, batch 1,024", ours, partial(scalars_peer, path))
        if "jpegs" in only or not only:
            files = photos.jpegs(folder := photos.photo_folder(data))
            path = write_records(scratch / "jpegs", [{"jpeg": f.read_bytes(), "label": n} for n, f in enumerate(files)])
            steps = [{"decode_image": "jpeg"}, {"random_resized_crop": 224}, "random_flip"]
            peer = partial(jpegs_peer, path, np.array([Image.open(file).size[::-1] for file in files]))
            ours = _served(path, 64, "tfrecord", "--no-jpeg-index", steps=steps, features="jpeg")
            loaders = {"Feedline": ours, "tf.data, with a shuffle buffer": peer}
            race(f"{photos.describe(folder)} in TFRecords, batch 64", loaders, rounds, seconds)
        if "indexing" in only or not only:
            indexing(scratch, [500_000, 5_000_000])


if __name__ == "__main__":
    main()
