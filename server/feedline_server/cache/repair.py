"""Rebuilds a cache entry that a read has found damaged, while its readers wait."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from feedline_server.cache.checked_files import UnusableError
from feedline_server.cache.entries import UnwritableError
from feedline_server.core.errors import OutageError, StorageError
from feedline_server.host.progress import CountedProgress, ProgressView, silent
from feedline_server.storage.watch import Watch, retrying

_Opened = TypeVar("_Opened")
_T = TypeVar("_T")
_log = logging.getLogger("feedline")
_MOST_REPAIRS = 3  # One read gives up after so many.
# A waiting read reports progress this often. The scheduler moves it out of the others' way if it stands still for 1 s.
_REPORT_SECONDS = 2.5
# After a rebuild has failed, reads get its error for this long, or for as long as it took, before the next is tried.
PAUSE_SECONDS = 1.0


class RepairedEntry(Generic[_Opened]):
    """Holds what has been opened from an entry, and replaces it with what `rebuild` gives if it is found damaged.

    `rebuild` must give the same values, or raise. Without it, there is nothing that could be damaged.
    """

    def __init__(
        self, opened: _Opened, what: str = "", rebuild: Callable[[ProgressView], _Opened] | None = None
    ) -> None:
        self._opened, self._what, self._rebuild = opened, what, rebuild
        self._lock = threading.Lock()
        self._attempt: _Attempt | None = None

    def read(self, access: Callable[[_Opened], _T], watch: Watch = retrying) -> _T:
        """Returns what `access` reads. It is called again after a repair."""
        repairs = 0
        while True:
            opened = self._opened
            try:
                return access(opened)
            except UnusableError as error:
                cause = str(error)
            if (repairs := repairs + 1) > _MOST_REPAIRS:
                raise StorageError(f"{self._what} is damaged again after each repair: {cause}. Check the cache's disk")
            if (attempt := self._repair(opened, cause)) is not None:
                attempt.wait(watch)

    def _repair(self, opened: _Opened, cause: str) -> "_Attempt | None":
        """Returns the attempt that replaces `opened`, or None if that has been done."""
        with self._lock:
            if opened is not self._opened:
                return None
            if self._attempt is None or time.monotonic() >= self._attempt.expires:
                _log.warning("Repairing %s, because %s.", self._what, cause)
                self._attempt = _Attempt(self._what, self._replace)
            return self._attempt

    def _replace(self, progress: ProgressView) -> None:
        assert self._rebuild is not None
        opened = self._rebuild(progress)
        with self._lock:
            self._opened, self._attempt = opened, None
        _log.info("Repaired %s.", self._what)


class _Attempt:
    """One repair. It has a thread of its own, so that it goes on when the request that began it is cancelled."""

    def __init__(self, what: str, work: Callable[[ProgressView], None]) -> None:
        self.expires = float("inf")
        self._what, self._progress, self._done = what, CountedProgress(silent), threading.Event()
        self._failure: Callable[[], StorageError] | None = None
        threading.Thread(target=self._run, args=[work], name="feedline-repair", daemon=True).start()

    def wait(self, watch: Watch) -> None:
        """Waits for the end. The watch sees accesses for as long as the repair advances, so trainers wait too."""
        if not self._done.is_set() and _is_in_event_loop():
            raise OutageError(f"{self._what} is damaged, and is being rebuilt")
        while not self._done.is_set():
            watch(f"{self._what}, which is being rebuilt", self._wait_for_progress)
        if self._failure is not None:
            raise self._failure()

    def _wait_for_progress(self) -> None:
        reports = self._progress.reports
        while not self._done.wait(_REPORT_SECONDS) and self._progress.reports == reports:
            pass

    def _run(self, work: Callable[[ProgressView], None]) -> None:
        began = time.monotonic()
        try:
            work(self._progress)
        except Exception as error:
            may_pass = isinstance(error, OutageError) or (isinstance(error, UnwritableError) and error.may_pass)
            message = f"{self._what} is damaged, and cannot be rebuilt: {error}"
            _log.error("%s.", message[0].upper() + message[1:])
            self._failure = partial(OutageError if may_pass else StorageError, message)
            self.expires = time.monotonic() + max(PAUSE_SECONDS, time.monotonic() - began)
        finally:
            self._done.set()


def _is_in_event_loop() -> bool:
    """Returns whether waiting here would hold up every stream."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
