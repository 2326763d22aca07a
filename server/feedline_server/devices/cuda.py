"""All that Feedline asks of NVIDIA's driver itself: which GPUs there are, their memory, and a copy to the host."""

import contextlib
import uuid
from collections.abc import Iterator
from functools import cache
from typing import Any

from cuda.bindings import driver, nvml

from feedline_server.devices.device import Gpu
from feedline_server.errors import DeviceError

_LONGEST_NAME = 256


def find_gpus() -> list[Gpu]:
    try:
        _call("cuInit", 0)
    except RuntimeError as error:
        raise DeviceError(f"NVIDIA's driver cannot be loaded ({error})") from None
    gpus = []
    for number in range(_call("cuDeviceGetCount")):
        handle = _call("cuDeviceGet", number)
        model = _call("cuDeviceGetName", _LONGEST_NAME, handle).partition(b"\0")[0].decode(errors="replace")
        name = uuid.UUID(bytes=bytes(_call("cuDeviceGetUuid", handle).bytes))
        gpus.append(Gpu(number, model, f"GPU-{name}", _call("cuDeviceTotalMem", handle)))
    return gpus


def free_memory(gpu: Gpu) -> int:
    with current(gpu):
        return int(_call("cuMemGetInfo"))


def used_memory(gpu: Gpu) -> int | None:
    """By all processes. Unlike `free_memory` it never waits for the GPU. None where the driver does not tell."""
    try:
        _start_management()
        return int(nvml.device_get_memory_info_v2(nvml.device_get_handle_by_uuid(gpu.uuid)).used)
    except (nvml.NvmlError, RuntimeError):
        return None


class PinnedMemory:
    """Host memory that the GPU writes to directly. DALI's own copies to the host go to pageable memory."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._address = self._size = 0

    def copy_from(self, device_address: int, size: int) -> int:
        """Gives the copy's address, which is valid until the next call. It waits without the GIL, and DALI's streams
        do not wait for it, since they are non-blocking."""
        if size > self._size:
            self.free()
        with current(self._gpu):
            if not self._size:
                self._address, self._size = int(_call("cuMemAllocHost", size)), size
            _call("cuMemcpyDtoH", self._address, device_address, size)
        return self._address

    def free(self) -> None:
        address, self._address, self._size = self._address, 0, 0
        if address:
            with current(self._gpu):
                _call("cuMemFreeHost", address)


@contextlib.contextmanager
def current(gpu: Gpu) -> Iterator[None]:
    _call("cuCtxPushCurrent", _primary_context(gpu))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@cache
def _primary_context(gpu: Gpu) -> Any:
    """The one that DALI and TensorFlow use too. It lasts as long as the process."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", gpu.number))


@cache
def _start_management() -> None:
    nvml.init_v2()


def _call(name: str, *arguments: object) -> Any:
    """Gives the function's first result, if it has one."""
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        advice = ". The machine or the GPU has run out of memory" * (status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
        raise DeviceError(f"NVIDIA's driver answers {name} with {status.name}{advice}")
    return results[0] if results else None
