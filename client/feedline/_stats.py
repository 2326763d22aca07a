"""How fast a stream runs, and what it waits for."""

import time
from dataclasses import dataclass
from typing import Literal

from feedline._wire import Payload

Cause = Literal["storage", "decode", "network"]
_NEGLIGIBLE_WAIT = 0.05


@dataclass(frozen=True)
class StreamStats:
    """Totals from the first request for a batch to the latest batch."""

    batches: int
    samples: int
    """Rows received, fillers included."""
    bytes: int
    seconds: float
    samples_per_second: float
    wait_seconds: float
    """Time that the caller spent waiting for batches."""
    wait_fraction: float
    wait_by_cause: dict[Cause, float]
    bottleneck: Cause | Literal["nothing"]
    """What most of the wait is due to, or "nothing" if the caller waits less than 5% of the time."""


class Meter:
    def __init__(self) -> None:
        self._batches = self._samples = self._bytes = 0
        self._started = self._latest = self._first_wait = 0.0
        self._waits: dict[Cause, float] = {"storage": 0.0, "decode": 0.0, "network": 0.0}

    def record(self, payload: Payload, waited: float) -> None:
        self._latest = time.monotonic()
        if not self._batches:
            self._started, self._first_wait = self._latest - waited, waited
        self._batches += 1
        self._samples += len(payload.ids)
        self._bytes += payload.nbytes
        # With reading ahead, batches queue up before the slowest stage, so that is where they spend their time.
        spent = (payload.storage_seconds, payload.decode_seconds, payload.network_seconds + 1e-9)
        for cause, seconds in zip(self._waits, spent, strict=True):
            self._waits[cause] += waited * seconds / sum(spent)

    def stats(self) -> StreamStats:
        seconds, waited = self._latest - self._started, sum(self._waits.values())
        # Everyone waits for the first batch, so that says nothing about a bottleneck.
        starved = self._batches > 1 and waited - self._first_wait > _NEGLIGIBLE_WAIT * (seconds - self._first_wait)
        return StreamStats(
            batches=self._batches,
            samples=self._samples,
            bytes=self._bytes,
            seconds=seconds,
            samples_per_second=self._samples / seconds if seconds else 0.0,
            wait_seconds=waited,
            wait_fraction=min(waited / seconds, 1.0) if seconds else 0.0,
            wait_by_cause=dict(self._waits),
            bottleneck=max(self._waits, key=self._waits.__getitem__) if starved else "nothing",
        )
