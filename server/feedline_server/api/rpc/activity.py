"""Tracks which trainers read a pipeline, and how they fare. Only the metrics and the status depend on this."""

import hashlib
import math
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from prometheus_client import Metric

from feedline._protocol.layout import Layout
from feedline._protocol.summaries import ACTIVE_SECONDS, waits_in
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.reports import MOST_TRAINERS, SeenTrainers
from feedline_server.api.rpc.progress import StallDetector
from feedline_server.engine.metrics import PipelineMetrics, gauge

_LISTED_SECONDS = 600.0  # A trainer may pause this long for validation.
_LONGEST_TAG = 100
_LONGEST_PACE_SECONDS = 1e8


class Sending(Protocol):
    """A call that is sending batches."""

    stall_detector: StallDetector

    def count(self, *, made: bool) -> int:
        """The number of unsent batches that have been made or, with `made=False`, that have not."""


@dataclass
class _TrainerState:
    id: str
    tag: str = ""
    layout: Layout | None = None
    pace: pb.Pace | None = None
    paced_at: float = field(default_factory=time.monotonic)
    seen_at: float = 0.0
    ended: bool = False
    """A trainer is remembered after its stream's end, since a cancelled call can arrive later than that."""

    def status(self, now: float, *, is_calling: bool) -> pb.TrainerStatus:
        layout = self.layout or Layout(1, 1)
        return pb.TrainerStatus(
            id=self.id,
            tag=self.tag,
            rank=layout.rank,
            world_size=layout.world_size,
            batch_size=layout.batch_size,
            pace=self.pace,
            pace_age_seconds=now - self.paced_at,
            silent_seconds=0 if is_calling else now - self.seen_at,
        )


class PipelineActivity:
    """The trainers and open calls of one pipeline. The event loop changes them, and other threads read copies."""

    def __init__(self, name: str) -> None:
        self.metrics = PipelineMetrics(name)
        self._name = name
        self._deliveries: dict[Sending, str] = {}
        self._trainers: OrderedDict[str, _TrainerState] = OrderedDict()  # The one seen longest ago comes first.

    @contextmanager
    def delivering(self, trainer: str, delivery: Sending) -> Iterator[None]:
        self._deliveries[delivery] = self._see(trainer).id
        try:
            yield
        finally:
            del self._deliveries[delivery]
            self._see(trainer)

    def hear(self, trainer: str, report: pb.Trainer, layout: Layout | None = None) -> None:
        """Record what a trainer has said about itself in a request."""
        known = self._see(trainer)
        known.tag, known.layout = report.tag[:_LONGEST_TAG] or known.tag, layout or known.layout
        if report.HasField("pace") and _is_sound(report.pace):
            known.pace, known.paced_at = _copy(report.pace), known.seen_at
        if math.isfinite(report.waited_seconds) and report.waited_seconds > 0:
            self.metrics.count_wait(report.waited_seconds, waits_in(known.pace or pb.Pace()))

    def note_end(self, trainer: str) -> None:
        self._see(trainer).ended = True

    def series(self) -> list[Metric]:
        deliveries = self._deliveries.copy()
        depths = {
            (self._name, "pending"): sum(delivery.count(made=False) for delivery in deliveries),
            (self._name, "ready"): sum(delivery.count(made=True) for delivery in deliveries),
        }
        meaning = "Batches that are pending (asked for, not yet made) or ready (made, not yet sent)."
        return [*self.metrics.registry.collect(), gauge("queue_depth", meaning, depths, "queue")]

    def trainers(self) -> SeenTrainers:
        known, now = list(self._trainers.values()), time.monotonic()
        lately = {trainer.id for trainer in known if now - trainer.seen_at <= ACTIVE_SECONDS}
        return SeenTrainers(lately.union(self._deliveries.copy().values()), {each.id for each in known if each.ended})

    def status(self) -> pb.PipelineStatus:
        """The part of the pipeline's status that its metrics do not hold."""
        known, deliveries, now = list(self._trainers.values()), self._deliveries.copy(), time.monotonic()
        calling = set(deliveries.values())
        listed = [
            trainer
            for trainer in known
            if not trainer.ended and (trainer.id in calling or now - trainer.seen_at <= _LISTED_SECONDS)
        ]
        stalls = (stall for delivery in deliveries if (stall := delivery.stall_detector.stall) is not None)
        return pb.PipelineStatus(
            trainers=[trainer.status(now, is_calling=trainer.id in calling) for trainer in listed[-MOST_TRAINERS:]],
            bad_samples=self.metrics.latest_bad(),
            stall=max(stalls, key=lambda stall: stall.seconds, default=None),
        )

    def _see(self, trainer: str) -> _TrainerState:
        trainers = self._trainers
        if (known := trainers.get(trainer)) is None:
            known = trainers[trainer] = _TrainerState(hashlib.blake2s(trainer.encode(), digest_size=8).hexdigest())
        known.seen_at = now = time.monotonic()
        trainers.move_to_end(trainer)
        while now - next(iter(trainers.values())).seen_at > (
            ACTIVE_SECONDS if len(trainers) > MOST_TRAINERS else _LISTED_SECONDS
        ):
            trainers.popitem(last=False)
        return known


def _is_sound(pace: pb.Pace) -> bool:
    return all(0 <= seconds < _LONGEST_PACE_SECONDS for seconds in (pace.seconds, *waits_in(pace).values()))


def _copy(pace: pb.Pace) -> pb.Pace:
    """Detach a pace from its request, which it would keep alive, and which may be a large upload."""
    pace.DiscardUnknownFields()
    return pb.Pace.FromString(pace.SerializeToString())
