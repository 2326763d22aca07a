"""Adds up what trainers and servers report, since a trainer may read from several servers and processes."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Literal, TypeAlias

from feedline.v1 import feedline_pb2 as pb

Cause = Literal["storage", "decode", "network"]
Bottleneck: TypeAlias = Cause | Literal["nothing"]

ACTIVE_SECONDS = 30.0
MOST_BAD_SAMPLES = 50
_NEGLIGIBLE_WAIT = 0.05
_SILENT_STEPS = 64  # A trainer asks for up to 32 steps at once, so a slow trainer is silent for a long time.
_LEAST_PACE_SECONDS = 1.0


def waits_in(pace: pb.Pace) -> dict[Cause, float]:
    """The seconds that a trainer has waited, by cause."""
    waited = pace.waited
    return {"storage": waited.storage_seconds, "decode": waited.decode_seconds, "network": waited.network_seconds}


def bottleneck_of(waits: Mapping[Cause, float], seconds: float) -> Bottleneck:
    """The main cause of the waits within `seconds`, as `Stream.stats`, the status page and `feedline top` name it."""
    return max(waits, key=waits.__getitem__) if sum(waits.values()) > _NEGLIGIBLE_WAIT * seconds else "nothing"


def is_active(trainer: pb.TrainerStatus) -> bool:
    """Whether the trainer has called a server lately, for the pace at which it takes batches."""
    seconds_per_step = trainer.pace.seconds / max(trainer.pace.batches, 1)
    return trainer.silent_seconds <= max(ACTIVE_SECONDS, _SILENT_STEPS * seconds_per_step)


def wait_fraction(pace: pb.Pace) -> float | None:
    """The share of its time that a trainer has waited, or None if its report covers too short a time."""
    return None if pace.seconds < _LEAST_PACE_SECONDS else min(sum(waits_in(pace).values()) / pace.seconds, 1.0)


def active_waits(trainers: Iterable[pb.TrainerStatus]) -> list[float]:
    """The wait fractions of the active trainers that have reported one."""
    return [wait for each in trainers if is_active(each) and (wait := wait_fraction(each.pace)) is not None]


def distinct_trainers(sightings: Iterable[pb.TrainerStatus]) -> list[pb.TrainerStatus]:
    """Each trainer once, with its latest pace and its shortest silence. The trainer that called last comes first."""
    trainers: dict[str, pb.TrainerStatus] = {}
    for seen in sorted(sightings, key=lambda seen: (not seen.HasField("pace"), seen.pace_age_seconds)):
        if (trainer := trainers.get(seen.id)) is None:
            trainers[seen.id] = trainer = pb.TrainerStatus()
            trainer.CopyFrom(seen)
        trainer.silent_seconds = min(trainer.silent_seconds, seen.silent_seconds)
    return sorted(trainers.values(), key=lambda trainer: trainer.silent_seconds)


def latest_bad_samples(lists: Iterable[Iterable[pb.BadSample]]) -> list[pb.BadSample]:
    """Merge lists that each begin with their latest bad sample, and keep every key once."""
    in_turn = (bad for row in zip_longest(*lists) for bad in row if bad is not None)
    return list({bad.key: bad for bad in in_turn}.values())[:MOST_BAD_SAMPLES]
