"""Photos from S3, with a delay added to each request, beside the same photos from local files.

The S3 server and the delaying proxy run on this machine, which a real bucket does not. So there are two layouts: all
on the same two cores; and Feedline with its trainer on one core, with the storage on the other.
"""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import psutil
import yaml

from benchmarks import photos
from benchmarks.cores import separate_cores
from benchmarks.processes import cap_memory, cpu_seconds, started
from benchmarks.race import Loader, race_options, spread
from benchmarks.recipe import BATCH_SIZE, SIDE
from benchmarks.seaweed import BUCKET, Seaweed, point_environment_at, seaweed
from benchmarks.timing import Run
from benchmarks.trainer import feedline_batches

_SHARDS = 4  # Each has every photo, so that an epoch has several windows.
_BLOCKS = {"block": 32, "window": 16}
_LOCAL_FILES, _LOCAL_SHARDS = "Local files", "Local shards, block shuffle"


@dataclass(frozen=True)
class Case:
    loader: Loader
    against: str | None
    """The local case that it is compared with."""


@dataclass(frozen=True)
class Result:
    run: Run
    shares: list[float]
    """Of the two cores, for the S3 server and for the proxy."""


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), help="A folder of photos.  [default: drawn ones]")
@click.option("--delay", type=click.FloatRange(0), default=30.0, show_default=True, help="In milliseconds.")
@click.option("--layout", "layouts", type=click.Choice(["together", "apart"]), multiple=True, help="[default: both]")
@partial(race_options, rounds=3, seconds=5)
def main(data: Path | None, delay: float, layouts: tuple[str, ...], rounds: int, seconds: float) -> None:
    cap_memory()
    if not shutil.which("weed") or len(cores := separate_cores()[:2]) < 2:
        raise click.ClickException("this needs Linux, two cores, and SeaweedFS's `weed` on PATH")
    folder = photos.photo_folder(data).absolute()
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as name, seaweed(scratch := Path(name)) as s3:
        command = [sys.executable, "-m", "benchmarks.relay", str(s3.port), str(delay / 1000)]
        with started(command, r"Delaying on (\d+)") as (port, proxy):
            point_environment_at(int(port))
            cases, storage = _cases(folder, scratch, s3), [psutil.Process(s3.pid), proxy]
            print(f"{photos.describe(folder)}, {delay:g} ms added to each request.", end=" ")
            print(f"Medians of {rounds} runs of {seconds:g} s, with the range.")
            for layout in layouts or ("together", "apart"):
                ours, theirs = (cores, cores) if layout == "together" else (cores[:1], cores[1:])
                for thread in (thread for process in storage for thread in process.threads()):
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, theirs)
                results: dict[str, list[Result]] = {name: [] for name in cases}
                for number in range(rounds):
                    for name, case in cases.items():
                        results[name].append(result := _run(replace(case.loader, pinned_to=ours), seconds, storage))
                        print(f"{layout}, round {number + 1}: {name}: {result.run.rate:,.0f}/s", file=sys.stderr)
                _print(layout, cases, results)


def _cases(folder: Path, scratch: Path, s3: Seaweed) -> dict[str, Case]:
    files = photos.linked(photos.jpegs(folder), scratch / "files")
    shards = _write_shards(files, scratch / "shards")
    s3.upload({str(path.relative_to(scratch)): path for path in (*photos.jpegs(files), *shards.iterdir())})

    def case(source: str, path: object, against: str | None, cache_mib: int = 0, **options: Any) -> Case:
        steps = [{"random_resized_crop": {"size": SIDE}}, "random_flip"]
        pipeline = {"source": {"type": source, "path": str(path)}, "steps": steps, "features": "image", **options}
        file = Path(tempfile.mkdtemp(dir=scratch)) / "pipelines.yaml"
        file.write_text(yaml.dump({"pipelines": {"train": pipeline}}))
        flags = "--cache-dir", str(file.with_name("cache")), "--no-jpeg-index", "--object-cache", str(cache_mib)
        if cache_mib:
            subprocess.run([sys.executable, "-m", "feedline", "check", file, *flags], check=True, capture_output=True)
        return Case(Loader.of(partial(feedline_batches, file, BATCH_SIZE, *flags)), against)

    room = 2 * sum(path.stat().st_size for path in photos.jpegs(files)) // 2**20 + 16
    bucket = f"s3://{BUCKET}"
    return {
        _LOCAL_FILES: case("image_folder", files, None),
        "S3 files, no disk cache": case("image_folder", f"{bucket}/files", _LOCAL_FILES),
        "S3 files, warm disk cache": case("image_folder", f"{bucket}/files", _LOCAL_FILES, room),
        _LOCAL_SHARDS: case("webdataset", shards, None, shuffle=_BLOCKS),
        "S3 shards, full shuffle, no disk cache": case("webdataset", f"{bucket}/shards", _LOCAL_SHARDS),
        "S3 shards, block shuffle, no disk cache": case(
            "webdataset", f"{bucket}/shards", _LOCAL_SHARDS, shuffle=_BLOCKS
        ),
    }


def _write_shards(files: Path, folder: Path) -> Path:
    folder.mkdir()
    for shard in range(_SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for path in photos.jpegs(files):
                for suffix, content in {"jpg": path.read_bytes(), "cls": path.parent.name.encode()}.items():
                    (member := tarfile.TarInfo(f"{shard}-{path.stem}.{suffix}")).size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    return folder


def _run(loader: Loader, seconds: float, storage: list[psutil.Process]) -> Result:
    """The timed part is the end of a run, so the storage's use is sampled throughout and taken from there."""
    samples: list[tuple[float, list[float]]] = []
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(0.1):
            samples.append((time.monotonic(), [cpu_seconds([process]) for process in storage]))

    (sampler := threading.Thread(target=sample)).start()
    try:
        run = loader.run(seconds)
    finally:
        ended.set()
        sampler.join()
    end = time.monotonic() - 1  # The processes take a moment to end.
    (began, before), *_, (stopped, after) = (sample for sample in samples if end - max(seconds, 1) < sample[0] < end)
    return Result(run, [(last - first) / (stopped - began) / 2 for first, last in zip(before, after, strict=True)])


def _print(layout: str, cases: dict[str, Case], results: dict[str, list[Result]]) -> None:
    where = "All on two cores" if layout == "together" else "Feedline and the trainer on one core, storage on the other"
    print(f"\n{where}.\n")
    print("| Case | Photos/s | Against local | Feedline's and the trainer's CPU a photo | S3 server | Proxy |")
    print("|---" * 6 + "|")
    for name, case in cases.items():
        rates = [result.run.rate for result in results[name]]
        local = results[case.against] if case.against else []
        ratios = [rate / result.run.rate for rate, result in zip(rates, local, strict=False)]
        cpu = statistics.median(result.run.cpu_seconds_per_sample for result in results[name]) * 1000
        shares = [statistics.median(result.shares[part] for result in results[name]) for part in (0, 1)]
        cells = name, spread(rates, ",.0f"), spread(ratios, unit="×"), f"{cpu:.2f} ms", *(f"{s:.0%}" for s in shares)
        print(f"| {' | '.join(cells)} |")
    print("\nThe last two columns are shares of the two cores.", flush=True)


if __name__ == "__main__":
    main()
