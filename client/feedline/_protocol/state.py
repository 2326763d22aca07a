"""Writes and reads a stream's saved state, and checks that a state still fits the data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from feedline._protocol.errors import InvalidRequestError, StateMismatchError
from feedline._protocol.layout import Cursor
from feedline._protocol.releases import without_releases
from feedline._protocol.schema import PipelineInfo

# The version also stands for the shuffle and the keyed draws, which give a cursor its meaning.
VERSION = 1
SCHEDULE = "schedule"
"""The aspect of the order fingerprint that lists the changes of a mix's weights. "weights" covers the first ones."""
_NUMBERS = ("seed", "epoch", "position")
_CORRECTED = {
    "labels": "how labels are read and classes are numbered",
    "content": "how values are read",
    "inputs or code": "how its inputs are read",
}


@dataclass(frozen=True)
class Ordering:
    """Everything that decides which sample stands at a position of an epoch."""

    info: PipelineInfo
    seed: int
    shuffle: bool

    def state_at(self, cursor: Cursor) -> dict[str, Any]:
        return {
            "version": VERSION,
            "num_samples": self.info.num_samples,
            "order": _order(self.info, early=self.info.num_samples is None),
            "content": self.info.content_fingerprint,
            "seed": str(self.seed),  # This is text, since some JSON readers round integers above 2^53.
            "shuffle": self.shuffle,
            "epoch": cursor.epoch,
            "position": cursor.position,
        }


def _order(info: PipelineInfo, early: bool) -> dict[str, str]:
    """The order fingerprint. An `early` state is from while a cache filled, when only its inputs were known."""
    return {"inputs or code": info.early_order_fingerprint} if early else dict(info.order_fingerprint)


def schedule_text(changes: Iterable[tuple[int, str]]) -> str:
    """Write each change of the weights: the first position of the run that it affects, and a digest of it."""
    return " ".join(f"{start}:{digest[:12]}" for start, digest in changes)


def _changes(order: Mapping[str, str]) -> set[tuple[int, str]]:
    pairs = (change.split(":") for change in str(order.get(SCHEDULE, "")).split())
    return {(int(start), digest) for start, digest in pairs}


def without_schedule(order: Mapping[str, str]) -> dict[str, str]:
    """The aspects of an order fingerprint that no edit to the later entries of a schedule changes."""
    return {aspect: value for aspect, value in order.items() if aspect != SCHEDULE}


def differs_only_in_schedule(ours: PipelineInfo, theirs: PipelineInfo) -> bool:
    """Whether two pipelines have weights, and give the same bytes until the first of their schedules' changes."""
    one, other = (info.unscheduled_output_fingerprint or info.output_fingerprint for info in (ours, theirs))
    is_nested_alike = (ours.features, ours.labels) == (theirs.features, theirs.labels)
    return one == other and is_nested_alike and "weights" in ours.order_fingerprint


def pictures_differ(content_fingerprint: object, info: PipelineInfo) -> bool:
    """Whether the image files have other content. States and servers without this fingerprint never differ."""
    return bool(content_fingerprint) and info.content_fingerprint not in ("", content_fingerprint)


def state_carries_over(ours: PipelineInfo, theirs: PipelineInfo) -> bool:
    """Whether a state saved on one pipeline fits the other, as far as can be told without its position."""
    if pictures_differ(ours.content_fingerprint, theirs):
        return False
    if None in (ours.num_samples, theirs.num_samples):
        return theirs.early_order_fingerprint in ("", ours.early_order_fingerprint)
    one, other = ((info.num_samples, without_schedule(info.order_fingerprint)) for info in (ours, theirs))
    return one == other


def how_to_go_on(*, with_state: bool) -> str:
    """Advice for a trainer whose pipeline has changed, by whether its state fits the new one."""
    if with_state:
        return "To go on with what is served now, open a new stream with state=stream.state_dict()"
    return (
        "No state fits other samples. Serve the data as it was, or start this epoch again in a new stream with "
        'first_epoch=stream.state_dict()["epoch"]'
    )


