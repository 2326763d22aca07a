"""Sends the batches of one call, in order, and reports progress while the next is not ready."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from feedline import BadDataError
from feedline._protocol.layout import Cursor
from feedline._protocol.schema import leaves
from feedline._protocol.wire import encode
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.metrics import PipelineMetrics
from feedline_server.api.rpc.activity import Standstill
from feedline_server.api.rpc.admission import BusyError
from feedline_server.api.rpc.pacing import Pacer
from feedline_server.api.rpc.patience import STUCK_SECONDS, Patience
from feedline_server.engine.gate import Claim
from feedline_server.engine.job import Job, StreamSpec
from feedline_server.engine.scheduler import Scheduler

_ABANDONED_SECONDS = 5.0
_JOBS_AHEAD = 16  # Even a job that waits takes memory, and a call may ask for a thousand.


class Delivery:
    def __init__(
        self,
        scheduler: Scheduler,
        patience: Patience,
        stream: StreamSpec,
        start: Cursor,
        steps: int,
        metrics: PipelineMetrics,
    ) -> None:
        self._patience = patience
        self._scheduler = scheduler
        self._stream = stream
        self._metrics = metrics
        self._start, self._steps, self._steps_begun = start, steps, 0
        self._asked_at = time.perf_counter()
        self._jobs: deque[Job] = deque()
        self._add_jobs()
        self._chunks: Iterator[tuple[bytes, bool]] = iter(())
        self._writing_since: float | None = None
        self._chunk_memory: Claim | None = None
        self._evicted = False
        self.standstill = Standstill()
        self._watchdog = asyncio.get_running_loop().call_later(STUCK_SECONDS, self._check)

    def count(self, *, made: bool) -> int:
        """How many unsent batches are made, or are not. May be called from any thread."""
        begun = sum(job.steps for job in self._jobs.copy() if job.made.done() == made)
        return begun if made else begun + self._steps - self._steps_begun

    async def send(self, write: Callable[[bytes], Awaitable[None]], pacer: Pacer) -> None:
        def report() -> Awaitable[None]:
            self.standstill.note(progress := self._jobs[0].progress())
            return self._write(write, pb.Chunk(progress=progress).SerializeToString())

        # No local variable refers to a job or a batch during a write, so that eviction really frees their memory.
        while self._jobs:
            if not self._jobs[0].made.done():
                await pacer.wait(self._jobs[0].made, report)
                continue
            fault, last = self._begin_job(), False
            while not last:
                chunk, last = next(self._chunks)
                # gRPC keeps a chunk until the trainer has it, also after its job has ended or been evicted.
                self._chunk_memory = self._scheduler.batch_memory.seize(self._stream.trainer, len(chunk))
                if last:  # Before the write, so that a trainer never holds a batch that the metrics have not counted.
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
        each = stream.pipeline.steps_per_job(stream.layout.batch_size)
        while len(self._jobs) < _JOBS_AHEAD and self._steps_begun < self._steps:
            start = stream.layout.advance(self._start, self._steps_begun)
            steps = min(each, self._steps - self._steps_begun, stream.layout.regular_steps_from(start.position))
            self._jobs.append(Job(self._scheduler, stream, start, steps, self._metrics))
            self._steps_begun += steps

    def _begin_job(self) -> str | None:
        """Returns the fault that comes after its batches, if there is one."""
        job = self._jobs[0]
        payloads = job.made.result()
        if not payloads:
            raise BadDataError(job.fault)
        self.standstill.note(None)
        # A job that had to wait for room to begin has waited for whatever then held it up.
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
        for payload in job.made.result():
            self._metrics.count_sent(payload, time.perf_counter() - self._asked_at)
        self._chunks = iter(())
        job.release()
        self._add_jobs()

    async def _write(self, write: Callable[[bytes], Awaitable[None]], chunk: bytes) -> None:
        self._writing_since = began = time.perf_counter()
        await write(chunk)
        self._writing_since = None
        self._forget_chunk()
        self._metrics.send_seconds.inc(seconds := time.perf_counter() - began)
        self._patience.note_write(self._stream.trainer, seconds)
        if self._evicted:
            raise BusyError("slow", "the call was not being read, and others needed its memory")

    def _check(self) -> None:
        stuck = 0.0 if self._writing_since is None else time.perf_counter() - self._writing_since
        allowed = self._patience.seconds_for(self._stream.trainer)
        if stuck > allowed and self._jobs and self._scheduler.batch_memory.waits_besides(self._stream.trainer):
            self._evicted = True
            self._drop_jobs()
        if stuck > max(allowed, _ABANDONED_SECONDS):  # Or trainers that are frozen could fill the memory between them.
            self._forget_chunk()
        self._watchdog = asyncio.get_running_loop().call_later(STUCK_SECONDS / 2, self._check)
