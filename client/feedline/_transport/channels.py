"""Turns the targets that a user names into addresses, and opens a channel to an address with the user's credentials."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import grpc

from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.rpc import SERVICE

PemPath: TypeAlias = str | os.PathLike[str] | None

# The spellings that the commands take for a flag's variable.
_YES, _NO = ("1", "true", "t", "yes", "y", "on"), ("", "0", "false", "f", "no", "n", "off")
_OPTIONS = [
    ("grpc.max_receive_message_length", 64 << 20),  # Batches come in chunks; this is for long lists of classes.
    # Notice a connection that has died silently, as after a long pause behind a NAT.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Find a server soon after it has started. By default the pause between attempts grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),  # Each channel is a connection of its own.
]


class Address(NamedTuple):
    target: str  # `host:port`, as the user gave it. A certificate has to be for that host.
    endpoint: str | None = None  # `ip:port`, if the name stands for several servers. Otherwise gRPC looks the name up.

    def __str__(self) -> str:
        return self.endpoint or self.target


class Credentials:
    def __init__(self, token: str | None, ca: PemPath, cert: PemPath, key: PemPath, insecure: bool | None) -> None:
        if (cert is None) != (key is None):
            raise InvalidRequestError("give both cert and key, or neither")
        token = token and token.strip()
        if token and not re.fullmatch(r"[!-~]+", token):
            raise InvalidRequestError("the token may hold only printable ASCII characters, without spaces")
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self.tls = grpc.ssl_channel_credentials(_read_pem(ca), _read_pem(key), _read_pem(cert)) if ca or cert else None
        self.must_stay_local = bool(token) and self.tls is None and not _is_insecure(insecure)

    def check_target(self, target: str) -> None:
        """Refuse a target that is malformed, or to which the token must not be sent."""
        if not (match := re.fullmatch(r"[^\s/]+:(\d+)", target)) or not 0 < int(match[1]) < 65536:
            raise InvalidRequestError(f"a target is host:port, such as localhost:50051, not {target!r}")
        if self.must_stay_local and not _is_local(target):
            raise InvalidRequestError(
                f"the token would go to {target} without TLS, so whoever can watch the network could use it. Pass ca= "
                "(--ca) for a server with TLS. If the network is trusted, pass insecure=True (--insecure) or set "
                "FEEDLINE_INSECURE=1"
            )


class Targets:
    """The targets that a user has named. Each stands for itself until `look_up` finds that it has several addresses."""

    def __init__(self, targets: Sequence[str], credentials: Credentials) -> None:
        for target in targets:
            credentials.check_target(target)
        self._addresses = {target: [Address(target)] for target in targets}
        # A proxy looks names up by itself.
        self.names = [target for target in targets if _ip_of(target) is None and "grpc_proxy" not in os.environ]

    def addresses(self) -> list[Address]:
        """Each address once, in the user's order."""
        return list({str(address): address for found in self._addresses.values() for address in found}.values())

    def look_up(self) -> None:
        """Look the names up again. A name keeps its addresses if that fails."""
        for name in self.names:
            with contextlib.suppress(OSError, UnicodeError):
                self._addresses[name] = _addresses_of(name)


class Channel:
    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address = str(address)
        self._metadata = credentials.metadata
        # gRPC would follow http_proxy and https_proxy too, which are set for the internet and not for this traffic.
        has_proxy = "grpc_proxy" in os.environ and not credentials.must_stay_local
        options: list[tuple[str, int | str]] = [*_OPTIONS, ("grpc.enable_http_proxy", int(has_proxy))]
        if address.endpoint is not None:
            options.append(("grpc.default_authority", address.target))
        if credentials.tls is None:
            self._channel = grpc.insecure_channel(f"dns:///{address}", options)
        else:
            self._channel = grpc.secure_channel(f"dns:///{address}", credentials.tls, options)

    def call(self, method: str, request: Any, timeout: float) -> "grpc.Future[bytes]":
        """Start a call with one response, which is left serialized."""
        start: Any = self._channel.unary_unary(f"/{SERVICE.full_name}/{method}")
        response: grpc.Future[bytes] = start.future(request.SerializeToString(), timeout, self._metadata)
        return response

    def stream(self, method: str, request: Any, metadata: tuple[tuple[str, bytes], ...] = ()) -> Any:
        """Start a call that can be cancelled, and iterated for its serialized chunks."""
        start: Any = self._channel.unary_stream(f"/{SERVICE.full_name}/{method}")
        return start(request.SerializeToString(), metadata=(*self._metadata, *metadata))

    def exchange(self, method: str, requests: Iterator[Any]) -> Any:
        """Like `stream`, with requests that a thread of gRPC's takes from the iterator until that ends."""
        start: Any = self._channel.stream_stream(f"/{SERVICE.full_name}/{method}")
        return start((request.SerializeToString() for request in requests), metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()


def _ip_of(target: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(target.rpartition(":")[0].strip("[]"))
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def _is_local(target: str) -> bool:
    """Whether a connection to the target stays on this machine. Any name but `localhost` may come to mean another."""
    if (ip := _ip_of(target)) is None:
        return target.rpartition(":")[0].strip("[]").lower() == "localhost"
    return ip.is_loopback or ip.is_unspecified


def _addresses_of(name: str) -> list[Address]:
    """One machine may have an address of each family, so only the family with more addresses counts."""
    host, _, port = name.rpartition(":")
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4 = {f"{entry[4][0]}:{port}" for entry in found if entry[0] == socket.AF_INET}
    ipv6 = {f"[{entry[4][0]}]:{port}" for entry in found if entry[0] == socket.AF_INET6}
    endpoints = sorted(ipv6 if len(ipv6) > len(ipv4) else ipv4)
    return [Address(name, endpoint) for endpoint in endpoints] if len(endpoints) > 1 else [Address(name)]


def _is_insecure(given: bool | None) -> bool:
    if given is None:
        if (word := os.environ.get("FEEDLINE_INSECURE", "").strip().lower()) not in _YES + _NO:
            raise InvalidRequestError(f"FEEDLINE_INSECURE must be 1 or 0, not {word!r}")
        return word in _YES
    if given not in (True, False):
        raise InvalidRequestError(f"insecure must be True or False, not {given!r}")
    return given


def _read_pem(path: PemPath) -> bytes | None:
    if path is None:
        return None
    try:
        pem = Path(path).read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}") from None
    if b"-----BEGIN" not in pem:
        raise InvalidRequestError(f"{path}: not a PEM file")
    return pem
