"""The kernel that decodes JPEGs on the GPU where it can, and leaves the rest to the native kernel."""

import itertools
import queue
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from feedline_server.kernels import _native
from feedline_server.kernels.budget import MemoryBudget
from feedline_server.kernels.interface import EncodedImages, Failures, Images, Outputs, Passes, Pixels, take
from feedline_server.kernels.native import NativeKernel, jpeg_arguments, walk_memory

# Each stream has room for two slices of ImageNet's photos, or for one whole photo of 12 megapixels.
STAGING_BYTES, DEVICE_BYTES = 16 << 20, 128 << 20


class PlanStream(Protocol):
    """Holds the memory for one plan at a time, and runs that plan."""

    def plan(self) -> _native.GpuPlan: ...

    def run(self, plan: _native.GpuPlan) -> None:
        """Runs a plan, and returns once the pixels are in their outputs."""
        ...


class LoopStream:
    """Runs the device code as it is built for the CPU, for tests."""

    def __init__(self, staging_bytes: int = STAGING_BYTES, device_bytes: int = DEVICE_BYTES) -> None:
        self._staging, self._device = np.empty(staging_bytes, np.uint8), np.empty(device_bytes, np.uint8)

    def plan(self) -> _native.GpuPlan:
        return _native.GpuPlan(self._staging, self._device.ctypes.data, len(self._device))

    def run(self, plan: _native.GpuPlan) -> None:
        plan.run_as_loops()


class CudaKernel(NativeKernel):
    """The GPU and the CPU give the same bytes. Only the CPU declares an image bad: the GPU merely declines it."""

    name = "cuda"

    def __init__(
        self,
        streams: Sequence[PlanStream],
        empty: Callable[[tuple[int, ...]], Pixels] | None = None,
        budget: MemoryBudget | None = None,
    ) -> None:
        super().__init__(budget)
        self._empty = empty or super().empty
        self._streams: queue.SimpleQueue[PlanStream] = queue.SimpleQueue()
        for stream in streams:
            self._streams.put(stream)

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        return self._empty(shape)

    def render_on_gpu(self, images: Images, reductions: list[int], passes: Passes, out: Outputs) -> list[int]:
        """Renders plain JPEGs, and returns the indices of those that it leaves to the CPU."""
        images, left, start = EncodedImages.of(images), set(range(len(images))), 0
        while start < len(images):
            stream = self._streams.get()  # This is the stream that has been idle longest, so GPUs take turns.
            try:
                plan, rest = stream.plan(), images.take(range(start, len(images)))
                with self.budget.claim(int(walk_memory(rest).max())):
                    taken = plan.add_jpegs(*jpeg_arguments(rest, reductions[start:]), passes[start:], out[start:])
                if places := list(itertools.compress(itertools.count(start), taken)):
                    stream.run(plan)
                    left.difference_update(places)
                    left.update(places[photo] for photo in plan.declined)
            finally:
                self._streams.put(stream)
            start += len(taken)
        return sorted(left)

    def _render_jpegs(self, images: EncodedImages, reductions: list[int], passes: Passes, out: Outputs) -> Failures:
        if not (left := self.render_on_gpu(images, reductions, passes, out)):
            return {}
        failures = super()._render_jpegs(images.take(left), take(reductions, left), passes[left], take(out, left))
        return {left[index]: error for index, error in failures.items()}
