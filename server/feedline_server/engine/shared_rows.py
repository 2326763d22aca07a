"""Lets streams that want the same rows at about the same time share the work. For the event loop's thread only."""

import asyncio
import bisect
import math
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline_server.core.samples import Slice

_MOST_RUNS = 512
_FORGET_SECONDS = 30.0


class Order(NamedTuple):
    """All that a row's bytes depend on, besides its epoch and position."""

    pipeline: str
    """Fingerprints cover only a sample of a large folder's bytes, so those of two folders may be equal."""
    output_fingerprint: str
    seed: int
    shuffle: bool


@dataclass(eq=False)
class Run:
    """Consecutive rows. Their `places` count positions on through the epochs."""

    order: Order
    places: range
    made: asyncio.Future[Slice | None] = field(default_factory=asyncio.Future)
    """None if whoever was making them has failed, or has been cancelled."""
    maker: object = None
    made_at: float = 0.0
    size: int = 0
    batch: "Batch | None" = None


@dataclass(eq=False)
class Batch:
    """Memory that runs are views of. All of it stays for as long as one of them does."""

    size: int
    runs: int = 0


@dataclass
class _Stream:
    """Its times are on a clock that counts the rows which all streams together have asked for."""

    order: Order
    began_at: int
    asked_at: int = 0
    rows: int = 0
    reached: int = 0
    seen: float = 0.0  # In seconds.

    def time_until(self, place: int, now: int) -> float:
        """At its pace so far. One that has paused is expected to stay so for as long again."""
        return now - self.asked_at + max(place - self.reached, 0) * (now - self.began_at) / self.rows


class SharedRows:
    """A stream makes what it does not find here, so none waits for a slower one, and none misses a row.

    When it is full, it drops the rows that will be needed last, if at all. Dropping the oldest would keep a stream
    that is a little too far behind from ever finding one; this way it finds some, gains ground, and joins the others.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._runs: dict[Order, list[Run]] = {}  # In the order of their places, which never overlap.
        self._kept: dict[Run, None] = {}  # Those that are made, oldest first.
        self._streams: dict[Hashable, _Stream] = {}  # The one that has not asked for longest comes first.
        self._clock = 0
        self._timer: asyncio.TimerHandle | None = None

    def cover(self, order: Order, places: range, stream: Hashable) -> list[tuple[range, Run]]:
        """The runs that hold these places. The caller must `settle` each that has no `maker` yet."""
        self._note(stream, order, places)
        runs = self._runs.setdefault(order, [])
        index, parts = bisect.bisect_right(runs, places.start, key=lambda run: run.places.stop), []
        while places:
            following = runs[index].places.start if index < len(runs) else places.stop
            if following > places.start:
                runs.insert(index, Run(order, range(places.start, min(following, places.stop))))
            parts.append((part := places[: runs[index].places.stop - places.start], runs[index]))
            index, places = index + 1, places[len(part) :]
        return parts

    def settle(self, run: Run, samples: Slice | None, size: int = 0, batch: Batch | None = None) -> None:
        """`size` is what the samples take outside the `batch`. Does nothing the second time."""
        if run.made.done():
            return
        run.made.set_result(samples)
        run.made_at, run.size, run.batch, self._kept[run] = time.monotonic(), size, batch, None
        self.used += size
        if batch is not None:
            batch.runs += 1
            self.used += batch.size * (batch.runs == 1)
        if samples is None:
            self._drop(run)
        while self.used > self.capacity or len(self._kept) > _MOST_RUNS:
            self._drop(self._needed_last())

    def _note(self, name: Hashable, order: Order, places: range) -> None:
        if (stream := self._streams.pop(name, None)) is None or stream.order != order:
            stream = _Stream(order, self._clock)
        self._streams[name], self._clock = stream, self._clock + len(places)
        stream.asked_at, stream.seen = self._clock, time.monotonic()
        stream.rows, stream.reached = stream.rows + len(places), max(stream.reached, places.stop)
        while stream.seen - next(iter(self._streams.values())).seen > _FORGET_SECONDS:
            del self._streams[next(iter(self._streams))]
        if self._timer is not None:
            self._timer.cancel()
        # The loop outlasts the server, whose rows, pipelines and GPU memory it must not keep.
        clear = weakref.WeakMethod(self.clear)
        self._timer = asyncio.get_running_loop().call_later(_FORGET_SECONDS, lambda: (alive := clear()) and alive())

    def clear(self) -> None:
        for run in list(self._kept):
            self._drop(run)

    def _needed_last(self) -> Run:
        """Of the rows that no stream is coming for, the newest go, so that a stream which is yet to start finds the
        first ones. That also lets a lone stream make its batches in the same memory, which is much the quickest."""
        waits, oldest = {}, next(iter(self._kept))
        stale = [oldest] * (time.monotonic() - oldest.made_at > _FORGET_SECONDS)
        for run in (*stale, *reversed(self._kept)):
            coming = (s for s in self._streams.values() if s.reached < run.places.stop and s.order == run.order)
            waits[run] = min((stream.time_until(run.places.start, self._clock) for stream in coming), default=math.inf)
            if waits[run] == math.inf:
                return run
        return max(waits, key=waits.__getitem__)

    def _drop(self, run: Run) -> None:
        del self._kept[run]
        self.used -= run.size
        if run.batch is not None:
            run.batch.runs -= 1
            self.used -= run.batch.size * (run.batch.runs == 0)
        self._runs[run.order].remove(run)
        if not self._runs[run.order]:
            del self._runs[run.order]
