"""A way through a device, for one thread at a time. While one lane copies its results out, another decodes."""

import contextlib
import ctypes
import io
import traceback
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, backend
from PIL import Image

from feedline_server.devices import cuda
from feedline_server.devices.device import Device, Gpu
from feedline_server.kernels.dali import graph
from feedline_server.kernels.dali.codecs import only_jpeg_library
from feedline_server.kernels.dali.plan import FIRST_PIXEL, Plan, plan_of
from feedline_server.kernels.dali.routing import MOST_PIXELS
from feedline_server.kernels.interface import INTERPOLATIONS, Pixels

SCRATCH_PER_PIXEL = 12  # Each of nvJPEG's threads keeps two buffers for the coefficients of the largest file it met.
_SMALL_PIXELS = 2 << 20
_PRIMER_SIDE = 64
_FILTERS = np.array([graph.FILTERS.get(name, -1) for name in INTERPOLATIONS], np.int32)


class Lane:
    """Its methods raise whatever DALI does. A graph that has failed is useless, and is built anew."""

    def __init__(self, device: Device, gpu: Gpu | None, threads: int, scratch_bytes: int) -> None:
        self.gpu = gpu
        self._device, self._threads, self._scratch_bytes = device, threads, scratch_bytes
        self._graphs: dict[tuple[int, int], Pipeline] = {}  # By the numbers of passes and of threads.
        self._pinned = None if gpu is None else cuda.PinnedMemory(gpu)

    def render(self, files: Sequence[bytes], largest: int, plan: Plan, out: Sequence[Pixels]) -> None:
        """`largest` is the most pixels that one of the files has."""
        try:
            self._store(_run(self.prepare(plan.resizes.shape[1], largest), files, plan), plan, out)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the graph.
            self._clear()
            raise

    def prepare(self, passes: int, largest: int) -> Pipeline:
        """Large files get a graph of fewer threads, where memory is short. That changes no pixel."""
        per_thread = (_SMALL_PIXELS if largest <= _SMALL_PIXELS else MOST_PIXELS) * SCRATCH_PER_PIXEL
        threads = min(max(self._scratch_bytes // 2 // per_thread, 1), self._threads)
        if (passes, threads) not in self._graphs:
            pipeline = graph.define(passes, threads, self._device, self.gpu.number if self.gpu else None)
            with only_jpeg_library(on_gpu=self.gpu is not None):
                pipeline.build()
            # The hardware decoder never takes more than its first batch had. The rest would go to another decoder.
            sizes = np.full((graph.MOST_IMAGES, 2), _PRIMER_SIDE)
            _run(pipeline, [_primer()] * graph.MOST_IMAGES, first_pixels(sizes, passes, windowed=False))
            self._graphs[passes, threads] = pipeline
        return self._graphs[passes, threads]

    def _clear(self) -> None:
        """Give back the device's memory. DALI does not switch to a graph's GPU to destroy it."""
        with contextlib.nullcontext() if self.gpu is None else cuda.current(self.gpu):
            self._graphs.clear()
        if self._pinned is not None:
            self._pinned.free()
            backend.ReleaseUnusedMemory()

    def _store(self, results: Any, plan: Plan, out: Sequence[Pixels]) -> None:
        """A graph's results lie back to back. They are finished, and stay valid while `results` lives."""
        flat, start = self._on_host(results.data_ptr(), sum(target.size for target in out)), 0
        for target, transposed in zip(out, plan.transposed.tolist(), strict=True):
            stored = target.transpose(1, 0, 2) if transposed else target
            stored[...] = flat[start : (start := start + target.size)].reshape(stored.shape)

    def _on_host(self, address: int, size: int) -> NDArray[np.uint8]:
        if self._pinned is not None:
            address = self._pinned.copy_from(address, size)
        return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


def first_pixels(sizes: NDArray[np.int64], passes: int, *, windowed: bool) -> Plan:
    numbers = np.tile(FIRST_PIXEL, (len(sizes), passes, 1))
    return plan_of(sizes, np.ones(len(sizes), np.int64), numbers, windowed=windowed)


def _run(pipeline: Pipeline, files: Sequence[bytes], plan: Plan) -> Any:
    """The files are read in place, and not after `run` has returned."""
    views = [np.frombuffer(file, np.uint8) for file in files]
    (results,) = pipeline.run(
        files=views,
        cuts=np.ascontiguousarray(plan.cuts),
        resizes=np.ascontiguousarray(plan.resizes),
        filters=_FILTERS.take(plan.interpolations),
    )
    if results.shape() != [(*size, 3) for size in plan.cuts[:, -1, 1].tolist()]:
        raise RuntimeError("the graph made pictures of other sizes than it was asked for")
    return results


@cache
def _primer() -> bytes:
    Image.new("RGB", (_PRIMER_SIDE, _PRIMER_SIDE)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
