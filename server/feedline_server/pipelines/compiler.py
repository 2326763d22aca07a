"""Compiles a pipeline's definition and its opened source into stages, and into what trainers are told."""

import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from feedline._protocol.schema import leaves
from feedline_server.core.definition import build
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field
from feedline_server.core.selection import names_of
from feedline_server.kernels.formats import looks_like_image
from feedline_server.kernels.interface import Kernel
from feedline_server.pipelines.compiled import CompiledPipeline, in_bucket
from feedline_server.pipelines.held_out import TrainingPipeline, classes_from
from feedline_server.pipelines.info import (
    classes_without_training,
    info_of_samples,
    with_batch_steps,
    with_content,
    with_groups,
    with_schedule,
    with_stream_settings,
)
from feedline_server.pipelines.outputs import ServedFields, select_outputs
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.pipelines.sampling.grouping import grouped_order, sized_by_bucket
from feedline_server.pipelines.sampling.groups import GroupedOrder
from feedline_server.pipelines.sampling.shares import weighted_order
from feedline_server.pipelines.tally import RowCounter
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.context import Context
from feedline_server.sources.media.sounds import looks_like_sound
from feedline_server.sources.on_request import RequestReader
from feedline_server.sources.reader import Reader
from feedline_server.sources.subsets import Limit
from feedline_server.steps.batch.base import BatchBuilder
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.cache import Cache, cache_frames
from feedline_server.steps.code import CodeStep
from feedline_server.steps.declaring import declare_fields
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.image_steps import finish_grey
from feedline_server.steps.missing_values import mark_empty_labels
from feedline_server.steps.padding import add_attention_mask, add_padding
from feedline_server.steps.seek_indexes import with_seek_indexes
from feedline_server.steps.stages import StagePlan
from feedline_server.steps.state import Fitted, RelatedPipelines


def compile_pipeline(
    definition: Pipeline,
    whole: Reader,
    context: Context,
    kernel: Kernel,
    fitted_in: Callable[[str], Fitted],
    training: TrainingPipeline | None,
) -> CompiledPipeline:
    """Compile a pipeline. `whole` is its opened source before any split or limit, or the items of a request."""
    others = RelatedPipelines(
        fitted_in=lambda other: builder.fitted if other == context.pipeline.name else fitted_in(other),
        training=training.name if training else None,
        named=classes_from(definition),
    )
    if training and training.gives_classes:
        others.named.remove(training.name)
    builder: PipelineBuilder = _new_builder(definition, whole, context, kernel, others)
    # Items to predict on have no labels, and nor do many test sets.
    is_held_out = definition.source.classes_from in others.named or bool(training and training.has_same_labels)
    optional = builder.from_trainer or is_held_out
    empty = _add_steps(builder, definition)
    outputs = select_outputs(definition, builder, whole, labels_are_optional=optional, labels_are_empty=empty)
    labels, fields = outputs.label_fields, [*outputs.feature_fields, *outputs.label_fields]

    weighted, checks = weighted_order(definition, whole, builder, labels)
    if hidden := checks.keys() & outputs.renamed.keys():
        raise PipelineError(f'sampling goes by the field "{min(hidden)}", so no other can be served under that name')
    counter = RowCounter.of(builder, outputs)
    groups = grouped_order(definition, builder, outputs, weighted)
    if isinstance(definition.shuffle, BlockShuffle):
        builder.reader = definition.shuffle.of(builder.reader, context)

    takes_classes = (training and training.gives_classes) or others.training_source
    own_classes = classes_without_training(whole, builder, labels) if takes_classes else None
    info = sample_info = with_groups(info_of_samples(definition, builder, outputs, weighted, own_classes), groups)
    reader, plan, batch_plan = builder.reader, builder.plan(fields), None
    row_bytes = _row_bytes(outputs, plan, reader, groups)
    if definition.batch_steps:
        batches = _add_batch_steps(builder, definition, outputs, labels_are_optional=optional or empty)
        info, batch_plan = with_batch_steps(info, definition.batch_steps, batches, reader), batches.plan(row_bytes)
    label_plan = builder.plan(labels, shortest=True)
    stored = (whole.schema[name].classes for name in (*context.pipeline.label_names, "label") if name in whole.schema)
    return CompiledPipeline(
        definition=definition,
        info=with_schedule(with_content(with_stream_settings(info, definition, reader), reader), weighted, groups),
        sample_info=sample_info,
        reader=with_seek_indexes(builder, plan),
        packed=builder.packed,
        weighted=weighted,
        groups=groups,
        sized_by_bucket=sized_by_bucket(definition, builder, outputs),
        kernel=kernel,
        plan=outputs.with_renaming(plan),
        label_plan=outputs.with_renaming(label_plan) if builder.draws.fields.isdisjoint(labels) else None,
        draws=builder.draws.possible,
        checks=list(checks.values()),
        label_fields=labels,
        source_schema=whole.schema,
        source_classes=next(stored, None) or sample_info.classes,
        schema=outputs.schema,
        outputs=leaves(outputs.features, outputs.labels),
        batch_plan=batch_plan,
        counter=counter,
        fitted=builder.fitted,
        notes=[*reader.notes, *builder.notes, *_notes_on_encoded_fields(builder, fields)],
        row_bytes=row_bytes,
        decoded_bytes=builder.decoded_bytes() if plan.decodes else 0,
    )


