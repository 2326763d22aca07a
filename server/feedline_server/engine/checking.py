"""Reads every sample of a pipeline once, the way a stream would, and reports on them."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from feedline import BadSample, PipelineInfo
from feedline._protocol.schema import leaves
from feedline_server.core.allowance import NoRoomError
from feedline_server.core.errors import StorageError
from feedline_server.core.samples import Column, Ids, Slice
from feedline_server.engine.scheduler import Scheduler
from feedline_server.engine.slice_task import Trace
from feedline_server.host.progress import Advance
from feedline_server.pipelines.compiled import CompiledPipeline

HUNG_SECONDS = 60.0
_MOST_NUMBERS_COUNTED = 50_000


@dataclass
class CheckReport:
    info: PipelineInfo
    notes: list[str]
    class_counts: dict[str, int] | None = None
    """The readable samples of each class. A label of whole numbers counts as classes, if it has few values."""
    label_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the greatest value of each label that holds numbers rather than classes."""
    bad: list[BadSample] = field(default_factory=list)

    def widen_range(self, name: str, values: Column) -> None:
        if values.size:
            least, greatest = values.min().item(), values.max().item()
            before = self.label_ranges.get(name, (least, greatest))
            self.label_ranges[name] = min(least, before[0]), max(greatest, before[1])


async def check_pipeline(pipeline: CompiledPipeline, threads: int, advance: Advance) -> CheckReport:
    classes = pipeline.sample_info.classes
    report = CheckReport(pipeline.info, list(pipeline.notes))
    counts = Counter[int]()
    labels = [spec for spec in leaves(pipeline.sample_info.labels) if not spec.is_text]
    counted = [s.name for s in labels if pipeline.schema[s.name].classes or (s.dtype.kind in "iu" and not s.shape)]

    def note(samples: Slice) -> None:
        rows = sorted(samples.bad)
        for row, key in zip(rows, pipeline.reader.keys(samples.ids[rows]), strict=True):
            error = samples.bad[row]
            report.bad.append(BadSample(row, int(samples.ids[row]), key, error.reason, error.cause))
        for spec in labels:
            values = samples.fields[spec.name][samples.present(spec.name)]
            if not classes:
                report.widen_range(spec.name, values[np.isfinite(values)])
            if counted == [spec.name] and (classes or len(counts) <= _MOST_NUMBERS_COUNTED):
                counts.update(values.astype(np.int64).ravel().tolist())
        advance(len(samples))

    await _process_all(pipeline, threads, note)
    report.bad.sort(key=lambda bad: bad.id)
    if pipeline.packed is not None:
        report.bad += pipeline.packed.bad_documents()
    if classes:
        report.class_counts = {name: counts[number] for number, name in enumerate(classes)}
    elif 0 < len(counts) <= _MOST_NUMBERS_COUNTED:
        report.class_counts = {str(number): counts[number] for number in sorted(counts)}
    return report


async def _process_all(pipeline: CompiledPipeline, threads: int, note: Callable[[Slice], None]) -> None:
    """Make a few slices for each thread at a time, and pass each to `note` at once, so that none waits in memory."""
    reader, scheduler = pipeline.reader, Scheduler(threads)
    running: deque[tuple[Trace, asyncio.Task[None]]] = deque()

    async def process(ids: Ids, trace: Trace) -> None:
        try:
            note(await scheduler.run(pipeline, reader.slice(ids), trace))
        except NoRoomError:
            for part in scheduler.portions.cut_again(pipeline, len(ids)):
                await process(ids[part], trace)

    async def finish_oldest() -> None:
        trace, task = running[0]
        if await trace.hangs_before(task, HUNG_SECONDS):
            if trace.stage == "read":
                raise StorageError(f"reading {trace.read.key!r} has hung for {HUNG_SECONDS:g} s")
            return  # Users' code has a deadline of its own.
        running.popleft()
        task.result()

    try:
        for start in range(0, len(reader), pipeline.slice_rows):
            ids, trace = np.arange(start, min(start + pipeline.slice_rows, len(reader))), scheduler.trace("check")
            running.append((trace, asyncio.create_task(process(ids, trace))))
            while len(running) > 3 * threads:
                await finish_oldest()
        while running:
            await finish_oldest()
    finally:
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)
        scheduler.close()
