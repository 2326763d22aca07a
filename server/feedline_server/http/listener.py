"""Serves /metrics, /healthz, /readyz and /."""

import contextlib
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from feedline_server.addresses import Address


class HttpListener(socketserver.ThreadingTCPServer):
    """`status()` gives the text of the status page, or None while the server is not ready."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: Address, registry: CollectorRegistry, status: Callable[[], str | None]) -> None:
        self.address_family = address.family
        self.registry = registry
        self.status = status
        super().__init__((str(address.ip), address.port), _Handler)
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.1,), name="feedline-http", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: HttpListener
    timeout = 30

    def do_GET(self) -> None:
        status = self.server.status()
        match self.path.partition("?")[0]:
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(HTTPStatus.OK, encode(self.server.registry), content_type)
            case "/healthz":
                self._reply(HTTPStatus.OK, b"ok\n")
            case "/readyz" | "/" if status is None:
                self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n")
            case "/readyz":
                self._reply(HTTPStatus.OK, b"ready\n")
            case "/":
                self._reply(HTTPStatus.OK, f"{status}\n".encode())
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"not found; try /, /metrics, /healthz or /readyz\n")

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass  # Scrapes and probes would drown everything else.

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)
