"""Chooses the GPUs that a user's settings ask for, or explains what the machine lacks."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from feedline import InvalidRequestError
from feedline._protocol.arguments import whole_number
from feedline_server.core.errors import DeviceError
from feedline_server.host.devices.device import Device, Gpu

LEAST_MIB = 1024  # Each process needs this much of a GPU, which leaves its decoder room for two streams.
_CONTEXT_BYTES = 512 << 20  # Each process spends this much on its CUDA context and on the code of the libraries.
_DRIVERS_GPUS = Path("/proc/driver/nvidia/gpus")


def choose_gpus(numbers: Sequence[int] | Literal["all"] | None, memory_mib: int | None, processes: int) -> Device:
    """Checks the chosen GPUs, and divides each one's memory between the processes, their decoders and TensorFlow."""
    if sys.platform != "linux":
        raise DeviceError("--device gpu needs Linux")
    try:
        from feedline_server.host.devices import cuda
    except ImportError as error:
        raise DeviceError(
            f"--device gpu needs NVIDIA's CUDA bindings ({error}). In a checkout of Feedline: pip install '.[cuda12]', "
            "or '.[cuda13]' beside other packages for CUDA 13"
        ) from None

    gpus = _pick(cuda.find_gpus(), numbers)
    memory = min(gpu.memory for gpu in gpus)
    if memory_mib is not None:
        memory = min(memory, whole_number("gpu_memory", memory_mib, 1) << 20)
    if memory < processes * LEAST_MIB << 20:
        raise DeviceError(
            f"each process needs {LEAST_MIB:,} MiB of a GPU, and there are {memory >> 20:,} MiB for {processes}. Raise "
            "--gpu-memory, or lower --processes"
        )
    own = memory // processes - _CONTEXT_BYTES
    return Device(gpus, memory, decoder_memory=own // 2, tensorflow_memory=own // 2)


def most_processes(memory_mib: int | None) -> int:
    """Returns the default limit on processes. Each has its own context on every GPU, and contexts take turns."""
    return 4 if memory_mib is None else min(max(whole_number("gpu_memory", memory_mib, 1) // LEAST_MIB, 1), 4)


def has_gpu() -> bool:
    """Guesses whether the machine has a GPU, without starting the driver or importing its bindings."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(_DRIVERS_GPUS.glob("*"))


def _pick(found: Sequence[Gpu], numbers: Sequence[int] | Literal["all"] | None) -> tuple[Gpu, ...]:
    if not found:
        raise DeviceError("NVIDIA's driver finds no GPU")
    if numbers == "all":
        return tuple(found)
    if isinstance(numbers, str) or (numbers is not None and not numbers):
        raise InvalidRequestError(f'gpus must be a list of numbers, or "all", not {numbers!r}')
    chosen = sorted({whole_number("gpus", number, 0) for number in numbers or (0,)})
    if chosen[-1] >= len(found):
        raise DeviceError(f"there is no GPU {chosen[-1]}, only {', '.join(map(str, found))}")
    return tuple(found[number] for number in chosen)
