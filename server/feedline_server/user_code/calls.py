"""One call of a user's code on some samples, as the code's side and the waiting side each see it.

The two sides share three numbers, whether the code runs in a worker process or in a thread.
"""

import logging
import time
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from feedline_server.cache.dependencies import DependencyLog
from feedline_server.cache.work import StoppedError
from feedline_server.core.nesting import Array
from feedline_server.host.deadlines import STAGE_WATCH, Deadline, HungError
from feedline_server.user_code.faults import CallFailedError
from feedline_server.user_code.watching import ReadTracker

_T = TypeVar("_T")
Counters: TypeAlias = "MutableSequence[int] | memoryview"
DONE, BYTES, STOP = range(3)
_GRACE_SECONDS = 3.0  # A call that nobody waits for any more may take so long to finish the sample in hand.
_WARNING_SECONDS = 30.0
_log = logging.getLogger("feedline")


@dataclass
class Call:
    """What a task gets to work with."""

    function: Callable[..., Any]
    counters: Counters
    keep: Callable[[Array], Array] = np.copy
    """Copies a result to where it is cheapest to return from."""
    empty: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.empty
    """Allocates a result there."""
    log: DependencyLog | None = None
    tracker: ReadTracker | None = None
    """The tracker of the function's reads, if no other call uses it at the same time."""

    def advance(self, done: int, stored_bytes: int = 0) -> None:
        """Says how many samples are finished, which restarts the deadline. Raises if the call is no longer wanted."""
        counters = self.counters
        counters[DONE], counters[BYTES] = done, stored_bytes
        if counters[STOP]:
            raise StoppedError


Task: TypeAlias = Callable[[Call], _T]
"""Calls a user's function on some samples. A task and its result can be pickled."""


class Supervision:
    """Follows a call from the thread that waits for it, and tells the engine which sample it is at."""

    def __init__(
        self,
        key_of: Callable[[int], str],
        on_advance: Callable[[int, int], None] = lambda done, stored_bytes: None,
        stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        """`key_of` names the sample that is in hand when so many are finished."""
        self._key_of, self._on_advance, self._stopped = key_of, on_advance, stopped
        self._watch = STAGE_WATCH.get()

    @property
    def is_abandoned(self) -> bool:
        return self._watch is not None and self._watch.abandoned_at is not None

    def wait_in_line(self, what: str, *, moves: bool, loads: bool) -> None:
        """Call this regularly until the call can begin. `moves` says whether the calls ahead of it have advanced, and
        `loads` whether a worker has come further in loading the function."""
        if self._stopped() or self.is_abandoned:
            raise StoppedError
        if (watch := self._watch) is not None:
            watch.step = what
            watch.accesses += moves
            watch.loading += loads
        if moves:
            self._on_advance(0, 0)

    def follow(self, what: str, counters: Counters, deadline: Deadline) -> Callable[[], bool]:
        """Resets the counters, and returns what to call regularly while the call runs. That says whether it has
        advanced, and raises if it has hung or has been abandoned for a while."""
        counters[DONE] = counters[BYTES] = counters[STOP] = seen = 0
        has_warned = False

        def look() -> bool:
            nonlocal seen, has_warned
            if advanced := (done := counters[DONE]) != seen:
                seen = done
                deadline.note_return()
            self._show(what, done, counters[BYTES], advanced=advanced)
            if self._stopped():
                raise StoppedError
            usual = 2 * (deadline.patience.slowest or 0.0)
            if deadline.seconds > _WARNING_SECONDS + usual and not has_warned:
                has_warned = True
                _log.warning("%s has been at %r for %.0f s.", what, self._key_of(done), deadline.seconds)
            if self._watch is not None and (abandoned_at := self._watch.abandoned_at) is not None:
                counters[STOP] = 1
                if time.monotonic() - abandoned_at > _GRACE_SECONDS + usual:
                    raise CallFailedError("had not returned when its trainer stopped waiting", done)
            try:
                deadline.check()
            except HungError as error:
                raise CallFailedError(str(error), done) from None
            return advanced

        return look

    def end(self) -> None:
        if self._watch is not None:
            self._watch.step = self._watch.key = ""

    def _show(self, what: str, done: int, stored_bytes: int, *, advanced: bool) -> None:
        if self._watch is not None:
            self._watch.step = what
            self._watch.accesses += advanced
            if advanced or not self._watch.key:
                self._watch.key = self._key_of(done)
        if advanced:
            self._on_advance(done, stored_bytes)
