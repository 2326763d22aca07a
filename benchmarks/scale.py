"""What must not grow: the time to resume, the cost of each file in a large folder, and the server's memory."""

import io
import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
from PIL import Image

import feedline
from benchmarks import photos
from benchmarks.processes import cap_memory, feedline_server, peak_memory, started

_FREEZING_TRAINER = """
import sys, feedline
for batch in feedline.connect(sys.argv[1]).stream("train", batch_size=256, epochs=None):
    print("reading", flush=True)
"""


def resuming(client: feedline.Client) -> None:
    seeds = itertools.count(1)  # A fresh one for each stream, so that none finds its samples in the shared cache.

    def first_batch(state: dict[str, Any] | None) -> float:
        seed = next(seeds)
        state = state and state | {"seed": str(seed)}
        time.sleep(0.3)  # Lets the server finish what the last stream asked for.
        began = time.perf_counter()
        with client.stream("train", batch_size=64, epochs=90, seed=seed, state=state) as stream:
            next(stream)
            return time.perf_counter() - began

    late = client.stream("train", batch_size=64, first_epoch=89)
    for _ in range(len(late) - 3):
        next(late)
    state = late.state_dict()
    late.close()
    fresh, resumed = zip(*((first_batch(None), first_batch(state)) for _ in range(15)), strict=True)
    print(
        f"First batch, median of 15: {statistics.median(fresh) * 1000:.0f} ms from the start, "
        f"{statistics.median(resumed) * 1000:.0f} ms from sample {state['position']:,} of epoch {state['epoch']}"
    )


def memory(folder: Path, cache: str) -> None:
    with feedline_server(folder, "--cache-dir", cache) as (target, server), feedline.connect(target) as client:

        def twenty_epochs(case: str) -> None:
            resident = []
            for epoch in client.stream("train", batch_size=64, epochs=20).by_epoch():
                resident.append(max(server.memory_info().rss for _ in epoch) / 1e6)
            shown = ", ".join(f"{resident[epoch - 1]:.0f}" for epoch in (1, 5, 10, 15, 20))
            print(f"Server's MB in epochs 1, 5, 10, 15, 20, {case}: {shown}; peak {peak_memory(server) / 1e6:.0f}")

        twenty_epochs("one trainer")
        paused = client.stream("train", batch_size=256, epochs=None)
        next(paused)
        with started([sys.executable, "-c", _FREEZING_TRAINER, target], "(reading)") as (_, frozen):
            frozen.send_signal(signal.SIGSTOP)
            twenty_epochs("beside a paused and a frozen trainer")
        paused.close()
        resuming(client)


def large_folder(files: int) -> None:
    jpeg = io.BytesIO()
    Image.new("RGB", (8, 8)).save(jpeg, "JPEG")
    figures = []
    for count in (1000, files):
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
            for number in range(count):  # Named and spread as in ImageNet. Hard links keep it small on disk.
                folder = f"{scratch}/n{number // 1000:08}"
                if number % 1000 == 0:
                    os.mkdir(folder)
                    Path(original := f"{folder}/n{number // 1000:08}_{number}.JPEG").write_bytes(jpeg.getvalue())
                else:
                    os.link(original, f"{folder}/n{number // 1000:08}_{number}.JPEG")
            began = time.perf_counter()
            with feedline_server(scratch, "--cache-dir", cache) as (_, server):
                figures.append((time.perf_counter() - began, peak_memory(server)))
    (small_seconds, small_memory), (seconds, large_memory) = figures
    print(
        f"{files:,} files: ready in {seconds:.1f} s (1,000 files: {small_seconds:.1f} s), "
        f"{(large_memory - small_memory) / (files - 1000):.0f} bytes of peak memory a file"
    )


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--files", default=1_000_000, type=click.IntRange(2000), show_default=True)
def main(data: Path | None, files: int) -> None:
    cap_memory()
    with tempfile.TemporaryDirectory() as cache:
        memory(photos.photo_folder(data), cache)
    large_folder(files)


if __name__ == "__main__":
    main()
