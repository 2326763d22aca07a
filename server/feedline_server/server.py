"""`serve`: puts the parts together into a running server, and takes them down again."""

import atexit
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from prometheus_client import CollectorRegistry

from feedline import InvalidRequestError, Warming, _fork
from feedline._arguments import whole_number
from feedline._terminal import describe_pipeline, printable
from feedline_server.addresses import Address, resolve
from feedline_server.devices.choosing import has_gpu, most_processes
from feedline_server.devices.series import DeviceSeries
from feedline_server.engine.catalog import Catalog
from feedline_server.engine.indexer import Indexer
from feedline_server.engine.scheduler import Scheduler
from feedline_server.engine.warmer import Warmer
from feedline_server.errors import PipelineError
from feedline_server.http.listener import HttpListener
from feedline_server.kernels import KernelName
from feedline_server.loading import Pipelines
from feedline_server.metrics import Metrics
from feedline_server.opening import SHARED_CACHE_MIB, Settings, catalog_of
from feedline_server.processes.reports import Report
from feedline_server.processes.siblings import Brief, Siblings
from feedline_server.processes.team import Team, claiming_shared
from feedline_server.progress import Progress, Pulse, silent
from feedline_server.rpc.listener import Listener
from feedline_server.rpc.service import Service


class Server:
    """A running server, made by `serve`. It works in background threads until it is stopped."""

    target: str
    """`host:port`, for `feedline.connect`."""
    http_url: str
    """Where `/metrics`, `/healthz` and `/readyz` are."""

    def __init__(self) -> None:
        self._describe: Callable[[], str] | None = None
        self._parts = ExitStack()
        self._stopping = threading.Lock()
        self._stopped = threading.Event()

    @property
    def summary(self) -> str | None:
        """What is served and where, for people. None unless the server is ready."""
        return describe() if (describe := self._describe) else None

    def stop(self) -> None:
        """Finish the calls in flight, for a moment at most, and release the ports and threads."""
        if _fork.is_forked():
            return
        with self._stopping:
            self._describe = None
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
    gpu_hardware_decoder: bool = False,
    insecure: bool = False,
    rescan: bool = False,
    jpeg_index: bool = True,
    shared_cache: int = SHARED_CACHE_MIB,
    progress: Progress = silent,
    on_warming: Callable[[str, Warming | None], None] = lambda name, warming: None,
) -> Server:
    """Start a server, and return it once it is ready. Caches go on filling in the background.

    Args:
        pipelines: Pipelines by name; or the path of a YAML file, a Python file, or the data itself.
        host: The address to listen on. Any but a loopback address needs `insecure`.
        port: For gRPC. 0 picks a free one.
        http_port: For metrics and probes. 0 picks a free one.
        labels: The field that holds the labels, when `pipelines` is the data itself.
        cache_dir: Where indexes and caches are kept. Defaults to the user's cache folder.
        threads: How many threads decode. Defaults to the cores that the process is granted.
        processes: How many processes share those threads and the port; with None, one for each 4 threads. Several
            need `pipelines` to be a path, which each of them opens.
        kernel: The image kernel. Defaults to the native one, or with a warning to the reference if that was not built.
        device: Where images are decoded and resized, and where `BatchMap` runs.
        gpus: CUDA's numbers of those to use together. Defaults to the first.
        gpu_memory: The most MiB to use of each, so that a trainer can have the rest.
        gpu_hardware_decoder: Use the JPEG engines that some GPUs have.
        insecure: Allow anyone who can reach `host` to read the data.
        rescan: List large folders anew, and not from their saved listings.
        jpeg_index: Use seek indexes for JPEGs, and make them while the server is idle.
        shared_cache: MiB of finished rows to keep for other trainers that want the same. 0 shares nothing.
        progress: Is told how long scans advance.
        on_warming: Is told how a pipeline's cache fills, several times a second, and None at the end.
    """
    _fork.claim_process()
    settings, pulse = Settings(labels, cache_dir, threads, kernel, rescan, jpeg_index, shared_cache), Pulse(progress)
    ip = resolve(host, insecure)
    rpc_address = Address(ip, whole_number("port", port, 0, bits=16))
    http_address = Address(ip, whole_number("http_port", http_port, 0, bits=16))

    team = Team.of(settings.cores, processes)
    if device == "gpu" and processes is None:
        team = replace(team, processes=min(team.processes, most_processes(gpu_memory)))
    path = Path(os.path.expanduser(pipelines)).absolute() if isinstance(pipelines, str | os.PathLike) else None
    if team.processes > 1 and path is None:
        raise InvalidRequestError("several processes need the path of a pipeline file or of the data, not objects")
    settings = replace(settings, threads=team.own_threads, processes=team.processes)
    settings = replace(
        settings, device=device, gpus=gpus, gpu_memory=gpu_memory, gpu_hardware_decoder=gpu_hardware_decoder
    )

    server, service = Server(), Service(Metrics(), team)
    siblings, registry = Siblings(service.report), CollectorRegistry()
    registry.register(siblings)
    with ExitStack() as parts:
        catalog = parts.enter_context(catalog_of(pipelines, settings, pulse))
        registry.register(DeviceSeries(catalog.device, catalog.kernel.name, catalog.definitions))
        engine = parts.enter_context(ExitStack())  # Filled below, and closed only after the calls have ended.
        # The ports come before the data: one that is taken shows at once, and probes get an answer during a long scan.
        listener = _claim_port(service, rpc_address, shared=team.processes > 1)
        parts.callback(siblings.close)
        parts.callback(listener.close)
        parts.callback(siblings.ask_to_stop)  # So that all finish their calls at the same time.
        bound = Address(ip, listener.port)
        with http_address.claiming("--http-port"):
            http = HttpListener(http_address, registry, lambda: server.summary)
        parts.callback(http.close)

        warmer, scheduler = _start_engine(catalog, settings, engine, pulse, on_warming)
        if path is not None:  # Only now, so that listings and indexes are made once.
            siblings.start(
                team, lambda member: Brief(path, _settings_of(member, settings), bound, member, _whole(catalog))
            )
        service.open(catalog, warmer, scheduler)
        listener.set_serving()
        server._parts = parts.pop_all()
    atexit.register(server.stop)

    server.target, server.http_url = bound.reachable(), f"http://{Address(ip, http.port).reachable()}"

    def describe() -> str:
        lines = []
        for name in catalog.definitions:
            notes = pipeline.notes if (pipeline := catalog.pipelines.get(name)) else ()
            lines += [describe_pipeline(warmer.info(name)), *(f"  {printable(note)}" for note in notes)]
        threads = f"{team.threads} in {team.processes} processes" if team.processes > 1 else team.threads
        if not catalog.device.gpus and any(each.route.renders for each in catalog.pipelines.values()) and has_gpu():
            lines.append("This machine has an NVIDIA GPU. With --device gpu, JPEGs are decoded and resized there.")
        lines.append(f"Serving on {bound} (threads: {threads}, image kernel: {catalog.kernel.name})")
        return "\n".join([*lines, f"Metrics at {server.http_url}/metrics"])

    server._describe = describe
    return server


