"""What each process of a server reports about itself, and how the reports become one set of series and one status."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import Metric

from feedline._protocol.summaries import distinct_trainers, latest_bad_samples
from feedline.v1 import feedline_pb2 as pb
from feedline_server.engine.metrics import gauge

MOST_TRAINERS = 1024


class SeenTrainers(NamedTuple):
    """The ids of the streams that a process has lately seen. A stream reads from all, but tells only one of its end."""

    seen: set[str]
    ended: set[str]


@dataclass(frozen=True)
class ProcessReport:
    """The series of one process, and its trainers and statuses by pipeline."""

    families: Sequence[Metric] = ()
    trainers: Mapping[str, SeenTrainers] = field(default_factory=dict)
    statuses: Mapping[str, pb.PipelineStatus] = field(default_factory=dict)


def merged(reports: Sequence[ProcessReport]) -> list[Metric]:
    """The series of all processes, added up."""
    families: dict[str, Metric] = {}
    places: dict[tuple[str, frozenset[tuple[str, str]]], int] = {}
    for family in (family for report in reports for family in report.families):
        if family.name not in families:
            families[family.name] = copy(family)
            families[family.name].samples = []
        samples = families[family.name].samples
        combine = min if family.name == "feedline_warm" else sum  # A server is warm once all of its processes are.
        for sample in family.samples:
            place = places.setdefault((sample.name, frozenset(sample.labels.items())), len(samples))
            if place == len(samples):
                samples.append(sample)
            else:
                samples[place] = sample._replace(value=combine((samples[place].value, sample.value)))
    return list(families.values())


def active_trainers(reports: Sequence[ProcessReport]) -> Metric:
    """A trainer counts once, however many processes it calls."""
    counts = {}
    for name in dict.fromkeys(name for report in reports for name in report.trainers):
        seen, ended = zip(*(report.trainers[name] for report in reports if name in report.trainers), strict=True)
        counts[name,] = len(set().union(*seen).difference(*ended))
    meaning = "Streams that have not ended, and have asked for a batch in the last 30 seconds."
    return gauge("active_trainers", meaning, counts)


def merged_status(reports: Sequence[ProcessReport], name: str) -> pb.PipelineStatus:
    """The trainers, bad samples and longest stall of one pipeline, over all processes."""
    parts = [report.statuses[name] for report in reports if name in report.statuses]
    ended = {trainer for report in reports if name in report.trainers for trainer in report.trainers[name].ended}
    trainers = distinct_trainers(trainer for part in parts for trainer in part.trainers if trainer.id not in ended)
    stalls = (part.stall for part in parts if part.HasField("stall"))
    return pb.PipelineStatus(
        trainers=trainers[:MOST_TRAINERS],
        bad_samples=latest_bad_samples(part.bad_samples for part in parts),
        stall=max(stalls, key=lambda stall: stall.seconds, default=None),
    )
