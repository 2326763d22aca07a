"""A trainer's place among the others, and the check that they all read the same thing."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline._protocol.errors import StateMismatchError

Exchange = Callable[[str, str], list[str]]
"""Takes a name for the occasion, the same on all ranks, and this rank's text. Gives texts of other ranks: at least one
that differs, if any does."""


class Ranks(NamedTuple):
    """None leaves rank and world size to `Client.stream`."""

    rank: int | None = None
    world_size: int | None = None
    exchange: Exchange | None = None


def check_agreement(ranks: Ranks, occasion: str, settings: dict[str, Any]) -> None:
    """Raise if another rank has other settings. The first that differs is named, so put causes before effects."""
    if ranks.exchange is None or ranks.world_size == 1:
        return
    for theirs in map(json.loads, ranks.exchange(occasion, json.dumps(settings))):
        for what, ours in settings.items():
            if theirs.get(what) != ours:
                raise StateMismatchError(
                    f"the ranks disagree on {what}: rank {ranks.rank} has {ours}, and another has {theirs.get(what)}. "
                    "They share out one order, so all need the same data, arguments and state; do not add the rank to "
                    "the seed. For a loader that is one process's alone, pass rank=0, world_size=1"
                )
