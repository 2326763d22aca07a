"""The memory of one job's batches, whose true size may show only while they are made."""

import asyncio

from feedline import InvalidRequestError
from feedline._protocol.layout import Cursor
from feedline_server.core.allowance import NoRoomError
from feedline_server.engine.gate import Claim
from feedline_server.engine.scheduler import Scheduler
from feedline_server.pipelines.compiled import CompiledPipeline

_STEP_FACTOR = 4  # Batch steps may turn bytes into floats.


class JobMemory:
    """Claims memory by the size of the pipeline's latest batches, and more as these turn out larger.

    A job never waits for more while it holds some, since the jobs that hold the rest might be waiting for it. It gives
    up what it has made, and begins again in the budget for large batches, once it is the first of its call.
    """

    def __init__(self, scheduler: Scheduler, pipeline: CompiledPipeline, trainer: str, due: Cursor) -> None:
        self._scheduler, self._pipeline, self._trainer, self._due = scheduler, pipeline, trainer, due
        self._rows = self._steps = 0
        self._claim: Claim | None = None
        self.is_first = asyncio.Event()

    def moved_up(self) -> int:
        return 0 if self._claim is None else self._claim.moved_up()

    def ask(self, rows: int, steps: int, *, large: bool) -> None:
        """Give up what is held, and join the line for the memory of `steps` batches that have `rows` in all."""
        self.release()
        self._rows, self._steps, gate = rows, steps, self._scheduler.batch_memory
        if not large and self._expected <= gate.capacity:
            # A stream's requests arrive in any order, and its trainer waits for the one with the earliest cursor.
            self._claim = gate.claim(self._trainer, self._expected, self._due)

    async def wait(self, at_least: int = 0) -> None:
        if self._claim is None:
            await self.is_first.wait()
            gate = self._scheduler.large_batch_memory
            self._claim = gate.claim(self._trainer, max(self._expected, at_least), self._due)
        await self._claim.wait()

    def reserve(self, sent: int, held: int, briefly: int) -> None:
        """Let the batches grow to these sizes on the wire and in memory, and take `briefly` more, or raise."""
        assert self._claim is not None
        if (limits := self._scheduler.limits) is not None:
            try:
                limits.check_batch(self._rows, sent // self._rows, held)
            except InvalidRequestError:
                if self._steps == 1:
                    raise
                raise NoRoomError(held) from None  # Each of the batches may be within the limit.
        if not self._claim.grow(needed := self._with_steps(held) + briefly):
            raise NoRoomError(needed)

    def release(self) -> None:
        if self._claim is not None:
            self._claim.release()
            self._claim = None

    @property
    def _expected(self) -> int:
        return self._with_steps(self._rows * max(self._pipeline.row_bytes, self._pipeline.sizes.row.bytes))

    def _with_steps(self, size: int) -> int:
        """Add what the batch steps make, whose estimate is for rows of the pipeline's `row_bytes`."""
        if (made := self._rows * self._pipeline.batch_step_bytes) == 0:
            return size
        return size + made + _STEP_FACTOR * max(size - self._rows * self._pipeline.row_bytes, 0)
