"""Makes the batches of one step, or of a few small ones: order, slices, fillers, batch steps."""

import asyncio
import time
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from feedline import BadDataError, BadSample
from feedline._protocol.layout import Cursor, Layout
from feedline._protocol.schema import leaves
from feedline._protocol.wire import Payload
from feedline.v1 import feedline_pb2 as pb
from feedline_server.core.errors import BadSampleError
from feedline_server.core.keyed import Keys
from feedline_server.core.samples import Ids, Slice
from feedline_server.engine.assembly import Assembly
from feedline_server.engine.gate import Claim
from feedline_server.engine.scheduler import HUNG_SECONDS, Scheduler, Trace
from feedline_server.engine.shared_rows import Batch, Order, Run
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.steps.batch.stages import BatchRoute
from feedline_server.storage.watch import Tally

MAX_FILLER_PROBES = 256
_Failures: TypeAlias = dict[int, BadSampleError]  # By row.


@dataclass(frozen=True)
class StreamSpec:
    """Who is asking, and all that their batches depend on besides the cursor."""

    pipeline: CompiledPipeline
    layout: Layout
    seed: int
    shuffle: bool
    trainer: str
    composed: "Composed | None" = None
    reads_along: bool = False
    """Whether the trainer has seen only an early description of the pipeline."""

    @property
    def order(self) -> Order | None:
        """Set if its rows are worth sharing with other streams, and may be."""
        info, route = self.pipeline.sample_info, self.pipeline.route
        if self.composed or self.reads_along or not info.deterministic or not (route.renders or route.runs_code):
            return None
        return Order(info.name, info.output_fingerprint, self.seed, self.shuffle)


@dataclass(frozen=True)
class Composed:
    """Marks the one batch of a pipeline that holds just a trainer's items."""

    first_position: int
    ids: Ids


class JobMetrics(Protocol):
    """Where a job reports its work."""

    def count_processed(self, samples: int, read: float, queue: float, decode: float) -> None: ...
    def count_lookups(self, tally: Tally) -> None: ...
    def count_bad(self, errors: Iterable[BadSample]) -> None: ...


