"""The gRPC server, with health and reflection, on an event loop in the background.

Calls are coroutines, so any number of trainers can wait without starving each other or the health check of threads.
"""

import asyncio
import functools
import logging
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from feedline._display.terminal import counted
from feedline._transport.channels import SERVICE
from feedline_server.api.rpc.intake import Context, further
from feedline_server.api.rpc.service import Service
from feedline_server.api.rpc.statuses import with_statuses

_T = TypeVar("_T")
_GRACE_SECONDS = 1.0  # For the last bytes of calls that have ended.
_CERTIFICATE_SECONDS = 60
_OPTIONS = [
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # Allows the client's keepalive.
    ("grpc.keepalive_time_ms", 30_000),  # Ends the calls of a trainer that has vanished.
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Holds a request that has not been asked for to its first 64 KiB. The window would grow to many megabytes a call.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_frame_size", 1 << 20),
    ("grpc.compression_enabled_algorithms_bitset", 1),  # None, since a small message could unpack to any size.
    # Calls that the loop has yet to take up. gRPC would drop some of a burst, and send the oldest to the back.
    ("grpc.server.max_pending_requests", 8192),
    ("grpc.server.max_pending_requests_hard_limit", 8192),
    ("grpc.server_max_unrequested_time_in_server", 600),
]
_log = logging.getLogger("feedline")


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
        self._service = service
        self._tls = service.guard.grpc_tls()  # gRPC calls back into this, and does not keep it alive.
        largest = ("grpc.max_receive_message_length", service.limits.upload_bytes + 1024)
        options = [*_OPTIONS, largest, ("grpc.so_reuseport", int(shared))]
        if service.guard.access.tls_client_ca is not None:
            # Only a handshake checks a client's certificate, so a connection would outlast its authority.
            options.append(("grpc.max_connection_age_ms", 1000 * _CERTIFICATE_SECONDS))
        self.port = run_on_loop(self._start(address, options))

    def set_serving(self) -> None:
        run_on_loop(self._health.set("", health_pb2.HealthCheckResponse.SERVING))

    def close(self) -> None:
        """Drains first. The port stays open meanwhile, so that health checks and new calls are told why."""
        run_on_loop(self._health.enter_graceful_shutdown())
        if left := run_on_loop(self._service.admission.drain()):
            _log.warning("Cutting off %s after --drain-seconds.", counted(left, "call"))
        run_on_loop(self._server.stop(_GRACE_SECONDS))

    async def _start(self, address: str, options: list[tuple[str, int]]) -> int:
        self._health: Any = health.aio.HealthServicer()
        await self._health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        services = {
            SERVICE.full_name: self._service.handlers(),
            health.SERVICE_NAME: self._health_handlers(),
            reflection.SERVICE_NAME: self._reflection_handlers(),
        }
        handlers = [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
        server: Any = grpc.aio.server(handlers=handlers, options=options)
        # Gives each a queue of its own, so that it passes a burst of requests for batches. An older gRPC ignores this.
        for name, method in ((health.SERVICE_NAME, "Check"), (SERVICE.full_name, "ListPipelines")):
            server.add_registered_method_handlers(name, {method: services[name][method]})
        self._server = server
        port = server.add_insecure_port(address) if self._tls is None else server.add_secure_port(address, self._tls)
        await server.start()
        return int(port)

    def _health_handlers(self) -> dict[str, Any]:
        """Anyone may call these, so their requests, which could be of any size, are not received. All that one would
        say is the name of a service, and those have the same status."""
        request, serialize = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse.SerializeToString

        async def check(requests: object, context: Context) -> Any:
            return await self._health.Check(request, context)

        async def watch(requests: object, context: Context) -> Any:
            await self._health.Watch(request, context)

        return {
            "Check": grpc.stream_unary_rpc_method_handler(check, response_serializer=serialize),
            "Watch": grpc.stream_stream_rpc_method_handler(watch, response_serializer=serialize),
        }

    def _reflection_handlers(self) -> dict[str, Any]:
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        servicer: Any = reflection.aio.ReflectionServicer(names)

        async def reflect(context: Context) -> None:
            self._service.scope_of(context)
            requests = further(context, reflection_pb2.ServerReflectionRequest)
            async for response in servicer.ServerReflectionInfo(requests, context):
                await context.write(response.SerializeToString())

        behaviour = with_statuses(reflect, self._service.metrics)
        return {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(behaviour)}
