"""`feedline serve`."""

import contextlib
import logging
import signal
from typing import Any

import click
from prometheus_client import disable_created_metrics

from feedline._cli.options import option
from feedline._cli.progress import WarmingDisplay, show_progress
from feedline_server import server
from feedline_server.allocator import keep_freed_memory
from feedline_server.commands import options
from feedline_server.processes.team import THREADS_PER_PROCESS


@click.command()
@options.path
@option("--host", default="127.0.0.1", help="The address to listen on.")
@option("--port", type=click.IntRange(0, 65535), default=50051, help="For gRPC. 0 picks a free one.")
@option("--http-port", type=click.IntRange(0, 65535), default=9051, help="For metrics and probes. 0 picks a free one.")
@option("--insecure", is_flag=True, help="Listen beyond loopback, where anyone on the network can read the data.")
@option(
    "--processes",
    type=click.IntRange(1, 4095),
    help=f"Processes that share the port and the threads.  [default: one for each {THREADS_PER_PROCESS} threads]",
)
@options.settings
def serve(path: Any, **settings: Any) -> None:
    """Serve PATH: a file or folder of data, or a pipeline file in YAML or Python."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    keep_freed_memory()
    logging.getLogger("feedline").setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(WarmingDisplay()) as display,
        server.serve(path, progress=show_progress, on_warming=display.show, **settings) as running,
    ):
        click.echo(running.summary)
        running.wait()
    click.echo("Stopped.")


def _interrupt(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
    raise KeyboardInterrupt
