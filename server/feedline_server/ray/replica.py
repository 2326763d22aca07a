"""A node's side of a fleet: one server."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client import disable_created_metrics

from feedline_server.core.errors import PipelineError
from feedline_server.host.allocator import keep_freed_memory
from feedline_server.host.limits import granted_memory
from feedline_server.host.team import THREADS_PER_PROCESS
from feedline_server.ray.guest import Guest, Origin
from feedline_server.server.serving import Server, serve

_LEAST_MIB = 1024  # For a process with its usual threads.


@dataclass(frozen=True)
class Serving:
    target: str
    http_url: str
    summary: str


class Replica(Guest):
    def __init__(self, origin: Origin, settings: Mapping[str, Any], share: float) -> None:
        """`share` is its part of the node's CPUs. By default that is its part of the memory too."""
        super().__init__(origin, settings.get("device", "cpu"), logging.INFO)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        keep_freed_memory()
        processes = max(settings.get("processes") or 1, -(-settings["threads"] // THREADS_PER_PROCESS))
        memory = max(int((granted_memory() >> 20) * 0.8 * share), _LEAST_MIB * processes)
        self._settings = {**settings, "memory": settings.get("memory") or memory}
        self._server: Server | None = None

    def serve(self) -> Serving:
        self._server = server = serve(self.path, **self._settings)
        return Serving(server.target, server.http_url, server.summary or "")

    def reload(self) -> None:
        if self._server is not None:
            with suppress(PipelineError):  # It is in the log.
                self._server.reload()

    def stop(self) -> list[object]:
        if self._server is not None:
            self._server.stop()
        return self.messages(0)