def is_early(state: object) -> bool:
    """Whether a state was saved while a cache filled, before the number of samples was known."""
    return isinstance(state, Mapping) and state.get("num_samples", 0) is None


def restore(state: object, info: PipelineInfo, seed: int | None, shuffle: bool | None) -> tuple[Ordering, Cursor]:
    """Read a saved state. If the caller has also given a `seed` or `shuffle`, they must agree with it."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise InvalidRequestError("state must be what stream.state_dict() returned")
    if state["version"] != VERSION:
        raise StateMismatchError(
            f"the state has format version {state['version']!r} and this client reads version {VERSION}; upgrade it"
        )
    try:
        saved_seed, epoch, position = (int(str(state[name])) for name in _NUMBERS)
        num_samples = 2**63 if (early := is_early(state)) else int(str(state["num_samples"]))
        order, saved_shuffle = without_schedule(dict(state["order"])), state["shuffle"]
        saved_changes = _changes(dict(state["order"]))
        in_range = 0 <= position < num_samples and 0 <= epoch < 2**63 and 0 <= saved_seed < 2**64
        if not in_range or saved_shuffle not in (True, False):
            raise ValueError("a value is out of range")
    except (KeyError, TypeError, ValueError) as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InvalidRequestError(f"the state is damaged: {what}") from None

    current = without_schedule(_order(info, early))
    order, current = without_releases(order), without_releases(current)
    if "labels" not in order:  # Samples that had no labels, and now have some, are in the same places.
        current.pop("labels", None)
    changed = sorted(aspect for aspect in {*order, *current} if order.get(aspect) != current.get(aspect))
    cause = None
    if not early and num_samples != info.num_samples:
        cause, changed = f"it was saved for {num_samples} samples, and there are now {info.num_samples}", ["number"]
    elif changed:
        cause = f"the samples' {' and '.join(changed)} have changed"
    elif pictures_differ(state.get("content"), info):
        cause = "the image files have the same names and sizes, and other content"
    if cause is not None:
        advice = (
            f"Serve the data as it was, or {_start_again(epoch)}" if "content" in state else _upgrade(changed, epoch)
        )
        raise StateMismatchError(f"the state does not fit the pipeline {info.name!r}: {cause}. {advice}")
    edited = min((start for start, _ in saved_changes ^ _changes(info.order_fingerprint)), default=None)
    if saved_shuffle and edited is not None and edited < (served := epoch * num_samples + position):
        raise StateMismatchError(
            f"the state does not fit the pipeline {info.name!r}: the schedule of its mix has been changed from sample "
            f"{edited:,} on, and the run has had {served:,} samples. Keep the entries that have begun as they were, "
            "and let new ones begin later, or go on from an earlier state"
        )
    for name, asked, saved in (("seed", seed, saved_seed), ("shuffle", shuffle, saved_shuffle)):
        if asked is not None and asked != saved:
            raise StateMismatchError(f"the state was saved with {name}={saved}, not {asked}; leave {name} out")
    return Ordering(info, saved_seed, bool(saved_shuffle)), Cursor(epoch, position)


def _start_again(epoch: int) -> str:
    return f"leave the state out and start its epoch again with first_epoch={epoch}"


def _upgrade(changed: list[str], epoch: int) -> str:
    """The advice for a state of the first release, which read some files wrongly."""
    corrected = dict.fromkeys(_CORRECTED.get(aspect, "which files and rows are samples") for aspect in changed)
    return (
        "An earlier release of Feedline saved it. If the data is unchanged, the reason is that this release corrects "
        f"{' and '.join(corrected)}, as its changelog lists, so the saved position would mean other samples. To "
        f"upgrade, keep the model's checkpoint, {_start_again(epoch)}. If the data has changed, you can also serve "
        "it as it was"
    )
