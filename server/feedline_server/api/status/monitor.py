"""Takes stock of the whole server once a second, in its first process. So any number of watchers cost the same."""

import logging
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile
from statistics import fmean
from typing import NamedTuple, TypeAlias

from feedline._display.terminal import printable, summary_of_pipeline
from feedline._protocol.schema import PipelineInfo, leaves
from feedline._protocol.summaries import active_waits
from feedline.v1 import feedline_pb2 as pb
from feedline_server.host.team import Team
from feedline_server.server.editions.edition import Edition
from feedline_server.server.editions.succession import Succession
from feedline_server.server.processes.reports import Report, merged, merged_status
from feedline_server.server.processes.siblings import Siblings

TICK_SECONDS = 1.0
_MOMENTS, _RECENT_MOMENTS = 120, 10
_PEAK_MOMENTS, _PEAK_AMONG = 5, 45  # The second is as far back as an active trainer's pace can reach.
_MOST_OUTPUTS, _MOST_NOTES = 24, 12
_Series: TypeAlias = defaultdict[tuple[str, str, str], float]
_log = logging.getLogger("feedline")


class _Counts(NamedTuple):
    samples: float = 0.0
    sent_bytes: float = 0.0
    decode_seconds: float = 0.0


class _Course:
    """One pipeline's recent past."""

    def __init__(self, counts: _Counts, at: float) -> None:
        self.history: deque[pb.PipelineStatus.Moment] = deque(maxlen=_MOMENTS)
        self._steps: deque[tuple[float, _Counts]] = deque(maxlen=_PEAK_AMONG)  # Seconds, and what they brought.
        self._counts, self._at = counts, at

    def advance(self, counts: _Counts, at: float, moment: pb.PipelineStatus.Moment) -> None:
        seconds = max(at - self._at, TICK_SECONDS / 2)
        gained = _Counts(*(max(now - then, 0) for now, then in zip(counts, self._counts, strict=True)))
        moment.samples_per_second, moment.bytes_per_second = gained.samples / seconds, gained.sent_bytes / seconds
        self.history.append(moment)
        self._steps.append((seconds, gained))
        self._counts, self._at = counts, at

    def rates(self) -> _Counts:
        if not (steps := list(dropwhile(lambda step: not any(step[1]), list(self._steps)[-_RECENT_MOMENTS:]))):
            return _Counts()
        seconds, gains = zip(*steps, strict=True)
        return _Counts(*(sum(column) / sum(seconds) for column in zip(*gains, strict=True)))

    def peak_busy_threads(self) -> float:
        busy = [gained.decode_seconds / seconds for seconds, gained in self._steps]
        return max(sum(busy[at : at + _PEAK_MOMENTS]) for at in range(len(busy))) / _PEAK_MOMENTS


class Monitor:
    def __init__(
        self, team: Team, succession: Succession, siblings: Siblings, publish: Callable[[pb.Status], None]
    ) -> None:
        """Publishes the first status before it returns."""
        self._team, self._succession, self._siblings, self._publish = team, succession, siblings, publish
        self._id, self._began = uuid.uuid4().hex, time.monotonic()
        self._courses: dict[str, _Course] = {}
        self._closed = threading.Event()
        self._look()
        self._thread = threading.Thread(target=self._run, name="feedline-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(TICK_SECONDS - (time.monotonic() - self._began) % TICK_SECONDS):
            try:
                self._look()
            except Exception:
                _log.exception("The status could not be brought up to date.")

    def _look(self) -> None:
        reports, now = self._siblings.reports(TICK_SECONDS / 2), time.monotonic()
        edition, series = self._succession.current, _series(reports)
        names = edition.catalog.definitions
        self._courses = {name: course for name, course in self._courses.items() if name in names}
        pipelines = [self._pipeline(edition, name, reports, series, now) for name in names]
        status = pb.Status(
            id=self._id,
            uptime_seconds=now - self._began,
            device="gpu" if edition.catalog.device.gpus else "cpu",
            processes=self._team.processes,
            processes_serving=1 + self._siblings.serving,
            threads=self._team.threads,
            busy_threads=min(sum(pipeline.busy_threads for pipeline in pipelines), self._team.threads),
            pipelines=pipelines,
        )
        self._publish(status)
        self._siblings.publish(status)

    def _pipeline(
        self, edition: Edition, name: str, reports: Sequence[Report], series: _Series, now: float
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
        counts = _Counts(value("samples_total"), value("sent_bytes_total"), value("stage_seconds_total", "decode"))
        course = self._courses.setdefault(name, _Course(counts, now))
        course.advance(counts, now, moment)

        info, rates = edition.warmer.info(name), course.rates()
        notes = pipeline.notes if (pipeline := edition.catalog.pipelines.get(name)) else ()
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
            busy_threads=min(rates.decode_seconds, self._team.threads),
            peak_busy_threads=min(course.peak_busy_threads(), self._team.threads),
            history=course.history,
            bad_samples_met=int(value("bad_samples_total")),
        )
        status.MergeFrom(facts)
        return status


def _series(reports: Sequence[Report]) -> _Series:
    """By name, pipeline, and queue or stage. Summed over any other label."""
    values: _Series = defaultdict(float)
    for family in merged(reports):
        for name, labels, value, *_ in family.samples:
            values[name, labels["pipeline"], labels.get("queue") or labels.get("stage", "")] += value
    return values


def _outputs(info: PipelineInfo) -> Iterator[pb.PipelineStatus.Output]:
    for is_label, structure in ((False, info.features), (True, info.labels)):
        for spec in leaves(structure)[:_MOST_OUTPUTS]:
            yield pb.PipelineStatus.Output(is_label=is_label, name=spec.name, type=str(spec))
