"""Imports TensorFlow, late and quietly. It takes seconds, and a mistake in a pipeline file should show at once."""

import contextlib
import functools
import os
from typing import Any

_off_gpus = False


@functools.cache
def import_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    if _off_gpus:
        with contextlib.suppress(RuntimeError):  # A pipeline file has already run an op.
            tensorflow.config.set_visible_devices([], "GPU")
    return tensorflow


def keep_off_gpus() -> None:
    """For a process that only serves, on the CPU. The GPUs' memory is the trainers'."""
    global _off_gpus
    _off_gpus = True
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
