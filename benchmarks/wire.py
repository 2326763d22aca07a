"""What the transport costs: CPU time an image in the trainer's process and in the server's, over loopback.

Feedline serves ready-made pixels from a .npy file, over gRPC and in shared memory. The ceiling for gRPC is one bare
stream of raw 1 MiB messages, which are made once and thrown away on arrival. Shared memory is mapped page by page when
the trainer first reads it, so one case reads a byte of every page.
"""

import mmap
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import click
import grpc
import numpy as np
import psutil

import feedline
from benchmarks.processes import cpu_seconds, feedline_server, started
from feedline._protocol.batch import flatten

BATCH_SIZE = 64
_SHAPE = (224, 224, 3)
_IMAGE_BYTES = 224 * 224 * 3
_WARM_UP = 2_000
_BARE_SERVER = [sys.executable, "-c", "from benchmarks.wire import serve_bare; serve_bare()"]


def serve_bare() -> None:
    handler: Any = grpc.unary_stream_rpc_method_handler(lambda request, call: repeat(np.random.bytes(1 << 20)))
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Bare", {"Read": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"Serving on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


def bare_images(target: str) -> Iterator[float]:
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        read: Any = channel.unary_stream("/Bare/Read")
        for message in read(b""):
            yield len(message) / _IMAGE_BYTES


def feedline_images(transport: str, target: str, *, reads: bool = False) -> Iterator[float]:
    os.environ["FEEDLINE_TRANSPORT"] = "grpc" if transport == "grpc" else "auto"
    with feedline.connect(target) as client:
        for number, batch in enumerate(stream := client.stream(batch_size=BATCH_SIZE, epochs=None)):
            if number == _WARM_UP // BATCH_SIZE and (used := stream.stats().transport) != transport:
                raise click.ClickException(f"the batches came by {used}, and not by {transport}")
            for array in flatten(batch.features) if reads else ():
                array.reshape(-1)[:: mmap.PAGESIZE].sum()
            yield len(batch.ids)


def measure(read: Callable[[str], Iterator[float]], target: str, pid: int, images: int, rate: float) -> list[float]:
    """For each image: the trainer's milliseconds of CPU, the server's, and the trainer's page faults."""
    server = [psutil.Process(pid), *psutil.Process(pid).children()]
    counts, totals = read(target), []
    for wanted in (_WARM_UP, images):
        taken, began = 0.0, time.monotonic()
        while taken < wanted:
            taken += next(counts)
            if rate:
                time.sleep(max(began + taken / rate - time.monotonic(), 0))
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        totals.append(np.array([time.process_time() * 1e3, cpu_seconds(server) * 1e3, faults]))
    return list((totals[1] - totals[0]) / taken)


@click.command(help=__doc__)
@click.option("--images", default=10_000, show_default=True, help="In each round.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--rate", default=0.0, help="Images a second that the trainer takes.  [default: all it can]")
def main(images: int, rounds: int, rate: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images.npy")
        np.save(path, np.random.default_rng(0).integers(0, 256, (1024, *_SHAPE), np.uint8))
        with (
            started(_BARE_SERVER, r"Serving on (\S+)") as bare,
            feedline_server(path, "--cache-dir", f"{folder}/cache") as served,
            # A fresh trainer each time, since what an allocator does depends on what it has seen.
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as trainers,
        ):
            cases: dict[str, tuple[Callable[[str], Iterator[float]], str, Any]] = {
                "Bare gRPC": (bare_images, *bare),
                "Feedline, gRPC": (partial(feedline_images, "grpc"), *served),
            }
            if sys.platform == "linux":
                cases["Feedline, shared memory"] = (partial(feedline_images, "shared_memory"), *served)
                cases["The same, all pages read"] = (partial(feedline_images, "shared_memory", reads=True), *served)
            results: dict[str, list[list[float]]] = {name: [] for name in cases}
            for _ in range(rounds):
                for name, (read, target, server) in cases.items():
                    results[name].append(trainers.submit(measure, read, target, server.pid, images, rate).result())
    click.echo(f"For each image of 224 x 224 x 3 bytes, in batches of {BATCH_SIZE}; the median of {rounds} rounds")
    click.echo(f"{'':26}{'trainer, ms':>14}{'server, ms':>14}{'trainer page faults':>22}")
    for name, runs in results.items():
        trainer, server_ms, faults = map(statistics.median, zip(*runs, strict=True))
        click.echo(f"{name:26}{trainer:14.3f}{server_ms:14.3f}{faults:22.1f}")


if __name__ == "__main__":
    main()
