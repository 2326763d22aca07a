"""The options that the server's commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from feedline._cli.options import option
from feedline_server.opening import SHARED_CACHE_MIB

path = click.argument("path", type=click.Path(path_type=Path))
cache_dir = option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where indexes and caches are kept.  [default: the user's cache folder]",
)
labels = option("--labels", metavar="FIELD", help="The field that holds the labels, for data without a pipeline file.")
threads = option("--threads", type=click.IntRange(1, 4095), help="Threads that decode.  [default: the cores granted]")
kernel = option(
    "--kernel",
    type=click.Choice(["native", "reference"]),
    help="The image kernel.  [default: native, if it was built]",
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


def settings(command: Callable[..., None]) -> Callable[..., None]:
    """Those of `opening.Settings`."""
    return labels(cache_dir(threads(kernel(rescan(jpeg_index(shared_cache(command)))))))