class Job:
    """Starts at once, as far as memory allows, and holds its batches' memory until it is released."""

    def __init__(
        self, scheduler: Scheduler, stream: StreamSpec, start: Cursor, steps: int, metrics: JobMetrics
    ) -> None:
        self._scheduler = scheduler
        self._stream = stream
        self._epoch = start.epoch
        self._metrics = metrics
        self._traces: list[Trace] = []
        self._block: Assembly | None = None
        self._payloads: list[Payload] = []
        layout = stream.layout
        self._starts = range(start.position, start.position + steps * layout.step_size, layout.step_size)
        self._rows = layout.rows(start.position, steps)

        self._as_shared = Batch(self._rows * stream.pipeline.row_bytes)

        self.steps = steps
        self.asked_at = self.made_at = time.perf_counter()
        row_bytes = stream.pipeline.row_bytes + stream.pipeline.batch_step_bytes
        self._due = start  # A stream's requests arrive in any order, and the trainer waits for the earliest.
        self._memory = scheduler.batch_memory.claim(stream.trainer, self._rows * row_bytes, start)
        self._counted = self._rows * stream.pipeline.row_bytes
        self._more_memory: list[Claim] = []
        self.made = asyncio.ensure_future(self._make())
        self.fault: str | None = None
        """The message about a batch step that failed or, under `on_error: fail`, about a bad sample. `made` then has
        only the batches before it."""

    def progress(self) -> pb.Progress:
        done = self._memory.moved_up() + sum(trace.read.accesses + (trace.stage == "done") for trace in self._traces)
        for stage in ("read", "decode"):
            if trace := next((trace for trace in self._traces if trace.stage == stage), None):
                return pb.Progress(work_done=done, stage=stage, key=trace.read.key)
        return pb.Progress(work_done=done, stage="queue")

    def release(self) -> None:
        """Stop making the batches, or forget them."""
        self.made.cancel()
        self.made.add_done_callback(self._give_back)

    def _give_back(self, made: asyncio.Future[list[Payload]]) -> None:
        for claim in (self._memory, *self._more_memory):
            claim.release()
        # A cancelled or failed task sits in cycles of tracebacks, and the collector is slow to come for those.
        if self._block is not None:
            self._block.discard()
        if made.cancelled() or made.exception():  # Asked for, or asyncio would log it as never retrieved.
            for payload in self._payloads:
                payload.arrays = []

    async def _make(self) -> list[Payload]:
        await self._memory.granted.wait()
        stream, pipeline, layout = self._stream, self._stream.pipeline, self._stream.layout
        shares = np.concatenate([np.arange(share.start, share.stop) for share in map(layout.share, self._starts)])
        dealt = np.arange(len(shares))

        # Only the last step has rows past its share. They are fillers, with positions beyond the end of the order.
        positions = np.arange(self._rows) % layout.batch_size + layout.num_samples + layout.rank * layout.batch_size
        positions[dealt] = shares
        keys = Keys(stream.seed, self._epoch, positions + (stream.composed.first_position if stream.composed else 0))
        ids = pipeline.shuffled(keys[dealt], layout.num_samples) if stream.shuffle else shares

        block = self._block = Assembly(pipeline, self._rows)
        order = stream.order if self._scheduler.shared_rows.capacity else None
        failures = await self._fill(block, dealt, ids, keys, order)
        errors: list[list[BadSample]] = [[] for _ in self._starts]
        for (row, failure), key in zip(failures.items(), pipeline.reader.keys(ids[list(failures)]), strict=True):
            step, row_in_batch = divmod(row, layout.batch_size)
            errors[step].append(BadSample(row_in_batch, int(ids[row]), key, failure.reason, failure.cause))
        if failures and (stream.composed or pipeline.definition.on_error == "fail"):
            step, first = next((step, bad[0]) for step, bad in enumerate(errors) if bad)
            self._metrics.count_bad([first])
            self.fault = f"{pipeline.name}: the sample {first.key!r} is bad: {first.cause}"
            return await self._batches(block, errors[:step], keys)

        block.valid[len(dealt) :] = False
        block.valid[list(failures)] = False
        gaps = np.flatnonzero(~block.valid)
        if layout.is_exact and len(gaps):  # Only a batch without any valid row gets a filler, in its first row.
            firsts = np.arange(0, self._rows, layout.batch_size)
            gaps = firsts[~np.logical_or.reduceat(block.valid, firsts)]
        await self._add_fillers(block, gaps, keys)
        return await self._batches(block, errors, keys)

    async def _add_fillers(self, block: Assembly, rows: Ids, keys: Keys) -> None:
        num_samples, pipeline = self._stream.layout.num_samples, self._stream.pipeline
        weighted = pipeline.weighted if self._stream.shuffle else None  # A sample of weight 0 is no filler either.
        candidates = num_samples if weighted is None else weighted.candidates
        probes = min(candidates, MAX_FILLER_PROBES)
        for probe in range(probes):
            if not len(rows):
                return
            ids = keys[rows].filler(candidates, probe)
            failures = await self._fill(block, rows, ids if weighted is None else weighted.candidate(ids), keys)
            rows = np.array(list(failures), np.int64)
        if len(rows):
            (key,) = pipeline.reader.keys(block.ids[rows[:1]])
            raise BadDataError(
                f"{pipeline.name}: no readable sample was found among {probes} tried. One of them is {key!r}: "
                f"{failures[int(rows[0])].cause}. `feedline check` lists them all"
            )

    async def _fill(self, block: Assembly, rows: Ids, ids: Ids, keys: Keys, order: Order | None = None) -> _Failures:
        """Put the samples `ids` into `rows`. Return the rows for which that failed, in order."""
        size = self._stream.pipeline.slice_rows
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        return await _together(self._fill_slice(block, rows[part], ids[part], keys, order) for part in parts)

    async def _fill_slice(self, block: Assembly, rows: Ids, ids: Ids, keys: Keys, order: Order | None) -> _Failures:
        """With an `order`, the rows have consecutive positions, and other streams may be making some of them."""
        if order is None:
            return await self._make_slice(block, rows, ids, keys, self._scheduler.trace(self._due))
        shared = self._scheduler.shared_rows
        first = self._epoch * self._stream.layout.num_samples + int(keys.positions[rows[0]])
        tasks, mine = [], []
        for places, run in shared.cover(order, range(first, first + len(rows)), self._stream.trainer):
            part = slice(places.start - first, places.stop - first)
            if run.maker is None:
                run.maker = trace = self._scheduler.trace(self._due)
                mine.append(run)
                tasks.append(self._make_slice(block, rows[part], ids[part], keys, trace, run))
            else:
                tasks.append(self._borrow(block, rows[part], ids[part], keys, run, places))
        try:
            return await _together(tasks)
        finally:
            for run in mine:
                shared.settle(run, None)

    async def _make_slice(
        self, block: Assembly, rows: Ids, ids: Ids, keys: Keys, trace: Trace, run: Run | None = None
    ) -> _Failures:
        pipeline = self._stream.pipeline
        samples = Slice(ids, keys[rows], destination=block.destination(rows), locate=pipeline.reader.keys)
        self._traces.append(trace)
        try:
            await self._scheduler.run(pipeline, samples, self._stream.trainer, trace)
            for check in () if self._stream.composed else pipeline.checks:
                check(samples)
            self._store(block, rows, samples)
            if run is not None:
                outputs = samples.part(range(len(rows)), (spec.name for spec in pipeline.outputs))
                beyond = max(outputs.nbytes - len(rows) * pipeline.row_bytes, 0)
                self._scheduler.shared_rows.settle(run, outputs, beyond, self._as_shared)
        finally:
            samples.fields, samples.destination, samples.seek_indexes = {}, {}, {}
        self._metrics.count_lookups(trace.read)
        self._metrics.count_processed(len(samples), trace.read_seconds, trace.queue_seconds, trace.decode_seconds)
        return {int(rows[row]): failure for row, failure in samples.bad.items()}

    async def _borrow(self, block: Assembly, rows: Ids, ids: Ids, keys: Keys, run: Run, places: range) -> _Failures:
        trace = run.maker
        assert isinstance(trace, Trace)
        self._traces.append(trace)
        while not run.made.done():
            accesses = trace.read.accesses
            await asyncio.wait([run.made], timeout=HUNG_SECONDS)
            if trace.stage == "read" and trace.read.accesses == accesses:  # Perhaps on a file that is not needed here.
                self._traces.remove(trace)
                return await self._fill_slice(block, rows, ids, keys, None)
        if (made := run.made.result()) is None:
            self._traces.remove(trace)
            return await self._fill_slice(block, rows, ids, keys, run.order)
        samples = made.part(range(places.start - run.places.start, places.stop - run.places.start), made.fields)
        self._store(block, rows, samples)
        return {int(rows[row]): failure for row, failure in samples.bad.items()}

    def _store(self, block: Assembly, rows: Ids, samples: Slice) -> None:
        """Where the samples decide a shape, the first of them show what the batch really takes."""
        block.store(rows, samples)
        if (size := block.nbytes) > self._counted:
            if self._scheduler.limits is not None:
                self._scheduler.limits.check_batch(self._rows // self.steps, size // self._rows)
            self._more_memory.append(self._scheduler.batch_memory.seize(self._stream.trainer, size - self._counted))
            self._counted = size

    async def _change(self, route: BatchRoute, payload: Payload, keys: Keys) -> None:
        """Each batch takes a turn of its own, so that many small ones neither hold a thread nor hide their progress."""
        pipeline, trace = self._stream.pipeline, self._scheduler.trace(self._due)
        fields = {spec.name: array for spec, array in zip(pipeline.outputs, payload.arrays, strict=True)}
        batch = Slice(payload.ids, keys, fields, payload.lengths, locate=pipeline.reader.keys)
        batch.fillers = np.flatnonzero(~payload.valid).tolist()
        self._traces.append(trace)
        try:
            await self._scheduler.process(pipeline, route.process, batch, self._stream.trainer, trace)
            payload.arrays = [batch.fields[spec.name] for spec in leaves(pipeline.info.features, pipeline.info.labels)]
            payload.lengths = batch.lengths
        finally:
            fields.clear()
            batch.fields = {}
        self._metrics.count_processed(0, 0.0, trace.queue_seconds, trace.decode_seconds)

    async def _batches(self, block: Assembly, errors: list[list[BadSample]], keys: Keys) -> list[Payload]:
        size, composed, info = self._stream.layout.batch_size, self._stream.composed, self._stream.pipeline.info
        payloads = self._payloads
        for step in range(len(errors)):
            rows: slice | Ids = slice(step * size, (step + 1) * size)
            valid = block.valid[rows]
            if errors[step] and self._stream.layout.is_exact:
                rows = step * size + (np.flatnonzero(valid) if valid.any() else np.zeros(1, np.int64))
                self._more_memory.append(
                    self._scheduler.batch_memory.seize(self._stream.trainer, len(rows) * self._counted // self._rows)
                )
            payloads.append(payload := block.batch(rows))
            payload.rows_left_out = len(valid) - len(payload.ids)
            if (route := self._stream.pipeline.batch_route) is not None:
                try:
                    # Batch steps draw by the step's first position, whether or not its sample has been left out.
                    await self._change(route, payload, keys[step * size : step * size + len(payload.ids)])
                except BadDataError as error:
                    self.fault = f"{info.name}: {error}"
                    payloads.pop()
                    break

        self.made_at = time.perf_counter()
        spent = sum(trace.read_seconds + trace.queue_seconds + trace.decode_seconds for trace in self._traces)
        storage_share = sum(trace.read.blocked_seconds for trace in self._traces) / spent
        for payload, bad in zip(payloads, errors, strict=False):
            payload.errors = bad
            payload.storage_seconds = (self.made_at - self.asked_at) * storage_share
            payload.decode_seconds = (self.made_at - self.asked_at) * (1 - storage_share)
            if composed:
                payload.ids = composed.ids
            if composed or self._stream.reads_along:
                payload.structure = info.features, info.labels
        return payloads


async def _together(fillings: Iterable[Coroutine[Any, Any, _Failures]]) -> _Failures:
    if len(listed := list(fillings)) == 1:
        return dict(sorted((await listed[0]).items()))
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(filling) for filling in listed]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return dict(sorted(failure for task in tasks for failure in task.result().items()))
