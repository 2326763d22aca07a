"""Where the server listens."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from feedline import InvalidRequestError
from feedline_server.api.access import Access


def resolve(host: str, access: Access, insecure: bool) -> IPv4Address | IPv6Address:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(f"cannot listen on the host {host!r}: {error}") from None
    ip = min((ip_address(entry[4][0]) for entry in found), key=lambda ip: ip.version)
    if ip.is_loopback or insecure:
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
class Address:
    ip: IPv4Address | IPv6Address
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET if self.ip.version == 4 else socket.AF_INET6

    def __str__(self) -> str:
        return f"{self.ip}:{self.port}" if self.ip.version == 4 else f"[{self.ip}]:{self.port}"

    def reachable(self) -> str:
        """What to connect to from this machine."""
        return f"localhost:{self.port}" if self.ip.is_unspecified else str(self)

    @contextmanager
    def claiming(self, flag: str) -> Iterator[None]:
        """Surrounds the binding of this address, and says why if that fails."""
        try:
            socket.create_server((str(self.ip), self.port), family=self.family).close()  # gRPC gives no reason.
            yield
        except (OSError, RuntimeError) as error:
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            raise InvalidRequestError(
                f"cannot listen on {self}: {reason}. Choose another {flag}, or 0 for any"
            ) from None
