"""TensorFlow's share of the device. Left alone, it would take all the memory of every GPU."""

import logging
import os
from functools import partial
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.host.devices.device import Device
from feedline_server.host.tensorflow import import_tensorflow, on_import

_log = logging.getLogger("feedline")


def confine(device: Device) -> None:
    """Show TensorFlow only the device's GPUs, and let it grow to its share of each, if it is ever imported. Call this
    before any op runs."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Its API cannot combine growth with a limit.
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
    """The names for `tf.device` under which batch steps run, one for each GPU."""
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
