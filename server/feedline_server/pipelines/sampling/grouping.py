"""Makes a pipeline's grouped order, from its `shuffle: {group_by: length}` or its step `aspect_buckets`."""

from collections.abc import Sequence

import numpy as np

from feedline._display.terminal import counted
from feedline_server.core.errors import PipelineError
from feedline_server.core.selection import match
from feedline_server.pipelines.outputs import ServedFields
from feedline_server.pipelines.pipeline import GroupedShuffle, Pipeline
from feedline_server.pipelines.sampling.groups import GroupedOrder
from feedline_server.pipelines.sampling.orders import WeightedOrder
from feedline_server.pipelines.sampling.sizes import all_buckets, all_lengths, typical_length
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.steps.aspect_buckets import AspectBuckets
from feedline_server.steps.base import Step
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.image_steps import GeometricStep, PixelStep
from feedline_server.steps.random_flip import RandomFlip
from feedline_server.steps.views import Views

_USUAL_BATCH_SIZE = 32


def grouped_order(
    definition: Pipeline, builder: PipelineBuilder, outputs: ServedFields, weighted: WeightedOrder | None
) -> GroupedOrder | None:
    """Make the order in which like samples come together, or None if the pipeline does not ask for one."""
    shuffle, step = definition.shuffle, buckets_of(definition)
    if builder.from_trainer or (step is None and not isinstance(shuffle, GroupedShuffle)):
        return None
    if builder.reader.live:
        raise PipelineError("shuffle: a LiveDataset has no numbered samples to group")
    if step is not None and isinstance(shuffle, BlockShuffle | GroupedShuffle):
        raise PipelineError("shuffle: `aspect_buckets` decides which samples come together, so use `shuffle: true`")
    builder.reader.require_whole()
    if step is not None:
        numbers = all_buckets(builder, step)
        order = GroupedOrder(numbers, step.group_size_for(len(numbers)), weighted, step.buckets)
        builder.notes.append(_note_on_buckets(order))
        return order
    assert isinstance(shuffle, GroupedShuffle)
    name = _field_to_go_by(shuffle, builder, outputs)
    order = GroupedOrder(all_lengths(builder, name), shuffle.group_size, weighted)
    builder.notes.append(_note_on_lengths(order, name))
    return order


def buckets_of(definition: Pipeline) -> AspectBuckets | None:
    return next((step for step in definition.steps if isinstance(step, AspectBuckets)), None)


def sized_by_bucket(definition: Pipeline, builder: PipelineBuilder, outputs: ServedFields) -> frozenset[str]:
    """List the served fields that are certain to have their bucket's size, so that a batch can be allocated for it."""
    if (step := buckets_of(definition)) is None:
        return frozenset()
    if any(map(_may_resize, definition.steps[definition.steps.index(step) + 1 :])):
        return frozenset()
    pictures = builder.images.converted.union(builder.fields_of_kind("image", "mask"))
    return frozenset(name for name, field in outputs.sources.items() if field in pictures)


def _may_resize(step: Step) -> bool:
    if isinstance(step, GeometricStep):
        return not isinstance(step, RandomFlip)
    return step.resizes() if isinstance(step, PixelStep) else step.reshapes or isinstance(step, Views)


def _field_to_go_by(shuffle: GroupedShuffle, builder: PipelineBuilder, outputs: ServedFields) -> str:
    def varying(names: Sequence[str]) -> list[str]:
        return [name for name in names if builder.schema[name].varies]

    served = varying(outputs.feature_fields) or varying(outputs.label_fields)
    if not served:
        raise PipelineError(
            "shuffle: no feature or label varies in length, so there is nothing to group by. A text has a length only "
            "after `tokenize`, and `pack` and `pad_to` give all samples the same. For images, use `aspect_buckets`"
        )
    if shuffle.field is None:
        # Of equally long fields, one that the reader has is the quicker to measure.
        return max(served, key=lambda name: (typical_length(builder, name), name in builder.reader.schema))
    asked = outputs.renamed.get(shuffle.field, shuffle.field)
    names = match(asked, builder.schema, builder.reader.aliases, "shuffle.field")
    if len(names) != 1 or not varying(names):
        raise PipelineError(
            f'shuffle.field: "{shuffle.field}" must be one field whose length varies, like "{served[0]}"'
        )
    return names[0]


def _note_on_lengths(order: GroupedOrder, name: str) -> str:
    rows, real, padded = min(order.group_size, _USUAL_BATCH_SIZE), 0, 0
    for group in order.first_groups():
        lengths, starts = order.sizes[group.ids].astype(np.int64), np.arange(0, len(group.ids), rows)
        real += int(lengths.sum())
        padded += int(np.maximum.reduceat(lengths, starts) @ np.diff(starts, append=len(lengths)))
    return (
        f'shuffled samples come in groups of {order.group_size:,} by the length of "{name}", which leaves '
        f"{1 - real / max(padded, 1) if real else 0:.1%} padding in batches of {rows}"
    )


def _note_on_buckets(order: GroupedOrder) -> str:
    groups, moved, good = order.first_groups(), 0, 0
    for group in groups:
        numbers = order.sizes[group.ids]
        good += int(np.count_nonzero(numbers))
        moved += int(np.count_nonzero(numbers[numbers != order.buckets.index(group.bucket) + 1]))
    used = counted(len({group.bucket for group in groups}), "bucket")
    return (
        f"images come in groups of {order.group_size:,}, in {used}; "
        f"{moved / max(good, 1):.1%} fill up a group of another bucket than their nearest"
    )
