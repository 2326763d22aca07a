"""Resolves, checks and claims the addresses on which the server listens."""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv6Address, ip_address

from feedline import InvalidRequestError
from feedline_server.api.access import AccessSettings

_LOCK_SECONDS = 5.0


def resolve(host: str, access: AccessSettings) -> IPv4Address | IPv6Address:
    """Look the host up. An address beyond loopback is refused unless access to it is guarded or `insecure` is set."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(f"cannot listen on the host {host!r}: {error}") from None
    ip = min((ip_address(entry[4][0]) for entry in found), key=lambda ip: ip.version)
    if ip.is_loopback or access.insecure:
        return ip
    if not access.keeps_strangers_out:
        raise InvalidRequestError(
            f"on {host}, anyone who can reach this machine could read the data. Give --tls-cert and --tls-key, with a "
            "--token-file or a --tls-client-ca; or, if its network is trusted, add --insecure (insecure=True in Python)"
        )
    if access.tls_cert is None:
        raise InvalidRequestError(
            f"on {host} without TLS, whoever can watch the network could read the tokens and use them. Give "
            "--tls-cert and --tls-key; or, if the network is trusted, add --insecure (insecure=True in Python). "
            "Tokens are then still checked"
        )
    return ip


@dataclass(frozen=True)
class ListenAddress:
    ip: IPv4Address | IPv6Address
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET if self.ip.version == 4 else socket.AF_INET6

    def __str__(self) -> str:
        return f"{self.ip}:{self.port}" if self.ip.version == 4 else f"[{self.ip}]:{self.port}"

    def reachable(self) -> str:
        """The target to which a client on this machine can connect."""
        return f"localhost:{self.port}" if self.ip.is_unspecified else str(self)

    @contextmanager
    def claiming(self, flag: str, *, shared: bool = False) -> Iterator["ListenAddress"]:
        """Yield the address to bind inside the `with` block. A failure becomes an error with its reason and `flag`.

        A `shared` port is bound with SO_REUSEPORT, which would silently join another server, even for port 0. So a free
        port is chosen here, and is kept from other servers until it is bound.
        """
        try:
            free = self._probe()
            if shared:
                with _port_lock(free.port):
                    yield free._probe()
            else:
                yield self
        except (OSError, RuntimeError) as error:
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            raise InvalidRequestError(
                f"cannot listen on {self}: {reason}. Choose another {flag}, or 0 for any"
            ) from None

    def _probe(self) -> "ListenAddress":
        """Bind this address for a moment, since gRPC would give no reason for a failure. Return what was bound."""
        with socket.create_server((str(self.ip), self.port), family=self.family) as probe:
            return replace(self, port=probe.getsockname()[1])


@contextmanager
def _port_lock(port: int) -> Iterator[None]:
    """Keeps two servers from both finding a port free. The lock is an abstract socket, which has a port's scope."""
    deadline = time.monotonic() + _LOCK_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            try:
                lock.bind(f"\0feedline-port-{port}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    break
                time.sleep(0.02)
        yield
