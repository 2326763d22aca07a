"""Makes one rank's batch of one step, or its batches of a few small steps.

A job turns the step's positions into sample ids, and cuts them into slices. The scheduler reads and processes each
slice, unless another stream has already made the same rows. The job then deals with bad samples, and runs the
pipeline's batch steps.
"""

import asyncio
import time
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from feedline import BadDataError, BadSample
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.schema import leaves
from feedline._protocol.wire import Payload
from feedline.v1 import feedline_pb2 as pb
from feedline_server.core.errors import BadSampleError
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Ids, Slice
from feedline_server.engine.assembly import Assembly
from feedline_server.engine.metrics import PipelineMetrics
from feedline_server.engine.scheduler import HUNG_SECONDS, Scheduler, Trace
from feedline_server.engine.shared_rows import BatchMemory, RowRun, SharedRows, SharingKey
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.steps.batch.base import BatchPlan

MAX_FILLER_PROBES = 256
_BadRows: TypeAlias = dict[int, BadSampleError]


@dataclass(frozen=True)
class LoadedItems:
    """The items that a trainer has sent with `client.load`. They are all the samples of their pipeline."""

    first_position: int
    ids: Ids


@dataclass(frozen=True)
class StreamSpec:
    """The trainer who asks, and everything that its batches depend on besides the cursor."""

    pipeline: CompiledPipeline
    layout: Layout
    seed: int
    shuffle: bool
    trainer: str
    shared_rows: SharedRows = field(default_factory=lambda: SharedRows(capacity=0))
    items: LoadedItems | None = None
    reads_along: bool = False
    """Whether the stream began while the pipeline's cache was filling, so that its fields were not yet final."""

    @property
    def sharing_key(self) -> SharingKey | None:
        """None if the stream's rows cannot be shared with other streams, or are too cheap to be worth it."""
        info, plan = self.pipeline.sample_info, self.pipeline.plan
        is_costly = plan.decodes or plan.runs_code
        if not self.shared_rows.capacity or self.reads_along or not info.deterministic or not is_costly:
            return None
        return SharingKey(info.name, info.output_fingerprint, self.seed, self.shuffle)


