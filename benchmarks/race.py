"""Measures several loaders side by side: each run in fresh processes, the loaders taking turns."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias

import click

from benchmarks.processes import cap_memory, cpu_seconds, family, peak_memory

Batches: TypeAlias = Generator[int, None, None]
"""Yields the number of samples in each batch, once the batch is in NumPy arrays. Never ends."""

_WARM_UP_SECONDS = 3.0


@dataclass(frozen=True)
class Run:
    rate: float
    cpu_seconds_per_sample: float
    peak_memory: int


def race_options(command: Callable[..., None]) -> Any:
    command = click.option("--rounds", default=5, show_default=True, help="Runs of each loader.")(command)
    return click.option("--seconds", default=8.0, show_default=True, help="The timed part of a run.")(command)


def race(title: str, loaders: Mapping[str, Callable[[], Batches]], rounds: int, seconds: float) -> None:
    """Print a table that compares the first loader with each of the others."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    names = list(loaders)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), cap_memory) as process:
                runs[name].append(process.submit(_measure, loaders[name], seconds).result())
            print(f"round {number + 1}: {name}: {runs[name][-1].rate:,.0f}/s", file=sys.stderr)

    print(f"\n{title}. Medians of {rounds} runs of {seconds:g} s, with the least and the greatest.\n")
    print(f"| Loader | Samples/s | CPU µs a sample | Peak memory | {names[0]}'s lead |\n|---|---|---|---|---|")
    for name in names:
        rates = [run.rate for run in runs[name]]
        leads = [first.rate / run.rate for first, run in zip(runs[names[0]], runs[name], strict=True)]
        cpu = statistics.median(run.cpu_seconds_per_sample for run in runs[name]) * 1e6
        memory = max(run.peak_memory for run in runs[name]) / 1e6
        lead = "" if name == names[0] else f"{statistics.median(leads):.2f}× ({min(leads):.2f} to {max(leads):.2f})"
        spread = f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        print(f"| {name} | {spread} | {cpu:,.{0 if cpu >= 100 else 2}f} | {memory:,.0f} MB | {lead} |", flush=True)


def _measure(loader: Callable[[], Batches], seconds: float) -> Run:
    with closing(loader()) as batches:
        next(batches)
        _consume(batches, _WARM_UP_SECONDS)  # Lets autotuning settle, and empties whatever was read ahead.
        processes = family()
        cpu_before, began = cpu_seconds(processes), time.perf_counter()
        samples = _consume(batches, seconds)
        elapsed, cpu = time.perf_counter() - began, cpu_seconds(processes) - cpu_before
        return Run(samples / elapsed, cpu / samples, sum(map(peak_memory, processes)))


def _consume(batches: Batches, seconds: float) -> int:
    samples, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        samples += next(batches)
    return samples
