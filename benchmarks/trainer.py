"""Feedline's trainers. Run as a module, this one reads from a target at a time given on its input: an epoch over
a transport, or else for so many seconds with a seed.
"""

import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import yaml

import feedline
from benchmarks.photos import jpegs
from benchmarks.processes import feedline_server
from benchmarks.recipe import BATCH_SIZE
from benchmarks.timing import Batches

_SETTLED_BATCHES = 16
TRANSPORTS = {"shared_memory": "shared memory", "grpc": "gRPC"}


def batches_over(transport: str, path: Path, *flags: str) -> Batches:
    """Fails unless the batches really come over that transport."""
    ask_for(transport)
    with feedline_server(path, *flags) as (target, _), feedline.connect(target) as client:
        stream = client.stream("train", batch_size=BATCH_SIZE, epochs=None)
        for number, batch in enumerate(stream):
            if number == _SETTLED_BATCHES:
                _check(stream, transport)
            yield len(batch.ids)


def batches_of_unwarmed(transport: str, path: Path) -> Batches:
    """From the second epoch of a server that starts with an empty cache, and is busy from then on."""
    with tempfile.TemporaryDirectory() as cache, closing(batches_over(transport, path, "--cache-dir", cache)) as sizes:
        left = len(jpegs(Path(yaml.safe_load(path.read_text())["pipelines"]["train"]["source"]["path"])))
        while left > 0:
            left -= next(sizes)
        yield from sizes


def ask_for(transport: str) -> None:
    os.environ["FEEDLINE_TRANSPORT"] = "grpc" if transport == "grpc" else "auto"


def _check(stream: feedline.Stream, transport: str) -> None:
    if (used := stream.stats().transport) != transport:
        raise SystemExit(f"The batches came over {used}, and not over {transport}.")


def feedline_batches(path: Path, batch_size: int, *flags: str) -> Batches:
    """A new server has nothing in its shared cache, and each epoch has new crops."""
    with feedline_server(path, *flags) as (target, _), feedline.connect(target) as client:
        for batch in client.stream("train", batch_size=batch_size, epochs=None):
            yield len(batch.ids)


def _read_an_epoch(target: str, transport: str) -> None:
    ask_for(transport)
    with feedline.connect(target) as client:
        print("ready", flush=True)
        time.sleep(max(float(input()) - time.time(), 0))
        began = time.time()
        stream = client.stream("train", batch_size=BATCH_SIZE)
        ids = [number for batch in stream for number in batch.ids.tolist()]
        _check(stream, transport)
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
    if sys.argv[3:]:
        _read_for(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
    else:
        _read_an_epoch(sys.argv[1], sys.argv[2])
