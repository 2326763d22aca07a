"""Chooses the painter that goes with a kernel."""

from feedline_server.kernels.interface import Kernel
from feedline_server.kernels.operations import Painter
from feedline_server.kernels.reference_painter import ReferencePainter

__all__ = ["painter_for"]


def painter_for(kernel: Kernel) -> Painter:
    """It works on the CPU, whatever has decoded. If the native one is missing, `load_kernel` has said why."""
    if kernel.name == "reference":
        return ReferencePainter()
    try:
        from feedline_server.kernels.native_painter import NativePainter
    except ImportError:
        return ReferencePainter()
    return NativePainter()
