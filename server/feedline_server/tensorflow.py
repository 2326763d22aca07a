"""Imports TensorFlow, late and quietly. It takes seconds, and a mistake in a pipeline file should show at once."""

import contextlib
import functools
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_FATAL_ONLY = "3"  # Errors still arrive, as exceptions.
# While its libraries load, TensorFlow logs whatever that level is. This passes on all but its notices: the lines of
# the severities I and W, and those about plugins that it has registered twice.
_SIEVE = r"""
import re, sys
noise = re.compile(rb"[IW]\d{4} |E\d{4} .*Unable to register|WARNING: All log messages before|To enable the following")
for line in sys.stdin.buffer:
    if not noise.match(line):
        sys.stderr.buffer.write(line)
        sys.stderr.buffer.flush()
"""
_SIEVE_SECONDS = 1.0
_off_gpus = False


@functools.cache
def import_tensorflow() -> Any:
    hush_tensorflow()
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


def hush_tensorflow() -> None:
    """Whoever imports it in this process, such as a pipeline file. Not at the log level debug, nor if the user has set
    a level of TensorFlow's own that lets more through. Child processes inherit either."""
    if logging.getLogger("feedline").level == logging.DEBUG:
        os.environ.setdefault(_LEVEL, "0")
    if os.environ.setdefault(_LEVEL, _FATAL_ONLY) == _FATAL_ONLY and _QuietImport not in sys.meta_path:
        sys.meta_path.insert(0, _QuietImport)


class _QuietImport:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "tensorflow" or (spec := PathFinder.find_spec(name, path)) is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_quietly(module: ModuleType) -> None:
            with _sieved() if sys.__stderr__ else contextlib.nullcontext():
                run(module)

        spec.loader.exec_module = run_quietly  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def _sieved() -> Iterator[None]:
    """Standard error goes through another process, so the last words of a crash come out even though this one dies."""
    try:
        sieve = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SIEVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Out of the reach of Ctrl-C.
        )
    except OSError:
        yield
        return
    assert sieve.stdin is not None
    with sieve.stdin:
        real = os.dup(2)
        os.dup2(sieve.stdin.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(real, 2)
        os.close(real)
        # It ends now, unless a process that was started meanwhile still writes to it.
        (reaper := threading.Thread(target=sieve.wait, name="feedline-sieve", daemon=True)).start()
        reaper.join(_SIEVE_SECONDS)
