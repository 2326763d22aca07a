"""The Prometheus series that one process records. Every series has a `pipeline` label."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from feedline import BadSample, Warming
from feedline._protocol.summaries import MOST_BAD_SAMPLES, Cause
from feedline._protocol.wire import Payload
from feedline.v1 import feedline_pb2 as pb
from feedline_server.core.errors import Reason
from feedline_server.storage.watch import CacheLookups, CacheName, Outcome

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_LONGEST_TEXT = 300
_WARMING = {
    "inputs_done": ("Inputs that are cached", "done"),
    "inputs": ("All inputs", "total"),
    "samples": ("Samples so far", "samples"),
    "stored_bytes": ("Size on disk so far", "stored_bytes"),
    "projected_bytes": ("Expected size on disk (NaN while unknown)", "projected_bytes"),
    "remaining_seconds": ("Expected time left (NaN while unknown)", "seconds_left"),
}


class Metrics:
    """The series of all pipelines, in a registry of their own, so that several servers can run in one process."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"feedline_{name}_total", meaning, ["pipeline", *labels], registry=registry)

        self.samples = counter("samples", "Rows sent.")
        self.batches = counter("batches", "Batches sent.")
        self.sent_bytes = counter("sent_bytes", "Bytes of features and labels sent.")
        self.processed = counter("processed_samples", "Samples read and put through the steps.")
        self.bad_samples = counter(
            "bad_samples", "Samples that could not be read, decoded or parsed, counted each time, by reason.", "reason"
        )
        self.stage_seconds = counter(
            "stage_seconds",
            "Time spent in read, queue (for a thread), decode (all steps) and send, summed over parallel work.",
            "stage",
        )
        self.trainer_wait = counter("trainer_wait_seconds", "Time that trainers report having waited for batches.")
        self.wait_causes = counter(
            "wait_cause_seconds",
            "Trainers' waiting by its cause (storage, decode or network), as they report it.",
            "cause",
        )
        self.cache_lookups = counter(
            "cache_lookups",
            "Each hit and miss of the caches on disk: objects (copies from buckets), samples and jpeg_index.",
            "cache",
            "result",
        )
        self._refused = counter(
            "refused_requests",
            "gRPC calls that were turned away, by reason: token, scope, invalid, requests, trainer_requests, slow, "
            "starting, draining or reloaded. The pipeline label is empty.",
            "reason",
        )
        self.queue_depth = Gauge(
            "feedline_queue_depth",
            "Batches that are pending (asked for, not yet made) or ready (made, not yet sent).",
            ["pipeline", "queue"],
            registry=registry,
        )
        self.active_trainers = Gauge(
            "feedline_active_trainers",
            "Streams that have not ended, and have asked for a batch in the last 30 seconds.",
            ["pipeline"],
            registry=registry,
        )
        self.warming = {
            name: Gauge(
                f"feedline_warm_{name}",
                f"{meaning}, in the cache that is being filled, or else the last one.",
                ["pipeline"],
                registry=registry,
            )
            for name, (meaning, _) in _WARMING.items()
        }
        self.warm = Gauge(
            "feedline_warm", "1 once all of the pipeline's caches are full.", ["pipeline"], registry=registry
        )
        self.latency = Histogram(
            "feedline_batch_latency_seconds",
            "Time from the request for a batch until it was sent.",
            ["pipeline"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )

    def count_refusal(self, reason: str) -> None:
        """Count a refused call. Its `pipeline` label is empty, since most calls are refused before they name one."""
        self._refused.labels("", reason).inc()


class PipelineMetrics:
    """One pipeline's series. They all exist from the start, so that `rate()` sees their first increase."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._metrics = metrics
        self._name = name
        self._samples = metrics.samples.labels(name)
        self._batches = metrics.batches.labels(name)
        self._sent_bytes = metrics.sent_bytes.labels(name)
        self._processed = metrics.processed.labels(name)
        self._latency = metrics.latency.labels(name)
        self._bad = {reason: metrics.bad_samples.labels(name, reason) for reason in get_args(Reason)}
        self._stages = [metrics.stage_seconds.labels(name, stage) for stage in ("read", "queue", "decode")]
        self.send_seconds = metrics.stage_seconds.labels(name, "send")
        self._trainer_wait = metrics.trainer_wait.labels(name)
        self._wait_causes = {cause: metrics.wait_causes.labels(name, cause) for cause in get_args(Cause)}
        self._lookups = {
            labels: metrics.cache_lookups.labels(name, *labels)
            for labels in product(get_args(CacheName), get_args(Outcome))
        }
        self._latest_bad: dict[str, BadSample] = {}  # By key, the latest last.

    def read_gauges_from(
        self, pending: Callable[[], int], ready: Callable[[], int], trainers: Callable[[], int]
    ) -> None:
        """The functions are called at each scrape, so the gauges cannot drift from what they describe."""
        self._metrics.queue_depth.labels(self._name, "pending").set_function(pending)
        self._metrics.queue_depth.labels(self._name, "ready").set_function(ready)
        self._metrics.active_trainers.labels(self._name).set_function(trainers)

    def read_warming_from(self, status: Callable[[], Warming | None], is_warm: Callable[[], bool]) -> None:
        """`status` says how full the pipeline's last cache is, and gives None if the pipeline has no cache."""

        def value(attribute: str) -> float:
            return math.nan if (number := getattr(status(), attribute, 0)) is None else number

        self._metrics.warm.labels(self._name).set_function(is_warm)
        for name, (_, attribute) in _WARMING.items():
            self._metrics.warming[name].labels(self._name).set_function(partial(value, attribute))

    def forget_warming(self) -> None:
        """Remove the warming gauges of a pipeline that is no longer served. Its counters stay."""
        for gauge in (self._metrics.warm, *self._metrics.warming.values()):
            gauge.remove(self._name)

    def count_processed(self, samples: int, read: float, queue: float, decode: float) -> None:
        self._processed.inc(samples)
        for series, seconds in zip(self._stages, (read, queue, decode), strict=True):
            series.inc(seconds)

    def count_lookups(self, tally: CacheLookups) -> None:
        for labels, count in tally.lookups.items():
            self._lookups[labels].inc(count)

    def count_wait(self, seconds: float, lately: Mapping[Cause, float]) -> None:
        """Count a trainer's waiting, and divide it among the causes in the proportions that they have had `lately`."""
        self._trainer_wait.inc(seconds)
        if total := sum(lately.values()):
            for cause, part in lately.items():
                self._wait_causes[cause].inc(seconds * (part / total))

    def count_sent(self, payload: Payload, latency: float) -> None:
        self._samples.inc(len(payload.ids))
        self._batches.inc()
        self._sent_bytes.inc(payload.nbytes)
        self._latency.observe(latency)
        self.count_bad(payload.errors)

    def count_bad(self, errors: Iterable[BadSample]) -> None:
        for error in errors:
            self._bad[error.reason].inc()
            self._latest_bad.pop(error.key, None)
            self._latest_bad[error.key] = error
            if len(self._latest_bad) > MOST_BAD_SAMPLES:
                del self._latest_bad[next(iter(self._latest_bad))]

    def latest_bad(self) -> list[pb.BadSample]:
        """The bad samples that were met last, the latest first. Any thread may call this."""

        def short(text: str) -> str:
            return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()

        return [
            pb.BadSample(id=bad.id, key=short(bad.key), reason=bad.reason, cause=short(bad.cause))
            for bad in reversed(self._latest_bad.copy().values())
        ]
