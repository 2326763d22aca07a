"""`feedline serve`."""

import contextlib
import signal
import time
from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource
from prometheus_client import disable_created_metrics

from feedline import InvalidRequestError
from feedline._display import logs as _logs
from feedline._display.options import option
from feedline._display.progress import WarmingDisplay, show_progress
from feedline_server.commands import options
from feedline_server.core.errors import PipelineError
from feedline_server.host.allocator import keep_freed_memory
from feedline_server.host.limits import MAX_REQUESTS, MAX_TRAINER_REQUESTS
from feedline_server.host.team import THREADS_PER_PROCESS
from feedline_server.server import serving as server

_COUNT = click.IntRange(1)


@click.command()
@options.path
@option("--host", default="127.0.0.1", help="The address to listen on.")
@option("--port", type=click.IntRange(0, 65535), default=50051, help="For gRPC. 0 picks a free one.")
@option("--http-port", type=click.IntRange(0, 65535), default=9051, help="For the status page, metrics and probes.")
@option("--token-file", metavar="FILE", help="Callers need one of its tokens: one a line, and then any pipelines.")
@option("--tls-cert", metavar="PEM", help="The server's certificate. Turns TLS on.")
@option("--tls-key", metavar="PEM", help="That certificate's private key.")
@option("--tls-client-ca", metavar="PEM", help="Callers need a certificate that this authority has signed.")
@option("--private-metrics", is_flag=True, help="Ask for a token or certificate at /metrics too.")
@option("--insecure", is_flag=True, help="Trust the network: accept tokens without TLS or, with none, serve anyone.")
@option(
    "--processes",
    type=click.IntRange(1, 4095),
    help=f"Processes that share the port and the threads.  [default: one for each {THREADS_PER_PROCESS} threads]",
)
@option("--memory", type=_COUNT, metavar="MIB", help="For all processes together.  [default: 80% of what is granted]")
@option("--max-batch", type=_COUNT, metavar="MIB", help="The largest batch.  [default: by --memory, up to 2048]")
@option("--max-upload", type=_COUNT, metavar="MIB", help="The largest request.  [default: by --memory, up to 256]")
@option("--max-requests", type=_COUNT, default=MAX_REQUESTS, help="Requests in flight in each process.")
@option("--max-trainer-requests", type=_COUNT, default=MAX_TRAINER_REQUESTS, help="Of those, for one stream.")
@option("--drain-seconds", type=click.FloatRange(0), default=20.0, help="How long calls get to finish, after SIGTERM.")
@option("--ray", metavar="ADDRESS", help="Run the servers on this Ray cluster.")
@option("--replicas", type=_COUNT, default=1, help="How many servers to run on Ray.")
@options.settings
def serve(path: str, ray: str | None, replicas: int, **settings: Any) -> None:
    """Serve PATH: a file or folder of data, or a pipeline file in YAML or Python.

    SIGHUP opens PATH anew. SIGTERM and Ctrl-C finish the calls in flight, and exit.
    """
    if ray is None and click.get_current_context().get_parameter_source("replicas") != ParameterSource.DEFAULT:
        raise InvalidRequestError("--replicas needs --ray. Without Ray, run `feedline serve` once for each server")
    _logs.set_style(replace(_logs.style(), with_times=True))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        if ray is None:
            _serve_here(path, settings)
        else:
            from feedline_server.ray.fleet import run_fleet

            run_fleet(path, ray, replicas, settings)
    _logs.announce("Stopped.")


def _serve_here(path: str, settings: dict[str, Any]) -> None:
    """Reloads in the main thread, where a signal to stop can interrupt it."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    keep_freed_memory()
    hangups: list[int] = []  # Not an Event, whose lock the interrupted code may hold.
    signal.signal(signal.SIGHUP, lambda number, frame: hangups.append(number))
    with (
        contextlib.closing(WarmingDisplay()) as display,
        server.serve(path, progress=show_progress, on_warming=display.show, **settings) as running,
    ):
        _logs.announce(running.summary or "", target=running.target, http_url=running.http_url)
        while True:
            time.sleep(0.1)
            if hangups:
                hangups.clear()
                with contextlib.suppress(PipelineError):  # It is in the log.
                    running.reload()


def _interrupt(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
    raise KeyboardInterrupt
