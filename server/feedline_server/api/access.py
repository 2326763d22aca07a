"""Decides who may call the gRPC and HTTP ports, from token and certificate files that may change while it runs."""

# ruff: noqa: RUF009 (`setting` makes a field)

import logging
import os
import ssl
import stat
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import grpc

from feedline import InvalidRequestError
from feedline_server.api.tokens import EVERYTHING, Scope, TokenFile, UnauthenticatedError
from feedline_server.host.settings import SettingGroup, setting

_POLL_SECONDS = 0.25
_LARGEST_BYTES = 4 << 20
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class AccessSettings(SettingGroup):
    """Who may use a server. Without any of the files, anyone who reaches a port may call."""

    token_file: str | os.PathLike[str] | None = setting(
        None,
        "Admit only callers that have a token from this file. Each line holds a token, and then the pipelines that "
        "the token is limited to, if any.",
        "FILE",
    )
    tls_cert: str | os.PathLike[str] | None = setting(
        None, "Turn TLS on, with the server's certificate and its chain from this file.", "PEM"
    )
    tls_key: str | os.PathLike[str] | None = setting(None, "The private key of --tls-cert.", "PEM")
    tls_client_ca: str | os.PathLike[str] | None = setting(
        None, "Admit only callers whose certificate an authority in this file has signed.", "PEM"
    )
    private_metrics: bool = setting(False, "Ask for a token or a certificate at /metrics too.")
    insecure: bool = setting(
        False, "Trust the network of --host: accept tokens without TLS or, without --token-file, serve anyone."
    )

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidRequestError("give both --tls-cert and --tls-key, or neither")
        if self.tls_client_ca is not None and self.tls_cert is None:
            raise InvalidRequestError("--tls-client-ca needs --tls-cert and --tls-key")
        if self.private_metrics and not self.keeps_strangers_out:
            raise InvalidRequestError("--private-metrics needs --token-file or --tls-client-ca")
        for name in ("token_file", "tls_cert", "tls_key", "tls_client_ca"):
            if (path := getattr(self, name)) is not None:  # The files are read again later, and by other processes.
                object.__setattr__(self, name, Path(os.path.expanduser(path)).absolute())

    @property
    def has_files(self) -> bool:
        return self.token_file is not None or self.tls_cert is not None

    @property
    def keeps_strangers_out(self) -> bool:
        return self.token_file is not None or self.tls_client_ca is not None

    def __str__(self) -> str:
        asked = ["a token"] * bool(self.token_file) + ["a client certificate"] * bool(self.tls_client_ca)
        who = f"needs {' and '.join(asked)}" if asked else "is open to all who reach the port"
        return f"Access {who}, {'over' if self.tls_cert else 'without'} TLS"


@dataclass(frozen=True)
class FileSnapshot:
    """The content of a file at one moment. A file that cannot be read has no content, and `fault` says why."""

    path: Path
    content: bytes = field(default=b"", repr=False)
    fault: str | None = None
    stamp: tuple[int, ...] = field(default=(), compare=False)


class FileWatcher:
    """Notices when the content of some files changes, whether they are rewritten, renamed or linked into place."""

    def __init__(self, *paths: str | os.PathLike[str] | None) -> None:
        self.snapshots = self._latest = [_read_again(FileSnapshot(Path(path))) for path in paths if path]

    def poll(self) -> bool:
        """Whether `snapshots` has changed. A change counts once two polls agree, since a file may be half written."""
        before, self._latest = self._latest, [*map(_read_again, self._latest)]
        if self._latest != before or self._latest == self.snapshots:
            return False
        self.snapshots = self._latest
        return True


def _read_again(last: FileSnapshot) -> FileSnapshot:
    path, stamp = last.path, None
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_BYTES:
            return FileSnapshot(path, fault=f"{path}: expected a regular file of at most {_LARGEST_BYTES >> 20} MiB")
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return FileSnapshot(path, path.read_bytes(), stamp=stamp)
    except OSError as error:
        # A process that is out of file descriptors cannot open a file, but can see that it has not changed.
        return last if stamp == last.stamp else FileSnapshot(path, fault=f"{path}: {error.strerror}")


class _Certificates:
    """The TLS settings of both ports. Python's `ssl` checks the files, since gRPC would not say what is wrong."""

    def __init__(self, files: Sequence[FileSnapshot]) -> None:
        """`files` are the certificate, its key and, for mutual TLS, the authority that signs clients' certificates."""
        if fault := next((file.fault for file in files if file.fault), None):
            raise InvalidRequestError(fault)
        cert, key, *authority = files
        self._authority = authority

        def refuse_password() -> NoReturn:
            raise InvalidRequestError(f"{key.path}: the key is encrypted; `openssl pkey` writes it without a password")

        _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cert)
        self.for_http = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.for_http.load_cert_chain(cert.path, key.path, refuse_password)
        except OSError as error:
            reason = str(getattr(error, "reason", None) or "no private key in PEM form").lower().replace("_", " ")
            raise InvalidRequestError(f"{key.path}: cannot be used as the key of {cert.path}: {reason}") from None
        if authority:
            _trust(self.for_http, authority[0])
            self.for_http.verify_mode = ssl.CERT_OPTIONAL  # Probes have no certificate. Guarded routes check for one.
        self.for_grpc = grpc.ssl_server_certificate_configuration(
            [(key.content, cert.content)], *(file.content for file in authority)
        )

    def has_authority_missing_from(self, files: Sequence[FileSnapshot]) -> bool:
        """Whether these settings trust an authority that the newer `files` no longer hold."""
        return any(old.content.strip() not in new.content for old, new in zip(self._authority, files[2:], strict=True))


