"""Serves the status page with its data, /metrics, /healthz and /readyz.

With a certificate, the one port speaks both HTTP and HTTPS. Probes and scrapes then need no set-up, and the routes that
are guarded answer only over TLS.
"""

import base64
import contextlib
import ipaddress
import json
import logging
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import asdict, dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from feedline_server.api.access import EVERYTHING, Guard, OutOfScopeError, Scope, StrangerError
from feedline_server.api.addresses import Address
from feedline_server.api.http import page
from feedline_server.api.status.overviews import Overviews
from feedline_server.api.status.previews import Previews

_TLS_HANDSHAKE = b"\x16"
_IDLE_SECONDS = 30
_JSON = "application/json"
_TEXT = "text/plain; charset=utf-8"
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Views:
    """What a server that is ready can show."""

    summary: Callable[[Scope], str]
    overviews: Overviews
    previews: Previews


class HttpListener(socketserver.ThreadingTCPServer):
    """`views` gives None while the server is not ready."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(
        self,
        address: Address,
        series: Collector,
        views: Callable[[], Views | None],
        guard: Guard,
        *,
        private_metrics: bool,
        insecure: bool,
    ) -> None:
        self.address_family = address.family
        self.series, self.views, self.guard, self.private_metrics = series, views, guard, private_metrics
        self.is_local_only = not (insecure or guard.access.keeps_strangers_out or guard.access.tls_cert)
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

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.exception("An HTTP request failed.")

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: HttpListener

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        try:
            self._route(path, dict(parse_qsl(query, keep_blank_values=True)))
        except StrangerError as error:
            self._reply(HTTPStatus.UNAUTHORIZED, f"{error}\n")
        except OutOfScopeError as error:
            self._reply(HTTPStatus.FORBIDDEN, f"{error}\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass  # Scrapes and probes would drown everything else.

    def _route(self, path: str, query: dict[str, str]) -> None:
        is_open = path in ("/healthz", "/readyz") or (path == "/metrics" and not self.server.private_metrics)
        scope, views = EVERYTHING if is_open else self._scope(), self.server.views()
        match path:
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(HTTPStatus.OK, encode(_Within(self.server.series, scope)), content_type)
            case "/healthz":
                self._reply(HTTPStatus.OK, "ok\n")
            case "/":
                status = HTTPStatus.OK if views else HTTPStatus.SERVICE_UNAVAILABLE
                self._reply(status, page.document(_in_words(views, scope)), "text/html; charset=utf-8")
            case "/readyz" | "/status.json" | "/samples.json" if views is None:
                self._reply(HTTPStatus.SERVICE_UNAVAILABLE, "not ready\n")
            case "/readyz":
                self._reply(HTTPStatus.OK, "ready\n")
            case "/status.json" if views:
                self._reply(HTTPStatus.OK, views.overviews.of(scope).json, _JSON)
            case "/samples.json" if views:
                self._samples(views, scope, query.get("pipeline", ""), others="others" in query)
            case _:
                self._reply(HTTPStatus.NOT_FOUND, "not found; try /, /status.json, /metrics, /healthz or /readyz\n")

    def _samples(self, views: Views, scope: Scope, name: str, *, others: bool) -> None:
        if not scope.allows(name):
            raise OutOfScopeError("the token is not for that pipeline")
        if (preview := views.previews.of(name, others=others)) is None:
            self._reply(HTTPStatus.NOT_FOUND, "no such pipeline; ask for /samples.json?pipeline=NAME\n")
        else:
            self._reply(HTTPStatus.OK, json.dumps(asdict(preview), separators=(",", ":")), _JSON)

    def _scope(self) -> Scope:
        access = self.server.guard.access
        if self.server.is_local_only and not _is_local(self.headers.get("Host", "localhost")):
            raise OutOfScopeError("open this page as localhost or by its address, or use --token-file or --insecure")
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

    def _reply(self, status: HTTPStatus, body: str | bytes, content_type: str = _TEXT) -> None:
        body = body.encode(errors="backslashreplace") if isinstance(body, str) else body
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="Feedline"')
            self.send_header("WWW-Authenticate", 'Bearer realm="Feedline"')
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", page.content_security_policy())
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)


def _in_words(views: Views | None, scope: Scope) -> str:
    if views is None:
        return "The server is not ready."
    verdict = views.overviews.of(scope).verdict
    return f"{verdict.headline} {verdict.advice}\n\n{views.summary(scope)}"


def _is_local(host: str) -> bool:
    """Any web site can point a name of its own at loopback, and its scripts could then read the samples."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name) is not None
    except ValueError:
        return False


class _Within(Collector):
    """The series of the pipelines in a scope."""

    def __init__(self, series: Collector, scope: Scope) -> None:
        self._series, self._scope = series, scope

    def collect(self) -> Iterator[Metric]:
        for family in map(copy, self._series.collect()):
            family.samples = [sample for sample in family.samples if self._scope.allows(sample.labels["pipeline"])]
            yield family
