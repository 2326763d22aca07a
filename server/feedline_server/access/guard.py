"""One process's view of the tokens and certificates, which both of its ports ask."""

import logging
import os
import ssl
import threading
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from feedline import InvalidRequestError
from feedline_server.access.certificates import Certificates
from feedline_server.access.tokens import EVERYTHING, Scope, Tokens
from feedline_server.access.watched import Watched

_Given: TypeAlias = str | os.PathLike[str] | None
_LOOK_SECONDS = 0.25
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Access:
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None

    @classmethod
    def of(cls, token_file: _Given, tls_cert: _Given, tls_key: _Given, tls_client_ca: _Given) -> "Access":
        if (tls_cert is None) != (tls_key is None):
            raise InvalidRequestError("give both --tls-cert and --tls-key, or neither")
        if tls_client_ca is not None and tls_cert is None:
            raise InvalidRequestError("--tls-client-ca needs --tls-cert and --tls-key")
        given = token_file, tls_cert, tls_key, tls_client_ca
        return cls(*(None if path is None else Path(os.path.expanduser(path)).absolute() for path in given))

    @property
    def keeps_strangers_out(self) -> bool:
        return self.token_file is not None or self.tls_client_ca is not None

    def __str__(self) -> str:
        asked = ["a token"] * bool(self.token_file) + ["a client certificate"] * bool(self.tls_client_ca)
        who = f"needs {' and '.join(asked)}" if asked else "is open to all who reach the port"
        return f"Access {who}, {'over' if self.tls_cert else 'without'} TLS"


class Guard:
    """Whether a token is needed depends on the settings alone, so nothing that happens to a file opens the server."""

    def __init__(self, access: Access, *, logs: bool = True) -> None:
        """All processes read the same files, so only one of them `logs`."""
        self.access, self._logs = access, logs
        self._served: Collection[str] = ()
        self._tokens: Watched[Tokens] | None = None
        self._certificates: Watched[Certificates] | None = None
        if (file := access.token_file) is not None:
            self._tokens = Watched([file], lambda contents: Tokens(file, contents[0]), logs=logs)
            if not self._tokens.value:
                raise InvalidRequestError(f"{file} has no token. Add a line with one, as from `openssl rand -hex 24`")
        if pems := [path for path in (access.tls_cert, access.tls_key, access.tls_client_ca) if path]:
            self._certificates = Watched(pems, partial(Certificates, pems), logs=logs)
        self._watched: list[Watched[Any]] = [each for each in (self._tokens, self._certificates) if each]
        self._closed = threading.Event()
        if self._watched:
            threading.Thread(target=self._watch, name="feedline-guard", daemon=True).start()

    @property
    def is_current(self) -> bool:
        """Whether the files, as they are now, are in force."""
        return all(each.is_current for each in self._watched)

    @property
    def http_tls(self) -> ssl.SSLContext | None:
        return None if self._certificates is None else self._certificates.value.for_http

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        """gRPC asks these for news before each handshake."""
        if (certificates := self._certificates) is None:
            return None
        given = certificates.value

        def news() -> Any:
            nonlocal given
            before, given = given, certificates.value
            return None if given is before else given.for_grpc

        return grpc.dynamic_ssl_server_credentials(given.for_grpc, news, self.access.tls_client_ca is not None)

    def scope_of(self, token: str | None) -> Scope:
        return EVERYTHING if self._tokens is None else self._tokens.value.scope_of(token)

    def note_served(self, names: Collection[str]) -> None:
        self._served = names
        self._warn()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            for each in self._watched:
                if each.look() and each is self._tokens:
                    self._warn()

    def _warn(self) -> None:
        if self._tokens is not None and self._served and self._logs:
            for doubt in self._tokens.value.doubts(self._served):
                _log.warning("%s", doubt)
