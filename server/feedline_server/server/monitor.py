"""Computes the whole server's status once a second, in its first process, so that viewers add no cost."""

import logging
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from statistics import fmean
from typing import NamedTuple, TypeAlias

from feedline._display.terminal import printable, summary_of_pipeline
from feedline._protocol.schema import PipelineInfo, leaves
from feedline._protocol.summaries import active_waits
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.reports import ProcessReport, merged, merged_status
from feedline_server.api.rpc.service import Service
from feedline_server.engine.pipeline_set import PipelineSet
from feedline_server.server.supervisor import SecondaryProcesses

TICK_SECONDS = 1.0
_HISTORY_TICKS = 120
_RATE_TICKS = 10  # Rates are averages over this many ticks.
_PEAK_TICKS = 5  # The peak load is the highest average over this many ticks in a row.
_PEAK_SEARCH_TICKS = 45  # The peak is sought as far back as an active trainer's report can reach.
_MOST_OUTPUTS, _MOST_NOTES = 24, 12
_Series: TypeAlias = defaultdict[tuple[str, str, str], float]
_log = logging.getLogger("feedline")


class _Counters(NamedTuple):
    samples: float = 0.0
    sent_bytes: float = 0.0
    decode_seconds: float = 0.0


class _RateHistory:
    """Turns one pipeline's counters, read once a tick, into rates."""

    def __init__(self, counts: _Counters, at: float) -> None:
        self.moments: deque[pb.PipelineStatus.Moment] = deque(maxlen=_HISTORY_TICKS)
        self._ticks: deque[tuple[float, _Counters]] = deque(maxlen=_PEAK_SEARCH_TICKS)  # Each tick's length and gains.
        self._counts, self._at = counts, at

    def advance(self, counts: _Counters, at: float, moment: pb.PipelineStatus.Moment) -> None:
        seconds = max(at - self._at, TICK_SECONDS / 2)
        gained = _Counters(*(max(now - then, 0) for now, then in zip(counts, self._counts, strict=True)))
        moment.samples_per_second, moment.bytes_per_second = gained.samples / seconds, gained.sent_bytes / seconds
        self.moments.append(moment)
        self._ticks.append((seconds, gained))
        self._counts, self._at = counts, at

    def rates(self) -> _Counters:
        """The recent rates per second. Idle ticks before the work began do not count."""
        if not (ticks := list(dropwhile(lambda tick: not any(tick[1]), list(self._ticks)[-_RATE_TICKS:]))):
            return _Counters()
        seconds, gains = zip(*ticks, strict=True)
        return _Counters(*(sum(column) / sum(seconds) for column in zip(*gains, strict=True)))

    def peak_busy_threads(self) -> float:
        busy = [gained.decode_seconds / seconds for seconds, gained in self._ticks]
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
        pipelines = [self._pipeline(pipeline_set, name, reports, series, now) for name in names]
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
        def value(metric: str, label: str = "") -> float:
            return series[f"feedline_{metric}", name, label]

        status = merged_status(reports, name)
        waits = active_waits(status.trainers)
        moment = pb.PipelineStatus.Moment(
            pending=int(value("queue_depth", "pending")),
            ready=int(value("queue_depth", "ready")),
            wait_fraction=fmean(waits) if waits else None,
        )
        counts = _Counters(value("samples_total"), value("sent_bytes_total"), value("stage_seconds_total", "decode"))
        history = self._histories.setdefault(name, _RateHistory(counts, now))
        history.advance(counts, now, moment)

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
            samples_per_second=rates.samples,
            bytes_per_second=rates.sent_bytes,
            busy_threads=min(rates.decode_seconds, self._plan.threads),
            peak_busy_threads=min(history.peak_busy_threads(), self._plan.threads),
            history=history.moments,
            bad_samples_met=int(value("bad_samples_total")),
        )
        status.MergeFrom(facts)
        return status


def _series(reports: Sequence[ProcessReport]) -> _Series:
    """Each metric's value by its name, its pipeline, and its queue or stage, summed over all other labels."""
    values: _Series = defaultdict(float)
    for family in merged(reports):
        for name, labels, value, *_ in family.samples:
            values[name, labels["pipeline"], labels.get("queue") or labels.get("stage", "")] += value
    return values


def _outputs(info: PipelineInfo) -> Iterator[pb.PipelineStatus.Output]:
    for is_label, structure in ((False, info.features), (True, info.labels)):
        for spec in leaves(structure)[:_MOST_OUTPUTS]:
            yield pb.PipelineStatus.Output(is_label=is_label, name=spec.name, type=str(spec))