def _new_builder(
    definition: Pipeline, whole: Reader, context: Context, kernel: Kernel, others: RelatedPipelines
) -> PipelineBuilder:
    if whole.live and (definition.steps or definition.split or definition.limit or definition.fields):
        raise PipelineError("a LiveDataset is served as it is, with no steps, split, limit or fields. Use TFDataset")
    if whole.live and definition.batch_steps:
        raise PipelineError(
            "a LiveDataset is served as it is, with no batch_steps. Use TFDataset, or the dataset's map"
        )
    reader, from_trainer = whole, isinstance(whole, RequestReader)
    if definition.split is not None and not from_trainer:
        reader = definition.split.of(definition.source, reader, context)
    if (limit := definition.limit) is not None and not from_trainer:
        reader = (Limit(limit) if isinstance(limit, int) else limit).of(reader)
    labels = None if definition.labels is None else names_of(definition.labels)
    options = {pattern: build(FieldOptions, given) for pattern, given in (definition.fields or {}).items()}
    return PipelineBuilder(
        definition.source, reader, context, kernel, others, labels, from_trainer, definition.deterministic, options
    )


def _add_steps(builder: PipelineBuilder, definition: Pipeline) -> bool:
    """Add all steps, and return whether the labels are empty in every sample."""
    if definition.shuffle and not any(isinstance(step, Cache) for step in definition.steps):
        cache_frames(builder)
    # Empty labels are looked for after the last of these steps: users' code may fill or drop them, and what a cache
    # keeps must not depend on which field is the label.
    earlier = [n for n, step in enumerate(definition.steps) if isinstance(step, CodeStep | Cache)]
    labels_are_empty = not earlier and mark_empty_labels(builder)
    for number, step in enumerate(definition.steps):
        declare_fields(builder)
        builder.following = definition.steps[number + 1 :]
        builder.history.append(step.recipe(builder.context))
        step.add_to(builder)
        finish_grey(builder)
        if earlier[-1:] == [number]:
            labels_are_empty = mark_empty_labels(builder)
    add_attention_mask(builder)
    declare_fields(builder, last=True)
    builder.decode(final=True)
    add_padding(builder)
    return labels_are_empty


def _add_batch_steps(
    builder: PipelineBuilder, definition: Pipeline, outputs: ServedFields, *, labels_are_optional: bool
) -> BatchBuilder:
    batches = BatchBuilder(
        builder.context,
        outputs.features,
        outputs.labels,
        outputs.schema,
        builder.draws.purpose,
        definition.deterministic,
        awaits_items=builder.from_trainer and not len(builder.reader),
        labels_are_optional=labels_are_optional,
        history=[step.recipe(builder.context) for step in definition.batch_steps],
    )
    for step in definition.batch_steps:
        step.add_to(batches)
    return batches


def _row_bytes(outputs: ServedFields, plan: StagePlan, reader: Reader, groups: GroupedOrder | None) -> int:
    """Estimate the size of a batch's row. For text and varying lengths, the source's average is the better guess."""
    specs = leaves(outputs.features, outputs.labels)
    if groups is not None and groups.buckets:
        largest = max(groups.buckets, key=math.prod)
        specs = [in_bucket(spec, largest) if None in spec.shape[1:] else spec for spec in specs]
    exact = [spec for spec in specs if not spec.is_text and None not in spec.shape]
    if plan.decodes or len(exact) == len(specs):
        return sum(spec.typical_bytes for spec in specs)
    return max(reader.sample_bytes, sum(spec.typical_bytes for spec in exact), 1)


def _notes_on_encoded_fields(builder: PipelineBuilder, fields: Collection[str]) -> Iterator[str]:
    """Point out images and sounds that are served encoded. They are not decoded unasked: a crop could spoil boxes."""
    names = sorted(name for name in set(fields) - builder.computed if builder.schema[name] == Field(np.dtype(bytes)))
    for samples in builder.probes(names, 1) if names and not builder.from_trainer and not builder.reader.live else ():
        for name in names:
            if not samples.bad and looks_like_image(samples.fields[name][0][:32]):
                yield f'"{name}" is served encoded. For pixels, add the step `decode_image: {name}` and a crop'
            elif not samples.bad and looks_like_sound(samples.fields[name][0][:32]):
                yield f'"{name}" is served encoded. For a waveform, add the step `decode_audio: {name}`'
