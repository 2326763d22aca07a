"""Measures how fast a stream runs, and what it waits for."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from feedline._protocol.layout import Cursor
from feedline._protocol.summaries import Bottleneck, Cause, bottleneck_of, waits_in
from feedline._protocol.wire import Payload
from feedline.v1 import feedline_pb2 as pb

_PACE_SECONDS = 15


@dataclass(frozen=True)
class StreamStats:
    """A stream's totals, from its first request to its latest batch.

    Attributes:
        samples: The rows received.
        wait_seconds, wait_fraction: The time that the caller has spent waiting for batches.
        wait_by_cause: That time in seconds, divided between "storage", "decode" and "network".
        bottleneck: The main cause of the waiting, or "nothing" if the caller waits less than 5% of the time.
        transport: How most of the bytes have come: by "shared_memory" from a server on this machine, or by "grpc".
    """

    batches: int
    samples: int
    bytes: int
    seconds: float
    samples_per_second: float
    wait_seconds: float
    wait_fraction: float
    wait_by_cause: dict[Cause, float]
    bottleneck: Bottleneck
    transport: Literal["shared_memory", "grpc"] = "grpc"


class _Totals(NamedTuple):
    seconds: float = 0.0
    batches: int = 0
    samples: int = 0
    bytes: int = 0
    storage: float = 0.0
    decode: float = 0.0
    network: float = 0.0

    def since(self, before: "_Totals") -> pb.Pace:
        seconds, batches, samples, size, *waits = (now - then for now, then in zip(self, before, strict=True))
        waited = pb.Timing(storage_seconds=waits[0], decode_seconds=waits[1], network_seconds=waits[2])
        return pb.Pace(seconds=seconds, batches=int(batches), samples=int(samples), bytes=int(size), waited=waited)


class StatsRecorder:
    """Adds up a stream's batches and waits. One thread records them, and any thread may read the result."""

    def __init__(self) -> None:
        self._started = self._reported_wait = 0.0
        self._cursor = Cursor(0, 0)
        self._lent_bytes = 0
        # Every stream waits for its first batch, so that wait says nothing about a bottleneck.
        self._totals = self._after_first = _Totals()
        self._marks: deque[_Totals] = deque()  # Totals from about every second. The pace counts from the oldest.

    def record(self, payload: Payload, waited: float, after: Cursor) -> None:
        was = self._totals
        self._lent_bytes += sum(payload.arrays[index].nbytes for index in payload.loans)
        if not was.batches:
            self._started = time.monotonic() - waited
        # With reading ahead, batches queue up before the slowest stage, so that is where they spend their time.
        storage, decode, network = payload.storage_seconds, payload.decode_seconds, payload.network_seconds + 1e-9
        share = waited / (storage + decode + network)
        now = _Totals(
            time.monotonic() - self._started,
            was.batches + 1,
            was.samples + len(payload.ids),
            was.bytes + payload.nbytes,
            was.storage + share * storage,
            was.decode + share * decode,
            was.network + share * network,
        )
        self._totals, self._cursor, marks = now, after, self._marks
        if not was.batches:
            self._after_first = now
        if not marks or now.seconds - marks[-1].seconds >= 1:
            marks.append(now)
        while len(marks) > 1 and now.seconds - marks[1].seconds >= _PACE_SECONDS:
            marks.popleft()

    @property
    def bytes_per_second(self) -> float:
        """The recent rate, or 0 during the first second, when a burst would distort it."""
        if len(self._marks) < 2:
            return 0.0
        mark, now = self._marks[0], self._totals
        return (now.bytes - mark.bytes) / (now.seconds - mark.seconds)

    def report(self) -> pb.Trainer:
        """The report for a server that goes with the next request. Each wait is in `waited_seconds` of one report."""
        if not self._marks:
            return pb.Trainer()
        mark, now = self._marks[0], self._totals
        pace, waited = now.since(mark), now.storage + now.decode + now.network
        pace.epoch, pace.position = self._cursor
        news, self._reported_wait = waited - self._reported_wait, waited
        return pb.Trainer(waited_seconds=news, pace=pace)

    def stats(self) -> StreamStats:
        whole, settled = self._totals.since(_Totals()), self._totals.since(self._after_first)
        seconds, waited = whole.seconds, sum(waits_in(whole).values())
        return StreamStats(
            batches=whole.batches,
            samples=whole.samples,
            bytes=whole.bytes,
            seconds=seconds,
            samples_per_second=whole.samples / seconds if seconds else 0.0,
            wait_seconds=waited,
            wait_fraction=min(waited / seconds, 1.0) if seconds else 0.0,
            wait_by_cause=waits_in(whole),
            bottleneck=bottleneck_of(waits_in(settled), settled.seconds),
            transport="shared_memory" if 2 * self._lent_bytes > whole.bytes else "grpc",
        )
