"""Runs plans on a GPU."""

import ctypes
import weakref
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from feedline_server.host.devices.cuda import PinnedBlock, call, current, release
from feedline_server.host.devices.device import Gpu
from feedline_server.kernels import _native
from feedline_server.kernels.cuda.compiling import compile_for

_BLOCK_THREADS = 128
_ARGUMENT_TYPES = (ctypes.c_void_p, ctypes.c_int)
# A thread that waits for such an event sleeps. By default it would spin, and take the core that the GPU is to save.
_SLEEPING = driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC | driver.CUevent_flags.CU_EVENT_DISABLE_TIMING


class GpuStream:
    """A CUDA stream with memory of its own, all of which it takes at once. The copies of one stream overlap with the
    work of the others."""

    def __init__(self, gpu: Gpu, staging_bytes: int, device_bytes: int) -> None:
        self._gpu, self._device_bytes = gpu, device_bytes
        self._staging = np.asarray(PinnedBlock(gpu, staging_bytes))
        held = ExitStack()
        weakref.finalize(self, held.close).atexit = False
        with current(gpu):
            self._module = _module_on(gpu)
            self._device = call("cuMemAlloc", device_bytes)
            held.callback(release, gpu, "cuMemFree", self._device)
            self._stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            held.callback(release, gpu, "cuStreamDestroy", self._stream)
            self._done = call("cuEventCreate", _SLEEPING)
            held.callback(release, gpu, "cuEventDestroy", self._done)

    def plan(self) -> _native.GpuPlan:
        return _native.GpuPlan(self._staging, int(self._device), self._device_bytes)

    def run(self, plan: _native.GpuPlan) -> None:
        with current(self._gpu):
            try:
                self._launch(plan)
                self._wait()  # A copy to memory that is not pinned would wait too, but by spinning.
                for host, device, size in plan.downloads:
                    call("cuMemcpyDtoHAsync", host, device, size, self._stream)
            finally:  # Even after an error, no copy may outlast the arrays that it writes to.
                self._wait()

    def _wait(self) -> None:
        call("cuEventRecord", self._done, self._stream)
        call("cuEventSynchronize", self._done)

    def _launch(self, plan: _native.GpuPlan) -> None:
        host, device, size = plan.upload
        call("cuMemcpyHtoDAsync", device, host, size, self._stream)
        for entry, step, threads in plan.launches:
            shape = (-(-threads // _BLOCK_THREADS), plan.photos, 1, _BLOCK_THREADS, 1, 1)
            arguments = (device, step), _ARGUMENT_TYPES
            call("cuLaunchKernel", _function(self._module, entry), *shape, 0, self._stream, arguments, 0)


@cache
def _module_on(gpu: Gpu) -> Any:
    return call("cuModuleLoadData", compile_for(gpu.architecture).image)


@cache
def _function(module: Any, entry: str) -> Any:
    return call("cuModuleGetFunction", module, entry.encode())
