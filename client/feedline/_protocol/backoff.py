"""Pauses between attempts, for the client and the server."""


class Backoff:
    """Gives pauses, in seconds, that grow by `factor` from `first` to `longest`."""

    def __init__(self, first: float, longest: float, factor: float = 2.0) -> None:
        self._first, self._longest, self._factor = first, longest, factor
        self._next = first

    def next_pause(self, after_running: float = 0.0) -> float:
        """`after_running` is how long the attempt ran. If that is over the longest pause, the pauses start again."""
        pause = self._first if after_running > self._longest else self._next
        self._next = min(pause * self._factor, self._longest)
        return pause

    def reset(self) -> None:
        self._next = self._first
