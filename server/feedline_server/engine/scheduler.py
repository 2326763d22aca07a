"""Finds memory and threads for each slice, and keeps slices that hang from holding up the others.

Memory and threads are handed out fairly, so that a fast or greedy trainer cannot starve the others.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

from feedline_server.core.allowance import Allowance, NoRoomError
from feedline_server.core.deferred import RereadError
from feedline_server.core.samples import Slice
from feedline_server.engine.gate import Claim, FairGate
from feedline_server.engine.portions import Portions
from feedline_server.engine.read_watch import ReadWatch
from feedline_server.engine.slice_task import SliceTask, Trace
from feedline_server.engine.turns import Turns
from feedline_server.host.ceiling import MemoryCeiling
from feedline_server.host.limits import Limits
from feedline_server.host.spare_memory import TooLargeError, claimed_bytes
from feedline_server.host.threads import DaemonThreadPool
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.user_code.workers import workers_bytes

# Larger budgets would make nothing faster. The limits of a server with little memory lower these.
BATCH_MEMORY = 640 << 20  # For batches that are being made or have not been sent yet.
READ_MEMORY = 192 << 20  # For samples that have been read and not yet processed.
_LEAST_SLICE_BYTES, _MOST_SLICE_BYTES = 8 << 20, 128 << 20
_LEAST_HUNG_MEMORY = 32 << 20
MAX_READS = 128
_SPARE_SLICES = 2
HUNG_SECONDS = 1.0
_LOOKS = 4  # So many times in `HUNG_SECONDS`, all slices are looked at.


class _JammedError(Exception):
    """The slice has given up its memory, since so many of its pipeline's slices hang that it would wait for long."""


class HungError(Exception):
    """The reading of a slice that `gives_up` has stood still, and has been abandoned."""


