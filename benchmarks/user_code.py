"""What users' Python costs: a slow NumpyMap on one core and on two, and trivial ones on table rows and on pixels.

With --baseline, another installation serves the same pipelines, in turns with this one. It needs Linux and two cores.
"""

import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click

import feedline
from benchmarks.processes import SERVING, cpu_seconds, family, serve_command, started

_WARM_SECONDS = 3.0  # Workers start in this time.
_FILE = """
import numpy as np
import feedline_server as fs

def slow(record):
    total = 0
    for number in range({loops}):
        total += number * number
    return record

def on_rows(record):
    return {{**record, "a": record["a"] * 2}}

def on_pixels(record):
    return {{**record, "image": 255 - record["image"]}}

table = fs.Csv("rows.csv")
pictures = fs.Rows([{{"image": np.full((224, 224, 3), number, np.uint8), "label": 0}} for number in range(256)])
pipelines = {{"train": fs.Pipeline({source}, [fs.NumpyMap({function})])}}
"""
# Each case has a source, a function, a batch size and a number of cores.
_CASES = {
    "5 ms of Python, one core": ("table", "slow", 64, 1),
    "5 ms of Python, two cores": ("table", "slow", 64, 2),
    "Trivial, table rows, one core": ("table", "on_rows", 256, 1),
    "Trivial, table rows, two cores": ("table", "on_rows", 256, 2),
    "Trivial, 224 × 224 pixels, two cores": ("pictures", "on_pixels", 64, 2),
}


def _loops_in(seconds: float) -> int:
    """How many rounds of the slow function's loop take this long."""

    def timed(loops: int) -> float:
        began, total = time.thread_time(), 0
        for number in range(loops):
            total += number * number
        return time.thread_time() - began

    return round(100_000 * seconds / min(timed(100_000) for _ in range(20)))


def _measure(python: str, file: Path, batch_size: int, cores: int, seconds: float) -> tuple[float, float]:
    """The samples a second, and the CPU microseconds that the server and its workers spend on each."""
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    serving = serve_command(file, "--cache-dir", str(file.parent / "cache"), "--shared-cache", "0")[1:]
    with (
        started(["taskset", "--cpu-list", cpus, python, *serving], SERVING) as (target, server),
        feedline.connect(target) as client,
        client.stream(batch_size=batch_size, epochs=None) as stream,
    ):

        def read(duration: float) -> tuple[int, float]:
            began, samples = time.perf_counter(), 0
            while (passed := time.perf_counter() - began) < duration:
                samples += len(next(stream).ids)
            return samples, passed

        read(_WARM_SECONDS)
        cpu_before = cpu_seconds(family(server))
        samples, passed = read(seconds)
        return samples / passed, 1e6 * (cpu_seconds(family(server)) - cpu_before) / samples


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--baseline", metavar="PYTHON", help="The interpreter of an installation to compare with.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="The table has the medians of so many runs.")
@click.option("--seconds", type=click.FloatRange(0.1), default=8.0, help="The length of each run.")
@click.option("--only", default="", help="Run only the cases whose name has this text.")
def main(baseline: str | None, rounds: int, seconds: float, only: str) -> None:
    pythons = {"This": sys.executable} | ({"Baseline": baseline} if baseline else {})
    cases, loops = {name: case for name, case in _CASES.items() if only in name}, _loops_in(0.005)
    runs: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        rows = (f"{number / 7},{number},{number % 97 / 3},{number % 10}\n" for number in range(100_000))
        Path(scratch, "rows.csv").write_text("".join(["a,b,c,label\n", *rows]))
        file = Path(scratch, "pipelines.py")
        for name, (source, function, batch_size, cores) in [*cases.items()] * rounds:
            file.write_text(_FILE.format(loops=loops, source=source, function=function))
            for who, python in pythons.items():
                runs[name, who].append(_measure(python, file, batch_size, cores, seconds))

    medians = {key: [statistics.median(each) for each in zip(*found, strict=True)] for key, found in runs.items()}
    print("| `NumpyMap` | Installation | Samples/s | Server's CPU µs a sample |\n|---|---|---|---|")
    for (name, who), (rate, cpu) in medians.items():
        print(f"| {name} | {who} | {rate:,.0f} | {cpu:,.1f} |")
    one, two, *_ = _CASES
    if one in cases and two in cases:
        gain = medians[two, "This"][0] / medians[one, "This"][0]
        print(f"\nTwo cores run the slow function {gain:.2f} times as fast as one. The aim is 1.7.")


if __name__ == "__main__":
    main()
