"""Takes each slice through reading and then through its pipeline's stages, and decides whose slice goes next.

Memory and threads are handed out by fair gates, so that a fast or greedy trainer cannot starve the others.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from feedline_server.core.samples import Slice
from feedline_server.engine.gate import FairGate
from feedline_server.engine.pools import ReadPool, ReadWatch, run_stages
from feedline_server.host.allocator import MemoryTrimmer
from feedline_server.host.limits import Limits
from feedline_server.host.threads import DaemonThreadPool
from feedline_server.pipelines.compiled import CompiledPipeline

# Larger budgets would make nothing faster. The limits of a server with little memory lower these.
BATCH_MEMORY = 640 << 20  # For batches that are being made or have not been sent yet.
READ_MEMORY = 192 << 20  # For samples that have been read and not yet processed.
_LEAST_HUNG_MEMORY = 32 << 20
MAX_READS = 128
HUNG_SECONDS = 1.0


@dataclass
class Trace:
    """Whose slice this is, the stage that it has reached, and the time that it has spent in each."""

    read: ReadWatch
    trainer: str
    due: tuple[int, ...] = ()
    """Orders the slices of one trainer: the lowest goes first."""
    stage: Literal["queue", "read", "decode", "done"] = "queue"
    read_seconds: float = 0.0
    queue_seconds: float = 0.0  # Between the end of reading and the start of decoding.
    decode_seconds: float = 0.0

    async def hangs_before(self, result: asyncio.Future[Any], seconds: float) -> bool:
        """Wait for the slice's result, or return True once its reading has stood still for `seconds`."""
        while not result.done():
            accesses = self.read.accesses
            await asyncio.wait([result], timeout=seconds)
            if not result.done() and self.stage == "read" and self.read.accesses == accesses:
                return True
        return False


class Scheduler:
    """Schedules slices for reading and decoding. Use it from one event loop."""

    def __init__(self, threads: int, limits: Limits | None = None) -> None:
        batch_memory, read_memory = BATCH_MEMORY, READ_MEMORY
        if limits is not None:
            batch_memory, read_memory = min(batch_memory, limits.batch_memory), min(read_memory, limits.read_memory)
        self.limits = limits
        self.batch_memory = FairGate(batch_memory, reserve=batch_memory // 2)
        self._read_memory = FairGate(read_memory)
        self._hung_memory = FairGate(max(read_memory, _LEAST_HUNG_MEMORY))
        self._turns = FairGate(threads + 1)  # The extra turn has a slice ready for the next thread that comes free.
        self._reads = ReadPool()
        self._trimmer = None if limits is None else MemoryTrimmer(limits.memory)
        # Each pipeline has threads of its own, so the extra turn is left to the others if its stages block them all.
        self._pools: dict[str, DaemonThreadPool] = defaultdict(partial(DaemonThreadPool, "feedline-decode", threads))

    @property
    def is_idle(self) -> bool:
        """Whether no slice is being read or processed. Any thread may ask."""
        return not self._read_memory.used and not self._turns.used

    def trace(self, trainer: str, due: tuple[int, ...] = ()) -> Trace:
        return Trace(self._reads.watch(), trainer, due)

    async def run(self, pipeline: CompiledPipeline, samples: Slice, trace: Trace) -> None:
        """Read a slice whole, and only then process it, so that slow storage never occupies a thread that decodes."""
        if self._trimmer is not None:
            self._trimmer.look()
        size = max(len(samples) * pipeline.reader.sample_bytes, self._read_memory.capacity // MAX_READS)
        async with AsyncExitStack() as held:
            await held.enter_async_context(memory := self._read_memory.claim(trace.trainer, size, trace.due))

            def step_aside() -> bool:
                """Move a read that hangs to a budget of its own, if that has room, so that other reads can go on."""
                if has_room := self._hung_memory.used + memory.amount <= self._hung_memory.capacity:
                    held.callback(self._hung_memory.seize(trace.trainer, memory.amount).release)
                    memory.release()
                return has_room

            await self._read(pipeline, samples, trace, step_aside)
            await self.process(pipeline.name, pipeline.plan.process, samples, trace)

    async def process(self, pipeline: str, stages: Callable[[Slice], object], samples: Slice, trace: Trace) -> None:
        """Wait for a turn, and put a slice or a whole batch through `stages`."""
        trace.stage, began = "queue", time.perf_counter()
        async with self._turns.claim(trace.trainer, 1, trace.due):
            trace.stage, trace.queue_seconds = "decode", time.perf_counter() - began
            trace.decode_seconds = await run_stages(self._pools[pipeline], stages, samples)
        trace.stage = "done"

    async def _read(
        self, pipeline: CompiledPipeline, samples: Slice, trace: Trace, step_aside: Callable[[], bool]
    ) -> None:
        """Read a slice, and call `step_aside` whenever the read has stood still for `HUNG_SECONDS`."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check(accesses_before: int) -> None:
            nonlocal timer
            if trace.read.accesses != accesses_before or not step_aside():
                timer = loop.call_later(HUNG_SECONDS, check, trace.read.accesses)

        timer = loop.call_later(HUNG_SECONDS, check, 0)
        trace.stage, began = "read", time.perf_counter()
        try:
            await self._reads.run(trace.read, partial(pipeline.reader.read, samples, pipeline.plan.fields))
        finally:
            timer.cancel()
        trace.read_seconds = time.perf_counter() - began

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()
        self._reads.close()