class Scheduler:
    """Schedules slices for reading and decoding. Use it from one event loop."""

    def __init__(self, threads: int, limits: Limits | None = None) -> None:
        batch_memory, read_memory, growth = BATCH_MEMORY, READ_MEMORY, (threads + 1) * _MOST_SLICE_BYTES
        if limits is not None:
            batch_memory, read_memory = min(batch_memory, limits.batch_memory), min(read_memory, limits.read_memory)
            growth = min(growth, limits.read_memory)
        self.limits = limits
        self._ceiling = ceiling = None if limits is None else MemoryCeiling(limits.memory, workers_bytes)
        if ceiling is not None:
            ceiling.claims.append(claimed_bytes)
        self.batch_memory = FairGate(batch_memory, batch_memory // 2, batch_memory // 4, ceiling)
        self.large_batch_memory = FairGate(batch_memory, ceiling=ceiling)
        """For batches that have outgrown `batch_memory`. Only a call's first job may wait for it, since a later one
        could not be sent to free it."""
        self._read_memory = FairGate(read_memory, headroom=growth, ceiling=ceiling)
        slice_bytes = min(max((read_memory + growth) // (threads + 2), _LEAST_SLICE_BYTES), _MOST_SLICE_BYTES)
        self.portions = Portions(slice_bytes, batch_memory)
        self._threads = threads
        self._hung_memory = FairGate(max(read_memory, _LEAST_HUNG_MEMORY))
        self._awaiting_memory = Counter[Hashable]()  # The slices of each pipeline.
        self._readers, self._turns = DaemonThreadPool("feedline-read"), Turns(threads)
        self._tasks: dict[SliceTask, tuple[object, float]] = {}  # Each with how far it has come, and since when.
        self._set_aside: set[SliceTask] = set()
        self._hung_reads: dict[str, list[ReadWatch]] = {}  # Abandoned reads that have not returned, by key.
        self._a_task_ended = asyncio.Event()
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def stuck_seconds(self) -> float:
        """For how long slices have waited for a thread while none has made progress. Any thread may ask."""
        return self._turns.stuck_seconds

    @property
    def slices_wanted(self) -> int:
        """Into how many slices to cut new work, so that one is waiting whenever a thread becomes free."""
        return max(self._threads + _SPARE_SLICES - len(self._tasks), 1)

    def others_wait(self, trainer: str) -> bool:
        """Whether the batches of other trainers are waiting for memory."""
        return self.batch_memory.others_wait(trainer) or self.large_batch_memory.others_wait(trainer)

    def trace(self, trainer: str, due: tuple[int, ...] = (), *, gives_up: bool = False) -> Trace:
        return Trace(ReadWatch(self._hung_reads), trainer, due, gives_up)

    def awaited(self, pipeline: CompiledPipeline, traces: list[Trace]) -> Trace | None:
        """The slice that a job with these `traces` is waiting for, unless it only waits in a queue.

        That is another job's if the pipeline's turns or workers are all taken by slices that hang in users' code.
        """
        active = (trace for trace in traces if trace.stage in ("read", "decode"))
        own = min(active, key=lambda trace: (trace.stage != "read", not trace.read.key), default=None)
        if (own.read.step and not own.read.key) if own else self._turns.is_jammed(pipeline.sizes):
            others = (task for task in self._tasks if task.pipeline is pipeline.sizes and self._turns.is_hung(task))
            return next((task.trace for task in others if task.trace.read.key), own)
        return own

    async def run(self, pipeline: CompiledPipeline, blank: Slice, trace: Trace) -> Slice:
        """Read and process the samples of an empty slice, and return them in a new one.

        They get memory by their mean size at first, and more as their true size shows. `NoRoomError` means that they
        are too large for one slice, and must be cut again. The result counts against no budget, so use it at once.
        """
        if self._ceiling is not None:
            self._ceiling.look()
        size = max(len(blank) * self.portions.sample_bytes(pipeline), self._read_memory.capacity // MAX_READS)
        deferrable = pipeline.plan.deferrable
        while True:
            samples = Slice(blank.ids, blank.keys, destination=dict(blank.destination), locate=blank.locate)
            samples.bucket = blank.bucket
            samples.deferrable = deferrable
            try:
                await self._attempt(pipeline, samples, trace, size)
                return samples
            except NoRoomError as error:
                if error.needed > self._most_bytes(len(blank), error.needed):
                    if len(blank) > 1:
                        pipeline.sizes.sample.note(error.needed // len(blank))
                        trace.stage = "done"
                        raise
                    assert self.limits is not None
                    raise self.limits.sample_too_large(blank.locate(blank.ids)[0], error.needed) from None
                size = min(max(error.needed, 2 * size), self._most_bytes(len(blank), error.needed))
            except TooLargeError as error:
                if len(blank) == 1:
                    raise error.of(blank.locate(blank.ids)[0]) from None
                trace.stage = "done"
                raise NoRoomError(error.needed) from None  # Smaller slices show which sample it is.
            except RereadError:
                if not deferrable:
                    raise
                deferrable = frozenset()
            except _JammedError:
                pass

    async def process(
        self, pipeline: CompiledPipeline, stages: Callable[[], object], trace: Trace, *, is_copy: bool = False
    ) -> None:
        """Wait for a turn, and run `stages` on a thread. Their memory must have been claimed."""
        task = SliceTask(trace, pipeline.sizes, stages, self._turns, self._end)
        task.is_copy = is_copy
        task.queue()
        await self._outcome(task)

    def close(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._turns.close()
        self._readers.close()

    def _most_bytes(self, rows: int, needed: int) -> int:
        """The most memory that a slice may take. One sample may take more than the budget, and then goes alone."""
        if rows > 1:
            return self.portions.slice_bytes
        return max(needed, self._read_memory.capacity) if self.limits is None else self.limits.sample_bytes

    async def _attempt(self, pipeline: CompiledPipeline, samples: Slice, trace: Trace, size: int) -> None:
        plan, trace.stage = pipeline.plan, "queue"
        memory = await self._claim(pipeline.sizes, size, trace)

        stages = partial(plan.process, samples) if plan.stages else None
        task = SliceTask(trace, pipeline.sizes, stages, self._turns, self._end)
        allowance = Allowance(size, partial(self._extend, task, len(samples)))
        task.memory, task.allowance, trace.stage = memory, allowance, "read"
        try:
            self._readers.start(partial(task.read, partial(pipeline.reader.read, samples, plan.fields, trace.read)))
        except RuntimeError:  # No thread could be started.
            memory.release()
            raise
        try:
            await self._outcome(task)
        except BaseException:
            if task.ended.done():  # Tracebacks keep the slice in reference cycles, which the collector is slow to free.
                samples.fields, samples.destination, samples.seek_indexes, samples.deferred = {}, {}, {}, {}
            raise
        pipeline.sizes.sample.note(allowance.used // len(samples))

    def _extend(self, task: SliceTask, rows: int, needed: int) -> bool:
        """Say whether a slice may take more memory at once. This runs on the slice's thread."""
        return needed <= self._most_bytes(rows, needed) and task.memory is not None and task.memory.grow(needed)

    async def _claim(self, pipeline: Hashable, size: int, trace: Trace) -> Claim:
        """Wait for memory to read into. A pipeline that can get no turn gets none."""
        while True:
            while self._turns.is_jammed(pipeline):
                await self._a_task_ended.wait()
            memory = self._read_memory.claim(trace.trainer, size, trace.due)
            self._awaiting_memory[pipeline] += 1
            try:
                await memory.wait()
            finally:
                self._awaiting_memory[pipeline] -= 1
                if not self._awaiting_memory[pipeline]:
                    del self._awaiting_memory[pipeline]
            if not self._turns.is_jammed(pipeline):
                return memory
            memory.release()

    async def _outcome(self, task: SliceTask) -> None:
        """Wait for a task's end. If this is cancelled, it still waits for stages, which write into the batch."""
        self._tasks[task] = None, 0.0
        if self._watchdog is None:
            self._watchdog = asyncio.get_running_loop().call_later(HUNG_SECONDS / _LOOKS, self._look)
        try:
            await task.ended
        except (asyncio.CancelledError, HungError):
            task.trace.read.abandon()
            if self._turns.withdraw(task):
                self._end(task)
            elif task in self._tasks and task.is_processing:
                task.ended = asyncio.get_running_loop().create_future()
                await task.ended
            elif task in self._tasks and (key := task.trace.read.key):
                task.hung_on = key
                self._hung_reads.setdefault(key, []).append(task.trace.read)
            raise
        if task.error is not None:
            raise task.error
        task.trace.stage = "done"

    def _end(self, task: SliceTask) -> None:
        del self._tasks[task]
        self._set_aside.discard(task)
        if task.memory is not None:
            task.memory.release()
        if task.hung_on is not None:
            self._hung_reads[task.hung_on].remove(task.trace.read)
            if not self._hung_reads[task.hung_on]:
                del self._hung_reads[task.hung_on]
        if not task.ended.done():
            task.ended.set_result(None)
        self._a_task_ended.set()
        self._a_task_ended.clear()

    def _look(self) -> None:
        """Take turns and memory away from the slices that stand still, so that the others can go on."""
        now = time.monotonic()
        for task, (before, since) in list(self._tasks.items()):
            trace = task.trace
            if (reached := (trace.stage, trace.read.accesses, trace.may_hang)) != before:
                self._tasks[task] = reached, now
                if trace.stage == "decode":
                    self._turns.note_progress()
            elif trace.may_hang and now - since >= HUNG_SECONDS * (_LOOKS - 1) / _LOOKS:
                self._step_aside(task)
                if trace.gives_up and not task.ended.done():
                    task.ended.set_exception(HungError())
            elif self._blocks_others(task) and self._turns.withdraw(task):
                task.error = _JammedError()
                self._end(task)
        loop = asyncio.get_running_loop()
        self._watchdog = loop.call_later(HUNG_SECONDS / _LOOKS, self._look) if self._tasks else None

    def _blocks_others(self, task: SliceTask) -> bool:
        others_wait = len(self._awaiting_memory) > (task.pipeline in self._awaiting_memory)
        return others_wait and task.memory is not None and self._turns.is_jammed(task.pipeline)

    def _step_aside(self, task: SliceTask) -> None:
        """Pass on the turn of a slice that hangs, and move its memory to a budget of its own, if that has room."""
        self._turns.set_aside(task)
        if (memory := task.memory) is None:
            return
        if task.trace.read.abandoned_at is not None:  # It may never return, and nothing can free what it has read.
            memory.release()
        elif task not in self._set_aside and self._hung_memory.used + memory.amount <= self._hung_memory.capacity:
            self._set_aside.add(task)
            task.memory = self._hung_memory.seize(task.trainer, memory.amount)
            memory.release()
