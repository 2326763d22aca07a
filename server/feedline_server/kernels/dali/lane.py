"""A way through a device, for one thread at a time. While one lane copies its results out, another decodes."""

import ctypes
import io
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, backend
from PIL import Image

from feedline_server.devices import cuda
from feedline_server.devices.device import Gpu
from feedline_server.kernels.dali import graph
from feedline_server.kernels.dali.codecs import only_jpeg_library
from feedline_server.kernels.dali.plan import Plan, plan_of
from feedline_server.kernels.interface import Pixels

SCRATCH_PER_PIXEL = 12  # Each of nvJPEG's threads keeps two buffers for the coefficients of the largest file it met.
_PRIMER_SIDE = 64


class Lane:
    """Its methods raise whatever DALI does. A graph that has failed is useless, and is built anew."""

    def __init__(self, gpu: Gpu | None, threads: int, scratch_bytes: int, *, hardware_decoder: bool) -> None:
        self.gpu = gpu
        self._threads, self._scratch_bytes, self._hardware_decoder = threads, scratch_bytes, hardware_decoder
        self._graphs: dict[int, Pipeline] = {}  # By the number of passes.
        self._largest: dict[int, int] = {}  # Likewise, in pixels.
        self._pinned = None if gpu is None else cuda.PinnedMemory(gpu)

    def render(self, files: Sequence[bytes], largest: int, plan: Plan, out: Sequence[Pixels]) -> None:
        passes = plan.resizes.shape[1]
        try:
            self._store(_run(self.prepare(passes), files, plan), plan, out)
        except Exception:
            self.clear()
            raise
        self._largest[passes] = max(self._largest.get(passes, 0), largest)
        if sum(self._largest.values()) * self._threads * SCRATCH_PER_PIXEL > self._scratch_bytes:
            self.clear()

    def prepare(self, passes: int) -> Pipeline:
        if passes not in self._graphs:
            on_gpu, number = self.gpu is not None, self.gpu.number if self.gpu else None
            pipeline = graph.define(
                passes, self._threads, on_gpu=on_gpu, number=number, hardware_decoder=self._hardware_decoder
            )
            with only_jpeg_library(on_gpu=on_gpu):
                pipeline.build()
            # The hardware decoder never takes more than its first batch had. The rest would go to another decoder.
            sizes = np.full((graph.MOST_IMAGES, 2), _PRIMER_SIDE)
            _run(pipeline, [_primer()] * graph.MOST_IMAGES, whole_pictures(sizes, passes))
            self._graphs[passes] = pipeline
        return self._graphs[passes]

    def clear(self) -> None:
        """Give back the device's memory."""
        self._graphs.clear()
        self._largest.clear()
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


def whole_pictures(sizes: NDArray[np.int64], passes: int) -> Plan:
    """Decodes all of each picture, and keeps its first pixel."""
    numbers = np.tile(np.array([0, 0, 1, 1, 1, 1, 0, 0, 1, 1, 0, 0], np.int32), (len(sizes), passes, 1))
    numbers[:, 0, 2:4] = numbers[:, 0, 4:6] = sizes
    return plan_of(sizes, np.ones(len(sizes), np.int64), numbers)


def _run(pipeline: Pipeline, files: Sequence[bytes], plan: Plan) -> Any:
    """The files are read in place, and not after `run` has returned."""
    views = [np.frombuffer(file, np.uint8) for file in files]
    (results,) = pipeline.run(
        files=views, cuts=np.ascontiguousarray(plan.cuts), resizes=np.ascontiguousarray(plan.resizes)
    )
    if results.shape() != [(*size, 3) for size in plan.cuts[:, -1, 1].tolist()]:
        raise RuntimeError("the graph made pictures of other sizes than it was asked for")
    return results


@cache
def _primer() -> bytes:
    Image.new("RGB", (_PRIMER_SIDE, _PRIMER_SIDE)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
