"""Serves /metrics, /healthz, /readyz and /.

With a certificate, the one port speaks both HTTP and HTTPS. Probes and scrapes then need no set-up, and the routes that
are guarded answer only over TLS.
"""

import base64
import contextlib
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator
from copy import copy
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from feedline_server.access import EVERYTHING, Guard, OutOfScopeError, Scope, StrangerError
from feedline_server.addresses import Address

_TLS_HANDSHAKE = b"\x16"
_IDLE_SECONDS = 30


class HttpListener(socketserver.ThreadingTCPServer):
    """`status(scope)` gives the text of the status page, or None while the server is not ready."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(
        self,
        address: Address,
        series: Collector,
        status: Callable[[Scope], str | None],
        guard: Guard,
        *,
        private_metrics: bool,
    ) -> None:
        self.address_family = address.family
        self.series, self.status, self.guard, self.private_metrics = series, status, guard, private_metrics
        super().__init__((str(address.ip), address.port), _Handler)
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.1,), name="feedline-http", daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        """In the connection's own thread, so a handshake that drags holds up no other."""
        with contextlib.suppress(ConnectionError, TimeoutError, ssl.SSLError), contextlib.ExitStack() as stack:
            request.settimeout(_IDLE_SECONDS)
            if (tls := self.guard.http_tls) is not None and request.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                request = stack.enter_context(tls.wrap_socket(request, server_side=True))
            super().finish_request(request, client_address)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: HttpListener

    def do_GET(self) -> None:
        try:
            self._route(self.path.partition("?")[0])
        except StrangerError as error:
            self._reply(HTTPStatus.UNAUTHORIZED, f"{error}\n".encode())
        except OutOfScopeError as error:
            self._reply(HTTPStatus.FORBIDDEN, f"{error}\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass  # Scrapes and probes would drown everything else.

    def _route(self, path: str) -> None:
        is_open = path in ("/healthz", "/readyz") or (path == "/metrics" and not self.server.private_metrics)
        scope = EVERYTHING if is_open else self._scope()
        match path:
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(HTTPStatus.OK, encode(_Within(self.server.series, scope)), content_type)
            case "/healthz":
                self._reply(HTTPStatus.OK, b"ok\n")
            case "/readyz" | "/":
                if (status := self.server.status(scope)) is None:
                    self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n")
                else:
                    self._reply(HTTPStatus.OK, f"{status if path == '/' else 'ready'}\n".encode())
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"not found; try /, /metrics, /healthz or /readyz\n")

    def _scope(self) -> Scope:
        access = self.server.guard.access
        if access.tls_cert is not None and not isinstance(self.connection, ssl.SSLSocket):
            raise OutOfScopeError("this page needs https://, on the same port")
        if access.tls_client_ca is not None and not self.connection.getpeercert():
            raise OutOfScopeError("this page needs a client certificate")
        if (token := self._token()) is None and access.token_file is not None:
            raise StrangerError("this page needs a token: send `Authorization: Bearer TOKEN`, or it as a password")
        return self.server.guard.scope_of(token)

    def _token(self) -> str | None:
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "basic":  # All that a browser can ask its user for.
            with contextlib.suppress(ValueError):
                return base64.b64decode(given).decode().partition(":")[2] or None
        return given.strip() or None if scheme.lower() == "bearer" else None

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="Feedline"')
            self.send_header("WWW-Authenticate", 'Bearer realm="Feedline"')
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)


class _Within(Collector):
    """The series of the pipelines in a scope."""

    def __init__(self, series: Collector, scope: Scope) -> None:
        self._series, self._scope = series, scope

    def collect(self) -> Iterator[Metric]:
        for family in map(copy, self._series.collect()):
            family.samples = [sample for sample in family.samples if self._scope.allows(sample.labels["pipeline"])]
            yield family
