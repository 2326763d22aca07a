"""The gRPC server, with health and reflection, on an event loop in the background.

Calls are coroutines, so any number of trainers can wait without starving each other or the health check of threads.
"""

import asyncio
import functools
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from feedline._display.terminal import counted
from feedline._protocol.rpc import SERVICE
from feedline_server.api.rpc.admission import GrpcContext, further_requests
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
    # Without probing, gRPC takes in only 64 KiB of a request that has not been asked for, and not many megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_frame_size", 1 << 20),
    ("grpc.compression_enabled_algorithms_bitset", 1),  # No compression, since its size is unbounded.
    # These limit the calls that the loop has yet to take up. By default gRPC drops or reorders part of a burst.
    ("grpc.server.max_pending_requests", 8192),
    ("grpc.server.max_pending_requests_hard_limit", 8192),
    ("grpc.server_max_unrequested_time_in_server", 600),
]
_log = logging.getLogger("feedline")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """The event loop of all servers in this process. grpc.aio has one poller, which fails with several loops."""
    loop = asyncio.new_event_loop()
    # This keeps the poller alive between servers. Its shutdown races with its last event, and logs a traceback.
    loop.call_soon(grpc.aio.init_grpc_aio)
    threading.Thread(target=loop.run_forever, name="feedline-loop", daemon=True).start()
    return loop


def run_on_loop(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine on the servers' event loop, and wait for its result."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # The wait may have been interrupted.


def call_on_loop(function: Callable[[], object]) -> None:
    """Have the servers' event loop call a function, without waiting for that."""
    _loop().call_soon_threadsafe(function)


class GrpcListener:
    def __init__(self, service: Service, address: str, *, shared: bool = False) -> None:
        """Other processes can bind a `shared` port too, and so can another server, without any error."""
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

    def set_healthy(self, is_healthy: bool) -> None:
        """This does not wait, since the event loop may be what is stuck."""
        status = health_pb2.HealthCheckResponse.SERVING if is_healthy else health_pb2.HealthCheckResponse.NOT_SERVING
        asyncio.run_coroutine_threadsafe(self._health.set("", status), _loop())

    def close(self) -> None:
        """Drain, then stop. The port stays open while draining, so that new calls are told why they are refused."""
        run_on_loop(self._health.enter_graceful_shutdown())
        if left := run_on_loop(self._service.admission.drain()):
            _log.warning("Cutting off %s after --drain-seconds.", counted(left, "call"))
        run_on_loop(self._server.stop(_GRACE_SECONDS))
        run_on_loop(self._service.lender.close())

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
        # These two methods get queues of their own, to overtake a burst of calls for batches. Older gRPC ignores this.
        for name, method in ((health.SERVICE_NAME, "Check"), (SERVICE.full_name, "ListPipelines")):
            server.add_registered_method_handlers(name, {method: services[name][method]})
        self._server = server
        port = server.add_insecure_port(address) if self._tls is None else server.add_secure_port(address, self._tls)
        await server.start()
        return int(port)

    def _health_handlers(self) -> dict[str, Any]:
        """The health service, which never receives its requests, since anyone may send one of any size.

        A request would only name a service, and all services have the same status.
        """
        request, serialize = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse.SerializeToString

        async def check(requests: object, context: GrpcContext) -> Any:
            return await self._health.Check(request, context)

        async def watch(requests: object, context: GrpcContext) -> Any:
            await self._health.Watch(request, context)

        return {
            "Check": grpc.stream_unary_rpc_method_handler(check, response_serializer=serialize),
            "Watch": grpc.stream_stream_rpc_method_handler(watch, response_serializer=serialize),
        }

    def _reflection_handlers(self) -> dict[str, Any]:
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        servicer: Any = reflection.aio.ReflectionServicer(names)

        async def reflect(context: GrpcContext) -> None:
            self._service.scope_of(context)
            requests = further_requests(context, reflection_pb2.ServerReflectionRequest)
            async for response in servicer.ServerReflectionInfo(requests, context):
                await context.write(response.SerializeToString())

        behaviour = with_statuses(reflect, self._service.refusals)
        return {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(behaviour)}
