"""Ports that several processes share."""

import errno
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from feedline_server.api.addresses import Address

_LOCK_SECONDS = 5.0


@contextmanager
def claiming_shared(address: Address, flag: str) -> Iterator[Address]:
    """Surrounds the first binding of a port with SO_REUSEPORT, which would join another server's without a word.

    That goes for port 0 too, so a free one is chosen here.
    """
    with address.claiming(flag), socket.create_server((str(address.ip), address.port), family=address.family) as probe:
        address = replace(address, port=probe.getsockname()[1])
    with _one_at_a_time(address.port), address.claiming(flag):
        yield address


@contextmanager
def _one_at_a_time(port: int) -> Iterator[None]:
    """Or two servers could both find the port free. An abstract name has the scope of a port, and leaves no file."""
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
