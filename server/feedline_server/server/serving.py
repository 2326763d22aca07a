"""`serve`: puts the parts together into a running server, and takes them down again."""

import atexit
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

from prometheus_client import CollectorRegistry

from feedline import InvalidRequestError
from feedline._display.terminal import describe_pipeline, printable
from feedline._protocol.arguments import whole_number
from feedline._transport import fork as _fork
from feedline_server.api.access import EVERYTHING, Access, Guard, Scope
from feedline_server.api.addresses import Address, resolve
from feedline_server.api.http.listener import HttpListener, Views
from feedline_server.api.rpc.listener import Listener
from feedline_server.api.rpc.service import Service
from feedline_server.api.status.monitor import Monitor
from feedline_server.api.status.overviews import Overviews, WaitSeries
from feedline_server.api.status.previews import Previews
from feedline_server.engine.pipeline_set import OnWarming
from feedline_server.host.devices.choosing import has_gpu, most_processes
from feedline_server.host.devices.series import DeviceSeries
from feedline_server.host.limits import MAX_REQUESTS, MAX_TRAINER_REQUESTS, SHARED_CACHE_MIB, Limits, processes_within
from feedline_server.host.progress import Progress, silent
from feedline_server.host.team import Team
from feedline_server.host.tensorflow import hush_tensorflow
from feedline_server.kernels import KernelName
from feedline_server.pipelines.loading import Pipelines
from feedline_server.pipelines.opening import OBJECT_CACHE_MIB, Settings
from feedline_server.server.editions.reloads import Reloads, UpkeepSeries
from feedline_server.server.editions.succession import Succession
from feedline_server.server.ports import claiming_shared
from feedline_server.server.processes.siblings import Brief, Siblings


class Server:
    """A running server, made by `serve`. It works in background threads until it is stopped."""

    target: str
    """`host:port`, for `feedline.connect`."""
    http_url: str
    """Where the status page, `/metrics`, `/healthz` and `/readyz` are."""

    def __init__(self) -> None:
        self._views: Views | None = None
        self._reloads: Reloads | None = None
        self._parts = ExitStack()
        self._stopping = threading.Lock()
        self._stopped = threading.Event()

    @property
    def summary(self) -> str | None:
        """What is served and where, for people. None unless the server is ready."""
        return views.summary(EVERYTHING) if (views := self._views) else None

    def reload(self) -> None:
        """Open the pipelines anew while the old ones serve, and then serve those. Calls in flight end as they began.

        Raises:
            PipelineError: If they cannot be opened. The old ones then go on serving.
        """
        if (reloads := self._reloads) is None:
            raise InvalidRequestError("the server has stopped")
        reloads.reload()

    def stop(self) -> None:
        """Refuse new calls, finish those in flight within `drain_seconds`, and release the ports and threads."""
        if _fork.is_forked():
            return
        with self._stopping:
            self._views = self._reloads = None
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


