"""From the targets that a user names to the addresses of servers."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple

from feedline._protocol.errors import InvalidRequestError


class Address(NamedTuple):
    target: str
    """`host:port`, as the user gave it. A certificate has to be for that host."""
    endpoint: str | None = None
    """`ip:port`, if the name stands for several servers. Otherwise gRPC looks it up."""

    def __str__(self) -> str:
        return self.endpoint or self.target


def check_target(target: str) -> None:
    if not (match := re.fullmatch(r"[^\s/]+:(\d+)", target)) or not 0 < int(match[1]) < 65536:
        raise InvalidRequestError(f"a target is host:port, such as localhost:50051, not {target!r}")


def is_name(target: str) -> bool:
    """Whether it is for this process to look up."""
    try:
        ipaddress.ip_address(target.rpartition(":")[0].strip("[]"))
    except ValueError:
        return "grpc_proxy" not in os.environ
    return False


def is_local(target: str) -> bool:
    """Whether a connection to it stays on this machine. Any name but `localhost` may come to stand for another."""
    host = target.rpartition(":")[0].strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified


def look_up(target: str) -> list[Address] | None:
    """None if that fails. A machine may have an address of each family, so only the larger family counts."""
    host, _, port = target.rpartition(":")
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    old = {f"{entry[4][0]}:{port}" for entry in found if entry[0] == socket.AF_INET}
    new = {f"[{entry[4][0]}]:{port}" for entry in found if entry[0] == socket.AF_INET6}
    endpoints = sorted(new if len(new) > len(old) else old)
    return [Address(target, endpoint) for endpoint in endpoints] if len(endpoints) > 1 else [Address(target)]
