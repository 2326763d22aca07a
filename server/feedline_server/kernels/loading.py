"""Chooses a kernel and its painter, and explains why the native kernel is missing if it is."""

import importlib
import logging
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from feedline._protocol.arguments import unknown
from feedline_server.core.errors import PipelineError
from feedline_server.host.devices.device import CPU, Device
from feedline_server.kernels.budget import MemoryBudget
from feedline_server.kernels.interface import Kernel
from feedline_server.kernels.operations import Painter
from feedline_server.kernels.reference_painter import ReferencePainter

KernelName: TypeAlias = Literal["native", "reference", "cuda"]

_MODULE = f"{__package__}._native"
_REMEDY = """\
To get it, install a C++ compiler, Python's headers and libjpeg-turbo:
  Debian, Ubuntu:  sudo apt install g++ python3-dev libjpeg-dev
  Fedora, RHEL:    sudo dnf install gcc-c++ python3-devel libjpeg-turbo-devel
  macOS:           xcode-select --install; brew install jpeg-turbo
Then reinstall Feedline from where you got it. In a checkout:
  pip install --force-reinstall --no-deps --no-cache-dir ."""


def load_kernel(
    name: KernelName | None = None, device: Device = CPU, threads: int = 1, budget: MemoryBudget | None = None
) -> Kernel:
    """Loads a kernel whose threads claim the memory for large images from one budget.

    The default is the CUDA kernel on GPUs, and the native kernel on the CPU. If the native kernel has not been built,
    the default is the reference kernel, with a warning.
    """
    if name is not None and name not in get_args(KernelName):
        raise PipelineError(unknown("image kernel", name, get_args(KernelName)))
    if device.gpus and name not in (None, "cuda"):
        raise PipelineError(f"the {name} kernel runs only on the CPU; leave out --kernel or --device gpu")
    name = "cuda" if device.gpus else name
    if name != "reference":
        reason = _why_native_is_missing()
        if reason is None and name == "cuda":
            from feedline_server.kernels.cuda.opening import open_cuda_kernel

            return open_cuda_kernel(device, threads, budget)
        if reason is None:
            from feedline_server.kernels.native import NativeKernel

            return NativeKernel(budget)
        problem = f"The native image kernel is not available: {reason}."
        if name is not None:
            raise PipelineError(f"{problem}{' The CUDA kernel is built on it.' * (name == 'cuda')}\n{_REMEDY}")
        logging.getLogger("feedline").warning(
            "%s\nImages go through the reference kernel instead, which is SEVERAL TIMES SLOWER.\n%s", problem, _REMEDY
        )

    from feedline_server.kernels.reference import ReferenceKernel

    return ReferenceKernel(budget)


def _why_native_is_missing() -> str | None:
    try:
        importlib.import_module(_MODULE)
    except ModuleNotFoundError:
        # A failed build leaves a note in the module's place. An editable install has two folders to search.
        for folder in importlib.import_module(__package__).__path__:
            if (note := Path(folder, "build_failure.txt")).exists():
                return f"when Feedline was installed, {note.read_text(errors='replace').strip()}"
        return "it has not been built for this Python"
    except ImportError as error:
        return f"it was built, but does not load ({error})"
    return None


def painter_for(kernel: Kernel) -> Painter:
    """Returns the painter that goes with a kernel. Every painter works on the CPU, whichever kernel has decoded."""
    if kernel.name == "reference":
        return ReferencePainter(kernel.budget)
    from feedline_server.kernels.native import NativePainter

    return NativePainter(kernel.budget)
