"""Who is reading a pipeline. Only the metrics depend on this."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from feedline.v1 import feedline_pb2 as pb
from feedline_server.metrics import Metrics, PipelineMetrics
from feedline_server.processes.reports import Trainers, count_active

ACTIVE_SECONDS = 30.0


class Sending(Protocol):
    def count(self, *, made: bool) -> int:
        """How many unsent batches are made, or are not."""


class Activity:
    """Changed on the event loop. The gauges read copies, from the thread of a scrape."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self.metrics = PipelineMetrics(metrics, name)
        self._deliveries: dict[Sending, str] = {}
        self._seen: OrderedDict[str, float] = OrderedDict()  # By trainer, oldest first.
        self._ended: set[str] = set()  # Kept while seen, since a cancelled call can arrive after its stream's end.
        self.metrics.read_gauges_from(
            pending=lambda: sum(delivery.count(made=False) for delivery in self._deliveries.copy()),
            ready=lambda: sum(delivery.count(made=True) for delivery in self._deliveries.copy()),
            trainers=lambda: count_active([self.trainers()]),
        )

    @contextmanager
    def delivering(self, trainer: str, delivery: Sending) -> Iterator[None]:
        self._deliveries[delivery] = trainer
        try:
            yield
        finally:
            del self._deliveries[delivery]
            self._see(trainer)

    def note_wait(self, report: pb.Trainer) -> None:
        if math.isfinite(report.waited_seconds) and report.waited_seconds > 0:
            self.metrics.trainer_wait.inc(report.waited_seconds)

    def note_end(self, trainer: str) -> None:
        self._see(trainer)
        self._ended.add(trainer)

    def _see(self, trainer: str) -> None:
        self._seen[trainer] = now = time.monotonic()
        self._seen.move_to_end(trainer)
        while now - next(iter(self._seen.values())) > ACTIVE_SECONDS:
            self._ended.discard(self._seen.popitem(last=False)[0])

    def trainers(self) -> Trainers:
        lately = {trainer for trainer, at in list(self._seen.items()) if time.monotonic() - at <= ACTIVE_SECONDS}
        return Trainers(lately.union(self._deliveries.copy().values()), self._ended.copy())
