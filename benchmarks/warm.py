"""A CPU-bound Python generator: `feedline warm` beside tf.data's interleave, from_generator and file cache."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
import psutil

import feedline_server as fs
from benchmarks.processes import cap_memory
from feedline_server.host.machine import usable_cores
from feedline_server.host.tensorflow import import_tensorflow

SAMPLES_PER_INPUT = 200
_INPUTS = int(os.environ.get("BENCHMARK_INPUTS", "1"))
_PEER = "from benchmarks.warm import fill_tf_data_cache; import sys; fill_tf_data_cache(sys.argv[1])"


def frames_of(number: int, label: int) -> Iterator[Any]:
    """About 3 ms of pure Python for each sample of 14 KB."""
    state = int(number)
    for _ in range(SAMPLES_PER_INPUT):
        for _ in range(40_000):
            state = (state * 75 + 74) % 65_537
        yield (np.full(512, state, np.float32), np.full((64, 64, 3), state % 256, np.uint8)), [label]


inputs = [(number, number % 10) for number in range(_INPUTS)]
pipelines = {"train": fs.Pipeline(fs.Generated(inputs, frames_of))}


def fill_tf_data_cache(folder: str) -> None:
    """Prints the seconds that it took, without TensorFlow's import."""
    tf = import_tensorflow()
    began = time.perf_counter()
    specs = (tf.TensorSpec([512], tf.float32), tf.TensorSpec([64, 64, 3], tf.uint8)), tf.TensorSpec([1], tf.int64)
    dataset = tf.data.Dataset.from_tensor_slices(np.array(inputs)).interleave(
        lambda given: tf.data.Dataset.from_generator(frames_of, args=(given[0], given[1]), output_signature=specs),
        cycle_length=usable_cores(),
        num_parallel_calls=tf.data.AUTOTUNE,
        deterministic=False,
    )
    count = dataset.cache(f"{folder}/cache").prefetch(tf.data.AUTOTUNE).reduce(0, lambda count, _: count + 1)
    print(json.dumps({"samples": int(count), "seconds": time.perf_counter() - began}))


@dataclass(frozen=True)
class Run:
    rate: float
    peak_memory: int


def _run(command: list[str], count: int) -> tuple[Any, float, int]:
    """Its JSON, its seconds, and the most that it and its children had resident together."""
    environment = os.environ | {"BENCHMARK_INPUTS": str(count), "PYTHONPATH": os.getcwd()}
    with tempfile.TemporaryDirectory() as folder:
        began, peak = time.perf_counter(), 0
        options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "env": environment}
        with psutil.Popen([*command, folder], **options) as process:
            while True:
                try:
                    peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
                    output = process.communicate(timeout=0.25)[0]
                    break
                except (subprocess.TimeoutExpired, psutil.NoSuchProcess):
                    continue
        return json.loads(output), time.perf_counter() - began, peak


def feedline_run(count: int) -> Run:
    """The whole command, with its start and that of its workers."""
    report, seconds, peak = _run([sys.executable, "-m", "feedline", "warm", __file__, "--json", "--cache-dir"], count)
    assert report["pipelines"]["train"]["num_samples"] == count * SAMPLES_PER_INPUT
    return Run(count * SAMPLES_PER_INPUT / seconds, peak)


def tf_data_run(count: int) -> Run:
    report, _, peak = _run([sys.executable, "-c", _PEER], count)
    assert report["samples"] == count * SAMPLES_PER_INPUT
    return Run(report["samples"] / report["seconds"], peak)


@click.command(help=__doc__)
@click.option("--rounds", default=3, show_default=True, help="Runs of each.")
@click.option("--inputs", "count", default=60, show_default=True)
def main(rounds: int, count: int) -> None:
    cap_memory()
    ours, theirs = zip(*((feedline_run(count), tf_data_run(count)) for _ in range(rounds)), strict=True)
    print(f"{count} inputs of {SAMPLES_PER_INPUT} samples, {usable_cores()} cores. Medians of {rounds} runs.\n")
    print("| Loader | Samples/s | Peak memory |\n|---|---|---|")
    for name, runs in (("feedline warm", ours), ("tf.data", theirs)):
        rates = [run.rate for run in runs]
        spread = f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        print(f"| {name} | {spread} | {max(run.peak_memory for run in runs) / 1e6:,.0f} MB |")
    leads = [one.rate / other.rate for one, other in zip(ours, theirs, strict=True)]
    print(f"\nFeedline's lead: {statistics.median(leads):.2f}× ({min(leads):.2f} to {max(leads):.2f})", flush=True)
    large = feedline_run(10 * count)
    print(f"Feedline with {10 * count} inputs: {large.rate:,.0f} samples/s, {large.peak_memory / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
