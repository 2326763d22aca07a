"""Which server gets a request. Pure arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

_WORSE_BY, _SLACK_SECONDS = 3.0, 0.05


class Standing(NamedTuple):
    """How one server looks to one client."""

    usable: bool
    backlog: int
    """Rows that it has been asked for and has not sent."""
    seconds_per_row: float | None


def choose(servers: Sequence[Standing], place: int, rows: int) -> int | None:
    """Places are dealt round the servers, which all trainers list alike, so they ask the same one and share its work.

    A place goes to another only if its own is not usable, or would be much later with it.
    """
    usable = [index for index, server in enumerate(servers) if server.usable]
    if not usable:
        return None
    turn, own = divmod(place, len(servers))
    preferred = own if servers[own].usable else usable[turn % len(usable)]
    known = [pace for index in usable if (pace := servers[index].seconds_per_row) is not None]
    if not known:
        return preferred

    def seconds(index: int) -> float:
        """One that is not known is taken to be quick, so that it gets known."""
        return (servers[index].backlog + rows) * (servers[index].seconds_per_row or min(known))

    best = min(usable, key=lambda index: (seconds(index), (index - preferred) % len(servers)))
    return preferred if seconds(preferred) <= _WORSE_BY * seconds(best) + _SLACK_SECONDS else best
