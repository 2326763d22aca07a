"""Many streams at once on one server, each with a seed of its own: how evenly they progress, how soon the health
check answers, and the server's peak memory against its --memory. Exits with 1 if one of those falls short.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

import feedline
from benchmarks import photos
from benchmarks.processes import cap_memory, family, feedline_server, peak_memory

_STREAMS_PER_PROCESS = 32  # A process of trainers has a few threads for each, and must not be what holds them up.
_PROBE_SECONDS = 0.1


def _read(target: str, batch_size: int, start: float, end: float, seed: int) -> int:
    """The samples that one stream, on a connection of its own, gets between two times."""
    samples = 0
    with feedline.connect(target) as client:
        for batch in client.stream("train", batch_size=batch_size, seed=seed, epochs=None):
            if (now := time.time()) > end:
                break
            samples += len(batch.ids) * (now > start)
    return samples


def _read_all(target: str, batch_size: int, start: float, end: float, seeds: range) -> list[int]:
    # A thread that waits for the GIL wakes once in each interval. At 5 ms, a thousand spend a core on that alone.
    sys.setswitchinterval(1)
    with ThreadPoolExecutor(len(seeds)) as pool:
        return list(pool.map(partial(_read, target, batch_size, start, end), seeds))


def _health_delays(target: str, end: float) -> list[float]:
    """From before the first stream opens, since that is when most calls arrive at once."""
    delays = []
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        health: Any = health_pb2_grpc.HealthStub(channel)
        while time.time() < end:
            began = time.perf_counter()
            answer = health.Check(health_pb2.HealthCheckRequest(), timeout=60)
            if answer.status != answer.SERVING:
                raise SystemExit("The server said that it is not serving.")
            delays.append(time.perf_counter() - began)
            time.sleep(_PROBE_SECONDS)
    return delays


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--streams", type=click.IntRange(1), default=256)
@click.option("--batch-size", type=click.IntRange(1), default=8)
@click.option("--seconds", type=click.FloatRange(1), default=40, help="How long to count.")
@click.option("--settle", type=click.FloatRange(0), default=30, help="Seconds before that, while the streams open.")
@click.option("--memory", type=click.IntRange(1), default=1536, help="The server's, in MiB.")
def main(data: Path | None, streams: int, batch_size: int, seconds: float, settle: float, memory: int) -> None:
    cap_memory()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise click.UsageError("the server and the trainers need a core each")
    half = len(cores) // 2
    groups = [range(streams)[first : first + _STREAMS_PER_PROCESS] for first in range(0, streams, _STREAMS_PER_PROCESS)]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = photos.linked(photos.pick(photos.photo_folder(data), 5000), scratch / "photos")
        flags = "--memory", str(memory), "--cache-dir", str(scratch / "cache"), "--no-jpeg-index"
        # Real trainers have machines of their own, so these get cores of their own.
        os.sched_setaffinity(0, cores[half:])
        pool = stack.enter_context(ProcessPoolExecutor(len(groups), multiprocessing.get_context("fork")))
        pool.submit(int).result()  # Forks them all, before this process uses gRPC.
        os.sched_setaffinity(0, cores[:half])  # For the server, and for the health checks.
        target, server = stack.enter_context(feedline_server(folder, *flags))
        start = time.time() + settle
        counted = pool.map(partial(_read_all, target, batch_size, start, start + seconds), groups)
        delays = _health_delays(target, start + seconds)
        rates = [samples / seconds for group in counted for samples in group]
        peak, described = sum(map(peak_memory, family(server))) >> 20, photos.describe(folder)

    mean = statistics.fmean(rates)
    print(f"{streams} streams with batches of {batch_size}, for {seconds:g} s, on {described}. Server cores: {half}.")
    print(f"Samples/s: {sum(rates):,.0f} in all. A stream: {min(rates):.2f} to {max(rates):.2f}, mean {mean:.2f}.")
    print(f"The slowest has {min(rates) / (mean or 1):.2f} of the mean.")
    print(f"Health, {len(delays)} checks: median {statistics.median(delays):.3f} s, longest {max(delays):.3f} s.")
    print(f"The server's peak memory: {peak:,} MiB of {memory:,}.")
    if not min(rates) or min(rates) < mean / 2 or max(delays) > 1 or peak > memory:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
