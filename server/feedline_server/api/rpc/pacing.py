"""Paces the progress messages of waiting calls. For the event loop only.

gRPC hands over one new call for every few turns of the loop. If a thousand calls reported whenever they were due, those
turns would grow so long that new calls, and health checks, were left waiting.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

PROGRESS_SECONDS = 0.25
_LATEST_SECONDS = 1.25  # After three seconds of silence, a client takes a server for frozen.
_REPORTS_PER_SECOND = 400
_STUCK_SECONDS = 0.05


class Pacer:
    """Reports go out one at a time, and less often the more calls are waiting."""

    def __init__(self) -> None:
        self._waiting = 0
        self._line: deque[asyncio.Future[None]] = deque()  # The first has its turn.

    async def wait(self, ready: asyncio.Future[Any], report: Callable[[], Awaitable[None]]) -> None:
        """Until `ready` is done, or one report has been made."""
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
                    del ready  # It may come to hold a batch, which a write that is stuck must not keep.
                    await self._report(turn, report)
            finally:
                self._leave(turn)
        finally:
            self._waiting -= 1

    async def _report(self, turn: asyncio.Future[None], report: Callable[[], Awaitable[None]]) -> None:
        """A trainer that has stopped reading holds up the line only for a moment."""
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
