"""How a server's threads are divided among processes, and how those come to share a port."""

import errno
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from feedline import InvalidRequestError
from feedline._protocol.arguments import whole_number
from feedline_server.api.addresses import Address

THREADS_PER_PROCESS = 4
_LOCK_SECONDS = 5.0


@dataclass(frozen=True)
class Team:
    """All the processes of a server, as the one numbered `process` sees them."""

    threads: int
    processes: int = 1
    process: int = 0

    @classmethod
    def of(cls, threads: int, processes: int | None) -> "Team":
        spreads = sys.platform == "linux"  # Elsewhere, one of the listeners on a port gets all connections.
        if processes is None:
            return cls(threads, -(-threads // THREADS_PER_PROCESS) if spreads else 1)
        processes = whole_number("processes", processes, 1, bits=12)
        if processes > 1 and not spreads:
            raise InvalidRequestError("several processes can share a port only on Linux; leave out --processes")
        if processes > threads:
            raise InvalidRequestError(
                f"{processes} processes need a thread each, and --threads, which is their total, is {threads}"
            )
        return cls(threads, processes)

    @property
    def own_threads(self) -> int:
        each, extra = divmod(self.threads, self.processes)
        return each + (self.process < extra)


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
