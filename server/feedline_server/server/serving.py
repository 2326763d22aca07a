"""`serve`: puts the parts together into a running server, and takes them down again."""

import atexit
import os
import threading
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Self

from prometheus_client import disable_created_metrics

from feedline import InvalidRequestError
from feedline._display.terminal import describe_pipeline, printable
from feedline._protocol.rpc import claim_process, is_forked
from feedline_server.api.access import AccessControl
from feedline_server.api.addresses import ListenAddress, resolve
from feedline_server.api.rpc.listener import GrpcListener
from feedline_server.api.rpc.service import Service
from feedline_server.api.status.http import HttpListener, OverviewCache, StatusViews
from feedline_server.api.status.previews import Previews
from feedline_server.api.tokens import EVERYTHING, Scope
from feedline_server.host.allocator import keep_freed_memory
from feedline_server.host.devices.choosing import has_gpu
from feedline_server.host.limits import Limits
from feedline_server.host.progress import ProgressView, silent
from feedline_server.host.tensorflow import hush_tensorflow, set_up_tensorflow
from feedline_server.pipelines.loading import Pipelines
from feedline_server.server.health import Watchdog
from feedline_server.server.monitor import StatusMonitor
from feedline_server.server.reloading import PipelineReloader, ServerReloader
from feedline_server.server.series import server_series
from feedline_server.server.settings import ServerSettings
from feedline_server.server.supervisor import SecondaryProcesses, SecondarySetup


class Server:
    """A running server, made by `serve`. It works in background threads until it is stopped."""

    target: str
    """The `host:port` to give to `feedline.connect`."""
    http_url: str
    """Where the status page, `/metrics`, `/healthz` and `/readyz` are."""

    def __init__(self) -> None:
        self._http: HttpListener | None = None
        self._reloader: ServerReloader | None = None
        self._parts = ExitStack()
        self._stopping = threading.Lock()
        self._stopped = threading.Event()

    @property
    def summary(self) -> str | None:
        """A text for people that says what is served and where. It is None unless the server is ready."""
        return views.summary(EVERYTHING) if (http := self._http) and (views := http.views) else None

    def reload(self) -> None:
        """Open the pipelines anew, and switch to them. Calls in flight end on the pipelines that they began with.

        Raises:
            PipelineError: If the new pipelines cannot be opened. The old ones then go on serving.
        """
        if (reloader := self._reloader) is None:
            raise InvalidRequestError("the server has stopped")
        reloader.reload()

    def stop(self) -> None:
        """Refuse new calls, finish those in flight within `drain_seconds`, and release the ports and threads."""
        if is_forked():
            return
        with self._stopping:
            self._http = self._reloader = None
            atexit.unregister(self.stop)
            self._parts.close()
            self._stopped.set()

    def wait(self) -> None:
        """Block until another thread stops the server, or until Ctrl-C."""
        while not self._stopped.wait(0.2):  # A signal that reaches another thread does not end an endless wait.
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def serve(pipelines: Pipelines, *, progress: ProgressView = silent, **settings: Any) -> Server:
    """Start a server, and return it once it is ready. Caches go on filling in the background.

    Args:
        pipelines: A `Pipeline` or a `tf.data.Dataset` for each name; or the path of a YAML file, a Python file, or the
            data itself, which may be a URL.
        progress: Shows scans and the filling of caches. `progress(description, unit, total)` must return a context
            manager that gives a function `advance(count, facts="")`.
        settings: The flags of `feedline serve` as keywords, such as `cache_dir="cache"`, `gpus=[0, 1]` or
            `jpeg_index=False`, except those for Ray and the log. Four defaults differ: `port=0`, `http_port=0`,
            `drain_seconds=2` and `processes=1`. Several processes need `pipelines` to be a path, and `processes=None`
            chooses their number as the command does.
    """
    given = ServerSettings().changed(**settings)
    claim_process()
    hush_tensorflow()
    ip = resolve(given.listen.host, given.access)
    plan, path = given.plan_processes(), _path_of(pipelines)
    if plan.processes > 1 and path is None:
        raise InvalidRequestError("several processes need the path of a pipeline file or of the data, not objects")
    limits = Limits.of(plan, given.limits, given.pipelines.cache.shared_cache)

    server = Server()
    with ExitStack() as parts:
        service = Service(plan, limits, parts.enter_context(closing(AccessControl(given.access))))
        own = parts.enter_context(closing(PipelineReloader(pipelines, given.pipelines, service, progress)))
        secondaries = SecondaryProcesses(service.report)
        reloader = ServerReloader(own, secondaries)
        probes = parts.enter_context(ExitStack())  # What goes in here is closed only after the calls have ended.

        # The ports come before the data: one that is taken shows at once, and probes get an answer during a long scan.
        with ListenAddress(ip, given.listen.port).claiming("--port", shared=plan.processes > 1) as address:
            listener = GrpcListener(service, str(address), shared=plan.processes > 1)
        parts.callback(secondaries.close)
        parts.callback(listener.close)
        parts.callback(secondaries.ask_to_stop, limits.drain_seconds)  # So that all processes drain at the same time.
        bound = ListenAddress(ip, listener.port)
        with ListenAddress(ip, given.listen.http_port).claiming("--http-port") as address:
            http = HttpListener(address, partial(server_series, service, reloader), service.guard)
        probes.callback(http.close)

        own.prepare()
        if path is not None:  # The other processes start only now, so that listings and indexes are made once.
            setup = partial(SecondarySetup, path, given.pipelines.changed(rescan=False), limits, given.access, bound)
            secondaries.start(plan, lambda theirs: setup(theirs, own.current.fingerprints()))
        own.adopt()
        probes.callback(StatusMonitor(service, secondaries).close)
        listener.set_serving()
        watchdog = parts.enter_context(closing(Watchdog(own.stuck_seconds, listener.set_healthy)))
        http.fault = lambda: watchdog.fault

        server.target, server.http_url = bound.reachable(), f"http://{ListenAddress(ip, http.port).reachable()}"
        summary = partial(_summary, service, bound, server.http_url)
        http.views = StatusViews(summary, OverviewCache(service, server.target), Previews(service.current))
        parts.callback(setattr, http, "views", None)  # A server that drains is no longer ready.
        server._http, server._reloader, server._parts = http, reloader, parts.pop_all()
    atexit.register(server.stop)
    return server


