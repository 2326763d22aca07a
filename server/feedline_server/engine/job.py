"""Makes one rank's batch of one step, or its batches of a few quick steps.

A job turns the steps' positions into sample ids, and has a `RowMaker` put those samples into its rows. It then deals
with bad samples, and runs the pipeline's batch steps.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from feedline import BadDataError, BadSample
from feedline._protocol.layout import Cursor
from feedline._protocol.schema import leaves
from feedline._protocol.wire import Payload
from feedline.v1 import feedline_pb2 as pb
from feedline_server.core.allowance import NoRoomError
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Ids, Slice
from feedline_server.engine.assembly import Assembly
from feedline_server.engine.job_memory import JobMemory
from feedline_server.engine.metrics import PipelineMetrics
from feedline_server.engine.rows import BadRows, RowMaker
from feedline_server.engine.scheduler import Scheduler
from feedline_server.engine.slice_task import Trace
from feedline_server.engine.stream_spec import StreamSpec
from feedline_server.pipelines.sampling.groups import Group
from feedline_server.pipelines.tally import Tally
from feedline_server.steps.batch.base import BatchPlan

MAX_FILLER_PROBES = 256
_PROBES_IN_GROUP = 16


class Job:
    """Begins its work as soon as there is memory for its batches, and holds that memory until it is released.

    Of its `steps`, only the last may be short. Their rows lie one after another in one `Assembly`. If they turn out
    too large to be made together, the job makes only the first, and leaves the others to its `rest`. It does the same
    if a picture's file fails or hangs, which must hold up only that picture's batch.
    """

    _assembly: Assembly | None = None
    _keys: RandomKeys
    tally: Tally | None = None
    """The samples and tokens of each source in the batches that have been made."""

    def __init__(
        self,
        scheduler: Scheduler,
        stream: StreamSpec,
        start: Cursor,
        steps: int,
        metrics: PipelineMetrics,
        *,
        singly: bool = False,
    ) -> None:
        self._scheduler, self._stream, self._metrics = scheduler, stream, metrics
        self._pipeline, self._layout = stream.pipeline, stream.layout
        self._start, self.steps = start, steps
        self._traces: list[Trace] = []
        self._work_before = 0  # What slices have done that the job no longer waits for.
        self._work_reported = 0
        self._payloads: list[Payload] = []
        self._memory = JobMemory(scheduler, stream.pipeline, stream.trainer, start)
        self._ask_for_memory(singly=singly)

        self.asked_at = self.made_at = time.perf_counter()
        self.made = asyncio.ensure_future(self._make())
        self.fault: str | None = None
        """Why `made` lacks the job's later batches: a batch step has failed, or a bad sample was not allowed."""

    def progress(self) -> pb.Progress:
        done = self._memory.moved_up() + self._work_before + self._work_done()
        self._work_before += max(self._work_reported - done, 0)  # Another job's slice may have been given up.
        self._work_reported = done = max(self._work_reported, done)
        if (trace := self._scheduler.awaited(self._pipeline, self._traces)) is None:
            return pb.Progress(work_done=done, stage="queue")
        return pb.Progress(work_done=done, stage=trace.stage, key=trace.read.key, step=trace.read.step)

    def go_first(self) -> None:
        """Note that no earlier job of the call is left, so this one will be sent as soon as it is made."""
        self._memory.is_first.set()

    def rest(self) -> "Job | None":
        """Begin a job for the steps that this one has left out, if there are any. It must go first."""
        if not (left := self.steps - self._steps_made):
            return None
        start = self._layout.advance(self._start, self._steps_made)
        return Job(self._scheduler, self._stream, start, left, self._metrics, singly=True)

    def release(self) -> None:
        """Stop making the batches, and give their memory back."""
        self.made.cancel()
        self.made.add_done_callback(self._give_back)

    def _work_done(self) -> int:
        return sum(trace.read.accesses + trace.read.loading + (trace.stage == "done") for trace in self._traces)

    def _give_back(self, made: asyncio.Future[list[Payload]]) -> None:
        self._memory.release()
        # Tracebacks keep a cancelled or failed job in reference cycles, which the collector is slow to free.
        if self._assembly is not None:
            self._assembly.discard()
        if made.cancelled() or made.exception():  # asyncio logs an exception that nobody has retrieved.
            for payload in self._payloads:
                payload.arrays = []

    def _ask_for_memory(self, *, singly: bool) -> None:
        self._steps_made = 1 if singly else self.steps
        self._rows = self._layout.rows(self._start.position, self._steps_made)
        self._memory.ask(self._rows, self._steps_made, large=singly)

    @property
    def _splits_on_fault(self) -> bool:
        return self._steps_made > 1 and self._pipeline.is_costly

    async def _make(self) -> list[Payload]:
        at_least = 0
        while True:
            await self._memory.wait(at_least)
            try:
                await self._make_batches()
                return self._payloads
            except NoRoomError as error:
                at_least = 2 * error.needed // self._steps_made
            except Exception:
                if not self._splits_on_fault:
                    raise
            assert self._assembly is not None
            self._assembly.discard()
            self._payloads, self.fault = [], None
            self._work_before += self._work_done()
            self._traces = []
            self._ask_for_memory(singly=True)

    async def _make_batches(self) -> None:
        ids, group = self._deal(), self._stream.group_at(self._start)
        assembly = self._assembly = Assembly(
            self._pipeline, self._rows, self._memory.reserve, self._stream.allocate, group.bucket if group else None
        )
        maker = RowMaker(
            self._scheduler, self._stream, assembly, self._keys, self._metrics, self._traces, self._new_trace
        )
        bad_rows = await maker.make(np.arange(len(ids)), ids, self._stream.sharing_key)
        errors = self._errors_by_step(bad_rows, ids)
        if bad_rows and (self._stream.items or self._pipeline.definition.on_error == "fail"):
            step, first = next((step, bad[0]) for step, bad in enumerate(errors) if bad)
            self._metrics.count_bad([first])
            self.fault = f"{self._pipeline.name}: the sample {first.key!r} is bad: {first.cause}"
            errors = errors[:step]
        elif bad_rows or len(ids) < self._rows:
            assembly.valid[len(ids) :] = False
            assembly.valid[list(bad_rows)] = False
            await self._add_fillers(assembly, maker, group)
        await self._cut_into_batches(assembly, errors)
        batches = sum(payload.batches for payload in self._payloads)
        self.tally = assembly.tally(self._pipeline.counter, batches * self._layout.batch_size)
        self._pipeline.sizes.row.note(assembly.nbytes // self._rows)
        self._note_timing()

    def _deal(self) -> Ids:
        """Set the keys of all rows, and return the samples that the order has for them."""
        stream, layout, first = self._stream, self._layout, self._start.position
        starts = first + np.arange(self._steps_made) * layout.step_size
        whole = starts[:-1, None] + layout.rank * layout.batch_size + np.arange(layout.batch_size)
        last = layout.share(int(starts[-1]))
        dealt = np.append(whole, np.arange(last.start, last.stop))
        # Rows beyond the last step's share are fillers. Their draws are keyed by positions past the end of the order.
        positions = np.arange(self._rows) % layout.batch_size + layout.num_samples + layout.rank * layout.batch_size
        positions[: len(dealt)] = dealt
        offset = stream.items.first_position if stream.items else 0
        self._keys = RandomKeys(stream.seed, self._start.epoch, positions + offset)
        return stream.ids_at(self._start, dealt)

    def _new_trace(self) -> Trace:
        return self._scheduler.trace(self._stream.trainer, due=self._start, gives_up=self._splits_on_fault)

    def _errors_by_step(self, bad_rows: BadRows, ids: Ids) -> list[list[BadSample]]:
        errors: list[list[BadSample]] = [[] for _ in range(self._steps_made)]
        if not bad_rows:
            return errors
        for (row, error), key in zip(bad_rows.items(), self._pipeline.reader.keys(ids[list(bad_rows)]), strict=True):
            step, row_in_batch = divmod(row, self._layout.batch_size)
            errors[step].append(BadSample(row_in_batch, int(ids[row]), key, error.reason, error.cause))
        return errors

    async def _add_fillers(self, assembly: Assembly, maker: RowMaker, group: Group | None) -> None:
        """Put readable samples into the rows that are not valid and will yet be sent."""
        pipeline, layout = self._pipeline, self._layout
        if layout.is_exact:  # Only a batch without any valid row gets a filler, in its first row.
            first_rows = np.arange(0, self._rows, layout.batch_size)
            rows = first_rows[~np.logical_or.reduceat(assembly.valid, first_rows)]
        else:
            rows = np.flatnonzero(~assembly.valid)
        tried, attempts = 0, self._filler_attempts(group)
        while len(rows) and (choose := next(attempts, None)):
            bad_rows = await maker.make(rows, choose(self._keys[rows]))
            rows, tried = np.array(list(bad_rows), np.int64), tried + 1
        if len(rows):
            (key,) = pipeline.reader.keys(assembly.ids[rows[:1]])
            raise BadDataError(
                f"{pipeline.name}: no readable sample was found among {tried} tried. One of them is {key!r}: "
                f"{bad_rows[int(rows[0])].cause}. `feedline check` lists them all"
            )
        assembly.take_loss_from_fillers()

    def _filler_attempts(self, group: Group | None) -> Iterator[Callable[[RandomKeys], Ids]]:
        """Yield a function for each attempt, which chooses the samples to try in the rows that have some keys."""
        pipeline = self._pipeline
        if group is not None:  # A like sample adds no padding to the batch.
            for probe in range(min(len(group.ids), _PROBES_IN_GROUP)):
                yield partial(group.fillers, probe=probe)
        weighted = pipeline.weighted if self._stream.shuffle else None  # A sample of weight 0 is no filler either.
        samples = len(pipeline.reader) if pipeline.is_limited else self._layout.num_samples
        choose = RandomKeys.filler if weighted is None else weighted.fillers
        for probe in range(min(samples if weighted is None else weighted.candidates, MAX_FILLER_PROBES)):
            yield partial(choose, num_samples=samples, probe=probe)

    async def _cut_into_batches(self, assembly: Assembly, errors_by_step: list[list[BadSample]]) -> None:
        """A trainer that takes shared memory gets plain batches as one run."""
        stream, size, info = self._stream, self._layout.batch_size, self._pipeline.info
        is_plain = self._pipeline.batch_plan is None and assembly.is_uniform and assembly.valid.all()
        each = self._steps_made if stream.allocate is not None and is_plain and self.fault is None else 1
        for step in range(0, len(errors_by_step), each):
            rows, errors = slice(step * size, (step + each) * size), errors_by_step[step]
            is_shortened = errors and self._layout.is_exact
            payload = assembly.batch_without_bad_rows(rows) if is_shortened else assembly.batch(rows)
            self._payloads.append(payload)
            if (plan := self._pipeline.batch_plan) is not None:
                try:
                    # Batch steps draw by the step's first position, even if that sample has been left out.
                    await self._run_batch_steps(plan, payload, self._keys[rows][: len(payload.ids)])
                except BadDataError as error:
                    self.fault = f"{info.name}: {error}"
                    self._payloads.pop()
                    return
            payload.errors, payload.batches = errors, each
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
            await self._scheduler.process(pipeline, partial(plan.process, batch), trace)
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