def join_team(brief: Brief, parts: ExitStack) -> Callable[[], Report]:
    """Serve beside a server's first process until `parts` is closed. Gives what reports this process's series."""
    pulse, service = Pulse(silent), Service(Metrics(), brief.team)
    catalog = parts.enter_context(catalog_of(brief.path, brief.settings, pulse))
    warmer, scheduler = _start_engine(catalog, brief.settings, parts, pulse, lambda name, warming: None)
    whole = _whole(catalog)
    for name, fingerprint in brief.fingerprints.items():
        if name not in catalog.definitions or whole.get(name, fingerprint) != fingerprint:
            raise PipelineError(
                f"it finds other samples or steps in {name!r} than the first process did. If they have changed, start "
                "the server again; if they differ every time that they are opened, use --processes 1"
            )
    service.open(catalog, warmer, scheduler)
    try:  # The port comes last, since the kernel sends trainers here from then on.
        listener = Listener(service, str(brief.address), shared=True)
    except RuntimeError:
        raise InvalidRequestError(f"cannot listen on {brief.address}") from None
    parts.callback(listener.close)
    listener.set_serving()
    return service.report


def _claim_port(service: Service, address: Address, *, shared: bool) -> Listener:
    if shared:
        with claiming_shared(address, "--port") as chosen:
            return Listener(service, str(chosen), shared=True)
    with address.claiming("--port"):
        return Listener(service, str(address))


def _start_engine(
    catalog: Catalog,
    settings: Settings,
    engine: ExitStack,
    pulse: Pulse,
    on_warming: Callable[[str, Warming | None], None],
) -> tuple[Warmer, Scheduler]:
    for name in catalog.definitions:
        catalog.open(name)
    engine.callback((scheduler := Scheduler(catalog.definitions, settings.cores, settings.shared_bytes)).close)
    engine.callback((warmer := Warmer(catalog, pulse, on_warming)).close)
    engine.callback(Indexer(catalog, lambda: scheduler.is_idle and not catalog.awaited).close)
    warmer.linger()
    return warmer, scheduler


def _settings_of(sibling: Team, first: Settings) -> Settings:
    return replace(first, threads=sibling.own_threads, rescan=False)


def _whole(catalog: Catalog) -> dict[str, str]:
    """The output fingerprints that are final."""
    names = filter(catalog.is_whole, catalog.definitions)
    return {name: catalog.pipelines[name].info.output_fingerprint for name in names}
