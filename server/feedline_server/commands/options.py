"""The options that the server's commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

import click

from feedline._display.options import logs, option
from feedline_server.host.limits import SHARED_CACHE_MIB
from feedline_server.host.tensorflow import hush_tensorflow, keep_off_gpus
from feedline_server.kernels import KernelName
from feedline_server.pipelines.opening import OBJECT_CACHE_MIB

path = click.argument("path", type=click.Path())  # As text, since it may be a URL.
cache_dir = option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where indexes and caches are kept.  [default: the user's cache folder]",
)
labels = option("--labels", metavar="FIELD", help="The field that holds the labels, for data without a pipeline file.")
threads = option("--threads", type=click.IntRange(1, 4095), help="Threads that decode.  [default: the cores granted]")
kernel = option(
    "--kernel",
    type=click.Choice(get_args(KernelName)),
    help="The image kernel.  [default: native, if it was built; cuda on a GPU]",
)
rescan = option("--rescan", is_flag=True, help="List large folders anew, and not from their saved listings.")
jpeg_index = option(
    "--no-jpeg-index",
    "jpeg_index",
    is_flag=True,
    callback=lambda context, parameter, given: not given,
    help="Neither use nor make seek indexes for JPEGs.",
)
shared_cache = option(
    "--shared-cache",
    type=click.IntRange(0),
    default=SHARED_CACHE_MIB,
    metavar="MIB",
    help="For finished rows that other trainers may want too.",
)
object_cache = option(
    "--object-cache",
    type=click.IntRange(0),
    default=OBJECT_CACHE_MIB,
    metavar="MIB",
    help="Disk for copies of what is read from object storage. 0 keeps none.",
)


def _note_device(context: click.Context, parameter: click.Parameter, device: str) -> str:
    hush_tensorflow()
    if device == "cpu":
        keep_off_gpus()
    return device


def _parse_gpus(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> list[int] | Literal["all"] | None:
    if text is None:
        return None
    try:
        return "all" if text == "all" else [int(each) for each in text.split(",")]
    except ValueError:
        raise click.BadParameter(f'expected numbers such as 0,1, or "all", not {text!r}') from None


device = option(
    "--device",
    type=click.Choice(["cpu", "gpu"]),
    default="cpu",
    callback=_note_device,
    help="Where to decode and resize.",
)
gpus = option("--gpus", metavar="0,1|all", callback=_parse_gpus, help="The GPUs to use together.  [default: 0]")
gpu_memory = option(
    "--gpu-memory", type=click.IntRange(1), metavar="MIB", help="The most to use of each GPU.  [default: all of it]"
)


def settings(command: Callable[..., None]) -> Callable[..., None]:
    """Those of `opening.Settings`, and of the log."""
    command = object_cache(device(gpus(gpu_memory(logs(command)))))
    return labels(cache_dir(threads(kernel(rescan(jpeg_index(shared_cache(command)))))))