def _trust(context: ssl.SSLContext, file: FileSnapshot) -> None:
    try:
        context.load_verify_locations(cadata=file.content.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise InvalidRequestError(f"{file.path}: expected a certificate in PEM form") from None


class AccessControl:
    """Checks callers against the files as they are now, which a thread polls.

    A fault in a file can only take access away: whether a token is needed never depends on what the files hold.
    """

    def __init__(self, access: AccessSettings, *, logs: bool = True) -> None:
        """All processes of a server read the same files, so pass `logs=False` in all but one."""
        self.access, self._logs = access, logs
        self._served: Collection[str] = ()
        self._token_file = FileWatcher(access.token_file)
        self._pems = FileWatcher(access.tls_cert, access.tls_key, access.tls_client_ca)
        self._tokens = self._parse_tokens() if access.token_file else None
        if self._tokens is not None and self._tokens.faults:
            raise InvalidRequestError(self._tokens.faults[0])
        if self._tokens is not None and not self._tokens:
            raise InvalidRequestError(
                f"{access.token_file} has no token. Add a line with one, as from `openssl rand -hex 24`"
            )
        self._certificates = _Certificates(self._pems.snapshots) if access.tls_cert else None
        self._pems_are_valid, self._has_stale_authority = True, False
        self._closed = threading.Event()
        if access.has_files:
            threading.Thread(target=self._watch, name="feedline-guard", daemon=True).start()

    @property
    def is_current(self) -> bool:
        """Whether everything that the files now hold is valid and in force."""
        return self._pems_are_valid and (self._tokens is None or not self._tokens.faults)

    @property
    def http_tls(self) -> ssl.SSLContext | None:
        return None if self._certificates is None else self._certificates.for_http

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        """Credentials through which gRPC picks up changed certificates before each handshake."""
        if (given := self._certificates) is None:
            return None

        def changed_configuration() -> Any:
            nonlocal given
            before, given = given, self._certificates
            return given.for_grpc if given and given is not before else None

        return grpc.dynamic_ssl_server_credentials(
            given.for_grpc, changed_configuration, self.access.tls_client_ca is not None
        )

    def scope_of(self, token: str | None) -> Scope:
        if self._has_stale_authority:
            raise UnauthenticatedError("the server cannot check client certificates until its TLS files are mended")
        return EVERYTHING if self._tokens is None else self._tokens.scope_of(token)

    def note_served(self, names: Collection[str]) -> None:
        """Learn the names of the pipelines, in order to warn of tokens that list others."""
        self._served = names
        self._warn()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if self._token_file.poll():
                self._reload_tokens()
            if self._pems.poll():
                self._reload_certificates(self._pems.snapshots)

    def _parse_tokens(self) -> TokenFile:
        (file,) = self._token_file.snapshots
        return TokenFile(file.path, file.content, file.fault)

    def _reload_tokens(self) -> None:
        self._tokens = tokens = self._parse_tokens()
        if tokens.faults:
            self._log(logging.ERROR, f"{tokens.faults[0]}. Only tokens on valid lines are accepted.")
        else:
            self._log(logging.INFO, f"Read {self.access.token_file} again.")
        self._warn()

    def _reload_certificates(self, files: Sequence[FileSnapshot]) -> None:
        """If the new files are faulty, the old certificate stays in use, but a removed authority must admit nobody."""
        assert self._certificates is not None
        try:
            self._certificates = _Certificates(files)
        except InvalidRequestError as error:
            self._pems_are_valid = False
            self._has_stale_authority = self._certificates.has_authority_missing_from(files)
            effect = "Every call is refused" if self._has_stale_authority else "The old certificate is used"
            self._log(logging.ERROR, f"{error}. {effect} until that is mended.")
        else:
            self._pems_are_valid, self._has_stale_authority = True, False
            self._log(logging.INFO, f"Read {' and '.join(str(file.path) for file in files)} again.")

    def _warn(self) -> None:
        if self._tokens is not None and self._served:
            for warning in self._tokens.warnings(self._served):
                self._log(logging.WARNING, warning)

    def _log(self, level: int, message: str) -> None:
        if self._logs:
            _log.log(level, "%s", message)
