"""Lets the processes that share a store divide its inputs among them, and go on without one that has frozen.

A claim is a locked file. A process that dies loses its locks, but one that is frozen keeps them. So a holder also keeps
two times on the file: its access time says when the process was last alive, and its modification time says when the
work last advanced. Others only watch these for changes, so the machines' clocks need not agree.

Claims only save work. Packs appear whole, so two processes that compute the same inputs do no harm.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from feedline_server.host.locks import claim

FROZEN_SECONDS = 10.0
STUCK_SECONDS = 600.0  # The holder is alive, but may be waiting for a disk that only it has lost.


@dataclass
class _Clock:
    """One of a claim's times, and when this process saw it change."""

    value: int | None = None
    changed_at: float = 0.0

    def read(self, value: int) -> bool:
        """Takes in the present value, and returns whether it has changed."""
        if has_changed := value != self.value:
            self.value, self.changed_at = value, time.monotonic()
        return has_changed

    def is_older_than(self, seconds: float) -> bool:
        return time.monotonic() - self.changed_at > seconds


class Claims:
    """The claims that the lanes of one fill hold, and those of other processes that they wait for."""

    def __init__(self) -> None:
        self._advanced_at: dict[Path, int] = {}
        self._others: dict[Path, tuple[_Clock, _Clock]] = {}

    @contextlib.contextmanager
    def hold(self, path: Path, on_advance_elsewhere: Callable[[], None]) -> Iterator[bool]:
        """Yields whether this lane is to do the work, which is so unless another process is busy with it."""
        with claim(path) as is_locked:
            if not is_locked and not self._is_abandoned(path, on_advance_elsewhere):
                yield False
                return
            self._others.pop(path, None)
            self.advance(path)
            try:
                yield True
            finally:
                self._advanced_at.pop(path, None)

    def advance(self, path: Path) -> None:
        self._advanced_at[path] = time.time_ns()

    def show_life(self) -> None:
        for path, advanced_at in self._advanced_at.copy().items():
            with contextlib.suppress(OSError):
                os.utime(path, ns=(time.time_ns(), advanced_at))

    def _is_abandoned(self, path: Path, on_advance: Callable[[], None]) -> bool:
        try:
            status = path.stat()
        except FileNotFoundError:  # Its holder has just finished.
            return False
        alive, advanced = self._others.setdefault(path, (_Clock(), _Clock()))
        alive.read(status.st_atime_ns)
        if advanced.read(status.st_mtime_ns):
            on_advance()
        return alive.is_older_than(FROZEN_SECONDS) or advanced.is_older_than(STUCK_SECONDS)
