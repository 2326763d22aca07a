"""The CUDA kernel beside nvJPEG and the CPU kernel; what it leaves for the CPU to do; and a whole server."""

import itertools
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

import click
import numpy as np
import psutil

from benchmarks import photos
from benchmarks.crops import draw_crops
from benchmarks.kernel import Stopwatch, good, train_passes
from benchmarks.processes import SERVING, awaited, cap_memory, cpu_seconds, family, running, serve_command
from benchmarks.race import Batches, Loader, race_options, spread, take_turns
from benchmarks.recipe import BATCH_SIZE, SIDE, Crops
from benchmarks.served import Served, prepare
from benchmarks.trainer import ask_for
from feedline_server.core.errors import DeviceError
from feedline_server.host.allocator import keep_freed_memory
from feedline_server.host.devices.choosing import choose_gpus
from feedline_server.host.devices.device import CPU
from feedline_server.host.machine import usable_cores
from feedline_server.host.progress import silent
from feedline_server.kernels.cuda.kernel import CudaKernel, LoopStream
from feedline_server.kernels.cuda.opening import open_cuda_kernel
from feedline_server.kernels.interface import Kernel, Pixels
from feedline_server.kernels.loading import load_kernel
from feedline_server.sources.context import Context, OpeningSettings, SharedState
from feedline_server.sources.folders.image_files import read_image_files
from feedline_server.storage.watch import retrying

_FILES = 2048
_SHAPE = BATCH_SIZE, SIDE, SIDE, 3


class _IdleStream(LoopStream):
    """For a machine with no GPU: plans are made and never run."""

    def run(self, plan: object) -> None:
        pass


def kernel_batches(crops: Crops, on_gpu: bool, indexed: bool) -> Batches:
    """As a server calls it, with a slice for each thread. The files are in memory, and the pixels end on the host."""
    threads = usable_cores()
    render = _renderer(load_kernel(None, choose_gpus(None, None, 1) if on_gpu else CPU, threads), crops, indexed)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Pixels]] = deque()
        for rows in itertools.cycle(crops.batches()):
            pending.append(pool.submit(render, rows))
            if len(pending) > 2 * threads:
                yield len(pending.popleft().result())


def _renderer(kernel: Kernel, crops: Crops, indexed: bool) -> Callable[[slice], Pixels]:
    files = [Path(path).read_bytes() for path in crops.paths]
    indexes = kernel.index(good(kernel.read_headers(files))) if indexed else [None] * len(files)
    rest = np.tile(np.array([SIDE, SIDE, 0, 0, SIDE, SIDE, 0, 0, 0], np.int32), (len(crops.order), 1))
    rest[::2, -2] = 1
    passes = np.hstack([crops.windows, rest])[:, np.newaxis]

    def render(rows: slice) -> Pixels:
        order, out = crops.order[rows].tolist(), kernel.empty(_SHAPE)
        images = good(kernel.read_headers([files[i] for i in order], [indexes[i] for i in order]))
        for failure in kernel.render(images, passes[rows], list(out)).values():
            raise failure
        return out

    return render