class Job:
    """Begins its work as soon as there is memory for its batches, and holds that memory until it is released.

    Of its `steps`, only the last may be short. Their rows lie one after another in one `Assembly`.
    """

    _assembly: Assembly | None = None
    _keys: RandomKeys

    def __init__(
        self, scheduler: Scheduler, stream: StreamSpec, start: Cursor, steps: int, metrics: PipelineMetrics
    ) -> None:
        self._scheduler, self._stream, self._metrics = scheduler, stream, metrics
        self._pipeline, self._layout = stream.pipeline, stream.layout
        self._start, self.steps = start, steps
        self._rows = stream.layout.rows(start.position, steps)
        self._traces: list[Trace] = []
        self._payloads: list[Payload] = []

        self._counted_bytes = self._rows * self._pipeline.row_bytes
        self._shared_memory = BatchMemory(self._counted_bytes)
        wanted = self._counted_bytes + self._rows * self._pipeline.batch_step_bytes
        # A stream's requests arrive in any order, and its trainer waits for the one with the earliest cursor.
        self._claims = [scheduler.batch_memory.claim(stream.trainer, wanted, due=start)]

        self.asked_at = self.made_at = time.perf_counter()
        self.made = asyncio.ensure_future(self._make())
        self.fault: str | None = None
        """Why `made` lacks the job's later batches: a batch step has failed, or a bad sample was not allowed."""

    def progress(self) -> pb.Progress:
        done = self._claims[0].moved_up() + sum(trace.read.accesses + (trace.stage == "done") for trace in self._traces)
        for stage in ("read", "decode"):
            if trace := next((trace for trace in self._traces if trace.stage == stage), None):
                return pb.Progress(work_done=done, stage=stage, key=trace.read.key)
        return pb.Progress(work_done=done, stage="queue")

    def release(self) -> None:
        """Stop making the batches, and give their memory back."""
        self.made.cancel()
        self.made.add_done_callback(self._give_back)

    def _give_back(self, made: asyncio.Future[list[Payload]]) -> None:
        for claim in self._claims:
            claim.release()
        # Tracebacks keep a cancelled or failed job in reference cycles, which the collector is slow to free.
        if self._assembly is not None:
            self._assembly.discard()
        if made.cancelled() or made.exception():  # asyncio logs an exception that nobody has retrieved.
            for payload in self._payloads:
                payload.arrays = []

    async def _make(self) -> list[Payload]:
        await self._claims[0].granted.wait()
        ids = self._deal()
        assembly = self._assembly = Assembly(self._pipeline, self._rows)
        bad_rows = await self._make_rows(assembly, np.arange(len(ids)), ids, self._stream.sharing_key)
        errors = self._errors_by_step(bad_rows, ids)
        if bad_rows and (self._stream.items or self._pipeline.definition.on_error == "fail"):
            step, first = next((step, bad[0]) for step, bad in enumerate(errors) if bad)
            self._metrics.count_bad([first])
            self.fault = f"{self._pipeline.name}: the sample {first.key!r} is bad: {first.cause}"
            errors = errors[:step]
        elif bad_rows or len(ids) < self._rows:
            assembly.valid[len(ids) :] = False
            assembly.valid[list(bad_rows)] = False
            await self._add_fillers(assembly)
        await self._cut_into_batches(assembly, errors)
        self._note_timing()
        return self._payloads

    def _deal(self) -> Ids:
        """Set the keys of all rows, and return the samples that the order has for them."""
        stream, layout, first = self._stream, self._layout, self._start.position
        shares = map(layout.share, range(first, first + self.steps * layout.step_size, layout.step_size))
        dealt = np.concatenate([np.arange(share.start, share.stop) for share in shares])
        # Rows beyond the last step's share are fillers. Their draws are keyed by positions past the end of the order.
        positions = np.arange(self._rows) % layout.batch_size + layout.num_samples + layout.rank * layout.batch_size
        positions[: len(dealt)] = dealt
        offset = stream.items.first_position if stream.items else 0
        self._keys = RandomKeys(stream.seed, self._start.epoch, positions + offset)
        return self._pipeline.shuffled(self._keys[: len(dealt)], layout.num_samples) if stream.shuffle else dealt

    async def _make_rows(self, assembly: Assembly, rows: Ids, ids: Ids, sharing_key: SharingKey | None) -> _BadRows:
        """Put the samples `ids` into `rows`, in slices that run side by side. Return the rows that are bad."""
        size = self._pipeline.slice_rows
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        if sharing_key is None:
            return await _together(self._make_slice(assembly, rows[part], ids[part]) for part in parts)
        return await _together(self._share_slice(assembly, rows[part], ids[part], sharing_key) for part in parts)

    async def _make_slice(self, assembly: Assembly, rows: Ids, ids: Ids, run: RowRun | None = None) -> _BadRows:
        """Read and process some samples. With a `run`, offer the result to other streams."""
        pipeline, trace = self._pipeline, self._new_trace() if run is None else run.maker
        assert trace is not None
        samples = Slice(ids, self._keys[rows], destination=assembly.destination(rows), locate=pipeline.reader.keys)
        self._traces.append(trace)
        try:
            await self._scheduler.run(pipeline, samples, trace)
            for check in () if self._stream.items else pipeline.checks:
                check(samples)
            bad_rows = self._store(assembly, rows, samples)
            if run is not None:
                outputs = samples.part(range(len(rows)), (spec.name for spec in pipeline.outputs))
                bytes_outside_batch = max(outputs.nbytes - len(rows) * pipeline.row_bytes, 0)
                self._stream.shared_rows.settle(run, outputs, bytes_outside_batch, self._shared_memory)
        finally:
            samples.fields, samples.destination, samples.seek_indexes = {}, {}, {}
        self._metrics.count_lookups(trace.read)
        self._metrics.count_processed(len(samples), trace.read_seconds, trace.queue_seconds, trace.decode_seconds)
        return bad_rows

    async def _share_slice(self, assembly: Assembly, rows: Ids, ids: Ids, sharing_key: SharingKey) -> _BadRows:
        """Copy those of some consecutive rows that other streams have made or begun, and make the rest."""
        shared = self._stream.shared_rows
        first = self._start.epoch * self._layout.num_samples + int(self._keys.positions[rows[0]])
        tasks, own_runs = [], []
        for places, run in shared.cover(sharing_key, range(first, first + len(rows)), self._stream.trainer):
            part = slice(places.start - first, places.stop - first)
            if run.maker is None:
                run.maker = self._new_trace()
                own_runs.append(run)
                tasks.append(self._make_slice(assembly, rows[part], ids[part], run))
            else:
                tasks.append(self._copy_shared(assembly, rows[part], ids[part], run, places))
        try:
            return await _together(tasks)
        finally:
            for run in own_runs:
                shared.settle(run, None)

    async def _copy_shared(self, assembly: Assembly, rows: Ids, ids: Ids, run: RowRun, places: range) -> _BadRows:
        """Wait for rows that another job is making. If that job hangs or ends without them, make them here."""
        trace = run.maker
        assert trace is not None
        self._traces.append(trace)
        if await trace.hangs_before(run.made, HUNG_SECONDS):  # This job may not need the file that hangs.
            self._traces.remove(trace)
            return await self._make_slice(assembly, rows, ids)
        if (made := run.made.result()) is None:
            self._traces.remove(trace)
            return await self._share_slice(assembly, rows, ids, run.key)
        wanted = range(places.start - run.places.start, places.stop - run.places.start)
        return self._store(assembly, rows, made.part(wanted, made.fields))

    def _store(self, assembly: Assembly, rows: Ids, samples: Slice) -> _BadRows:
        assembly.store(rows, samples)
        # If the samples decide a field's shape, only they show how much memory the batch takes.
        if (size := assembly.nbytes) > self._counted_bytes:
            if self._scheduler.limits is not None:
                self._scheduler.limits.check_batch(self._rows // self.steps, size // self._rows)
            self._count_memory(size - self._counted_bytes)
            self._counted_bytes = size
        return {int(rows[row]): error for row, error in samples.bad.items()}

    def _new_trace(self) -> Trace:
        return self._scheduler.trace(self._stream.trainer, due=self._start)

    def _count_memory(self, size: int) -> None:
        self._claims.append(self._scheduler.batch_memory.seize(self._stream.trainer, size))

    def _errors_by_step(self, bad_rows: _BadRows, ids: Ids) -> list[list[BadSample]]:
        errors: list[list[BadSample]] = [[] for _ in range(self.steps)]
        for (row, error), key in zip(bad_rows.items(), self._pipeline.reader.keys(ids[list(bad_rows)]), strict=True):
            step, row_in_batch = divmod(row, self._layout.batch_size)
            errors[step].append(BadSample(row_in_batch, int(ids[row]), key, error.reason, error.cause))
        return errors

    async def _add_fillers(self, assembly: Assembly) -> None:
        """Put readable samples into the rows that are not valid and will yet be sent."""
        pipeline, layout = self._pipeline, self._layout
        if layout.is_exact:  # Only a batch without any valid row gets a filler, in its first row.
            first_rows = np.arange(0, self._rows, layout.batch_size)
            rows = first_rows[~np.logical_or.reduceat(assembly.valid, first_rows)]
        else:
            rows = np.flatnonzero(~assembly.valid)
        weighted = pipeline.weighted if self._stream.shuffle else None  # A sample of weight 0 is no filler either.
        candidates = layout.num_samples if weighted is None else weighted.candidates
        probes = min(candidates, MAX_FILLER_PROBES)
        for probe in range(probes):
            if not len(rows):
                return
            ids = self._keys[rows].filler(candidates, probe)
            bad_rows = await self._make_rows(assembly, rows, ids if weighted is None else weighted.candidate(ids), None)
            rows = np.array(list(bad_rows), np.int64)
        if len(rows):
            (key,) = pipeline.reader.keys(assembly.ids[rows[:1]])
            raise BadDataError(
                f"{pipeline.name}: no readable sample was found among {probes} tried. One of them is {key!r}: "
                f"{bad_rows[int(rows[0])].cause}. `feedline check` lists them all"
            )

    async def _cut_into_batches(self, assembly: Assembly, errors_by_step: list[list[BadSample]]) -> None:
        stream, size, info = self._stream, self._layout.batch_size, self._pipeline.info
        for step, errors in enumerate(errors_by_step):
            rows = slice(step * size, (step + 1) * size)
            if errors and self._layout.is_exact:
                payload = assembly.batch_without_bad_rows(rows)
                self._count_memory(sum(array.nbytes for array in payload.arrays))
            else:
                payload = assembly.batch(rows)
            self._payloads.append(payload)
            if (plan := self._pipeline.batch_plan) is not None:
                try:
                    # Batch steps draw by the step's first position, even if that sample has been left out.
                    await self._run_batch_steps(plan, payload, self._keys[rows][: len(payload.ids)])
                except BadDataError as error:
                    self.fault = f"{info.name}: {error}"
                    self._payloads.pop()
                    return
            payload.errors = errors
            if stream.items:
                payload.ids = stream.items.ids
            if stream.items or stream.reads_along:
                payload.structure = info.features, info.labels

    async def _run_batch_steps(self, plan: BatchPlan, payload: Payload, keys: RandomKeys) -> None:
        """Each batch waits for its own turn, so that many small ones neither hold a thread nor hide their progress."""
        pipeline, trace = self._pipeline, self._new_trace()
        fields = {spec.name: array for spec, array in zip(pipeline.outputs, payload.arrays, strict=True)}
        batch = Slice(payload.ids, keys, fields, payload.lengths, locate=pipeline.reader.keys)
        batch.fillers = np.flatnonzero(~payload.valid).tolist()
        self._traces.append(trace)
        try:
            await self._scheduler.process(pipeline.name, plan.process, batch, trace)
            payload.arrays = [batch.fields[spec.name] for spec in leaves(pipeline.info.features, pipeline.info.labels)]
            payload.lengths = batch.lengths
        finally:
            fields.clear()
            batch.fields = {}
        self._metrics.count_processed(0, 0.0, trace.queue_seconds, trace.decode_seconds)

    def _note_timing(self) -> None:
        """Divide the job's time between storage and decoding, in the proportion that its slices had."""
        self.made_at = time.perf_counter()
        spent = sum(trace.read_seconds + trace.queue_seconds + trace.decode_seconds for trace in self._traces)
        storage_share = sum(trace.read.blocked_seconds for trace in self._traces) / spent
        for payload in self._payloads:
            payload.storage_seconds = (self.made_at - self.asked_at) * storage_share
            payload.decode_seconds = (self.made_at - self.asked_at) * (1 - storage_share)


async def _together(coroutines: Iterable[Coroutine[Any, Any, _BadRows]]) -> _BadRows:
    """Run the coroutines side by side, and return all their bad rows in order."""
    if len(listed := list(coroutines)) == 1:
        return dict(sorted((await listed[0]).items()))
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in listed]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return dict(sorted(bad_row for task in tasks for bad_row in task.result().items()))
