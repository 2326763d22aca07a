"""One timed run of one loader, in the trainer's process. It imports little: the peers' environment runs it too."""

import importlib
import json
import pickle
import sys
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeAlias

from benchmarks.processes import cap_memory, cpu_seconds, family, peak_memory

Batches: TypeAlias = Generator[int, None, None]
"""Yields the number of samples in each batch, once the batch is in the trainer's memory. Outlasts any run."""

_WARM_UP_SECONDS = 3.0


@dataclass(frozen=True)
class Run:
    rate: float
    cpu_seconds_per_sample: float
    trainer_cpu_seconds_per_sample: float
    peak_memory: int


def measure(batches: Batches, seconds: float, cores: int) -> Run:
    next(batches)
    _consume(batches, min(seconds, _WARM_UP_SECONDS), cores)  # Lets autotuning settle, and empties any read-ahead.
    processes = family()
    cpu_before, own_before, began = cpu_seconds(processes), time.process_time(), time.perf_counter()
    samples = _consume(batches, seconds, cores)
    elapsed, own = time.perf_counter() - began, time.process_time() - own_before
    cpu = cpu_seconds(processes) - cpu_before
    return Run(samples / elapsed, cpu / samples, own / samples, sum(map(peak_memory, processes)))


def _consume(batches: Batches, seconds: float, cores: int) -> int:
    """Workers that each make whole batches deliver in bursts, so this never stops within a burst."""
    samples, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        samples += sum(next(batches) for _ in range(cores))
    return samples


def _main(folder: Path) -> None:
    cap_memory()
    module, function, arguments, seconds, cores = pickle.loads((folder / "request").read_bytes())
    with closing(getattr(importlib.import_module(module), function)(*arguments)) as batches:
        (folder / "run").write_text(json.dumps(asdict(measure(batches, seconds, cores))))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
