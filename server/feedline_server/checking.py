"""Reads every sample of a pipeline once, the way a stream would, and reports on them."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from feedline import BadSample, PipelineInfo
from feedline_server.engine.compiled import CompiledPipeline
from feedline_server.engine.scheduler import Scheduler, Trace
from feedline_server.errors import StorageError
from feedline_server.keyed import Keys
from feedline_server.progress import Advance
from feedline_server.samples import Slice

HUNG_SECONDS = 60.0


@dataclass
class Report:
    info: PipelineInfo
    notes: list[str]
    class_counts: dict[str, int] | None = None
    """The readable samples of each class."""
    bad: list[BadSample] = field(default_factory=list)


async def check_pipeline(scheduler: Scheduler, pipeline: CompiledPipeline, advance: Advance) -> Report:
    reader, classes = pipeline.reader, pipeline.info.classes
    report = Report(pipeline.info, list(reader.notes))
    counts = np.zeros(len(classes or ()), np.int64)
    running: deque[tuple[Slice, Trace, asyncio.Future[None]]] = deque()

    async def finish_oldest() -> None:
        samples, trace, task = running[0]
        await _unless_hung(task, trace)
        running.popleft()
        rows = sorted(samples.bad)
        for row, key in zip(rows, reader.keys(samples.ids[rows]), strict=True):
            report.bad.append(
                BadSample(row, int(samples.ids[row]), key, samples.bad[row].reason, samples.bad[row].cause)
            )
        if classes:
            np.add.at(counts, np.delete(samples.fields["label"], rows), 1)
        advance(len(samples))

    try:
        for start in range(0, len(reader), pipeline.slice_rows):
            ids = np.arange(start, min(start + pipeline.slice_rows, len(reader)))
            samples, trace = Slice(ids, Keys(0, 0, ids)), scheduler.trace()
            running.append((samples, trace, asyncio.ensure_future(scheduler.run(pipeline, samples, "check", trace))))
            if len(running) > 3 * scheduler.threads:
                await finish_oldest()
        while running:
            await finish_oldest()
    finally:
        for _, _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, _, task in running), return_exceptions=True)
    if classes:
        report.class_counts = dict(zip(classes, counts.tolist(), strict=True))
    return report


async def _unless_hung(task: asyncio.Future[None], trace: Trace) -> None:
    while not task.done():
        accesses = trace.read.accesses
        await asyncio.wait([task], timeout=HUNG_SECONDS)
        if not task.done() and trace.stage == "read" and trace.read.accesses == accesses:
            raise StorageError(f"reading {trace.read.key!r} has hung for {HUNG_SECONDS:g} s")
    task.result()
