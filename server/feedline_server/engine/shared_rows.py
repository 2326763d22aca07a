"""Lets streams that want the same rows at about the same time share the work. Use it from one event loop."""

import asyncio
import bisect
import math
import time
import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feedline_server.core.samples import Column, Slice
from feedline_server.engine.slice_task import Trace
from feedline_server.engine.turns import Lead
from feedline_server.storage import native

_MOST_RUNS = 512
_FORGET_SECONDS = 30.0
_LEAD_SECONDS = 10.0  # A stream that is further ahead would lose too much by letting another catch up.
_QUICK_SECONDS = 1.0  # A trainer that gave way to longer slices could wait past its timeout.


class SharingKey(NamedTuple):
    """Everything that a row's bytes depend on, besides its epoch and position."""

    pipeline: str
    """The name is needed too: a fingerprint covers only part of a large folder, so two folders may have one."""
    output_fingerprint: str
    seed: int
    shuffle: bool


@dataclass(eq=False)
class RowRun:
    """Consecutive rows that one job makes. A place is `epoch * num_samples + position`."""

    key: SharingKey
    places: range
    made: asyncio.Future[Slice | None] = field(default_factory=asyncio.Future)
    """The result is None if the job that was making the rows has failed or has been cancelled."""
    maker: Trace | None = None
    """The trace of the slice that makes the rows, once a job has taken them on."""
    made_at: float = 0.0
    size: int = 0
    batch: "BatchMemory | None" = None


@dataclass(eq=False)
class BatchMemory:
    """The memory of a batch, which runs are views of. All of it stays allocated for as long as any of them is kept."""

    size: int
    runs: int = 0


@dataclass
class _StreamPace:
    """How far a stream has come, and how fast. Its clock counts the rows that all streams together have asked for."""

    key: SharingKey
    began_at: int
    asked_at: int = 0
    rows: int = 0
    reached: int = 0
    seen: float = 0.0  # This is a reading of `time.monotonic`.
    is_quick: bool = False  # Whether its latest slice was.
    trail: deque[tuple[float, int]] = field(default_factory=deque)
    """When it asked for which place, in the last `_LEAD_SECONDS`."""

    def time_until(self, place: int, now: int) -> float:
        """When the stream will reach a place at its pace so far. A pause is expected to last as long again."""
        return now - self.asked_at + max(place - self.reached, 0) * (now - self.began_at) / self.rows


class SharedRows:
    """Keeps recent rows for other streams. A stream makes what it does not find, so it never waits for a slower one.

    When the store is full, it drops the rows that will be needed last. If it dropped the oldest, a stream that is a
    little too far behind would never find any. This way that stream finds some, gains ground, and joins the others.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._runs: dict[SharingKey, list[RowRun]] = {}  # In the order of their places, which never overlap.
        self._kept: dict[RowRun, None] = {}  # The runs that have been made, oldest first.
        self._streams: dict[Hashable, _StreamPace] = {}  # The stream that asked longest ago comes first.
        self._clock = 0
        self._timer: asyncio.TimerHandle | None = None

    def cover(self, key: SharingKey, places: range, stream: Hashable) -> list[tuple[range, RowRun]]:
        """Find or create the runs that hold these places. The caller must `settle` each run that has no `maker`."""
        self._note(stream, key, places)
        runs = self._runs.setdefault(key, [])
        index, parts = bisect.bisect_right(runs, places.start, key=lambda run: run.places.stop), []
        while places:
            following = runs[index].places.start if index < len(runs) else places.stop
            if following > places.start:
                runs.insert(index, RowRun(key, range(places.start, min(following, places.stop))))
            parts.append((part := places[: runs[index].places.stop - places.start], runs[index]))
            index, places = index + 1, places[len(part) :]
        return parts

    def lead(self, stream: Hashable, run: RowRun) -> Lead:
        """Where a run lies that `cover` has just given to a stream. One with slow slices is just ahead of nobody."""
        pace, place = self._streams[stream], run.places.start
        return Lead(run.key, pace.trail[0][1] if pace.is_quick else place, place)

    def settle(self, run: RowRun, samples: Slice | None, size: int = 0, batch: BatchMemory | None = None) -> None:
        """Publish a run's rows, or None if they failed. `size` is their bytes outside `batch`. Only one call counts."""
        if run.made.done():
            return
        run.made.set_result(samples)
        if samples is not None and run.maker is not None and (pace := self._streams.get(run.maker.trainer)):
            pace.is_quick = run.maker.decode_seconds < _QUICK_SECONDS
        run.made_at, run.size, run.batch, self._kept[run] = time.monotonic(), size, batch, None
        self.used += size
        if batch is not None:
            batch.runs += 1
            self.used += batch.size * (batch.runs == 1)
        if samples is None:
            self._drop(run)
        while self.used > self.capacity or len(self._kept) > _MOST_RUNS:
            self._drop(self._needed_last())

    def _note(self, name: Hashable, key: SharingKey, places: range) -> None:
        if (stream := self._streams.pop(name, None)) is None or stream.key != key:
            stream = _StreamPace(key, self._clock)
        self._streams[name], self._clock = stream, self._clock + len(places)
        stream.asked_at, stream.seen = self._clock, time.monotonic()
        stream.rows, stream.reached = stream.rows + len(places), max(stream.reached, places.stop)
        stream.trail.append((stream.seen, places.start))
        while stream.seen - stream.trail[0][0] > _LEAD_SECONDS:
            stream.trail.popleft()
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

    def close(self) -> None:
        self.capacity = 0
        self.clear()

    def _needed_last(self) -> RowRun:
        """The run to drop next.

        Among runs that no stream is heading for, the newest goes, so that a stream which starts later finds the first
        ones. A lone stream then also makes each batch in the memory of the last, which is much the quickest.
        """
        waits, oldest = {}, next(iter(self._kept))
        stale = [oldest] * (time.monotonic() - oldest.made_at > _FORGET_SECONDS)
        for run in (*stale, *reversed(self._kept)):
            coming = (s for s in self._streams.values() if s.reached < run.places.stop and s.key == run.key)
            waits[run] = min((stream.time_until(run.places.start, self._clock) for stream in coming), default=math.inf)
            if waits[run] == math.inf:
                return run
        return max(waits, key=waits.__getitem__)

    def _drop(self, run: RowRun) -> None:
        del self._kept[run]
        self.used -= run.size
        if run.batch is not None:
            run.batch.runs -= 1
            self.used -= run.batch.size * (run.batch.runs == 0)
        self._runs[run.key].remove(run)
        if not self._runs[run.key]:
            del self._runs[run.key]


def copy_into(destination: dict[str, Column], samples: Slice) -> None:
    """Move shared columns into a batch's own rows, where they fit. Numbers are copied without the GIL."""
    for name, column in destination.items():
        shared = samples.fields[name]
        if shared.dtype != column.dtype or shared.shape != column.shape:
            continue
        if native.built and not column.dtype.hasobject and shared.flags.c_contiguous and column.flags.c_contiguous:
            native.data.copy(column.reshape(-1).view(np.uint8), shared.reshape(-1).view(np.uint8))
        else:
            column[...] = shared
        samples.fields[name] = column
