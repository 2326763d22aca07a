"""The Prometheus series that one process records for each pipeline."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily

from feedline import BadSample
from feedline._protocol.summaries import MOST_BAD_SAMPLES, Cause
from feedline._protocol.wire import Payload
from feedline.v1 import feedline_pb2 as pb
from feedline_server.core.errors import Reason
from feedline_server.pipelines.tally import Tally
from feedline_server.storage.watch import CacheLookups, CacheName, Outcome

_Labels = TypeVar("_Labels", bound=tuple[str, ...])
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_LONGEST_TEXT = 300


def gauge(name: str, meaning: str, values: Mapping[_Labels, float], *labels: str) -> Metric:
    """A gauge as it is now. Each key of `values` holds a pipeline's name, and then a value for each of `labels`."""
    family = GaugeMetricFamily(f"feedline_{name}", meaning, labels=["pipeline", *labels])
    for key, value in values.items():
        family.add_metric(key, value)
    return family


class PipelineMetrics:
    """One pipeline's counters. They all exist from the start, so that `rate()` sees their first increase."""

    def __init__(self, pipeline: str) -> None:
        self.registry, self._pipeline = CollectorRegistry(), pipeline

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"feedline_{name}_total", meaning, ["pipeline", *labels], registry=self.registry)

        self._samples = counter("samples", "Rows sent.").labels(pipeline)
        self._batches = counter("batches", "Batches sent.").labels(pipeline)
        self._sent_bytes = counter("sent_bytes", "Bytes of features and labels sent.").labels(pipeline)
        self._processed = counter("processed_samples", "Samples read and put through the steps.").labels(pipeline)
        self._tokens = counter("tokens", "Tokens sent, without padding and fillers.").labels(pipeline)

        of_source = "sent of each source of a mix, by its number from 0, without"
        self._by_source = (
            counter("source_samples", f"Rows {of_source} fillers.", "source"),
            counter("source_tokens", f"Tokens {of_source} padding and fillers.", "source"),
        )
        self._sources: list[list[Counter]] = []

        meaning = "Samples that could not be read, decoded or parsed, counted each time, by reason."
        bad_samples = counter("bad_samples", meaning, "reason")
        self._bad = {reason: bad_samples.labels(pipeline, reason) for reason in get_args(Reason)}
        self._latest_bad: dict[str, BadSample] = {}  # The samples are held by key, with the latest last.

        meaning = "Time spent in read, queue (for a thread), decode (all steps) and send, summed over parallel work."
        stages = counter("stage_seconds", meaning, "stage")
        self._stages = [stages.labels(pipeline, stage) for stage in ("read", "queue", "decode")]
        self.send_seconds = stages.labels(pipeline, "send")

        meaning = "Time that trainers report having waited for batches."
        self._trainer_wait = counter("trainer_wait_seconds", meaning).labels(pipeline)

        meaning = "Trainers' waiting by its cause (storage, decode or network), as they report it."
        causes = counter("wait_cause_seconds", meaning, "cause")
        self._wait_causes = {cause: causes.labels(pipeline, cause) for cause in get_args(Cause)}

        meaning = "Each hit and miss of the caches on disk: objects (copies from buckets), samples and jpeg_index."
        lookups = counter("cache_lookups", meaning, "cache", "result")
        kinds = product(get_args(CacheName), get_args(Outcome))
        self._lookups = {kind: lookups.labels(pipeline, *kind) for kind in kinds}

        meaning = "Time from the request for a batch until it was sent."
        self._latency = Histogram(
            "feedline_batch_latency_seconds", meaning, ["pipeline"], buckets=_LATENCY_BUCKETS, registry=self.registry
        ).labels(pipeline)

    def note_sources(self, count: int) -> None:
        """Begin the series of a mix's sources, which a reload may change."""
        self._sources = [[each.labels(self._pipeline, number) for each in self._by_source] for number in range(count)]

    def count_tally(self, tally: Tally) -> None:
        self._tokens.inc(sum(tally.tokens))
        for (of_samples, of_tokens), samples, tokens in zip(self._sources, *tally, strict=False):
            of_samples.inc(samples)
            of_tokens.inc(tokens)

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

    def count_sent(self, payloads: Sequence[Payload], latency: float) -> None:
        self._samples.inc(sum(len(payload.ids) for payload in payloads))
        self._batches.inc(sum(payload.batches for payload in payloads))
        self._sent_bytes.inc(sum(payload.nbytes for payload in payloads))
        for payload in payloads:
            for _ in range(payload.batches):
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
