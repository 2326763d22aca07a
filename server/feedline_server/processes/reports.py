"""One set of series from those of several processes."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import Metric


class Trainers(NamedTuple):
    """Ids that a process has lately seen. A stream reads from all processes, and tells one of them of its end."""

    seen: set[str]
    ended: set[str]


@dataclass(frozen=True)
class Report:
    families: Sequence[Metric] = ()
    trainers: Mapping[str, Trainers] = field(default_factory=dict)
    """By pipeline."""

    def lasting(self) -> "Report":
        """What still counts when the process has gone."""
        return Report([family for family in self.families if family.type != "gauge"])


def merged(reports: Sequence[Report]) -> list[Metric]:
    families: dict[str, Metric] = {}
    places: dict[tuple[str, frozenset[tuple[str, str]]], int] = {}
    for family in (family for report in reports for family in report.families):
        if family.name not in families:
            families[family.name] = copy(family)
            families[family.name].samples = []
        samples = families[family.name].samples
        for sample in family.samples:
            place = places.setdefault((sample.name, frozenset(sample.labels.items())), len(samples))
            if place == len(samples):
                samples.append(sample)
            else:
                samples[place] = sample._replace(value=_combined(sample.name, samples[place].value, sample.value))
    if active := families.get("feedline_active_trainers"):
        active.samples = [
            sample._replace(value=count_active(report.trainers.get(sample.labels["pipeline"]) for report in reports))
            for sample in active.samples
        ]
    return list(families.values())


def _combined(name: str, first: float, other: float) -> float:
    if name == "feedline_warm":
        return min(first, other)
    if name.startswith("feedline_warm_"):  # All processes see the same cache.
        return first
    return first + other


def count_active(views: Iterable[Trainers | None]) -> int:
    seen: set[str] = set()
    ended: set[str] = set()
    for view in filter(None, views):
        seen |= view.seen
        ended |= view.ended
    return len(seen - ended)
