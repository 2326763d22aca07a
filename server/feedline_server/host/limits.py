"""How a server's threads and memory are divided among its processes, and what each process may then take on."""

import logging
import math
import os
import sys
from dataclasses import dataclass, field
from numbers import Real

from feedline import InvalidRequestError
from feedline._protocol.wire import MAX_BATCH_BYTES, MAX_UPLOAD_BYTES
from feedline_server.host.machine import granted_memory
from feedline_server.host.settings import SettingGroup, setting

THREADS_PER_PROCESS = 4
HELD_BYTES = 256 << 20  # The most that block shuffles fetch ahead from object storage.
SHARED_CACHE_MIB = 256
MAX_BATCH_ROWS = 1 << 24
UPLOADS_AT_ONCE = 3  # So many uploads of the largest size fit into their budget.
# Each upload is held as a message and as arrays, and one also as bytes while it is parsed.
_UPLOAD_COPIES = 2 * UPLOADS_AT_ONCE + 1
_PROCESS_MIB = 768  # What a process takes before any work, if its pipelines load TensorFlow.
_WORKERS_MIB = 256  # The part of that which is left to worker processes.
_THREAD_MIB = 16  # A thread may decode an image of this size without a claim on the budget.
_LEAST_SPARE_MIB = 128
_MOST_DECODE_MIB = 1024
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class LimitSettings(SettingGroup):
    """How much of the machine a server takes, and how much work it accepts."""

    processes: int | None = setting(
        1,
        "How many processes share the port and the threads. Several need Linux.  "
        f"[default: one for each {THREADS_PER_PROCESS} threads, as far as each gets 1.5 GiB of --memory]",
        least=1,
        bits=12,
    )
    memory: int | None = setting(
        None,
        "Memory for all processes together, from which the server's budgets follow.  "
        "[default: 80% of the machine's, or of its container's limit]",
        "MIB",
        least=1,
    )
    max_batch: int | None = setting(
        None,
        "The largest batch that a trainer may ask for.  [default: what --memory has room for, up to 2048]",
        "MIB",
        least=1,
    )
    max_upload: int | None = setting(
        None,
        "The largest request that a trainer may send with `client.load`.  "
        "[default: what --memory has room for, up to 256]",
        "MIB",
        least=1,
    )
    max_requests: int = setting(
        2048, "How many requests for batches each process has in flight. Further ones are told to retry.", least=1
    )
    max_trainer_requests: int = setting(256, "How many requests one stream may have in flight in a process.", least=1)
    drain_seconds: float = setting(2.0, "How long a server that is stopping waits for its calls in flight.", "SECONDS")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.drain_seconds, Real) or not 0 <= float(self.drain_seconds) < math.inf:
            raise InvalidRequestError(f"drain_seconds must be a number of seconds, not {self.drain_seconds!r}")

    @property
    def total_mib(self) -> int:
        return self.memory or (granted_memory() >> 20) * 4 // 5

    @property
    def most_processes(self) -> int:
        """The most processes that leave each as much memory for work as it needs for itself."""
        return max(self.total_mib // (2 * _PROCESS_MIB), 1)


@dataclass(frozen=True)
class ProcessPlan:
    """How many threads and processes a server has in all. `process` is the number of this process among them."""

    threads: int
    processes: int = 1
    process: int = 0

    @classmethod
    def of(cls, threads: int, processes: int | None) -> "ProcessPlan":
        can_share = sys.platform == "linux"  # Elsewhere, one of the listeners on a port gets all connections.
        if processes is None:
            return cls(threads, math.ceil(threads / THREADS_PER_PROCESS) if can_share else 1)
        if processes > 1 and not can_share:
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
    """The budgets of one process. Sizes are in bytes."""

    memory: int
    batch_bytes: int
    sample_bytes: int
    """The most memory that one sample may take on its way, and one batch with the copies that sending it makes."""
    upload_bytes: int
    requests: int
    trainer_requests: int
    batch_memory: int
    read_memory: int
    decode_memory: int
    held_memory: int
    shared_memory: int
    lent_memory: int
    """For the blocks of shared memory in which batches go to trainers on this machine."""
    worker_memory: int
    """For the processes that run users' code."""
    drain_seconds: float
    first_process: int = field(default_factory=os.getpid)
    """The process that has divided the memory. The server's other processes are its children."""

    @classmethod
    def of(cls, plan: ProcessPlan, settings: LimitSettings, shared_cache: int = SHARED_CACHE_MIB) -> "Limits":
        """Divide a process's memory into tenths: four for batches, two for uploads, two for decoding, one for reading,
        and one for workers, which also get what uploads and decoding have no use for."""
        spare = _spare_mib(plan, settings)
        shared = _shared_mib(shared_cache, spare)
        tenth = (spare - shared) // 10
        held = min(tenth << 20, HELD_BYTES)  # Out of decoding's share, where less only means that large images wait.
        upload_room = 2 * tenth // _UPLOAD_COPIES
        upload = _largest_bytes("--max-upload", settings.max_upload, upload_room, MAX_UPLOAD_BYTES >> 20)
        decode = min((2 * tenth << 20) - held, _MOST_DECODE_MIB << 20)
        unused = max((4 * tenth << 20) - _UPLOAD_COPIES * upload - decode - held, 0)
        return cls(
            memory=(settings.total_mib << 20) // plan.processes,
            batch_bytes=_largest_bytes("--max-batch", settings.max_batch, 4 * tenth, MAX_BATCH_BYTES >> 20),
            sample_bytes=4 * tenth << 20,
            upload_bytes=upload,
            requests=settings.max_requests,
            trainer_requests=settings.max_trainer_requests,
            batch_memory=2 * tenth << 20,  # Half of the batches' share, since a small batch is copied whole to be sent.
            read_memory=tenth << 20,
            decode_memory=decode,
            held_memory=held,
            shared_memory=shared << 20,
            lent_memory=2 * tenth << 20,  # The other half, since a batch that is lent is not copied.
            worker_memory=((_WORKERS_MIB + tenth) << 20) + unused,
            drain_seconds=float(settings.drain_seconds),
        )

    def check_batch(self, rows: int, row_bytes: int, held: int = 0) -> None:
        """Refuse a batch that is too large. `held` is its size with the copies that making and sending it takes."""
        size = rows * (row_bytes + 9)  # Each row also has an id of 8 bytes and a `valid` flag.
        if rows > MAX_BATCH_ROWS or size > self.batch_bytes:
            raise InvalidRequestError(
                f"a batch of {rows:,} rows would take {size / 2**20:,.1f} MiB, and the limits are "
                f"{self.batch_bytes >> 20:,} MiB (the server's --max-batch, or its --memory) and "
                f"{MAX_BATCH_ROWS:,} rows; lower batch_size"
            )
        if held > self.sample_bytes:
            raise InvalidRequestError(
                f"a batch of {rows:,} rows would take {held / 2**20:,.0f} MiB or more to send, and the server's "
                f"--memory has room for {self.sample_bytes >> 20:,} MiB; lower batch_size"
            )

    def sample_too_large(self, key: str, size: int) -> InvalidRequestError:
        return InvalidRequestError(
            f"the sample {key!r} would take {size / 2**20:,.0f} MiB or more, and the server has room for "
            f"{self.sample_bytes >> 20:,} MiB; raise its --memory"
        )


def _spare_mib(plan: ProcessPlan, settings: LimitSettings) -> int:
    """The memory that each process has for work."""
    fixed = _PROCESS_MIB * plan.processes + _THREAD_MIB * plan.threads
    least, total = fixed + _LEAST_SPARE_MIB * plan.processes, settings.total_mib
    if total < least:
        needs = f"with these --threads and --processes the server needs {least:,} MiB"
        if settings.memory is not None:
            raise InvalidRequestError(f"--memory is {total:,} MiB, and {needs}")
        _log.warning("Memory may run out: %s, and can count on %s.", needs, f"{total:,}")
    return (max(total, least) - fixed) // plan.processes


def _shared_mib(asked: int, spare: int) -> int:
    if asked <= SHARED_CACHE_MIB:
        return min(asked, spare // 8)
    if asked > spare // 2:
        _log.warning("--memory has room for a --shared-cache of only %s MiB.", f"{spare // 2:,}")
    return min(asked, spare // 2)


def _largest_bytes(flag: str, asked_mib: int | None, room_mib: int, protocol_mib: int) -> int:
    most = max(min(room_mib, protocol_mib), 1)
    if asked_mib is not None and asked_mib > most:
        why = "the protocol allows" if most == protocol_mib else "--memory has room for"
        raise InvalidRequestError(f"{flag} is {asked_mib:,} MiB, and {why} {most:,}")
    return (asked_mib or most) << 20
