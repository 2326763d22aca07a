"""Reads all labels of a pipeline, running only the stages that the labels need."""

from collections.abc import AsyncIterator
from dataclasses import replace

import numpy as np

from feedline import InvalidRequestError
from feedline._protocol.schema import leaves
from feedline._protocol.wire import MAX_BATCH_BYTES, Payload
from feedline_server.core.allowance import NoRoomError
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Ids, Slice
from feedline_server.engine.scheduler import Scheduler
from feedline_server.pipelines.compiled import CompiledPipeline

_BLOCK_ROWS, _BLOCK_BYTES, _CACHED_ROWS = 1 << 16, 4 << 20, 4096
_DRAWN = "the labels differ from epoch to epoch, so they only come in batches"


async def read_labels(
    scheduler: Scheduler, pipeline: CompiledPipeline, first_id: int, trainer: str
) -> AsyncIterator[Payload]:
    specs, reader = leaves(pipeline.sample_info.labels), pipeline.reader
    if pipeline.is_limited:
        raise InvalidRequestError("the dataset's take limits each epoch, so the labels only come in batches")
    if pipeline.info.labels is not None and not specs:
        raise InvalidRequestError("the labels are made by batch steps, so they only come in batches")
    for name in (spec.name for spec in specs):
        if pipeline.schema[name].is_picture:
            raise InvalidRequestError(f"the label {name!r} is a picture, so it only comes in batches")
    if (plan := pipeline.label_plan) is not None and plan.decodes and not plan.runs_code:
        raise InvalidRequestError("the labels move with their image, so they only come in batches")
    if pipeline.label_plan is None or pipeline.info.live:
        raise InvalidRequestError(_DRAWN)
    labels_only = replace(pipeline, plan=pipeline.label_plan)
    if any(None in spec.shape for spec in specs) and labels_only.padded_bytes * len(reader) > MAX_BATCH_BYTES:
        raise InvalidRequestError("padded to the longest, the labels are too large for one array; read batches")

    # These labels are from before the batch steps, so the pipeline's description may not fit them.
    structure = ((), pipeline.sample_info.labels) if pipeline.batch_plan else None

    async def block(ids: Ids, seed: int) -> Payload:
        blank = Slice(ids, RandomKeys(seed, 0, ids), locate=reader.keys)
        samples = await scheduler.run(labels_only, blank, scheduler.trace(trainer))
        arrays = [samples.fields[spec.name] for spec in specs]
        if any(array.dtype == object and not spec.is_text for array, spec in zip(arrays, specs, strict=True)):
            raise InvalidRequestError("the labels differ in shape, so they only come in batches")
        lengths = {spec.name: samples.lengths[spec.name] for spec in specs if spec.name in samples.lengths}
        return Payload(ids, samples.good(), arrays, lengths, structure=structure)

    row_bytes = max(sum(reader.schema[name].padded_bytes for name in labels_only.plan.fields), 1)
    most = labels_only.slice_rows if labels_only.plan.runs_code else _CACHED_ROWS if reader.cached else _BLOCK_ROWS
    rows = most = min(max(_BLOCK_BYTES // row_bytes, 1), most)
    start = first_id
    while start < len(reader):
        ids = np.arange(start, min(start + rows, len(reader)))
        try:
            payload = await block(ids, 0)
            # Code may change a label only now and then, which the few samples tried at start-up do not show.
            if labels_only.plan.runs_code and pipeline.draws and not _same(payload, await block(ids, 1)):
                raise InvalidRequestError(_DRAWN)
        except NoRoomError:
            rows = min(scheduler.portions.rows_that_fit(pipeline), len(ids) // 2)
            continue
        yield payload
        start, rows = start + len(ids), min(2 * rows, most)


def _same(one: Payload, other: Payload) -> bool:
    pairs = zip(one.arrays, other.arrays, strict=True)
    return all(np.array_equal(mine, theirs, equal_nan=mine.dtype.kind == "f") for mine, theirs in pairs)
