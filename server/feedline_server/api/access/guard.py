"""One process's view of the tokens and certificates, which both of its ports ask."""

import logging
import os
import ssl
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from feedline import InvalidRequestError
from feedline_server.api.access.certificates import Certificates
from feedline_server.api.access.tokens import EVERYTHING, Scope, StrangerError, Tokens
from feedline_server.api.access.watched import Reading, Watched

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
    """A fault in a file can only take access away. Whether a token is needed depends on the settings alone."""

    def __init__(self, access: Access, *, logs: bool = True) -> None:
        """All processes read the same files, so only one of them `logs`."""
        self.access, self._logs = access, logs
        self._served: Collection[str] = ()
        self._token_file = Watched([access.token_file] if access.token_file else [])
        self._pems = Watched([path for path in (access.tls_cert, access.tls_key, access.tls_client_ca) if path])
        self._tokens = Tokens(*self._token_file.readings) if access.token_file else None
        if self._tokens is not None and self._tokens.faults:
            raise InvalidRequestError(self._tokens.faults[0])
        if self._tokens is not None and not self._tokens:
            raise InvalidRequestError(
                f"{access.token_file} has no token. Add a line with one, as from `openssl rand -hex 24`"
            )
        self._certificates = Certificates(self._pems.readings) if access.tls_cert else None
        self._pems_are_valid, self._trusts_too_much = True, False
        self._closed = threading.Event()
        if access != Access():
            threading.Thread(target=self._watch, name="feedline-guard", daemon=True).start()

    @property
    def is_current(self) -> bool:
        """Whether the files, as they are now, are wholly in force."""
        return self._pems_are_valid and (self._tokens is None or not self._tokens.faults)

    @property
    def http_tls(self) -> ssl.SSLContext | None:
        return None if self._certificates is None else self._certificates.for_http

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        """gRPC asks these for news before each handshake."""
        if (given := self._certificates) is None:
            return None

        def news() -> Any:
            nonlocal given
            before, given = given, self._certificates
            return given.for_grpc if given and given is not before else None

        return grpc.dynamic_ssl_server_credentials(given.for_grpc, news, self.access.tls_client_ca is not None)

    def scope_of(self, token: str | None) -> Scope:
        if self._trusts_too_much:
            raise StrangerError("the server cannot check client certificates until its TLS files are mended")
        return EVERYTHING if self._tokens is None else self._tokens.scope_of(token)

    def note_served(self, names: Collection[str]) -> None:
        self._served = names
        self._warn()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            if self._token_file.look():
                self._take_up_tokens(*self._token_file.readings)
            if self._pems.look():
                self._take_up_certificates(self._pems.readings)

    def _take_up_tokens(self, file: Reading) -> None:
        self._tokens = tokens = Tokens(file)
        if tokens.faults:
            self._log(logging.ERROR, f"{tokens.faults[0]}. Only tokens on valid lines are accepted.")
        else:
            self._log(logging.INFO, f"Read {file.path} again.")
        self._warn()

    def _take_up_certificates(self, files: Sequence[Reading]) -> None:
        """The server's old certificate admits nobody, so it may outlast a fault. An old authority may not."""
        assert self._certificates is not None
        try:
            self._certificates = Certificates(files)
        except InvalidRequestError as error:
            self._pems_are_valid, self._trusts_too_much = False, self._certificates.trust_more_than(files)
            effect = "Every call is refused" if self._trusts_too_much else "The old certificate is used"
            self._log(logging.ERROR, f"{error}. {effect} until that is mended.")
        else:
            self._pems_are_valid, self._trusts_too_much = True, False
            self._log(logging.INFO, f"Read {' and '.join(str(file.path) for file in files)} again.")

    def _warn(self) -> None:
        if self._tokens is not None and self._served:
            for doubt in self._tokens.doubts(self._served):
                self._log(logging.WARNING, doubt)

    def _log(self, level: int, message: str) -> None:
        if self._logs:
            _log.log(level, "%s", message)