def serve(
    pipelines: Pipelines,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    http_port: int = 0,
    labels: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    processes: int | None = 1,
    kernel: KernelName | None = None,
    device: Literal["cpu", "gpu"] = "cpu",
    gpus: Sequence[int] | Literal["all"] | None = None,
    gpu_memory: int | None = None,
    token_file: str | os.PathLike[str] | None = None,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    tls_client_ca: str | os.PathLike[str] | None = None,
    private_metrics: bool = False,
    insecure: bool = False,
    rescan: bool = False,
    jpeg_index: bool = True,
    shared_cache: int = SHARED_CACHE_MIB,
    object_cache: int = OBJECT_CACHE_MIB,
    memory: int | None = None,
    max_batch: int | None = None,
    max_upload: int | None = None,
    max_requests: int = MAX_REQUESTS,
    max_trainer_requests: int = MAX_TRAINER_REQUESTS,
    drain_seconds: float = 2.0,
    progress: Progress = silent,
    on_warming: OnWarming = lambda name, warming: None,
) -> Server:
    """Start a server, and return it once it is ready. Caches go on filling in the background.

    Args:
        pipelines: Pipelines by name; or the path of a YAML file, a Python file, or the data itself, which may be a URL.
        host: Where to listen. Beyond loopback it needs TLS with `token_file` or `tls_client_ca`, or `insecure`.
        port: For gRPC. 0 picks a free one.
        http_port: For the status page, metrics and probes. 0 picks a free one.
        labels: The field that holds the labels, when `pipelines` is the data itself.
        cache_dir: Where indexes and caches are kept. Defaults to the user's cache folder.
        threads: How many threads decode. Defaults to the cores that the process is granted.
        processes: How many processes share those threads and the port; with None, one for each 4 threads. Several
            need `pipelines` to be a path, which each of them opens.
        kernel: The image kernel. Defaults to the native one, or with a warning to the reference if that was not built.
        device: Where images are decoded and resized, and where `BatchMap` runs.
        gpus: CUDA's numbers of those to use together. Defaults to the first.
        gpu_memory: The most MiB to use of each, so that a trainer can have the rest.
        token_file: Callers need one of its tokens. Each line has one, and then any pipelines that it is limited to.
        tls_cert: A PEM file of the server's certificate, and of its chain. Turns TLS on.
        tls_key: A PEM file of that certificate's private key.
        tls_client_ca: A PEM file of authorities. Callers need a certificate that one of them has signed.
        private_metrics: Guard `/metrics` as the status page is guarded.
        insecure: Trust the network of `host`: accept tokens without TLS or, with no `token_file`, serve anyone.
        rescan: List large folders anew, and not from their saved listings.
        jpeg_index: Use seek indexes for JPEGs, and make them while the server is idle.
        shared_cache: MiB of finished rows to keep for other trainers that want the same. 0 shares nothing.
        object_cache: MiB of disk for copies of what is read from object storage. 0 keeps none.
        memory: MiB for all processes together. Defaults to four fifths of the machine's, or of its container's limit.
        max_batch: MiB for one batch. Defaults to what `memory` has room for, up to 2,048.
        max_upload: MiB for one request to `Client.load`. Defaults to what `memory` has room for, up to 256.
        max_requests: How many requests for batches each process has in flight.
        max_trainer_requests: How many of those may be one stream's.
        drain_seconds: How long `Server.stop` waits for the calls in flight.
        progress: Is told how long scans advance.
        on_warming: Is told how a pipeline's cache fills, several times a second, and None at the end.
    """
    _fork.claim_process()
    hush_tensorflow()
    settings = Settings(labels, cache_dir, threads, kernel, rescan, jpeg_index, shared_cache, object_cache=object_cache)
    access = Access.of(token_file, tls_cert, tls_key, tls_client_ca)
    if private_metrics and not access.keeps_strangers_out:
        raise InvalidRequestError("--private-metrics needs --token-file or --tls-client-ca")
    ip = resolve(host, access, insecure)
    rpc_address = Address(ip, whole_number("port", port, 0, bits=16))
    http_address = Address(ip, whole_number("http_port", http_port, 0, bits=16))

    team, path = Team.of(settings.cores, processes), _path_of(pipelines)
    if processes is None:
        on_device = most_processes(gpu_memory) if device == "gpu" else team.processes
        team = replace(team, processes=min(team.processes, on_device, processes_within(memory)))
    if team.processes > 1 and path is None:
        raise InvalidRequestError("several processes need the path of a pipeline file or of the data, not objects")
    settings = replace(settings, threads=team.own_threads, processes=team.processes)
    settings = replace(settings, device=device, gpus=gpus, gpu_memory=gpu_memory)
    limits = Limits.of(
        team,
        memory=memory,
        shared_cache=shared_cache,
        max_batch=max_batch,
        max_upload=max_upload,
        max_requests=max_requests,
        max_trainer_requests=max_trainer_requests,
        drain_seconds=drain_seconds,
    )
    settings = replace(settings, held_bytes=limits.held_memory)

    server, registry = Server(), CollectorRegistry()
    with ExitStack() as parts:
        guard = parts.enter_context(closing(Guard(access)))
        service = Service(team, limits, guard)
        succession = parts.enter_context(closing(Succession(pipelines, settings, service, progress, on_warming)))
        siblings, upkeep = Siblings(service.report), UpkeepSeries(succession.names, lambda: guard.is_current)
        catalog = succession.current.catalog
        device_series = DeviceSeries(catalog.device, catalog.kernel.name, succession.names)
        for series in (siblings, device_series, upkeep, WaitSeries(service)):
            registry.register(series)
        probes = parts.enter_context(ExitStack())  # Filled below, and closed only after the calls have ended.
        # The ports come before the data: one that is taken shows at once, and probes get an answer during a long scan.
        listener = _claim_port(service, rpc_address, shared=team.processes > 1)
        parts.callback(siblings.close)
        parts.callback(listener.close)
        parts.callback(siblings.ask_to_stop, limits.drain_seconds)  # So that all finish their calls at the same time.
        bound = Address(ip, listener.port)
        with http_address.claiming("--http-port"):
            http = HttpListener(
                http_address, registry, lambda: server._views, guard, private_metrics=private_metrics, insecure=insecure
            )
        probes.callback(http.close)

        succession.prepare()
        if path is not None:  # Only now, so that listings and indexes are made once.
            siblings.start(team, partial(_brief, Brief(path, settings, limits, access, bound, team, {}), succession))
        succession.adopt()
        probes.callback(Monitor(team, lambda: succession.current, siblings, service.publish).close)
        listener.set_serving()
        server._parts = parts.pop_all()
    atexit.register(server.stop)

    server.target, server.http_url = bound.reachable(), f"http://{Address(ip, http.port).reachable()}"
    server._reloads = Reloads(succession, siblings, upkeep)
    describe = partial(_describe, succession, team, access, bound, server.http_url)
    server._views = Views(
        describe, Overviews(service, succession.names, server.target), Previews(lambda: succession.current)
    )
    return server


