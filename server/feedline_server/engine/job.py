"""Makes one batch: order, slices, fillers."""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from feedline import BadDataError, BadSample
from feedline._layout import Cursor, Layout
from feedline._wire import Payload
from feedline.v1 import feedline_pb2 as pb
from feedline_server.engine.assembly import Assembly
from feedline_server.engine.compiled import CompiledPipeline
from feedline_server.engine.scheduler import Scheduler, Trace
from feedline_server.errors import BadSampleError
from feedline_server.keyed import Keys
from feedline_server.metrics import PipelineMetrics
from feedline_server.samples import Ids, Slice

MAX_FILLER_PROBES = 256


@dataclass(frozen=True)
class StreamSpec:
    """Who is asking, and all that their batches depend on besides the cursor."""

    pipeline: CompiledPipeline
    layout: Layout
    seed: int
    shuffle: bool
    trainer: Hashable


class Job:
    """Starts at once, as far as memory allows, and holds its batch's memory until it is released."""

    def __init__(self, scheduler: Scheduler, stream: StreamSpec, cursor: Cursor, metrics: PipelineMetrics) -> None:
        self._scheduler = scheduler
        self._stream = stream
        self._cursor = cursor
        self._metrics = metrics
        self._traces: list[Trace] = []
        self.asked_at = self.made_at = time.perf_counter()
        size = stream.layout.rows(cursor.position) * stream.pipeline.row_bytes
        self._memory = scheduler.batch_memory.claim(stream.trainer, size)
        self.made = asyncio.ensure_future(self._make())

    def progress(self) -> pb.Progress:
        done = sum(trace.read.accesses + (trace.stage == "done") for trace in self._traces)
        for stage in ("read", "decode"):
            if trace := next((trace for trace in self._traces if trace.stage == stage), None):
                return pb.Progress(work_done=done, stage=stage, key=trace.read.key)
        return pb.Progress(work_done=done, stage="queue")

    def release(self) -> None:
        """Stop making the batch, or forget it."""
        self.made.cancel()
        self.made.add_done_callback(self._give_back)

    def _give_back(self, made: asyncio.Future[Payload]) -> None:
        self._memory.release()
        if not made.cancelled():
            made.exception()  # Or asyncio would log it as never retrieved.

    async def _make(self) -> Payload:
        await self._memory.granted.wait()
        stream, (epoch, position) = self._stream, self._cursor
        layout, pipeline = stream.layout, stream.pipeline
        share, rows = layout.share(position), layout.rows(position)

        # Rows past the share are fillers, with positions of their own beyond the end of the order.
        positions = np.arange(rows) + layout.num_samples + layout.rank * layout.batch_size
        positions[: len(share)] = np.arange(share.start, share.stop)
        keys = Keys(stream.seed, epoch, positions)
        dealt = np.arange(len(share))
        ids = keys[dealt].shuffled(layout.num_samples) if stream.shuffle else positions[dealt]

        batch = Assembly(pipeline.outputs, rows)
        failures = await self._fill(batch, dealt, ids, keys)
        errors = [
            BadSample(row, int(ids[row]), key, failure.reason, failure.cause)
            for (row, failure), key in zip(failures.items(), pipeline.reader.keys(ids[list(failures)]), strict=True)
        ]
        if errors and pipeline.definition.on_error == "fail":
            self._metrics.count_bad(errors[:1])
            raise BadDataError(f"{pipeline.name}: the sample {errors[0].key!r} is bad: {errors[0].cause}")

        valid = np.arange(rows) < len(share)
        valid[list(failures)] = False
        await self._add_fillers(batch, np.flatnonzero(~valid), keys)
        return self._finish(Payload(batch.ids, valid, batch.arrays(), errors=errors))

    async def _add_fillers(self, batch: Assembly, rows: Ids, keys: Keys) -> None:
        num_samples, pipeline = self._stream.layout.num_samples, self._stream.pipeline
        probes = min(num_samples, MAX_FILLER_PROBES)
        for probe in range(probes):
            if not len(rows):
                return
            failures = await self._fill(batch, rows, keys[rows].filler(num_samples, probe), keys)
            rows = np.array(list(failures), np.int64)
        if len(rows):
            (key,) = pipeline.reader.keys(batch.ids[rows[:1]])
            raise BadDataError(
                f"{pipeline.name}: no readable sample was found among {probes} tried. One of them is {key!r}: "
                f"{failures[int(rows[0])].cause}. `feedline check` lists them all"
            )

    async def _fill(self, batch: Assembly, rows: Ids, ids: Ids, keys: Keys) -> dict[int, BadSampleError]:
        """Put the samples `ids` into `rows`. Return the rows for which that failed, in order."""
        size = self._stream.pipeline.slice_rows
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._fill_slice(batch, rows[part], ids[part], keys)) for part in parts]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return dict(sorted(failure for task in tasks for failure in task.result().items()))

    async def _fill_slice(self, batch: Assembly, rows: Ids, ids: Ids, keys: Keys) -> dict[int, BadSampleError]:
        samples = Slice(ids, keys[rows], destination=batch.destination(rows))
        self._traces.append(trace := self._scheduler.trace())
        await self._scheduler.run(self._stream.pipeline, samples, self._stream.trainer, trace)
        self._metrics.count_processed(len(samples), trace.read_seconds, trace.queue_seconds, trace.decode_seconds)
        batch.store(rows, samples)
        return {int(rows[row]): failure for row, failure in samples.bad.items()}

    def _finish(self, payload: Payload) -> Payload:
        self.made_at = time.perf_counter()
        reading = sum(trace.read_seconds for trace in self._traces)
        decoding = sum(trace.queue_seconds + trace.decode_seconds for trace in self._traces)
        payload.storage_seconds = (self.made_at - self.asked_at) * reading / (reading + decoding)
        payload.decode_seconds = (self.made_at - self.asked_at) - payload.storage_seconds
        return payload
