"""Computes the whole server's status once a second, in its first process, so that viewers add no cost."""

import logging
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from statistics import fmean
from typing import TypeAlias

from feedline._display.terminal import printable, summary_of_pipeline
from feedline._protocol.schema import PipelineInfo, leaves
from feedline._protocol.summaries import active_waits
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.reports import ProcessReport, merged, merged_status
from feedline_server.api.rpc.service import Service
from feedline_server.engine.pipeline_set import PipelineSet
from feedline_server.pipelines.tally import source_names
from feedline_server.server.supervisor import SecondaryProcesses

TICK_SECONDS = 1.0
_HISTORY_TICKS = 120
_RATE_TICKS = 10  # Rates are averages over this many ticks.
_PEAK_TICKS = 5  # The peak load is the highest average over this many ticks in a row.
_PEAK_SEARCH_TICKS = 45  # The peak is sought as far back as an active trainer's report can reach.
_MOST_OUTPUTS, _MOST_NOTES = 24, 12
_Series: TypeAlias = defaultdict[tuple[str, str], float]
"""One pipeline's values, by the metric's name without `feedline_`, and its queue, stage or source."""
_SAMPLES, _BYTES, _TOKENS = ("samples_total", ""), ("sent_bytes_total", ""), ("tokens_total", "")
_DECODING = "stage_seconds_total", "decode"
_OF_SOURCES = "source_samples_total", "source_tokens_total"
_log = logging.getLogger("feedline")


class _RateHistory:
    """Turns one pipeline's counters, read once a tick, into rates."""

    def __init__(self, counts: _Series, at: float) -> None:
        self.moments: deque[pb.PipelineStatus.Moment] = deque(maxlen=_HISTORY_TICKS)
        self._ticks: deque[tuple[float, _Series]] = deque(maxlen=_PEAK_SEARCH_TICKS)  # Each tick's length and gains.
        self._counts, self._at = counts, at

    def advance(self, counts: _Series, at: float, moment: pb.PipelineStatus.Moment) -> None:
        seconds = max(at - self._at, TICK_SECONDS / 2)
        kept = [_SAMPLES, _BYTES, _TOKENS, _DECODING, *(key for key in counts if key[0] in _OF_SOURCES)]
        gained = defaultdict(float, {key: max(counts[key] - self._counts[key], 0) for key in kept})
        moment.samples_per_second, moment.bytes_per_second = gained[_SAMPLES] / seconds, gained[_BYTES] / seconds
        moment.tokens_per_second = gained[_TOKENS] / seconds
        self.moments.append(moment)
        self._ticks.append((seconds, gained))
        self._counts, self._at = counts, at

    def rates(self) -> _Series:
        """The recent rates per second. Idle ticks before the work began do not count."""
        ticks = list(dropwhile(lambda tick: not any(tick[1].values()), list(self._ticks)[-_RATE_TICKS:]))
        seconds, keys = sum(length for length, _ in ticks), list(self._ticks[-1][1]) if ticks else []
        return defaultdict(float, {key: sum(gained[key] for _, gained in ticks) / seconds for key in keys})

    def peak_busy_threads(self) -> float:
        busy = [gained[_DECODING] / seconds for seconds, gained in self._ticks]
        return max(sum(busy[at : at + _PEAK_TICKS]) for at in range(len(busy))) / _PEAK_TICKS


