"""Counts the calls in flight, turns away those beyond the limits, and all while draining. For the event loop only."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from feedline_server.host.limits import Limits


class BusyError(Exception):
    """Nothing is wrong with the call. It can be repeated, here or on another server."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._calls = self._requests = 0
        self._by_trainer: Counter[str] = Counter()
        self._drained: asyncio.Event | None = None

    def check_open(self) -> None:
        if self._drained is not None:
            raise BusyError("draining", "the server is shutting down")

    @contextmanager
    def call(self, *, for_batches: bool) -> Iterator[None]:
        """The other calls are answered at once, so they have no limit, and a full server can still be asked about."""
        self.check_open()
        if for_batches and self._requests >= self._limits.requests:
            raise BusyError("requests", f"the server has {self._requests:,} requests in flight, its --max-requests")
        self._calls += 1
        self._requests += for_batches
        try:
            yield
        finally:
            self._calls -= 1
            self._requests -= for_batches
            if self._drained is not None and not self._calls:
                self._drained.set()

    @contextmanager
    def trainer(self, trainer: str) -> Iterator[None]:
        """Within `call`, once the request has said whose it is."""
        held, most = self._by_trainer[trainer], self._limits.requests
        if held >= self._limits.trainer_requests:
            raise BusyError(
                "trainer_requests", f"this trainer has {held:,} requests in flight, the server's --max-trainer-requests"
            )
        if held and self._requests > most - most // 4:
            raise BusyError("requests", f"the last of the server's {most:,} --max-requests are for trainers with none")
        self._by_trainer[trainer] += 1
        try:
            yield
        finally:
            self._by_trainer[trainer] -= 1
            if not self._by_trainer[trainer]:
                del self._by_trainer[trainer]

    async def drain(self) -> int:
        """Admit no more, and wait for those in flight. Gives how many have not ended in time."""
        self._drained = asyncio.Event()
        if self._calls:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), self._limits.drain_seconds)
        return self._calls
