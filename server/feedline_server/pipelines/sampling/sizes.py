"""Finds every sample's length or bucket, from an index or from headers where that is possible."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from feedline_server.core.allowance import in_parts
from feedline_server.core.samples import Column, Ids
from feedline_server.sources.reader import Reader
from feedline_server.sources.remembered import Findings
from feedline_server.sources.scanning import id_blocks, spread
from feedline_server.steps.aspect_buckets import AspectBuckets
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.remembered import remembered_after_steps
from feedline_server.steps.stages import ChangesLengths, StagePlan, plan_stages
from feedline_server.steps.stages.decoding import DecodeStage

_BLOCK_BYTES, _BLOCK_ROWS, _COSTLY_ROWS = 16 << 20, 1 << 16, 64
_PROBES = 16


def all_lengths(builder: PipelineBuilder, name: str) -> Column:
    """Give the length that a field has in each sample after all steps, or 0 for a bad sample."""
    plan = builder.plan([name], shortest=True)
    return _of_all_samples(builder, plan, partial(_lengths, builder.reader, plan, name), f"the lengths of {name}")


def typical_length(builder: PipelineBuilder, name: str) -> float:
    """Estimate a field's length after all steps from a few samples."""
    measure = partial(_lengths, builder.reader, builder.plan([name], shortest=True), name)
    return float(np.concatenate([*in_parts(spread(len(builder.reader), _PROBES), measure)]).mean())


def all_buckets(builder: PipelineBuilder, step: AspectBuckets) -> Column:
    """Give the number of the bucket that is nearest to each sample's first picture, from 1, or 0 for a bad sample."""
    number, stage = next(
        (number, stage)
        for number, stage in enumerate(builder.stages)
        if isinstance(stage, DecodeStage) and stage.moves_into_buckets
    )
    reader, plan = builder.reader, plan_stages(builder.stages[:number], stage.names[:1], shortest=True)

    def measure(ids: Ids) -> Ids:
        rows, sizes = stage.sizes_before_buckets(plan.process(reader.fetch(ids, plan.fields)))
        numbers = np.zeros(len(ids), np.int64)
        numbers[rows] = step.nearest(sizes) + 1
        return numbers

    return _of_all_samples(builder, plan, measure, f"the shapes of {stage.names[0]}")


def _lengths(reader: Reader, plan: StagePlan, name: str, ids: Ids) -> Ids:
    samples = None
    if not (plan.runs_code or plan.decodes):
        stored = {field: reader.lengths(ids, field) for field in plan.fields if reader.schema[field].varies}
        known = {field: lengths for field, lengths in stored.items() if lengths is not None}
        samples = reader.fetch(ids, unknown) if (unknown := plan.fields - known.keys()) else reader.slice(ids)
        samples.lengths |= known
        for stage in plan.stages:
            if isinstance(stage, ChangesLengths):
                stage.measure(samples)
    if samples is None or name not in samples.lengths:
        samples = plan.process(reader.fetch(ids, plan.fields))
    return np.where(samples.good(), samples.lengths[name], 0)


def _of_all_samples(builder: PipelineBuilder, plan: StagePlan, measure: Callable[[Ids], Ids], what: str) -> Column:
    """Measure all samples on all threads, unless an earlier start has done so."""
    reader, context = builder.reader, builder.context
    most = _COSTLY_ROWS if plan.runs_code or plan.decodes else _BLOCK_ROWS
    rows = min(max(_BLOCK_BYTES // max(reader.sample_bytes, 1), 1), most)

    def find() -> Findings:
        sizes, threads = np.empty(len(reader), np.uint32), context.settings.threads

        def fill(ids: Ids) -> None:
            sizes[ids[0] : ids[-1] + 1] = np.concatenate([*in_parts(ids, measure)])

        blocks = id_blocks(len(reader), rows, context.progress, f"Reading {what}")
        with ThreadPoolExecutor(threads, "feedline-scan") as pool:
            while some := list(islice(blocks, 2 * threads)):
                list(pool.map(fill, some))
        return None, {"sizes": sizes.astype(np.min_scalar_type(sizes.max()))}

    if plan.runs_code:
        builder.notes.append(f"each start runs your code on all samples to find {what}. A `cache` after it spares this")
    remembered = replace(remembered_after_steps(builder, possible=not plan.runs_code), is_costly=True)
    return remembered.findings(f"{what} in {context.pipeline.name}", None, find)[1]["sizes"]
