"""Batches of like lengths from one and ten million samples, and buckets of aspect ratio beside a square crop."""

import statistics
import tempfile
import time
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import feedline
from benchmarks import photos
from benchmarks.processes import cap_memory, feedline_server

_ROWS_IN_FILE = 500_000
_BATCHES = 2000


def serving(scratch: Path, **pipeline: Any) -> AbstractContextManager[tuple[str, psutil.Process]]:
    (file := scratch / "pipelines.yaml").write_text(yaml.dump({"pipelines": {"train": pipeline}}))
    return feedline_server(file, "--cache-dir", str(scratch / "cache"), "--shared-cache", "0")


def write_rows(folder: Path, count: int) -> None:
    """The rows are short, since the order's cost goes by their number alone."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for start in range(0, count, _ROWS_IN_FILE):
        ends = np.cumsum([0, *rng.lognormal(2.5, 0.5, min(_ROWS_IN_FILE, count - start)).astype(int) + 1])
        tokens = pa.ListArray.from_arrays(pa.array(ends, pa.int32()), pa.array(np.ones(ends[-1], np.uint8)))
        pq.write_table(pa.table({"tokens": tokens}), folder / f"{start:09}.parquet")


def first_batch_seconds(client: feedline.Client, count: int, seed: int) -> float:
    """Resume in a window that the server has not sorted yet, under three ranks, in the middle of a group."""
    state = client.stream(batch_size=32, seed=seed).state_dict() | {"epoch": 7, "position": count - 1000}
    began = time.perf_counter()
    with client.stream(batch_size=32, epochs=8, rank=1, world_size=3, state=state) as stream:
        next(stream)
        return time.perf_counter() - began


def lengths(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_rows((scratch := Path(folder)) / "rows", count)
        served = partial(serving, scratch, source={"type": "parquet", "path": "rows"})
        with served():
            pass  # This start makes the table's index.
        by_length = {"group_by": "length"}
        for name, shuffle in (("plain", True), ("grouped, first start", by_length), ("grouped, restart", by_length)):
            began = time.perf_counter()
            with served(shuffle=shuffle) as (target, server), feedline.connect(target) as client:
                start, memory = time.perf_counter() - began, server.memory_info().rss
                resume = max(first_batch_seconds(client, count, seed) for seed in range(1, 6))
                began = time.perf_counter()
                sizes = [batch.lengths["tokens"] for batch in islice(client.stream(batch_size=32), _BATCHES)]
                rate = sum(map(len, sizes)) / (time.perf_counter() - began)
            padding = 1 - sum(map(np.sum, sizes)) / sum(len(each) * each.max() for each in sizes)
            figures = f"{start:.1f} s | {memory / 1e6:.0f} MB | {resume * 1000:.0f} ms | {rate:,.0f} | {padding:.1%}"
            print(f"| {count:,} | {name} | {figures} |", flush=True)


def images(folder: Path, size: int, seconds: float) -> None:
    steps = {
        "square crop": [{"resize": {"short_side": size}}, {"center_crop": size}],
        "buckets": [{"aspect_buckets": {"size": size, "group_size": 16}}],
    }
    rates: dict[str, list[float]] = {name: [] for name in steps}
    with tempfile.TemporaryDirectory() as scratch:
        for name in [*steps] * 3:
            source = {"type": "image_folder", "path": str(folder.absolute()), "classes": []}
            served = serving(Path(scratch), source=source, steps=steps[name])
            with served as (target, _), feedline.connect(target) as client:
                list(islice(stream := client.stream(batch_size=16, epochs=None), 8))
                began, count = time.perf_counter(), 0
                while time.perf_counter() - began < seconds:
                    count += len(next(stream).ids)
                rates[name].append(count / (time.perf_counter() - began))
    for name, each in rates.items():
        print(f"{name} at {size}: {statistics.median(each):,.0f} images a second, median of {len(each)}")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--samples", default=10_000_000, type=click.IntRange(20_000))
@click.option("--seconds", default=3.0, type=click.FloatRange(0.1), help="The length of each round of images.")
def main(data: Path | None, samples: int, seconds: float) -> None:
    cap_memory()
    print(
        "| Samples | Order | Start | Server's memory | First batch, worst of 5 resumes | Samples a second | Padding |"
    )
    print("|---|---|---|---|---|---|---|")
    for count in (samples // 10, samples):
        lengths(count)
    images(photos.photo_folder(data), 512, seconds)


if __name__ == "__main__":
    main()
