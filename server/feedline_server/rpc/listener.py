"""The gRPC server, with health and reflection, on an event loop in the background.

Calls are coroutines, so any number of trainers can wait without starving each other or the health check of threads.
"""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from feedline._channels import SERVICE
from feedline._items import MAX_UPLOAD_BYTES
from feedline_server.rpc.service import Service

_T = TypeVar("_T")
_GRACE_SECONDS = 2.0
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_UPLOAD_BYTES + 1024),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # Allows the client's keepalive.
    ("grpc.keepalive_time_ms", 30_000),  # Ends the calls of a trainer that has vanished.
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all servers of the process: grpc.aio has a single poller, which does not get on with several loops."""
    loop = asyncio.new_event_loop()
    # Keeps the poller alive between servers. Shutting it down races with its last event, and logs a traceback.
    loop.call_soon(grpc.aio.init_grpc_aio)
    threading.Thread(target=loop.run_forever, name="feedline-loop", daemon=True).start()
    return loop


def run_on_loop(coroutine: Coroutine[Any, Any, _T]) -> _T:
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # If the wait was interrupted.


class Listener:
    def __init__(self, service: Service, address: str, *, shared: bool = False) -> None:
        """A port that is `shared` can be bound by further processes, and so by another server without a word."""
        self.port = run_on_loop(self._start(service, address, [*_OPTIONS, ("grpc.so_reuseport", int(shared))]))

    def set_serving(self) -> None:
        run_on_loop(self._set_health(health_pb2.HealthCheckResponse.SERVING))

    def close(self) -> None:
        """Refuse new calls, and give those in flight a moment to finish."""
        run_on_loop(self._health.enter_graceful_shutdown())
        run_on_loop(self._server.stop(_GRACE_SECONDS))

    async def _start(self, service: Service, address: str, options: list[tuple[str, int]]) -> int:
        self._server = server = grpc.aio.server(handlers=[service.handler()], options=options)
        self._health: Any = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        await self._set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        port = server.add_insecure_port(address)
        await server.start()
        return port

    async def _set_health(self, status: int) -> None:
        for name in ("", SERVICE.full_name):
            await self._health.set(name, status)
