"""Tells a trainer that has stopped reading from one on a slow link. For the event loop only."""

STUCK_SECONDS = 1.0
_LONGEST_SECONDS = 30.0
_MARGIN = 4
_MOST_TRAINERS = 4096


class Patience:
    """A write is stuck once it has taken several times as long as any that its trainer has completed."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}  # Only of slow trainers; the one that was slow longest ago comes first.

    def seconds_for(self, trainer: str) -> float:
        return self._seconds.get(trainer, STUCK_SECONDS)

    def note_write(self, trainer: str, seconds: float) -> None:
        if (wanted := min(_MARGIN * seconds, _LONGEST_SECONDS)) > STUCK_SECONDS:
            self._seconds[trainer] = max(self._seconds.pop(trainer, 0.0), wanted)
            if len(self._seconds) > _MOST_TRAINERS:
                del self._seconds[next(iter(self._seconds))]
