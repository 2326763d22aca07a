"""The progress messages that calls send while they wait for a batch. Use this from one event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from feedline.v1 import feedline_pb2 as pb

PROGRESS_SECONDS = 0.25
_LATEST_SECONDS = 1.25  # After three seconds of silence, a client takes a server for frozen.
_REPORTS_PER_SECOND = 400
_STUCK_SECONDS = 0.05
_LONGEST_KEY = 300


class ProgressPacer:
    """Lets progress messages go out one at a time, and less often the more calls are waiting.

    gRPC hands over one new call for every few turns of the event loop. If a thousand calls reported whenever they were
    due, those turns would grow so long that new calls and health checks were left waiting.
    """

    def __init__(self) -> None:
        self._waiting = 0
        self._line: deque[asyncio.Future[None]] = deque()  # The call at the front may report.

    async def wait(self, ready: asyncio.Future[Any], report: Callable[[], Awaitable[None]]) -> None:
        """Wait until `ready` is done, or until `report` has been called once."""
        self._waiting += 1
        try:
            pause = min(max(self._waiting / _REPORTS_PER_SECOND, PROGRESS_SECONDS), _LATEST_SECONDS)
            await asyncio.wait([ready], timeout=pause)
            if ready.done():
                return
            turn = self._join()
            try:
                if not turn.done():
                    await asyncio.wait([ready, turn], return_when=asyncio.FIRST_COMPLETED)
                if not ready.done():
                    del ready  # The future may come to hold a batch, which a stuck write must not keep alive.
                    await self._report(turn, report)
            finally:
                self._leave(turn)
        finally:
            self._waiting -= 1

    async def _report(self, turn: asyncio.Future[None], report: Callable[[], Awaitable[None]]) -> None:
        """Send one report. If its trainer has stopped reading, let the next call go ahead after a moment."""
        timer = asyncio.get_running_loop().call_later(_STUCK_SECONDS, self._leave, turn)
        try:
            await report()
        finally:
            timer.cancel()

    def _join(self) -> asyncio.Future[None]:
        self._line.append(turn := asyncio.get_running_loop().create_future())
        if len(self._line) == 1:
            turn.set_result(None)
        return turn

    def _leave(self, turn: asyncio.Future[None]) -> None:
        if turn in self._line:
            self._line.remove(turn)
        if self._line and not self._line[0].done():
            self._line[0].set_result(None)


class StallDetector:
    """Measures for how long a call's progress messages have all said the same."""

    def __init__(self) -> None:
        self.stall: pb.Stall | None = None
        self._progress: pb.Progress | None = None
        self._since = 0.0

    def note(self, progress: pb.Progress | None) -> None:
        """Record a message, or None for a finished batch. Waiting in a queue does not count as a stall."""
        if progress is None or progress != self._progress or progress.stage == "queue":
            self.stall, self._progress, self._since = None, progress, time.monotonic()
        else:
            seconds = time.monotonic() - self._since
            self.stall = pb.Stall(seconds=seconds, stage=progress.stage, key=progress.key[-_LONGEST_KEY:])
