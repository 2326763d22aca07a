"""Notices when a process can make no more progress for any pipeline, so that only a restart would help."""

import logging
import threading
from collections.abc import Callable

from feedline_server.api.rpc.listener import call_on_loop

STUCK_SECONDS = 120.0
_TICK_SECONDS = 1.0
_log = logging.getLogger("feedline")


class Watchdog:
    """Watches the event loop and the scheduler. A pipeline that hangs steps aside there, and so does not count."""

    def __init__(self, scheduler_stuck_seconds: Callable[[], float], on_change: Callable[[bool], None]) -> None:
        """`on_change` is told whether the process is healthy, and must not block."""
        self.fault: str | None = None
        self._scheduler_stuck_seconds, self._on_change = scheduler_stuck_seconds, on_change
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="feedline-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        (answered := threading.Event()).set()
        silent = stuck = 0.0  # Ticks are counted, and not the clock, so that a suspension of this process is no fault.
        while not self._closed.wait(_TICK_SECONDS):
            silent = 0.0 if answered.is_set() else silent + _TICK_SECONDS
            stuck = min(stuck + _TICK_SECONDS, self._scheduler_stuck_seconds())
            if answered.is_set():
                answered.clear()
                call_on_loop(answered.set)
            if silent >= STUCK_SECONDS:
                self._note(f"its event loop has not answered for {STUCK_SECONDS:g} s")
            elif stuck >= STUCK_SECONDS:
                self._note(f"all its threads have stood still for {STUCK_SECONDS:g} s, while trainers wait")
            else:
                self._note(None)

    def _note(self, fault: str | None) -> None:
        if fault == self.fault:
            return
        self.fault = fault
        if fault is None:
            _log.warning("The server makes progress again.")
        else:
            _log.error("The server can make no progress: %s.", fault)
        self._on_change(fault is None)
