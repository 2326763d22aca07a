"""Calls NVIDIA's driver, to find the GPUs and to manage their memory."""

import contextlib
import uuid
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

from cuda.bindings import driver, nvml

from feedline_server.core.errors import DeviceError
from feedline_server.host.devices.device import Gpu

_LONGEST_NAME = 256
_CAPABILITY = [
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
]


def find_gpus() -> list[Gpu]:
    try:
        call("cuInit", 0)
    except RuntimeError as error:
        problem = "NVIDIA's driver cannot be loaded. Install it, or do without a GPU by --device cpu"
        raise DeviceError(f"{problem} ({error})") from None
    gpus = []
    for number in range(call("cuDeviceGetCount")):
        handle = call("cuDeviceGet", number)
        model = call("cuDeviceGetName", _LONGEST_NAME, handle).partition(b"\0")[0].decode(errors="replace")
        name = uuid.UUID(bytes=bytes(call("cuDeviceGetUuid", handle).bytes))
        major, minor = (call("cuDeviceGetAttribute", part, handle) for part in _CAPABILITY)
        gpus.append(Gpu(number, model, f"GPU-{name}", call("cuDeviceTotalMem", handle), major * 10 + minor))
    return gpus


def used_memory(gpu: Gpu) -> int | None:
    """Returns the bytes that all processes use on a GPU, if the driver says. It never waits for the GPU."""
    try:
        _start_management()
        return int(nvml.device_get_memory_info_v2(nvml.device_get_handle_by_uuid(gpu.uuid)).used)
    except (nvml.NvmlError, RuntimeError):
        return None


class PinnedBlock:
    """Host memory that every GPU reads and writes directly. `np.asarray` gives its bytes."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        with current(gpu):
            address = int(call("cuMemHostAlloc", size, driver.CU_MEMHOSTALLOC_PORTABLE))
        weakref.finalize(self, release, gpu, "cuMemFreeHost", address).atexit = False
        self.size = size
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}


@contextlib.contextmanager
def current(gpu: Gpu) -> Iterator[None]:
    """Makes the GPU's context current on this thread for the duration of the block."""
    call("cuCtxPushCurrent", _primary_context(gpu))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def call(name: str, *arguments: object) -> Any:
    """Calls a function of the driver, raises `DeviceError` if it fails, and returns its first result if it has one."""
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        advice = ". The machine or the GPU has run out of memory" * (status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
        raise DeviceError(f"NVIDIA's driver answers {name} with {status.name}{advice}")
    return results[0] if results else None


def release(gpu: Gpu, name: str, resource: object) -> None:
    """Frees a resource and ignores errors, since a failed GPU refuses this too and a finalizer has nobody to tell."""
    with contextlib.suppress(DeviceError), current(gpu):
        call(name, resource)


@cache
def _primary_context(gpu: Gpu) -> Any:
    """Returns the context that TensorFlow and PyTorch also use. It lasts as long as the process."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", gpu.number))


@cache
def _start_management() -> None:
    nvml.init_v2()
