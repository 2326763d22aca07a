"""Fills the rows of a job's batches, in slices that run side by side or are copied from other streams."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline_server.core.allowance import NoRoomError
from feedline_server.core.errors import BadSampleError
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Ids, Slice
from feedline_server.engine.assembly import Assembly
from feedline_server.engine.metrics import PipelineMetrics
from feedline_server.engine.scheduler import HUNG_SECONDS, Scheduler
from feedline_server.engine.shared_rows import BatchMemory, RowRun, SharingKey, copy_into
from feedline_server.engine.slice_task import Trace
from feedline_server.engine.stream_spec import StreamSpec

_COPIED_ON_THE_LOOP = 1 << 20  # Copying so many bytes takes about as long as handing them to a thread.
BadRows: TypeAlias = dict[int, BadSampleError]


class _Part(NamedTuple):
    """Some rows of a slice, and the places that they have in a run of shared rows."""

    rows: slice
    places: range
    run: RowRun


class RowMaker:
    """Makes the rows of one `assembly`, which have these `keys`. It lists the traces of its slices in `traces`."""

    def __init__(
        self,
        scheduler: Scheduler,
        stream: StreamSpec,
        assembly: Assembly,
        keys: RandomKeys,
        metrics: PipelineMetrics,
        traces: list[Trace],
        new_trace: Callable[[], Trace],
    ) -> None:
        self._scheduler, self._stream, self._pipeline, self._metrics = scheduler, stream, stream.pipeline, metrics
        self._assembly, self._keys, self._traces, self._new_trace = assembly, keys, traces, new_trace
        self._shared_memory = BatchMemory(len(assembly.ids) * stream.pipeline.row_bytes)

    async def make(self, rows: Ids, ids: Ids, sharing_key: SharingKey | None = None) -> BadRows:
        """Put the samples `ids` into `rows`. Return the rows that are bad."""
        scheduler, batch_size = self._scheduler, self._stream.layout.batch_size
        parts = scheduler.portions.cut(self._pipeline, len(rows), batch_size, scheduler.slices_wanted)
        if sharing_key is None:
            return await _together(self._make_slice(rows[part], ids[part]) for part in parts)
        return await _together(self._share_slice(rows[part], ids[part], sharing_key) for part in parts)

    async def _make_slice(self, rows: Ids, ids: Ids, runs: Sequence[RowRun] = ()) -> BadRows:
        """Read and process some samples. Offer them to other streams as `runs`, which follow one another."""
        pipeline, trace = self._pipeline, runs[0].maker if runs else self._new_trace()
        assert trace is not None
        destination = self._assembly.destination(rows)
        blank = Slice(ids, self._keys[rows], destination=destination, locate=pipeline.reader.keys)
        blank.bucket = self._assembly.bucket
        self._traces.append(trace)
        try:
            samples = await self._scheduler.run(pipeline, blank, trace)
        except NoRoomError:
            samples = None
        finally:
            destination.clear()
        if samples is None:
            for run in runs:
                self._stream.shared_rows.settle(run, None)
            parts = self._scheduler.portions.cut_again(pipeline, len(rows))
            return await _together(self._make_slice(rows[part], ids[part]) for part in parts)
        try:
            for check in () if self._stream.items else pipeline.checks:
                check(samples)
            bad_rows = self._store(rows, samples)
            self._offer(samples, runs)
        finally:
            samples.fields, samples.destination, samples.seek_indexes, samples.deferred = {}, {}, {}, {}
        self._scheduler.portions.note(pipeline, len(rows), trace.read_seconds + trace.decode_seconds)
        self._metrics.count_lookups(trace.read)
        self._metrics.count_processed(len(rows), trace.read_seconds, trace.queue_seconds, trace.decode_seconds)
        return bad_rows

    def _offer(self, samples: Slice, runs: Sequence[RowRun]) -> None:
        pipeline, rows = self._pipeline, range(0)
        for run in runs:
            rows = range(rows.stop, rows.stop + len(run.places))
            outputs = samples.part(rows, (spec.name for spec in pipeline.outputs))
            bytes_outside_batch = max(outputs.nbytes - len(rows) * pipeline.row_bytes, 0)
            self._stream.shared_rows.settle(run, outputs, bytes_outside_batch, self._shared_memory)

    async def _share_slice(self, rows: Ids, ids: Ids, sharing_key: SharingKey) -> BadRows:
        """Copy those of some adjacent rows that other streams have made or begun, and make the rest."""
        tasks, own_runs = [], []
        for is_own, group in groupby([*self._cover(rows, sharing_key)], lambda part: part.run.maker is None):
            parts = list(group)
            if not is_own:
                tasks += [self._copy_shared(rows[each], ids[each], run, places) for each, places, run in parts]
                continue
            runs, trace = [part.run for part in parts], self._new_trace()
            trace.lead = self._stream.shared_rows.lead(self._stream.trainer, runs[0])
            for run in runs:
                run.maker = trace
            own_runs += runs
            own = slice(parts[0].rows.start, parts[-1].rows.stop)
            tasks.append(self._make_slice(rows[own], ids[own], runs))
        try:
            return await _together(tasks)
        finally:
            for run in own_runs:
                self._stream.shared_rows.settle(run, None)

    def _cover(self, rows: Ids, sharing_key: SharingKey) -> Iterator[_Part]:
        """Find or create the runs for these rows. Between two steps lie the positions of the other ranks."""
        stream, positions = self._stream, self._keys.positions[rows]
        gaps = (np.flatnonzero(np.diff(positions) != 1) + 1).tolist() if stream.layout.world_size > 1 else []
        for start, stop in pairwise([0, *gaps, len(rows)]):
            offset = self._keys.epoch * stream.layout.num_samples + int(positions[start]) - start
            wanted = range(offset + start, offset + stop)
            for places, run in stream.shared_rows.cover(sharing_key, wanted, stream.trainer):
                yield _Part(slice(places.start - offset, places.stop - offset), places, run)

    async def _copy_shared(self, rows: Ids, ids: Ids, run: RowRun, places: range) -> BadRows:
        """Wait for rows that another job is making. If that job hangs or ends without them, make them here."""
        trace = run.maker
        assert trace is not None
        self._traces.append(trace)
        if await trace.hangs_before(run.made, HUNG_SECONDS):  # This job may not need the file that hangs.
            self._traces.remove(trace)
            return await self._make_slice(rows, ids)
        if (made := run.made.result()) is None:
            self._traces.remove(trace)
            return await self._share_slice(rows, ids, run.key)
        wanted = range(places.start - run.places.start, places.stop - run.places.start)
        samples, destination = made.part(wanted, made.fields), self._assembly.destination(rows)
        if sum(column.nbytes for column in destination.values()) > _COPIED_ON_THE_LOOP:
            copy = partial(copy_into, destination, samples)
            await self._scheduler.process(self._pipeline, copy, self._new_trace(), is_copy=True)
        return self._store(rows, samples)

    def _store(self, rows: Ids, samples: Slice) -> BadRows:
        self._assembly.store(rows, samples)
        return {int(rows[row]): error for row, error in samples.bad.items()}


async def _together(coroutines: Iterable[Coroutine[Any, Any, BadRows]]) -> BadRows:
    """Run the coroutines side by side, and return all their bad rows in order."""
    if len(listed := list(coroutines)) == 1:
        return dict(sorted((await listed[0]).items()))
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in listed]
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return dict(sorted(bad_row for task in tasks for bad_row in task.result().items()))
