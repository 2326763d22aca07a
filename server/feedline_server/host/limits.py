"""What one process of a server may take on, most of it derived from the memory that the server has."""

import logging
import math
import os
import sys
from dataclasses import dataclass
from numbers import Real
from pathlib import Path, PurePosixPath

from feedline import InvalidRequestError
from feedline._protocol.arguments import whole_number
from feedline._protocol.items import MAX_UPLOAD_BYTES
from feedline._protocol.wire import MAX_BATCH_BYTES
from feedline_server.host.machine import words_in

THREADS_PER_PROCESS = 4
HELD_BYTES = 256 << 20  # The most that block shuffles fetch ahead from object storage.
SHARED_CACHE_MIB = 256
MAX_REQUESTS = 2048
MAX_TRAINER_REQUESTS = 256
MAX_BATCH_ROWS = 1 << 24
UPLOADS_AT_ONCE = 3  # Of the largest size.
_UPLOAD_COPIES = 2 * UPLOADS_AT_ONCE + 1  # Each as a message and as arrays, and one as bytes while it is parsed.
_PROCESS_MIB = 768  # Python, TensorFlow and gRPC, before any work.
_THREAD_MIB = 16  # What a thread may decode without asking.
_LEAST_SPARE_MIB = 128
_MOST_DECODE_MIB = 1024
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class ProcessPlan:
    """How many threads and processes a server has in all. `process` is the number of this process among them."""

    threads: int
    processes: int = 1
    process: int = 0

    @classmethod
    def of(cls, threads: int, processes: int | None) -> "ProcessPlan":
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


@dataclass(frozen=True)
class Limits:
    """Sizes are in bytes."""

    memory: int
    batch_bytes: int
    upload_bytes: int
    requests: int
    trainer_requests: int
    batch_memory: int
    read_memory: int
    decode_memory: int
    held_memory: int
    shared_memory: int
    drain_seconds: float

    @classmethod
    def of(
        cls,
        plan: ProcessPlan,
        *,
        memory: int | None = None,
        shared_cache: int = SHARED_CACHE_MIB,
        max_batch: int | None = None,
        max_upload: int | None = None,
        max_requests: int = MAX_REQUESTS,
        max_trainer_requests: int = MAX_TRAINER_REQUESTS,
        drain_seconds: float = 0.0,
    ) -> "Limits":
        """From the arguments of `serve`, which are in MiB."""
        if not isinstance(drain_seconds, Real) or not 0 <= float(drain_seconds) < math.inf:
            raise InvalidRequestError(f"drain_seconds must be a number of seconds, not {drain_seconds!r}")
        spare = _spare(plan, memory)
        shared = _shared(whole_number("shared_cache", shared_cache, 0), spare)
        tenth = (spare - shared) // 10  # One of them is left for calls, and for what the allocator has not given back.
        held = min(tenth << 20, HELD_BYTES)  # Out of decoding's share, where less only means that large images wait.
        return cls(
            memory=(_total(memory) << 20) // plan.processes,
            batch_bytes=_largest("max_batch", max_batch, 4 * tenth, MAX_BATCH_BYTES >> 20) << 20,
            upload_bytes=_largest("max_upload", max_upload, 2 * tenth // _UPLOAD_COPIES, MAX_UPLOAD_BYTES >> 20) << 20,
            requests=whole_number("max_requests", max_requests, 1),
            trainer_requests=whole_number("max_trainer_requests", max_trainer_requests, 1),
            batch_memory=2 * tenth << 20,  # Half of their share, since a small batch is copied whole to be sent.
            read_memory=tenth << 20,
            decode_memory=min((2 * tenth << 20) - held, _MOST_DECODE_MIB << 20),
            held_memory=held,
            shared_memory=shared << 20,
            drain_seconds=float(drain_seconds),
        )

    def check_batch(self, rows: int, row_bytes: int) -> None:
        size = rows * (row_bytes + 9)  # With its ids and its mask.
        if rows > MAX_BATCH_ROWS or size > self.batch_bytes:
            raise InvalidRequestError(
                f"a batch of {rows:,} rows would take {size / 2**20:,.1f} MiB, and the limits are "
                f"{self.batch_bytes >> 20:,} MiB (the server's --max-batch) and {MAX_BATCH_ROWS:,} rows; "
                "lower batch_size"
            )


def granted_memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's bytes of memory, or its container's limit if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for _, controllers, path in (line.split(":", 2) for line in words_in(membership, "\n")):
        if not controllers or "memory" in controllers.split(","):
            group, file = PurePosixPath(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            words = (word for part in (group, *group.parents) for word in words_in(cgroups / controllers / part / file))
            sizes += map(int, filter(str.isdecimal, words))
    return min(sizes)


def processes_within(memory: int | None) -> int:
    """The most that leave each as much for work as for itself."""
    return max(_total(memory) // (2 * _PROCESS_MIB), 1)


def _total(memory: int | None) -> int:
    return (granted_memory() >> 20) * 4 // 5 if memory is None else whole_number("memory", memory, 1)


def _spare(plan: ProcessPlan, memory: int | None) -> int:
    """The MiB that each process has for work."""
    fixed = _PROCESS_MIB * plan.processes + _THREAD_MIB * plan.threads
    least = fixed + _LEAST_SPARE_MIB * plan.processes
    total = _total(memory)
    if total < least:
        needs = f"with these --threads and --processes the server needs {least:,} MiB"
        if memory is not None:
            raise InvalidRequestError(f"--memory is {total:,} MiB, and {needs}")
        _log.warning("Memory may run out: %s, and can count on %s.", needs, f"{total:,}")
    return (max(total, least) - fixed) // plan.processes


def _shared(asked: int, spare: int) -> int:
    if asked <= SHARED_CACHE_MIB:
        return min(asked, spare // 8)
    if asked > spare // 2:
        _log.warning("--memory has room for a --shared-cache of only %s MiB.", f"{spare // 2:,}")
    return min(asked, spare // 2)


def _largest(name: str, asked: int | None, room: int, ceiling: int) -> int:
    most = max(min(room, ceiling), 1)
    if asked is not None and whole_number(name, asked, 1) > most:
        why = "the protocol allows" if most == ceiling else "--memory has room for"
        raise InvalidRequestError(f"--{name.replace('_', '-')} is {asked:,} MiB, and {why} {most:,}")
    return most if asked is None else asked
