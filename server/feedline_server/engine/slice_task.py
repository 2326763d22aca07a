"""Takes one slice from a thread that reads to a thread that runs stages, and reports to the event loop at the end.

The two kinds of thread are kept apart because a read that hangs cannot be cancelled, and must not hold one that
decodes.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

from feedline_server.core.allowance import Allowance, NoRoomError
from feedline_server.engine.gate import Claim
from feedline_server.engine.read_watch import ReadWatch
from feedline_server.engine.turns import Lead, Turns
from feedline_server.host.deadlines import STAGE_WATCH


@dataclass
class Trace:
    """Whose slice this is, the stage that it has reached, and the time that it has spent in each."""

    read: ReadWatch
    trainer: str
    due: tuple[int, ...] = ()
    """Orders the slices of one trainer: the lowest goes first."""
    gives_up: bool = False
    """Whether a read that hangs is to fail, rather than be waited for."""
    lead: Lead | None = None
    """It is set for a slice that makes rows which other trainers may share."""
    stage: Literal["queue", "read", "decode", "done"] = "queue"
    read_seconds: float = 0.0
    queue_seconds: float = 0.0  # Between the end of reading and the start of decoding.
    decode_seconds: float = 0.0

    @property
    def may_hang(self) -> bool:
        """Whether the slice is with storage or with users' code, whose progress `read.accesses` counts."""
        return self.stage == "read" or (self.stage == "decode" and bool(self.read.step))

    async def hangs_before(self, result: asyncio.Future[Any], seconds: float) -> bool:
        """Wait for the slice's result, or return True once storage or users' code has stood still for `seconds`."""
        while not result.done():
            accesses = self.read.accesses
            await asyncio.wait([result], timeout=seconds)
            if not result.done() and self.may_hang and self.read.accesses == accesses:
                return True
        return False


class SliceTask:
    """One attempt at a slice. When no thread works on it any more, `on_end` is called on the loop that has made it."""

    def __init__(
        self,
        trace: Trace,
        pipeline: Hashable,
        stages: Callable[[], object] | None,
        turns: Turns,
        on_end: "Callable[[SliceTask], None]",
    ) -> None:
        self.trace, self.trainer, self.due, self.pipeline = trace, trace.trainer, trace.due, pipeline
        self.lead = trace.lead
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.error: Exception | NoRoomError | None = None
        self.memory: Claim | None = None
        self.allowance: Allowance | None = None
        self.is_copy = self.is_processing = False
        self.hung_on: str | None = None
        """The key that was being read when the slice was abandoned."""
        self._stages, self._turns, self._on_end = stages, turns, on_end
        self._queued_at = 0.0

    def read(self, read: Callable[[], None]) -> None:
        """Read the slice whole on this thread, and only then put it in line for a thread that decodes."""
        began, computed = time.perf_counter(), time.thread_time()
        self._attempt(read)
        self.trace.read_seconds += (seconds := time.perf_counter() - began)
        self.trace.read.blocked_seconds += max(seconds - (time.thread_time() - computed), 0.0)
        if self.error is None and self._stages is not None:
            self.queue()
        else:
            self.end()

    def queue(self) -> None:
        self.trace.stage, self._queued_at = "queue", time.perf_counter()
        self._turns.submit(self)

    def process(self) -> None:
        assert self._stages is not None
        self.is_processing = True  # Whoever abandons the slice either sees this, or is seen by the next line.
        if self.trace.read.abandoned_at is None:
            self.trace.stage, began = "decode", time.perf_counter()
            self.trace.queue_seconds += began - self._queued_at
            token = STAGE_WATCH.set(self.trace.read)
            self._attempt(self._stages)
            STAGE_WATCH.reset(token)
            self.trace.decode_seconds += time.perf_counter() - began

    def end(self) -> None:
        self._stages = self.allowance = None
        with contextlib.suppress(RuntimeError):  # The loop has been closed meanwhile.
            self.ended.get_loop().call_soon_threadsafe(self._on_end, self)

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            with self.allowance or contextlib.nullcontext():
                work()
        except NoRoomError as error:
            self.error = NoRoomError(error.needed)  # The traceback would keep what has been allocated.
        except Exception as error:
            self.error = error
        except BaseException as error:  # SystemExit, for one, would stop the event loop.
            self.error = RuntimeError(f"a step raised {error!r}")