def dedicate_process(device: str) -> None:
    """Set up a process that does nothing but serve. `serve` does not, since it may run in a user's program."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    keep_freed_memory()
    set_up_tensorflow(device)


def _path_of(pipelines: Pipelines) -> Path | str | None:
    """The path that another process can open. A URL stays text, since a `Path` would lose one of its slashes."""
    if isinstance(pipelines, str) and "://" in pipelines:
        return pipelines
    return Path(os.path.expanduser(pipelines)).absolute() if isinstance(pipelines, str | os.PathLike) else None


def _summary(service: Service, bound: ListenAddress, http_url: str, scope: Scope) -> str:
    current, plan, access, lines = service.current(), service.plan, service.guard.access, []
    catalog = current.catalog
    for name in scope.among(catalog.definitions):
        notes = pipeline.notes if (pipeline := catalog.pipelines.get(name)) else ()
        lines += [describe_pipeline(current.warmer.info(name)), *(f"  {printable(note)}" for note in notes)]
    threads = f"{plan.threads} in {plan.processes} processes" if plan.processes > 1 else plan.threads
    if not catalog.device.gpus and any(each.plan.decodes for each in catalog.pipelines.values()) and has_gpu():
        lines.append("This machine has an NVIDIA GPU. With --device gpu, JPEGs are decoded and resized there.")
    if access.has_files:
        lines.append(str(access))
    lines.append(f"Serving on {bound} (threads: {threads}, image kernel: {catalog.kernel.name})")
    page = http_url.replace("http", "https", 1) if access.tls_cert else http_url
    return "\n".join([*lines, f"Status page at {page}/", f"Metrics at {http_url}/metrics"])
