"""What the HTTP port makes of the monitor's latest status."""

import json
import threading
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from feedline._display.overview import Verdict
from feedline._display.verdict import overview_of
from feedline._protocol.summaries import active_waits
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.access import Scope
from feedline_server.api.rpc.service import Service


class Encoded(NamedTuple):
    verdict: Verdict
    json: bytes


class Overviews:
    """Each is made once for a status and a scope, however many ask for it."""

    def __init__(self, service: Service, pipelines: Collection[str], address: str) -> None:
        self._service, self._pipelines, self._address = service, pipelines, address
        self._status: pb.Status | None = None
        self._made: dict[Scope, Encoded] = {}
        self._lock = threading.Lock()

    def of(self, scope: Scope) -> Encoded:
        scope = Scope(frozenset(scope.among(list(self._pipelines))))
        with self._lock:
            if (latest := self._service.published) is not self._status:
                self._status, self._made = latest, {}
            if scope not in self._made:
                overview = overview_of({self._address: self._service.status(scope)})
                text = json.dumps(asdict(overview), separators=(",", ":"))
                self._made[scope] = Encoded(overview.verdict, text.encode())
            return self._made[scope]


class WaitSeries(Collector):
    """From the status, where a trainer counts once, with the latest that it has told any process."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        highest = GaugeMetricFamily(
            "feedline_highest_trainer_wait_ratio",
            "The share of its time that the active trainer which waits most has lately waited.",
            labels=["pipeline"],
        )
        for pipeline in (self._service.published or pb.Status()).pipelines:
            highest.add_metric([pipeline.name], max(active_waits(pipeline.trainers), default=0))
        yield highest
