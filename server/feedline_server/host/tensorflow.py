"""Imports TensorFlow late and quietly, and limits its use of GPUs.

The import takes seconds, so only pipelines that have TensorFlow code pay for it.
"""

import contextlib
import functools
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.host.devices.device import Device

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_FATAL_ONLY = "3"  # Errors still reach the program, as exceptions.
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
_log = logging.getLogger("feedline")


def import_tensorflow() -> Any:
    if "tensorflow" not in sys.modules:
        hush_tensorflow()
    import tensorflow

    return tensorflow


def is_dataset(value: object) -> bool:
    """Tells whether a value is a `tf.data.Dataset`, without importing TensorFlow."""
    return any(
        kind.__name__ == "DatasetV2" and kind.__module__.startswith("tensorflow") for kind in type(value).__mro__
    )


def on_import(set_up: Callable[[Any], None]) -> None:
    """Calls `set_up(tensorflow)` once anything in this process has imported it. Only the last function waits."""
    if sys.modules.get("tensorflow"):
        set_up(import_tensorflow())
    else:
        _Import.hook().set_up = set_up


def set_up_tensorflow(device: str) -> None:
    """Sets up a process of Feedline's own. On the CPU it hides all GPUs, to leave their memory to the trainers."""

    def hide_gpus(tf: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The program has already run an op.
            tf.config.set_visible_devices([], "GPU")

    hush_tensorflow()
    if device == "cpu":
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        on_import(hide_gpus)


def hush_tensorflow() -> None:
    """Silences TensorFlow's notices in this process and its children, whatever code imports it.

    Nothing is silenced at the log level debug, or if the user has set TensorFlow's own level to show more.
    """
    if logging.getLogger("feedline").level == logging.DEBUG:
        os.environ.setdefault(_LEVEL, "0")
    if os.environ.setdefault(_LEVEL, _FATAL_ONLY) == _FATAL_ONLY:
        _Import.hook().quiet = True


class _Import:
    """An import hook that filters TensorFlow's output while it loads, and then sets it up."""

    quiet = False
    set_up: Callable[[Any], None] | None = None

    @classmethod
    @functools.cache
    def hook(cls) -> "_Import":
        sys.meta_path.insert(0, hook := cls())
        return hook

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "tensorflow" or (spec := PathFinder.find_spec(name, path)) is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_set_up(module: ModuleType) -> None:
            with _sieved() if self.quiet and sys.__stderr__ else contextlib.nullcontext():
                run(module)
            if self.set_up is not None:
                self.set_up(module)

        spec.loader.exec_module = run_and_set_up  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def _sieved() -> Iterator[None]:
    """Filters standard error through another process, so that the last words of a crash still appear."""
    try:
        sieve = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SIEVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not reach the filter.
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
        # The filter ends now, unless a process that was started meanwhile still writes to it.
        (reaper := threading.Thread(target=sieve.wait, name="feedline-sieve", daemon=True)).start()
        reaper.join(_SIEVE_SECONDS)


def confine(device: Device) -> None:
    """Shows TensorFlow only the device's GPUs, and limits it to its share of each. Call this before any op runs.

    By default TensorFlow would take all the memory of every GPU.
    """
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # TensorFlow's API cannot combine growth with a limit.
    on_import(partial(_confine, device))


def _confine(device: Device, tf: Any) -> None:
    config = tf.config
    found = config.list_physical_devices("GPU")
    chosen = [found[gpu.number] for gpu in device.gpus if gpu.number < len(found)]
    share = [config.LogicalDeviceConfiguration(memory_limit=device.tensorflow_memory >> 20)]
    try:
        config.set_visible_devices(chosen, "GPU")
        for each in chosen:
            config.set_logical_device_configuration(each, share)
    except (RuntimeError, ValueError):
        _log.warning(
            "TensorFlow was set up before the server started, so its GPU memory cannot be limited. Unless the program "
            "has done that, it may leave none for a trainer."
        )


def places_on(device: Device) -> list[str]:
    """Returns the names for `tf.device` under which batch steps run: one for each GPU, or the CPU's."""
    if not device.gpus:
        return ["/CPU:0"]
    if len({gpu.model for gpu in device.gpus}) > 1:
        raise PipelineError(f"batch_steps: {device.model} round differently. With --gpus, choose GPUs of one model")
    config = import_tensorflow().config
    found, visible = config.list_physical_devices("GPU"), config.get_visible_devices("GPU")
    for gpu in device.gpus:
        if gpu.number >= len(found) or found[gpu.number] not in visible:
            raise PipelineError(
                f"batch_steps: TensorFlow does not see {gpu}. It needs CUDA libraries of its own, which Feedline's "
                "`gpu` extra installs"
            )
    return [f"/GPU:{visible.index(found[gpu.number])}" for gpu in device.gpus]