def _check_pixels(kernel: CudaKernel, crops: Crops) -> None:
    renderers = [_renderer(kernel, crops, True), _renderer(kernel, crops, False)]
    native, checked = _renderer(load_kernel("native"), crops, True), crops.batches()[: _FILES // BATCH_SIZE]
    for rows in checked:
        expected = native(rows)
        if not all(np.array_equal(render(rows), expected) for render in renderers):
            raise click.ClickException("the GPU's pixels differ from the CPU's")
    print(f"{len(checked) * BATCH_SIZE:,} crops have the CPU kernel's bytes, with and without seek indexes.")

    images = good(kernel.read_headers([Path(path).read_bytes() for path in crops.paths]))
    plain, out = [image for image in images if image.plain_jpeg], [kernel.empty(_SHAPE)[0]]
    passes = train_passes(plain, np.random.default_rng(0))
    left = [image for i, image in enumerate(plain) if kernel.render_on_gpu([image], [1], passes[i : i + 1], out)]
    others, progressive = len(images) - len(plain) + len(left), sum(image.multi_scan for image in left)
    print(f"The GPU leaves {others:,} of the files to the CPU, and {progressive:,} of those are progressive.")


def _print_cpu_work(kernel: Kernel, crops: Crops, rounds: int) -> None:
    """On one thread, for the photos that have an index. The clock is the process's, so the driver's threads count."""
    indexes = kernel.index(good(kernel.read_headers([Path(path).read_bytes() for path in crops.paths])))
    order = [i for i in crops.order[:20_000].tolist() if indexes[i]]
    slices = [order[end - BATCH_SIZE : end] for end in range(BATCH_SIZE, len(order) + 1, BATCH_SIZE)]
    listed = [(path.encode(), path, Path(path).stat().st_size, 0) for path in crops.paths]
    objects = Context(OpeningSettings(Path()), SharedState(Path()), silent).object_reader()
    watches, rng = [Stopwatch(time.process_time) for _ in range(rounds)], np.random.default_rng(0)
    for timed, part in itertools.product(watches, slices):
        with timed("In all"):
            with timed("Read the file"):
                files = read_image_files([listed[i] for i in part], objects, retrying)
            with timed("Read the header and draw the crop"):
                images = good(kernel.read_headers(cast(list[bytes], files), [indexes[i] for i in part]))
                passes = train_passes(images, rng)
            with timed("Check, plan, launch and wait"):
                kernel.render(images, passes, list(kernel.empty(_SHAPE)))
    print(f"\nThe CPU's work for an indexed photo. Medians of {rounds} runs.\n")
    for name in watches[0].seconds:
        each = statistics.median(watch.seconds[name] for watch in watches) / len(slices) / BATCH_SIZE
        print(f"{name:36}{each * 1000:8.4f} ms")


def _serve(served: Served, flags: list[str], trainers: int, seconds: float) -> tuple[float, float]:
    """Images a second, and the server's CPU seconds for each. Each trainer has a seed of its own, so that none gets
    another's work."""
    with ExitStack() as stack:
        server = stack.enter_context(running(serve_command(served.file, *served.flags, *flags)))
        command = [sys.executable, "-m", "benchmarks.trainer", awaited(server, SERVING), str(seconds)]
        readers = [stack.enter_context(running([*command, str(seed)])) for seed in range(trainers)]
        for reader in readers:
            awaited(reader, "(ready)")
        start, processes = time.time() + 2, family(psutil.Process(server.pid))  # They fill their read-ahead meanwhile.
        for reader in readers:
            print(start, file=reader.stdin, flush=True)
        time.sleep(start - time.time())
        before = cpu_seconds(processes)
        time.sleep(seconds)
        cpu = cpu_seconds(processes) - before
        images = sum(int(awaited(reader, r"read (\d+)")) for reader in readers)
        return images / seconds, cpu / images


def _race(crops: Crops, peers: str, rounds: int, seconds: float) -> None:
    cores = usable_cores()
    ours = {
        "CUDA kernel, indexed": Loader.of(partial(kernel_batches, crops, True, True)),
        "CUDA kernel, cold": Loader.of(partial(kernel_batches, crops, True, False)),
        "CPU kernel, indexed": Loader.of(partial(kernel_batches, crops, False, True)),
    }
    theirs = {
        f"nvJPEG by torchvision, {count} processes{', decoding alone' * (not resize)}": Loader(
            "benchmarks.peers.nvjpeg", "batches", (crops, count, resize), peers
        )
        for count, resize in ((4, True), (cores, True), (4, False))
    }
    theirs["nvJPEG by DALI"] = Loader("benchmarks.peers.dali", "gpu_batches", (crops, cores), peers)
    standings = take_turns(ours | theirs, rounds, seconds, may_fail=theirs)
    first, *others = standings.runs
    print(f"\nMedians of {rounds} runs of {seconds:g} s, with the least and the greatest.\n")
    standings.print(f"{first}: lead", {name: spread(standings.leads(first, [name]), unit="×") for name in others})


@click.command(help=__doc__)
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--peers", default=sys.executable, help="A Python with torchvision or DALI.  [default: this one]")
@click.option("--trainers", type=click.IntRange(1), default=4, show_default=True)
@partial(race_options, rounds=3, seconds=2)
def main(data: Path | None, peers: str, trainers: int, rounds: int, seconds: float) -> None:
    cap_memory()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        picked = photos.pick(photos.photo_folder(data), _FILES)
        folder = photos.copied(picked, Path(scratch, "photos"), _FILES)
        crops = draw_crops(folder, seconds)
        print(f"{photos.describe(folder)}, copies of {len(picked):,}, with {usable_cores()} cores.")
        try:
            device = choose_gpus(None, None, 1)
        except DeviceError as error:
            print(f"Only the CPU's work is measured, without the calls to the driver: {error}.")
            _print_cpu_work(CudaKernel([_IdleStream()]), crops, rounds)
            return
        print(f"The GPU is an {device.model}.")
        _check_pixels(kernel := open_cuda_kernel(device, 1), crops)
        _print_cpu_work(kernel, crops, rounds)
        _race(crops, peers, rounds, seconds)

        print(f"\nServed to {trainers} trainers over gRPC, indexed.\n")
        ask_for("grpc")
        served = prepare("indexed", folder, Path(scratch))
        for name, flags in ("GPU", ["--device", "gpu", "--kernel", "cuda"]), ("CPU", []):
            rates, cpu = zip(*(_serve(served, flags, trainers, seconds) for _ in range(rounds)), strict=True)
            each = statistics.median(cpu) * 1000
            print(f"On the {name}: {spread(rates, ',.0f')} images a second, and {each:.3f} ms of the server's CPU each")


if __name__ == "__main__":
    main()
