"""Feedline's trainers. Run as a module, this one reads from a target at a time given on its input: an epoch,
or else for so many seconds with a seed.
"""

import sys
import time
from pathlib import Path

import feedline
from benchmarks.processes import feedline_server
from benchmarks.recipe import BATCH_SIZE
from benchmarks.timing import Batches


def feedline_batches(path: Path, batch_size: int, *flags: str) -> Batches:
    """A new server has nothing in its shared cache, and each epoch has new crops."""
    with feedline_server(path, *flags) as (target, _), feedline.connect(target) as client:
        for batch in client.stream("train", batch_size=batch_size, epochs=None):
            yield len(batch.ids)


def _read_an_epoch(target: str) -> None:
    with feedline.connect(target) as client:
        print("ready", flush=True)
        time.sleep(max(float(input()) - time.time(), 0))
        began = time.time()
        ids = [number for batch in client.stream("train", batch_size=BATCH_SIZE) for number in batch.ids.tolist()]
        print("read", began, time.time(), len(ids), len(set(ids)), flush=True)


def _read_for(target: str, seconds: float, seed: int) -> None:
    with feedline.connect(target) as client:
        print("ready", flush=True)
        start, samples = float(input()), 0
        for batch in client.stream("train", batch_size=BATCH_SIZE, seed=seed, epochs=None):
            if (elapsed := time.time() - start) > seconds:
                break
            samples += len(batch.ids) * (elapsed > 0)
        print("read", samples, flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        _read_for(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
    else:
        _read_an_epoch(sys.argv[1])