class StatusMonitor:
    """Passes a new status to all processes at each tick, and a first one when it is made."""

    def __init__(self, service: Service, secondaries: SecondaryProcesses) -> None:
        self._service, self._plan, self._secondaries = service, service.plan, secondaries
        self._id, self._began = uuid.uuid4().hex, time.monotonic()
        self._histories: dict[str, _RateHistory] = {}
        self._closed = threading.Event()
        self._update()
        self._thread = threading.Thread(target=self._run, name="feedline-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(TICK_SECONDS - (time.monotonic() - self._began) % TICK_SECONDS):
            try:
                self._update()
            except Exception:
                _log.exception("The status could not be brought up to date.")

    def _update(self) -> None:
        reports, now = self._secondaries.reports(TICK_SECONDS / 2), time.monotonic()
        pipeline_set, series = self._service.current(), _series(reports)
        names = pipeline_set.catalog.definitions
        self._histories = {name: history for name, history in self._histories.items() if name in names}
        pipelines = [self._pipeline(pipeline_set, name, reports, series[name], now) for name in names]
        status = pb.Status(
            id=self._id,
            uptime_seconds=now - self._began,
            device=pipeline_set.catalog.device.kind,
            processes=self._plan.processes,
            processes_serving=1 + self._secondaries.serving,
            threads=self._plan.threads,
            busy_threads=min(sum(pipeline.busy_threads for pipeline in pipelines), self._plan.threads),
            pipelines=pipelines,
        )
        self._service.published = status
        self._secondaries.publish(status)

    def _pipeline(
        self, pipeline_set: PipelineSet, name: str, reports: Sequence[ProcessReport], series: _Series, now: float
    ) -> pb.PipelineStatus:
        status = merged_status(reports, name)
        waits = active_waits(status.trainers)
        moment = pb.PipelineStatus.Moment(
            pending=int(series["queue_depth", "pending"]),
            ready=int(series["queue_depth", "ready"]),
            wait_fraction=fmean(waits) if waits else None,
        )
        history = self._histories.setdefault(name, _RateHistory(series, now))
        history.advance(series, now, moment)

        info, rates = pipeline_set.warmer.info(name), history.rates()
        notes = pipeline.notes if (pipeline := pipeline_set.catalog.pipelines.get(name)) else ()
        outputs = list(_outputs(info))
        facts = pb.PipelineStatus(
            name=name,
            summary=summary_of_pipeline(info),
            notes=map(printable, notes[:_MOST_NOTES]),
            num_samples=info.num_samples,
            live=info.live,
            warming=pb.Warming(**vars(info.warming)) if info.warming else None,
            outputs=outputs,
            more_outputs=len(leaves(info.features, info.labels)) - len(outputs),
            samples_per_second=rates[_SAMPLES],
            bytes_per_second=rates[_BYTES],
            tokens_per_second=rates[_TOKENS] if pipeline and pipeline.counter.tokens_in else None,
            sources=_sources(source_names(pipeline_set.catalog.definitions[name].source), rates),
            busy_threads=min(rates[_DECODING], self._plan.threads),
            peak_busy_threads=min(history.peak_busy_threads(), self._plan.threads),
            history=history.moments,
            bad_samples_met=int(series["bad_samples_total", ""]),
        )
        status.MergeFrom(facts)
        return status


def _series(reports: Sequence[ProcessReport]) -> defaultdict[str, _Series]:
    """Each pipeline's values, summed over all other labels."""
    values: defaultdict[str, _Series] = defaultdict(lambda: defaultdict(float))
    for family in merged(reports):
        for name, labels, value, *_ in family.samples:
            label = labels.get("queue") or labels.get("stage") or labels.get("source", "")
            values[labels["pipeline"]][name.removeprefix("feedline_"), label] += value
    return values


def _sources(names: Sequence[str], rates: _Series) -> Iterator[pb.PipelineStatus.Source]:
    for number, name in enumerate(names):
        samples, tokens = (rates[metric, str(number)] for metric in _OF_SOURCES)
        yield pb.PipelineStatus.Source(name=printable(name), samples_per_second=samples, tokens_per_second=tokens)


def _outputs(info: PipelineInfo) -> Iterator[pb.PipelineStatus.Output]:
    for is_label, structure in ((False, info.features), (True, info.labels)):
        for spec in leaves(structure)[:_MOST_OUTPUTS]:
            yield pb.PipelineStatus.Output(is_label=is_label, name=spec.name, type=str(spec))
