"""Turns an image file's bytes into its pixels in a batch. Only the reference kernel imports TensorFlow."""

from feedline_server.kernels.formats import looks_like_image
from feedline_server.kernels.header import read_header
from feedline_server.kernels.interface import (
    FLIP,
    INTERPOLATION,
    INTERPOLATIONS,
    KEPT,
    MAX_PIXELS,
    PASS_WIDTH,
    RAW,
    RESIZED,
    WINDOW,
    EncodedImage,
    Interpolation,
    Kernel,
    Passes,
    Pixels,
    reductions,
)
from feedline_server.kernels.loading import KernelName, load_kernel

__all__ = [
    "FLIP",
    "INTERPOLATION",
    "INTERPOLATIONS",
    "KEPT",
    "MAX_PIXELS",
    "PASS_WIDTH",
    "RAW",
    "RESIZED",
    "WINDOW",
    "EncodedImage",
    "Interpolation",
    "Kernel",
    "KernelName",
    "Passes",
    "Pixels",
    "load_kernel",
    "looks_like_image",
    "read_header",
    "reductions",
]
