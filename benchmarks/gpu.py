"""The GPU kernel beside plain DALI with the same decoder settings and beside the CPU kernel; then a whole server."""

import itertools
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal

import click
import numpy as np

from benchmarks import photos
from benchmarks.crops import draw_crops
from benchmarks.processes import SERVING, awaited, cap_memory, running, serve_command
from benchmarks.race import Batches, race, race_options, spread
from benchmarks.recipe import BATCH_SIZE, SIDE, Crops
from benchmarks.served import prepare
from feedline_server.devices.choosing import choose_gpus
from feedline_server.devices.device import CPU
from feedline_server.devices.self_test import tested
from feedline_server.kernels import EncodedImage, load_kernel, read_header
from feedline_server.machine import usable_cores


def kernel_batches(
    crops: Crops, name: Literal["native", "dali"], on_gpu: bool, hardware: bool, indexed: bool
) -> Batches:
    """As a server calls it, with a slice for each thread. The pixels end in host memory."""
    threads = usable_cores()
    device = tested(choose_gpus(None, None, 1, hardware_decoder=hardware)) if on_gpu else CPU
    kernel = load_kernel(name, device, threads)
    files = [Path(path).read_bytes() for path in crops.paths]
    indexes = kernel.index(list(map(read_header, files))) if indexed else [None] * len(files)
    rest = np.tile(np.array([SIDE, SIDE, 0, 0, SIDE, SIDE, 0, 0, 0], np.int32), (len(crops.order), 1))
    rest[::2, -2] = 1
    passes = np.hstack([crops.windows, rest])[:, np.newaxis]

    def render(rows: slice) -> int:
        order = crops.order[rows].tolist()
        headers = kernel.read_headers([files[i] for i in order], [indexes[i] for i in order])
        images = [image for image in headers if isinstance(image, EncodedImage)]
        return BATCH_SIZE - len(kernel.render(images, passes[rows], list(np.empty((BATCH_SIZE, SIDE, SIDE, 3), "u1"))))

    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[int]] = deque()
        for rows in itertools.cycle(_batches_of(crops)):
            pending.append(pool.submit(render, rows))
            if len(pending) > threads:
                yield pending.popleft().result()


def plain_dali_batches(crops: Crops, on_gpu: bool, hardware: bool) -> Batches:
    """The same windows of the same files from memory, prefetched. The pixels stay on the device, which favours it."""
    from nvidia.dali import Pipeline, fn, types

    files = [np.fromfile(path, np.uint8) for path in crops.paths]
    batches = [([files[i] for i in crops.order[rows]], crops.windows[rows]) for rows in _batches_of(crops)]
    pipeline = Pipeline(BATCH_SIZE, usable_cores(), 0 if on_gpu else None, prefetch_queue_depth=3)
    with pipeline:
        jpegs, windows = fn.external_source(batches, num_outputs=2, cycle=True, no_copy=True)
        images = fn.decoders.image_slice(
            jpegs,
            start=windows[:2],
            shape=windows[2:],
            axis_names="HW",
            device="mixed" if on_gpu else "cpu",
            output_type=types.RGB,
            adjust_orientation=False,
            hw_decoder_load=float(hardware),
        )
        pipeline.set_outputs(fn.resize(images, resize_x=fn.random.uniform(values=[-SIDE, SIDE]), resize_y=SIDE))
    while True:
        yield len(pipeline.run()[0])


def _batches_of(crops: Crops) -> list[slice]:
    return [slice(end - BATCH_SIZE, end) for end in range(BATCH_SIZE, len(crops.order) + 1, BATCH_SIZE)]


def _served_rate(file: Path, flags: list[str], trainers: int, seconds: float) -> float:
    """Each trainer has a seed of its own, so that none gets another's work."""
    with ExitStack() as stack:
        target = awaited(stack.enter_context(running(serve_command(file, *flags))), SERVING)
        command = [sys.executable, "-m", "benchmarks.trainer", target, str(seconds)]
        readers = [stack.enter_context(running([*command, str(seed)])) for seed in range(trainers)]
        for reader in readers:
            awaited(reader, "(ready)")
        start = time.time() + 5  # They read meanwhile, which fills their read-ahead and builds the graphs.
        for reader in readers:
            print(start, file=reader.stdin, flush=True)
        return sum(int(awaited(reader, r"read (\d+)")) for reader in readers) / seconds


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--trainers", type=click.IntRange(1), default=4, show_default=True)
@click.option("--cpu", is_flag=True, help="Use DALI's operators for the CPU, to try this out without a GPU.")
@partial(race_options, rounds=3, seconds=5)
def main(data: Path | None, trainers: int, cpu: bool, rounds: int, seconds: float) -> None:
    cap_memory()
    with tempfile.TemporaryDirectory() as scratch:
        folder = photos.linked(photos.pick(photos.photo_folder(data), 5000), Path(scratch, "photos"))
        crops, served = draw_crops(folder, seconds), prepare("indexed", folder, Path(scratch))
        for hardware in (False,) if cpu else (False, True):
            loaders = {
                "Feedline's DALI kernel": partial(kernel_batches, crops, "dali", not cpu, hardware, True),
                "The same without seek indexes": partial(kernel_batches, crops, "dali", not cpu, hardware, False),
                "Plain DALI": partial(plain_dali_batches, crops, not cpu, hardware),
                "Feedline's CPU kernel": partial(kernel_batches, crops, "native", False, False, True),
            }
            where = "the CPU" if cpu else "the GPU" + ", hardware decoder allowed" * hardware
            race(f"{photos.describe(folder)}, on {where}", loaders, rounds, seconds)
            flags = [*served.flags, "--kernel", "dali", "--device", "cpu" if cpu else "gpu"]
            flags += ["--gpu-hardware-decoder"] * hardware
            rates = [_served_rate(served.file, flags, trainers, seconds) for _ in range(rounds)]
            print(f"\nServed to {trainers} trainers over gRPC: {spread(rates, ',.0f')} images a second in total.")


if __name__ == "__main__":
    main()
