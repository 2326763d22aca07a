"""Shows how far the reading of a slice has come, and keeps reads away from files that hang."""

import time
from collections.abc import Callable
from typing import TypeVar

from feedline_server.storage.watch import AccessRun, CacheLookups, RunFollower, retrying

_T = TypeVar("_T")


class _AbandonedError(Exception):
    """Nobody waits for this read any more."""


class ReadWatch(CacheLookups, RunFollower):
    """Follows the reading of one slice. Other threads look at `key` and `accesses` to see whether it advances."""

    def __init__(self, hung: "dict[str, list[ReadWatch]]") -> None:
        super().__init__()
        self._key = ""
        self.step, self.loading = "", 0  # As in `StageWatch`.
        self._progress: tuple[int, AccessRun | None] = 0, None  # The accesses that have ended, and the run under way.
        self.abandoned_at: float | None = None
        self.blocked_seconds = 0.0
        """The time for which the reading thread did not compute. Only this part would shrink with faster storage."""
        self._hung = hung

    @property
    def key(self) -> str:
        """The name of what is being accessed, or "" between accesses."""
        _, run = self._progress
        return self._key if run is None else run.key_of(run.position)

    @key.setter
    def key(self, key: str) -> None:
        self._key = key

    @property
    def accesses(self) -> int:
        ended, run = self._progress
        return ended if run is None else ended + run.position

    @accesses.setter
    def accesses(self, count: int) -> None:
        self._progress = count, None

    def __call__(self, key: str, access: Callable[[], _T]) -> _T:
        self._await_turn(key)
        result = retrying(key, access)
        self._key, self._progress = "", (self.accesses + 1, None)
        return result

    def follow(self, run: AccessRun, access: Callable[[], _T]) -> _T:
        for number in range(run.count if self._hung else 0):
            self._await_turn(run.key_of(number))
        self._key, self._progress = "", (self.accesses, run)
        try:
            if self.abandoned_at is not None:
                raise _AbandonedError
            return access()
        finally:
            self._progress = self.accesses + 1, None

    def abandon(self) -> None:
        """Let the reading end before its next access."""
        self.abandoned_at = time.monotonic()
        if (run := self._progress[1]) is not None:
            run.stop()

    def _await_turn(self, key: str) -> None:
        self._key = key
        # Trainers ask again and again for a file that hangs. Each thread that is stuck on the file doubles the wait
        # before the next may try, so a file that comes back is noticed, and one that does not costs few threads.
        while self.abandoned_at is None and (hung := self._hung.get(key, [])[:]):
            if time.monotonic() - (hung[-1].abandoned_at or 0) > 0.05 * 2 ** len(hung):
                break
            time.sleep(0.05)
        if self.abandoned_at is not None:
            raise _AbandonedError
