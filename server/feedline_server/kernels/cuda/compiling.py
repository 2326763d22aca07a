"""Compiles the device code with NVRTC, which needs neither a GPU nor a driver."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from feedline_server.core.errors import DeviceError
from feedline_server.kernels import _native

_SOURCES = Path(_native.__file__).with_name("device")


@dataclass(frozen=True)
class Compiled:
    image: bytes
    report: str
    """The assembler's report of each entry point's registers and spills."""


@cache
def compile_for(architecture: int) -> Compiled:
    """Compiles for an architecture, such as 90 for `sm_90`. A GPU newer than NVRTC gets PTX, which its driver
    compiles."""
    try:
        known = _call("nvrtcGetSupportedArchs")
    except RuntimeError as error:
        raise DeviceError(f"NVRTC cannot be loaded ({error}). Feedline's extra `cuda12` or `cuda13` has it") from None
    if architecture < min(known):
        raise DeviceError(f"the GPU's architecture is sm_{architecture}, and this NVRTC needs sm_{min(known)} or later")
    kind = "CUBIN" if architecture in known else "PTX"
    target = f"sm_{architecture}" if kind == "CUBIN" else f"compute_{max(n for n in known if n < architecture)}"
    options = [f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space"]
    options += [f"--include-path={_SOURCES}", "--ptxas-options=--verbose"]

    program = _call("nvrtcCreateProgram", b'#include "stages.h"', b"feedline.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        report = _result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC cannot compile the kernel for {target} ({status.name}): {report}")
        return Compiled(_result(program, kind), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _result(program: Any, name: str) -> bytes:
    result = bytearray(_call(f"nvrtcGet{name}Size", program))
    _call(f"nvrtcGet{name}", program, result)
    return bytes(result)


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(nvrtc, name)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC answers {name} with {status.name}")
    return results[0] if results else None