def _path_of(pipelines: Pipelines) -> Path | str | None:
    """What another process can open. A URL stays text, since a path would lose one of its slashes."""
    if isinstance(pipelines, str) and "://" in pipelines:
        return pipelines
    return Path(os.path.expanduser(pipelines)).absolute() if isinstance(pipelines, str | os.PathLike) else None


def _claim_port(service: Service, address: Address, *, shared: bool) -> Listener:
    if shared:
        with claiming_shared(address, "--port") as chosen:
            return Listener(service, str(chosen), shared=True)
    with address.claiming("--port"):
        return Listener(service, str(address))


def _brief(first: Brief, succession: Succession, sibling: Team) -> Brief:
    settings = replace(first.settings, threads=sibling.own_threads, rescan=False)
    return replace(first, settings=settings, team=sibling, fingerprints=succession.current.fingerprints())


def _describe(succession: Succession, team: Team, access: Access, bound: Address, http_url: str, scope: Scope) -> str:
    edition, lines = succession.current, []
    catalog = edition.catalog
    for name in scope.among(catalog.definitions):
        notes = pipeline.notes if (pipeline := catalog.pipelines.get(name)) else ()
        lines += [describe_pipeline(edition.warmer.info(name)), *(f"  {printable(note)}" for note in notes)]
    threads = f"{team.threads} in {team.processes} processes" if team.processes > 1 else team.threads
    if not catalog.device.gpus and any(each.route.renders for each in catalog.pipelines.values()) and has_gpu():
        lines.append("This machine has an NVIDIA GPU. With --device gpu, JPEGs are decoded and resized there.")
    if access != Access():
        lines.append(str(access))
    lines.append(f"Serving on {bound} (threads: {threads}, image kernel: {catalog.kernel.name})")
    page = http_url.replace("http", "https", 1) if access.tls_cert else http_url
    return "\n".join([*lines, f"Status page at {page}/", f"Metrics at {http_url}/metrics"])
