"""Sends the batches of one call: starts their jobs, cuts each batch into chunks, and writes those in order.

While the next batch is not ready, the call reports its progress instead.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from feedline import BadDataError
from feedline._protocol.layout import Cursor
from feedline._protocol.schema import leaves
from feedline._protocol.wire import encode
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.lending.lender import CallLender
from feedline_server.api.rpc.admission import BusyError
from feedline_server.api.rpc.progress import ProgressPacer, StallDetector
from feedline_server.engine.gate import Claim
from feedline_server.engine.job import Job
from feedline_server.engine.metrics import PipelineMetrics
from feedline_server.engine.scheduler import Scheduler
from feedline_server.engine.stream_spec import StreamSpec

_STUCK_SECONDS, _LONGEST_STUCK_SECONDS = 1.0, 30.0
_STUCK_FACTOR = 4
_MOST_SLOW_TRAINERS = 4096
_ABANDONED_SECONDS = 5.0
_JOBS_AHEAD = 16  # Even a job that waits takes memory, and a call may ask for a thousand.


class WriteTimeouts:
    """Tells a trainer that has stopped reading from one on a slow link.

    A write counts as stuck once it has taken several times as long as any write that the same trainer has completed.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}  # For slow trainers only. The one that was slow longest ago comes first.

    def seconds_for(self, trainer: str) -> float:
        return self._seconds.get(trainer, _STUCK_SECONDS)

    def note_write(self, trainer: str, seconds: float) -> None:
        if (wanted := min(_STUCK_FACTOR * seconds, _LONGEST_STUCK_SECONDS)) > _STUCK_SECONDS:
            self._seconds[trainer] = max(self._seconds.pop(trainer, 0.0), wanted)
            if len(self._seconds) > _MOST_SLOW_TRAINERS:
                del self._seconds[next(iter(self._seconds))]


class Delivery:
    """The batches of one call. If its trainer stops reading while others need the memory, they are dropped."""

    def __init__(
        self,
        scheduler: Scheduler,
        write_timeouts: WriteTimeouts,
        stream: StreamSpec,
        start: Cursor,
        steps: int,
        metrics: PipelineMetrics,
        lender: CallLender | None,
    ) -> None:
        self._write_timeouts = write_timeouts
        self._scheduler = scheduler
        self._stream = stream
        self._metrics = metrics
        self._lender = lender
        self._start, self._steps, self._steps_begun = start, steps, 0
        self._asked_at = time.perf_counter()
        self._jobs: deque[Job] = deque()
        self._add_jobs()
        self._chunks: Iterator[tuple[bytes, bool]] = iter(())
        self._writing_since: float | None = None
        self._chunk_memory: Claim | None = None
        self._evicted = False
        self.stall_detector = StallDetector()
        self._watchdog = asyncio.get_running_loop().call_later(_STUCK_SECONDS, self._check_stuck)

    def count(self, *, made: bool) -> int:
        """The number of unsent batches that have been made, or that have not. Any thread may ask."""
        begun = sum(job.steps for job in self._jobs.copy() if job.made.done() == made)
        return begun if made else begun + self._steps - self._steps_begun

    async def send(self, write: Callable[[bytes], Awaitable[None]], pacer: ProgressPacer) -> None:
        def report() -> Awaitable[None]:
            self.stall_detector.note(progress := self._jobs[0].progress())
            return self._write(write, pb.Chunk(progress=progress).SerializeToString())

        # No local variable refers to a job or a batch during a write, so that dropping the jobs frees their memory.
        while self._jobs:
            if not self._jobs[0].made.done():
                self._jobs[0].go_first()
                await pacer.wait(self._jobs[0].made, report)
                continue
            if self._lender is not None:
                await self._lender.lend(self._jobs[0].made.result())
            fault, last = self._begin_job(), False
            while not last:
                chunk, last = next(self._chunks)
                # gRPC keeps a chunk until the trainer has it, also after its job has ended or been evicted.
                self._chunk_memory = self._scheduler.batch_memory.seize(self._stream.trainer, len(chunk))
                if last:  # This precedes the write, so a trainer never holds a batch that the metrics lack.
                    self._end_job()
                await self._write(write, chunk)
                del chunk
            if fault is not None:
                raise BadDataError(fault)

    def close(self) -> None:
        self._watchdog.cancel()
        self._forget_chunk()
        self._drop_jobs()

    def _forget_chunk(self) -> None:
        if self._chunk_memory is not None:
            self._chunk_memory.release()

    def _drop_jobs(self) -> None:
        self._chunks, self._steps = iter(()), self._steps_begun
        while self._jobs:
            self._jobs.pop().release()

    def _add_jobs(self) -> None:
        stream = self._stream
        each = self._scheduler.portions.steps_per_job(stream)
        while len(self._jobs) < _JOBS_AHEAD and self._steps_begun < self._steps:
            start = stream.layout.advance(self._start, self._steps_begun)
            steps = min(each, self._steps - self._steps_begun, stream.layout.regular_steps_from(start.position))
            self._jobs.append(Job(self._scheduler, stream, start, steps, self._metrics))
            self._steps_begun += steps

    def _begin_job(self) -> str | None:
        """Begin to encode the first job's batches. Return the fault that follows them, if there is one."""
        job = self._jobs[0]
        payloads = job.made.result()
        if not payloads:
            raise BadDataError(job.fault)
        self.stall_detector.note(None)
        # A job may have begun later than its call. That wait is put down to the same causes as the job's own time.
        now = time.perf_counter()
        stretch = (now - self._asked_at) / max(now - job.asked_at, 1e-9)
        for payload in payloads:
            payload.storage_seconds *= stretch
            payload.decode_seconds *= stretch
            payload.network_seconds = (now - job.made_at) * stretch
        info = self._stream.pipeline.info
        self._chunks = encode(payloads, leaves(info.features, info.labels))
        return job.fault

    def _end_job(self) -> None:
        job = self._jobs.popleft()
        self._metrics.count_sent(job.made.result(), time.perf_counter() - self._asked_at)
        if job.tally is not None:
            self._metrics.count_tally(job.tally)
        self._chunks = iter(())
        job.release()
        if (rest := job.rest()) is not None:
            self._jobs.appendleft(rest)
        self._add_jobs()

    async def _write(self, write: Callable[[bytes], Awaitable[None]], chunk: bytes) -> None:
        self._writing_since = began = time.perf_counter()
        await write(chunk)
        self._writing_since = None
        self._forget_chunk()
        self._metrics.send_seconds.inc(seconds := time.perf_counter() - began)
        self._write_timeouts.note_write(self._stream.trainer, seconds)
        if self._evicted:
            raise BusyError("slow", "the call was not being read, and others needed its memory")

    def _check_stuck(self) -> None:
        """Free the memory of a call whose write is stuck."""
        stuck = 0.0 if self._writing_since is None else time.perf_counter() - self._writing_since
        allowed = self._write_timeouts.seconds_for(self._stream.trainer)
        if stuck > allowed and self._jobs and self._scheduler.others_wait(self._stream.trainer):
            self._evicted = True
            self._drop_jobs()
        if stuck > max(allowed, _ABANDONED_SECONDS):  # The chunks of frozen trainers must not fill the memory.
            self._forget_chunk()
        self._watchdog = asyncio.get_running_loop().call_later(_STUCK_SECONDS / 2, self._check_stuck)
