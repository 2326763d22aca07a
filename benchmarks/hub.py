"""Photos in Parquet and Arrow files, sorted by class, beside the same photos in a folder and beside `datasets`.

Every dataset is served by `feedline serve DIR`, with its default recipe and shuffle. `snappy` is how the Hub holds
most: row groups of 100 photos, each one compressed page. The other layouts are written by `datasets` itself.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline
from benchmarks import photos
from benchmarks.processes import cap_memory, family, feedline_server, peak_memory
from benchmarks.race import Loader, race_options, spread, take_turns
from benchmarks.recipe import BATCH_SIZE
from benchmarks.trainer import feedline_batches
from feedline_server.host.machine import usable_cores

_LAYOUTS = ("snappy", "to_parquet", "save_to_disk")
_PEERS = {"torchvision": "datasets, decoded by torchvision", "pillow": "datasets, decoded by Pillow"}
_GROUP, _GROUPS_IN_FILE = 100, 50
_NO_SHARING = "--shared-cache", "0"
_PEER = "benchmarks.peers.hub_datasets"


def _groups(paths: list[Path], count: int) -> Iterator[list[bytes]]:
    """Yields the photos of each class. A comment makes each file unlike its copies, so that no format shares them."""
    for first in range(0, count, _GROUP):
        files = {number: paths[number % len(paths)].read_bytes() for number in range(first, first + _GROUP)}
        yield [b"%b\xff\xfe\0\x0a%08d%b" % (file[:2], number, file[2:]) for number, file in files.items()]


def _write(paths: list[Path], count: int, folder: Path, parquet: Path) -> None:
    """Writes the photos as files and as Parquet, where each row group holds one class."""
    names = [f"{label:05}" for label in range(count // _GROUP)]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    columns = {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()}
    schema = pa.schema(columns, {"huggingface": json.dumps({"info": {"features": features}})})
    groups, files = enumerate(_groups(paths, count)), -(-len(names) // _GROUPS_IN_FILE)
    (parquet / "data").mkdir(parents=True)
    for number in range(files):
        with pq.ParquetWriter(parquet / f"data/train-{number:05}-of-{files:05}.parquet", schema) as writer:
            for label, group in islice(groups, _GROUPS_IN_FILE):
                images = [{"bytes": file, "path": f"{place}.jpg"} for place, file in enumerate(group)]
                writer.write_table(pa.table({"image": images, "label": [label] * _GROUP}, schema))
                (folder / "train" / names[label]).mkdir(parents=True)
                for place, file in enumerate(group):
                    (folder / "train" / names[label] / f"{place}.jpg").write_bytes(file)


def _multiplied(parquet: Path, times: int, folder: Path) -> Path:
    """Returns a dataset that has each file so many times, as hard links. The server reads and indexes every one."""
    (folder / "data").mkdir(parents=True)
    for number, file in enumerate(files := sorted(parquet.rglob("*.parquet")) * times):
        (folder / f"data/train-{number:05}-of-{len(files):05}.parquet").hardlink_to(file)
    return folder


def _flags(data: Path) -> tuple[str, ...]:
    return "--cache-dir", f"{data}-cache"


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _first_start(data: Path, samples: int) -> str:
    """Serves so many samples from an empty cache, and returns a row of the table."""
    began = time.perf_counter()
    with feedline_server(data, *_flags(data), *_NO_SHARING) as (target, server), feedline.connect(target) as client:
        ready, indexing = time.perf_counter() - began, peak_memory(server)
        with client.stream("train", batch_size=BATCH_SIZE) as stream:
            mixed = statistics.mean(len(np.unique(labels)) for _, labels in islice(stream, samples // BATCH_SIZE))
        serving, count = sum(map(peak_memory, family(server))), client.pipelines()["train"].num_samples or 0
    labels = np.arange(count) % (samples // _GROUP)
    rng = np.random.default_rng(0)
    ideal = statistics.mean(len(np.unique(rng.choice(labels, BATCH_SIZE, replace=False))) for _ in range(1000))
    memory = f"{indexing / 1e6:,.0f} MB | {serving / 1e6:,.0f} MB"
    return f"| {data.name} | {count:,} | {ready:.1f} s | {memory} | {mixed:.1f} ({ideal:.1f}) |"


def _warm(data: Path) -> str:
    command = [sys.executable, "-m", "feedline", "warm", str(data), "--no-verify", "--kernel", "native", *_flags(data)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    cache, size = _size(Path(_flags(data)[1])), _size(data)
    return f"{data.name}: the cache holds {cache / 1e6:,.1f} MB for {size / 1e6:,.0f} MB, which is {cache / size:.1%}."


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--count", type=click.IntRange(_GROUP), default=10_000, help="Photos. Those of DATA are repeated.")
@click.option("--layout", "layouts", type=click.Choice(_LAYOUTS), multiple=True, default=_LAYOUTS[:2])
@click.option("--decoder", "decoders", type=click.Choice([*_PEERS]), multiple=True, default=["torchvision"])
@click.option("--times", type=click.IntRange(1), default=10, help="How much larger the data for the memory test is.")
@click.option("--cold", is_flag=True, help="Serves without seek indexes, as in a first epoch.")
@partial(race_options, rounds=3, seconds=3)
@click.option("--peers", type=click.Path(file_okay=False, path_type=Path), default=".venv-peers")
def main(
    data: Path | None,
    count: int,
    layouts: tuple[str, ...],
    decoders: tuple[str, ...],
    times: int,
    cold: bool,
    rounds: int,
    seconds: float,
    peers: Path,
) -> None:
    cap_memory()
    count -= count % _GROUP
    if not (paths := photos.pick(photos.photo_folder(data), count)):
        raise click.UsageError(f"{data} holds no JPEGs")
    with tempfile.TemporaryDirectory() as scratch:
        folder, parquet, converted = (Path(scratch, name) for name in ("folder", "snappy", "datasets"))
        ours, python = [folder, *(Path(scratch, name) for name in layouts)], str(peers / "bin/python")
        _write(paths, count, folder, parquet)
        subprocess.run([python, "-m", _PEER, parquet, converted, *{*ours} - {folder, parquet}], check=True)
        print(f"{photos.describe(folder)}, in {count // _GROUP} classes.\n")

        print("| Data | Photos | First start | Peak memory by then | After serving | Classes in a batch (at random) |")
        print("|---" * 6 + "|")
        for each in (parquet, _multiplied(parquet, times, Path(scratch, f"snappy-times-{times}"))):
            print(_first_start(each, count), flush=True)
        print("\nAfter `feedline warm`, with the seek indexes:", *map(_warm, ours), sep="\n- ")

        flags = *_NO_SHARING, *["--no-jpeg-index"] * cold
        served = {each.name: partial(feedline_batches, each, BATCH_SIZE, *_flags(each), *flags) for each in ours}
        theirs = {
            _PEERS[name]: Loader(_PEER, "batches", (parquet, converted, usable_cores(), name == "pillow"), python)
            for name in decoders
        }
        standings = take_turns({name: Loader.of(call) for name, call in served.items()} | theirs, rounds, seconds)
    print(f"\nMedians of {rounds} runs of {seconds:g} s, with the least and the greatest.\n")
    leads = {name: (standings.leads(name, [folder.name]), standings.leads(name, theirs)) for name in layouts}
    cells = {name: "; ".join(spread(lead, unit="×") for lead in pair) for name, pair in leads.items()}
    standings.print("Against the folder; against `datasets`", cells)


if __name__ == "__main__":
    main()
