"""The HTTP port, which serves the status page with its data, /metrics, /healthz and /readyz.

With a certificate, the one port speaks both HTTP and HTTPS. Probes and scrapes then need no set-up, and the routes that
are guarded answer only over TLS.
"""

import base64
import contextlib
import hashlib
import html
import ipaddress
import json
import logging
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import asdict, dataclass
from functools import cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from feedline._display.overview import Verdict
from feedline._display.verdict import overview_of
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.access import AccessControl
from feedline_server.api.addresses import ListenAddress
from feedline_server.api.rpc.service import Service
from feedline_server.api.status.previews import Previews
from feedline_server.api.tokens import EVERYTHING, OutOfScopeError, Scope, UnauthenticatedError

_TLS_HANDSHAKE = b"\x16"
_IDLE_SECONDS = 30
_JSON = "application/json"
_TEXT = "text/plain; charset=utf-8"
_log = logging.getLogger("feedline")


class EncodedOverview(NamedTuple):
    verdict: Verdict
    json: bytes


class OverviewCache:
    """Makes the overview of the latest status once for each scope, however many viewers ask for it."""

    def __init__(self, service: Service, address: str) -> None:
        self._service, self._address = service, address
        self._status: pb.Status | None = None
        self._made: dict[Scope, EncodedOverview] = {}
        self._lock = threading.Lock()

    def of(self, scope: Scope) -> EncodedOverview:
        scope = Scope(frozenset(scope.among(self._service.current().catalog.definitions)))
        with self._lock:
            if (latest := self._service.published) is not self._status:
                self._status, self._made = latest, {}
            if scope not in self._made:
                overview = overview_of({self._address: self._service.status(scope)})
                self._made[scope] = EncodedOverview(overview.verdict, _as_json(overview))
            return self._made[scope]


@dataclass(frozen=True)
class StatusViews:
    """The sources of the status page's content, which exist once the server is ready."""

    summary: Callable[[Scope], str]
    overviews: OverviewCache
    previews: Previews


class HttpListener(socketserver.ThreadingTCPServer):
    """Listens from the moment that it is made. `views` is None unless the server is ready."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: ListenAddress, series: Callable[[], Iterable[Metric]], guard: AccessControl) -> None:
        self.address_family = address.family
        self.series, self.guard = series, guard
        self.views: StatusViews | None = None
        self.fault: Callable[[], str | None] = lambda: None
        """Says why the server can make no progress, if that is so."""
        super().__init__((str(address.ip), address.port), _RequestHandler)
        self.port: int = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.1,), name="feedline-http", daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Start TLS if the client does. This runs in the connection's thread, so a slow handshake delays no other."""
        with contextlib.suppress(ConnectionError, TimeoutError, ssl.SSLError), contextlib.ExitStack() as stack:
            request.settimeout(_IDLE_SECONDS)
            if (tls := self.guard.http_tls) is not None and request.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                request = stack.enter_context(tls.wrap_socket(request, server_side=True))
            super().finish_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.exception("An HTTP request failed.")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # On Linux this wakes the listening thread, which otherwise polls.
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: HttpListener

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        try:
            self._route(path, dict(parse_qsl(query, keep_blank_values=True)))
        except UnauthenticatedError as error:
            self._reply(HTTPStatus.UNAUTHORIZED, f"{error}\n")
        except OutOfScopeError as error:
            self._reply(HTTPStatus.FORBIDDEN, f"{error}\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass  # Requests are not logged, since scrapes and probes would drown the log.

    def _route(self, path: str, query: dict[str, str]) -> None:
        private_metrics = self.server.guard.access.private_metrics
        is_open = path in ("/healthz", "/readyz") or (path == "/metrics" and not private_metrics)
        scope, views = EVERYTHING if is_open else self._scope(), self.server.views
        match path:
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(HTTPStatus.OK, encode(_ScopedCollector(self.server.series, scope)), content_type)
            case "/healthz" | "/readyz" if fault := self.server.fault():
                self._reply(HTTPStatus.SERVICE_UNAVAILABLE, f"stuck: {fault}\n")
            case "/healthz":
                self._reply(HTTPStatus.OK, "ok\n")
            case "/":
                status = HTTPStatus.OK if views else HTTPStatus.SERVICE_UNAVAILABLE
                self._reply(status, _page(_text_summary(views, scope)), "text/html; charset=utf-8")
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

    def _samples(self, views: StatusViews, scope: Scope, name: str, *, others: bool) -> None:
        if not scope.allows(name):
            raise OutOfScopeError("the token is not for that pipeline")
        if (preview := views.previews.of(name, others=others)) is None:
            self._reply(HTTPStatus.NOT_FOUND, "no such pipeline; ask for /samples.json?pipeline=NAME\n")
        else:
            self._reply(HTTPStatus.OK, _as_json(preview), _JSON)

    def _scope(self) -> Scope:
        access = self.server.guard.access
        if not (access.insecure or access.has_files) and not _is_local(self.headers.get("Host", "localhost")):
            raise OutOfScopeError("open this page as localhost or by its address, or use --token-file or --insecure")
        if access.tls_cert is not None and not isinstance(self.connection, ssl.SSLSocket):
            raise OutOfScopeError("this page needs https://, on the same port")
        if access.tls_client_ca is not None and not self.connection.getpeercert():
            raise OutOfScopeError("this page needs a client certificate")
        if (token := self._token()) is None and access.token_file is not None:
            raise UnauthenticatedError(
                "this page needs a token: send `Authorization: Bearer TOKEN`, or it as a password"
            )
        return self.server.guard.scope_of(token)

    def _token(self) -> str | None:
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "basic":  # A browser can ask its user for a password, but not for a bearer token.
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
        self.send_header("Content-Security-Policy", _content_security_policy())
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)


def _as_json(data: Any) -> bytes:
    return json.dumps(asdict(data), separators=(",", ":")).encode()


@cache
def _page_file(name: str) -> str:
    return (files("feedline_server.api.status") / "page" / name).read_text("utf-8")


def _page(summary: str) -> str:
    """The status page as one document, with its style and script inside. `summary` shows if scripts do not run."""
    style, script, text = _page_file("style.css"), _page_file("script.js"), html.escape(summary, quote=False)
    return Template(_page_file("index.html")).substitute(style=style, script=script, summary=text)


@cache
def _content_security_policy() -> str:
    """Allows only the page's own script and style, and forbids the script to turn text into markup."""
    script, style = (
        base64.b64encode(hashlib.sha256(_page_file(name).encode()).digest()).decode()
        for name in ("script.js", "style.css")
    )
    return (
        f"default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )


def _text_summary(views: StatusViews | None, scope: Scope) -> str:
    if views is None:
        return "The server is not ready."
    verdict = views.overviews.of(scope).verdict
    return f"{verdict.headline} {verdict.advice}\n\n{views.summary(scope)}"


def _is_local(host: str) -> bool:
    """Whether a Host header is `localhost` or an IP address.

    Other names are refused, since a web site could point its own name at loopback and then read the samples.
    """
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name) is not None
    except ValueError:
        return False


class _ScopedCollector(Collector):
    """Passes on only the series of the pipelines that a scope allows."""

    def __init__(self, series: Callable[[], Iterable[Metric]], scope: Scope) -> None:
        self._series, self._scope = series, scope

    def collect(self) -> Iterator[Metric]:
        for family in map(copy, self._series()):
            family.samples = [sample for sample in family.samples if self._scope.allows(sample.labels["pipeline"])]
            yield family
