"""`serve`: puts the parts together into a running server, and takes them down again."""

import atexit
import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Self

from feedline import _fork
from feedline._arguments import whole_number
from feedline._terminal import describe_pipeline, printable
from feedline_server.addresses import Address, resolve
from feedline_server.engine.catalog import Catalog
from feedline_server.engine.scheduler import Scheduler
from feedline_server.http.listener import HttpListener
from feedline_server.kernels import load_kernel
from feedline_server.loading import Pipelines, load
from feedline_server.machine import default_cache_dir, usable_cores
from feedline_server.metrics import Metrics
from feedline_server.progress import Progress, silent
from feedline_server.rpc.listener import Listener
from feedline_server.rpc.service import Service


class Server:
    """A running server, made by `serve`. It works in background threads until it is stopped."""

    target: str
    """`host:port`, for `feedline.connect`."""
    http_url: str
    """Where `/metrics`, `/healthz` and `/readyz` are."""
    summary: str | None = None
    """What is served and where, for people. None unless the server is ready."""

    def __init__(self) -> None:
        self._parts = ExitStack()
        self._stopping = threading.Lock()
        self._stopped = threading.Event()

    def stop(self) -> None:
        """Finish the calls in flight, for a moment at most, and release the ports and threads."""
        if _fork.is_forked():
            return
        with self._stopping:
            self.summary = None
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
    kernel: Literal["native", "reference"] | None = None,
    insecure: bool = False,
    progress: Progress = silent,
) -> Server:
    """Start a server, and return it once it is ready.

    Args:
        pipelines: Pipelines by name; or the path of a YAML file, a Python file, or the data itself.
        host: The address to listen on. Any but a loopback address needs `insecure`.
        port: For gRPC. 0 picks a free one.
        http_port: For metrics and probes. 0 picks a free one.
        labels: The field that holds the labels, when `pipelines` is the data itself.
        cache_dir: Where indexes and caches are kept. Defaults to the user's cache folder.
        threads: How many threads decode. Defaults to the cores that the process is granted.
        kernel: The image kernel. Defaults to the native one, or with a warning to the reference if that was not built.
        insecure: Allow anyone who can reach `host` to read the data.
        progress: Is told how long scans advance.
    """
    _fork.claim_process()
    threads = usable_cores() if threads is None else whole_number("threads", threads, 1, bits=12)
    ip = resolve(host, insecure)
    rpc_address = Address(ip, whole_number("port", port, 0, bits=16))
    http_address = Address(ip, whole_number("http_port", http_port, 0, bits=16))
    definitions, folder = load(pipelines, labels)
    image_kernel = load_kernel(kernel)

    server, metrics = Server(), Metrics()
    service = Service(metrics)
    with ExitStack() as parts:
        # The ports come first: one that is taken shows at once, and probes get an answer during a long scan.
        engine = parts.enter_context(ExitStack())  # Filled below, and closed only after the calls have ended.
        with rpc_address.claiming("--port"):
            listener = Listener(service, str(rpc_address))
        parts.callback(listener.close)
        with http_address.claiming("--http-port"):
            http = HttpListener(http_address, metrics.registry, lambda: server.summary)
        parts.callback(http.close)

        cache = default_cache_dir() if cache_dir is None else Path(os.path.expanduser(cache_dir))
        catalog = Catalog(definitions, folder, cache, image_kernel, progress)
        scheduler = Scheduler(catalog.pipelines, threads)
        engine.callback(scheduler.close)
        service.open(catalog, scheduler)
        listener.set_serving()
        server._parts = parts.pop_all()
    atexit.register(server.stop)

    bound = Address(ip, listener.port)
    server.target, server.http_url = bound.reachable(), f"http://{Address(ip, http.port).reachable()}"
    lines = []
    for pipeline in catalog.pipelines.values():
        lines += [describe_pipeline(pipeline.info), *(f"  {printable(note)}" for note in pipeline.notes)]
    lines.append(f"Serving on {bound} (threads: {threads}, image kernel: {image_kernel.name})")
    server.summary = "\n".join([*lines, f"Metrics at {server.http_url}/metrics"])
    return server
