"""Finds the pipeline that a saved state goes on in, also if an earlier release saved it of videos or sounds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from feedline._protocol.errors import InvalidRequestError, StateMismatchError
from feedline._protocol.layout import Cursor
from feedline._protocol.releases import RECORDINGS, RELEASES, SECOND, name_in
from feedline._protocol.schema import PipelineInfo
from feedline._protocol.state import VERSION, Ordering, restore
from feedline._stream.finder import PipelineFinder


def resume_as_released(
    finder: PipelineFinder,
    name: str | None,
    state: Mapping[str, Any],
    seed: int | None,
    shuffle: bool | None,
    refusal: StateMismatchError,
) -> tuple[Ordering, Cursor]:
    """Compares a state that today's pipeline has refused with the pipeline as the state's release had it.

    The stream goes on in today's pipeline if the samples have kept their ids, and otherwise in that form of it.
    """
    for number, release in enumerate(_possible_releases(state)):
        own = finder.find(name).name
        try:
            info = finder.await_samples(
                name_in(release, own), None, partial(restore, state, seed=seed, shuffle=shuffle)
            )
        except StateMismatchError as error:
            refusal = refusal if number else error
            continue
        except InvalidRequestError:  # The pipeline has no such form.
            break
        ordering, start = restore(state, info, seed, shuffle)
        today = finder.await_samples(own, None)
        return (replace(ordering, info=today) if _has_same_ids(today, info, release) else ordering), start
    raise refusal from None


def _possible_releases(state: Mapping[str, Any]) -> Sequence[str]:
    if state["version"] != VERSION or RECORDINGS in (order := dict(state["order"])):
        return []
    # A client of the first release wrote no "content", whichever server it had.
    return [each for each in RELEASES if each in order] or ([SECOND] if "content" in state else RELEASES)


def _has_same_ids(today: PipelineInfo, released: PipelineInfo, release: str) -> bool:
    ours, theirs = dict(today.order_fingerprint), dict(released.order_fingerprint)
    theirs[RECORDINGS] = theirs.pop(release, "")
    return ours | {"content": ""} == theirs | {"content": ""}
