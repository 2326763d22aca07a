"""Sends one pass over a live dataset, as fast as the trainer allows: each request gives credit for some batches."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from dataclasses import dataclass

import numpy as np

from feedline import FeedlineError, InvalidRequestError
from feedline._protocol.layout import Layout
from feedline._protocol.wire import Payload, encode
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.rpc.activity import PipelineActivity
from feedline_server.api.rpc.progress import PROGRESS_SECONDS, StallDetector
from feedline_server.core.errors import StorageError
from feedline_server.core.samples import Slice
from feedline_server.engine.metrics import PipelineMetrics
from feedline_server.host.limits import Limits
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.sources.live_dataset import LivePass, LiveReader

_BATCHES_HELD = 2  # The most batches that are being made or wait to be sent, however much credit there is.


async def deliver_live(
    pipeline: CompiledPipeline,
    first: pb.ReadLiveRequest,
    requests: AsyncIterator[pb.ReadLiveRequest],
    trainer: str,
    activity: PipelineActivity,
    limits: Limits,
    write: Callable[[bytes], Awaitable[None]],
) -> None:
    if not isinstance(reader := pipeline.reader, LiveReader):
        raise InvalidRequestError(f"the pipeline {pipeline.name!r} is not a live dataset; use ReadBatches")
    layout = _layout(first, reader, limits)
    delivery = _LiveDelivery(pipeline, reader, layout, activity.metrics)

    def hear(request: pb.ReadLiveRequest) -> None:
        activity.hear(trainer, request.trainer, layout)
        delivery.grant(request.batches)

    async def listen() -> None:
        try:
            async for request in requests:
                hear(request)
        finally:
            delivery.end_credit()

    hear(first)
    listening = asyncio.ensure_future(listen())
    try:
        with activity.delivering(trainer, delivery):
            await delivery.send(write)
        if listening.done():
            listening.result()  # A malformed request must not look like the end of the dataset.
    finally:
        delivery.close()
        listening.cancel()
        await asyncio.gather(listening, return_exceptions=True)


def _layout(request: pb.ReadLiveRequest, reader: LiveReader, limits: Limits) -> Layout:
    rows, world_size = 1 if reader.batched else request.batch_size, request.world_size or 1
    limits.check_batch(rows, sum(field.padded_bytes for field in reader.schema.values() if not field.is_text))
    return Layout.from_wire(2**63, rows, request.rank, world_size, request.remainder)


@dataclass(frozen=True)
class _EncodedBatch:
    payload: Payload
    chunks: list[bytes]
    began: float


class _LiveDelivery:
    """Runs the dataset in a thread of its own, since it may block for any time, and sends from the event loop."""

    def __init__(
        self, pipeline: CompiledPipeline, reader: LiveReader, layout: Layout, metrics: PipelineMetrics
    ) -> None:
        self._pipeline, self._reader, self._layout, self._metrics = pipeline, reader, layout, metrics
        self._pass = LivePass(reader, layout)
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._made: deque[_EncodedBatch | BaseException | None] = deque()  # None marks the end.
        self._room = threading.Semaphore(_BATCHES_HELD)
        self._credit, self._more_credit, self._closed = 0, True, False
        self.stall_detector = StallDetector()

    def count(self, *, made: bool) -> int:
        ready = sum(isinstance(item, _EncodedBatch) for item in self._made.copy())
        return ready if made else max(self._credit - ready, 0)

    def grant(self, batches: int) -> None:
        self._credit += batches
        self._changed.set()

    def end_credit(self) -> None:
        self._more_credit = False
        self._changed.set()

    async def send(self, write: Callable[[bytes], Awaitable[None]]) -> None:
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
                await write(pb.Chunk(progress=progress).SerializeToString())

    def close(self) -> None:
        """Stop the pass. Its thread ends as soon as the dataset returns."""
        self._closed = True
        self._made.clear()
        self._room.release()

    async def _send_batch(self, made: _EncodedBatch, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._credit -= 1
        self.stall_detector.note(None)
        began = time.perf_counter()
        for number, chunk in enumerate(made.chunks, 1):
            if number == len(made.chunks):  # Count the batch before its trainer can hold it.
                self._metrics.count_sent(made.payload, time.perf_counter() - made.began)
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
            self._hand_over(
                _EncodedBatch(payload, [chunk for chunk, _ in encode([payload], self._pipeline.outputs)], began)
            )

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
