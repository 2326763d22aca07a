"""`feedline serve`."""

import contextlib
import signal
import time
from collections.abc import Callable
from dataclasses import replace

import click
from click.core import ParameterSource

from feedline import InvalidRequestError
from feedline._display import logs as _logs
from feedline._display.options import option
from feedline._display.progress import show_progress
from feedline_server.commands import options
from feedline_server.core.errors import PipelineError
from feedline_server.server import serving
from feedline_server.server.settings import ServerSettings

_TICK_SECONDS = 0.2


@click.command()
@options.path
@option(
    "--ray",
    metavar="ADDRESS",
    help='Run the servers on the Ray cluster whose head is at this host:port, or "auto".',
)
@option("--replicas", type=click.IntRange(1, 65535), default=1, help="How many servers --ray keeps running.")
@options.settings(ServerSettings().changed(port=50051, http_port=9051, processes=None, drain_seconds=20.0))
def serve(path: str, ray: str | None, replicas: int, settings: ServerSettings) -> None:
    """Serve batches from PATH to trainers.

    PATH is a pipeline file in YAML or Python, or the data itself: a file, a folder or a bucket's URL. The server prints
    its pipelines and its addresses when it is ready.

    SIGHUP opens PATH anew, and the old pipelines go on serving if that fails. SIGTERM or Ctrl-C lets the calls in
    flight finish, and exits. A second signal ends the server at once.
    """
    if ray is None and click.get_current_context().get_parameter_source("replicas") != ParameterSource.DEFAULT:
        raise InvalidRequestError("--replicas needs --ray. Without Ray, run `feedline serve` once for each server")
    _logs.set_style(replace(_logs.style(), with_times=True))
    hangups: list[int] = []  # A handler must not use an Event, whose lock the interrupted code may hold.
    signal.signal(signal.SIGHUP, lambda number, frame: hangups.append(number))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)

    with contextlib.suppress(KeyboardInterrupt):
        if ray is None:
            serving.dedicate_process(settings.pipelines.compute.device)
            with serving.serve(path, progress=show_progress, **settings.keywords()) as server:
                _logs.announce(server.summary or "", target=server.target, http_url=server.http_url)
                _run_until_stopped(hangups, server.reload)
        else:
            from feedline_server.ray.fleet import start_fleet

            with start_fleet(path, ray, replicas, settings) as fleet:
                _run_until_stopped(hangups, fleet.reload, fleet.tend)
    _logs.announce("Stopped.")


def _run_until_stopped(hangups: list[int], reload: Callable[[], None], tick: Callable[[], None] = lambda: None) -> None:
    """Reloads happen here in the main thread, where a signal to stop can interrupt them."""
    while True:
        tick()
        time.sleep(_TICK_SECONDS)
        if hangups:
            hangups.clear()
            with contextlib.suppress(PipelineError):  # The server has logged it.
                reload()


def _interrupt(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
    raise KeyboardInterrupt
