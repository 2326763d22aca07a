"""Sends one pass over a live dataset, as fast as the trainer allows: each request gives credit for some batches."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from dataclasses import dataclass

import numpy as np

from feedline import BadDataError, FeedlineError, InvalidRequestError
from feedline._protocol.layout import Layout
from feedline._protocol.wire import Payload, encode
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.rpc.activity import PipelineActivity
from feedline_server.api.rpc.progress import PROGRESS_SECONDS, StallDetector
from feedline_server.core.errors import StorageError
from feedline_server.core.samples import Slice
from feedline_server.host.deadlines import Deadline, HungError
from feedline_server.host.limits import Limits
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.sources.live_dataset import LivePass, LiveReader

_Write = Callable[[bytes], Awaitable[None]]
_BATCHES_HELD = 2  # The most batches that are being made or wait to be sent, however much credit there is.


@dataclass(frozen=True)
class _EncodedBatch:
    payload: Payload
    chunks: list[bytes]
    began: float


class LiveDelivery:
    """Runs the dataset in a thread of its own, since it may block for any time, and sends from the event loop."""

    def __init__(
        self,
        pipeline: CompiledPipeline,
        first: pb.ReadLiveRequest,
        trainer: str,
        activity: PipelineActivity,
        limits: Limits,
    ) -> None:
        if not isinstance(reader := pipeline.reader, LiveReader):
            raise InvalidRequestError(f"the pipeline {pipeline.name!r} is not a live dataset; use ReadBatches")
        rows = 1 if reader.batched else first.batch_size
        limits.check_batch(rows, sum(field.padded_bytes for field in reader.schema.values() if not field.is_text))
        self._layout = Layout.from_wire(2**63, rows, first.rank, first.world_size or 1, first.remainder)
        self._pipeline, self._reader, self._pass = pipeline, reader, LivePass(reader, self._layout)
        self._trainer, self._activity, self._metrics = trainer, activity, activity.metrics
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._made: deque[_EncodedBatch | BaseException | None] = deque()  # None marks the end.
        self._room = threading.Semaphore(_BATCHES_HELD)
        self._credit, self._more_credit, self._closed = 0, True, False
        self.stall_detector, self._deadline = StallDetector(), Deadline(reader.patience)
        self._hear(first)

    def count(self, *, made: bool) -> int:
        ready = sum(isinstance(item, _EncodedBatch) for item in self._made.copy())
        return ready if made else max(self._credit - ready, 0)

    async def send(self, requests: AsyncIterator[pb.ReadLiveRequest], write: _Write) -> None:
        """Send the pass, while the call's further `requests` give more credit."""
        listening = asyncio.ensure_future(self._listen(requests))
        try:
            with self._activity.delivering(self._trainer, self):
                await self._send_all(write)
            if listening.done():
                listening.result()  # A malformed request must not look like the end of the dataset.
        finally:
            self._closed = True  # The thread ends as soon as the dataset returns.
            self._made.clear()
            self._room.release()
            listening.cancel()
            await asyncio.gather(listening, return_exceptions=True)

    async def _listen(self, requests: AsyncIterator[pb.ReadLiveRequest]) -> None:
        try:
            async for request in requests:
                self._hear(request)
        finally:
            self._more_credit = False
            self._changed.set()

    def _hear(self, request: pb.ReadLiveRequest) -> None:
        self._activity.hear(self._trainer, request.trainer, self._layout)
        self._credit += request.batches
        self._changed.set()

    async def _send_all(self, write: _Write) -> None:
        if not self._reader.vacancies.acquire(blocking=False):
            raise StorageError(
                f"{self._reader.what} has as many passes open as it may. Close a stream, or add a server"
            )
        threading.Thread(target=self._run, name="feedline-live", daemon=True).start()
        while self._credit or self._more_credit:
            if self._made and (self._credit or not isinstance(self._made[0], _EncodedBatch)):
                if (item := self._made.popleft()) is None:
                    return
                if isinstance(item, BaseException):
                    raise item
                await self._send_batch(item, write)
                continue
            self._changed.clear()
            try:
                async with asyncio.timeout(PROGRESS_SECONDS if self._credit else None):
                    await self._changed.wait()
            except TimeoutError:
                self.stall_detector.note(progress := pb.Progress(work_done=self._pass.work_done, stage="dataset"))
                self._check_deadline()
                await write(pb.Chunk(progress=progress).SerializeToString())

    def _check_deadline(self) -> None:
        if self.stall_detector.stall is None:
            self._deadline = Deadline(self._reader.patience)
        try:
            self._deadline.check()
        except HungError as error:
            raise BadDataError(f"at element {self._pass.work_done:,}, {self._reader.what} {error}") from None

    async def _send_batch(self, made: _EncodedBatch, write: _Write) -> None:
        self._credit -= 1
        self.stall_detector.note(None)
        began = time.perf_counter()
        for number, chunk in enumerate(made.chunks, 1):
            if number == len(made.chunks):  # Count the batch before its trainer can hold it.
                self._metrics.count_sent([made.payload], time.perf_counter() - made.began)
            await write(chunk)
        self._metrics.send_seconds.inc(time.perf_counter() - began)
        self._room.release()

    def _run(self) -> None:
        last: BaseException | None = None
        try:
            with contextlib.closing(self._pass.batches()) as batches:
                self._make_all(batches)
        except FeedlineError as error:
            last = type(error)(str(error))  # Its traceback would keep the iterator alive.
        except Exception as error:
            last = error
        finally:
            self._reader.vacancies.release()
        self._hand_over(last)

    def _make_all(self, batches: Generator[Slice, None, None]) -> None:
        while self._room.acquire() and not self._closed:
            began = time.perf_counter()
            if (samples := next(batches, None)) is None:
                return
            payload = self._payload(self._pipeline.plan.process(samples))
            payload.decode_seconds = time.perf_counter() - began
            self._metrics.count_processed(len(samples), 0, 0, payload.decode_seconds)
            chunks = [chunk for chunk, _ in encode([payload], self._pipeline.outputs)]
            self._hand_over(_EncodedBatch(payload, chunks, began))

    def _payload(self, samples: Slice) -> Payload:
        """Make a batch of the samples. With remainder="pad", its own rows are repeated as fillers."""
        names, count = [spec.name for spec in self._pipeline.outputs], len(samples)
        size = max(count, self._layout.batch_size) if self._layout.remainder == "pad" else count
        rows = slice(None) if size == count else np.arange(size) % count
        lengths = {name: samples.lengths[name][rows] for name in names if name in samples.lengths}
        return Payload(samples.ids[rows], np.arange(size) < count, [samples.fields[n][rows] for n in names], lengths)

    def _hand_over(self, item: _EncodedBatch | BaseException | None) -> None:
        if not self._closed:
            self._made.append(item)
            self._loop.call_soon_threadsafe(self._changed.set)
