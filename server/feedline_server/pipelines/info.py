"""Builds the `PipelineInfo` that trainers are given, with its fingerprints.

The order fingerprint decides whether a saved state still fits, and the output fingerprint whether two servers give the
same bytes. The early ones stand in for them while a cache is being filled. Saved states hold these digests, so what
goes into them must never change for a pipeline that could be written before.
"""

from collections.abc import Sequence
from dataclasses import replace

from feedline import FieldSpec, PipelineInfo
from feedline._protocol.schema import DTYPE_NAMES, leaves
from feedline._protocol.state import SCHEDULE, schedule_text
from feedline_server.core.definition import describe
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import PICTURES, digest_of_value, without_pictures
from feedline_server.pipelines.outputs import ServedFields
from feedline_server.pipelines.pipeline import DatasetPipeline, Pipeline
from feedline_server.pipelines.sampling.groups import GroupedOrder
from feedline_server.pipelines.sampling.orders import WeightedOrder
from feedline_server.pipelines.sampling.schedule import ScheduledOrder
from feedline_server.sources.base import open_source
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.classes import NUMBER, sort_classes
from feedline_server.sources.reader import Reader
from feedline_server.steps.batch.base import BatchBuilder, BatchStep, device_model
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.labels import stored_labels


def info_of_samples(
    definition: Pipeline,
    builder: PipelineBuilder,
    outputs: ServedFields,
    weighted: WeightedOrder | None,
    own_classes: list[Sequence[str]] | None,
) -> PipelineInfo:
    """Describe a pipeline without its batch steps. `own_classes` comes from `classes_without_training`."""
    reader, schema, labels = builder.reader, outputs.schema, outputs.label_fields
    specs, is_whole, taken = leaves(outputs.features, outputs.labels), reader.unfilled is None, builder.others.taken
    classes = [names for spec in leaves(outputs.labels) if (names := schema[spec.name].classes)]
    order = without_pictures(reader.fingerprint) | taken
    if labels and not all(name in reader.schema and reader.schema[name].classes for name in labels):
        numbering = classes if own_classes is None else own_classes
        order["labels"] = digest_of_value([order.get("labels"), sorted(labels), numbering])
    if isinstance(definition.shuffle, BlockShuffle):
        order["shuffle blocks"] = f"{definition.shuffle.block} {definition.shuffle.window}"
    if weighted is not None:
        order["weights"] = weighted.fingerprint
    kernel = builder.kernel.pixel_version if builder.images.uses_kernel else None
    making: dict[str, object] = {
        "steps": [builder.history, describe(sorted(builder.options.items()))],
        "fitted": builder.fitted,
        "fields": [outputs.feature_fields, labels, classes],
        "kernel": kernel,
    }
    making |= {name: value for name, value in (("renamed", outputs.renamed), ("rounding", builder.rounding)) if value}
    early_order = reader.origin and digest_of_value([reader.origin, sorted(labels), *sorted(taken.items())])
    early_output = reader.origin and digest_of_value([early_order, making, [*map(_without_sizes, specs)]])
    output = digest_of_value([order, reader.options, making, [f"{spec.name} {spec}" for spec in specs]])
    return PipelineInfo(
        name=builder.context.pipeline.name,
        num_samples=len(reader) if is_whole and not builder.from_trainer and not reader.live else None,
        features=outputs.features,
        labels=outputs.labels,
        classes=list(classes[0]) if len(classes) == 1 else None,
        deterministic=definition.deterministic and not reader.live,
        shuffle=bool(definition.shuffle) and not reader.live,
        max_bad_fraction=definition.max_bad_fraction,
        order_fingerprint=order if is_whole else {},
        output_fingerprint=output if is_whole else early_output,
        on_request=builder.from_trainer,
        vocabularies=builder.fitted.get("categorical", {}),
        statistics=builder.fitted.get("standardize", {}),
        box_formats={spec.name: form for spec in specs if (form := schema[spec.name].box_format)},
        live=reader.live,
        early_order_fingerprint=early_order,
        early_output_fingerprint=early_output,
        kernel="{} {}".format(*kernel) if kernel else "",
    )


def with_groups(info: PipelineInfo, groups: GroupedOrder | None) -> PipelineInfo:
    """Add the groups of like samples. They need all samples, so no stream reads along while a cache fills."""
    if groups is None:
        return info
    return replace(
        info,
        group_size=groups.group_size,
        always_grouped=bool(groups.buckets),
        order_fingerprint={**info.order_fingerprint, "groups": groups.fingerprint},
        output_fingerprint=digest_of_value([info.output_fingerprint, groups.fingerprint]),
        early_order_fingerprint="",
        early_output_fingerprint="",
    )


def with_batch_steps(
    info: PipelineInfo, steps: Sequence[BatchStep], batches: BatchBuilder, reader: Reader
) -> PipelineInfo:
    """Describe a pipeline as it is after its batch steps, which have been added to `batches`."""
    making = [batches.history, device_model(steps, batches.context.settings.device)]
    specs, early = leaves(batches.features, batches.labels), info.early_output_fingerprint
    early = early and digest_of_value([early, making, [*map(_without_sizes, specs)]])
    output = digest_of_value([info.output_fingerprint, making, [f"{spec.name} {spec}" for spec in specs]])
    return replace(
        info,
        features=batches.features,
        labels=batches.labels,
        classes=batches.classes,
        output_fingerprint=output if reader.unfilled is None else early,
        early_output_fingerprint=early,
    )


def with_stream_settings(info: PipelineInfo, definition: Pipeline, reader: Reader) -> PipelineInfo:
    """Add what a user's own dataset says about its batches and its epochs."""
    if not isinstance(definition, DatasetPipeline):
        return replace(info, batched=reader.batched)
    info = replace(info, batch_size=definition.batch_size, drop_remainder=definition.drop_remainder)
    if definition.take is None:
        return info
    reader.require_whole()
    if (count := definition.take(len(reader))) == len(reader):
        return info
    if not count:
        raise PipelineError("the dataset has no elements")
    order = {**info.order_fingerprint, "epoch": f"{count} of {len(reader)}"}
    output = digest_of_value([info.output_fingerprint, count])
    info = replace(info, early_order_fingerprint="", early_output_fingerprint="")
    return replace(info, num_samples=count, order_fingerprint=order, output_fingerprint=output)


def with_content(info: PipelineInfo, reader: Reader) -> PipelineInfo:
    """Append the digest of the image files to the output fingerprints, so that those tell sets of pictures apart."""
    if not (content := reader.fingerprint.get(PICTURES)):
        return info
    output, early = (each and f"{each}-{content}" for each in (info.output_fingerprint, info.early_output_fingerprint))
    return replace(info, content_fingerprint=content, output_fingerprint=output, early_output_fingerprint=early)


def with_schedule(info: PipelineInfo, weighted: WeightedOrder | None, groups: GroupedOrder | None) -> PipelineInfo:
    """Add the later phases of a schedule, apart from all else, so that a trainer can tell what an edit has changed."""
    if not isinstance(weighted, ScheduledOrder):
        return info

    def first_affected(start: int) -> int:
        """Groups rearrange whole windows, so a change reaches back to the beginning of its window."""
        if groups is None:
            return start
        position = start % len(groups.sizes)
        return start - position + groups.window_start(position)

    text = schedule_text((first_affected(start), digest_of_value([start, order])) for start, order in weighted.changes)
    return replace(
        info,
        order_fingerprint={**info.order_fingerprint, SCHEDULE: text},
        output_fingerprint=digest_of_value([info.output_fingerprint, text]),
        unscheduled_output_fingerprint=info.output_fingerprint,
    )


def has_output(info: PipelineInfo, fingerprint: str) -> bool:
    """Whether a stream's fingerprint is this pipeline's. One from a first-release server lacks the images' digest."""
    return fingerprint in (
        info.output_fingerprint,
        info.output_fingerprint.partition("-")[0],
        info.early_output_fingerprint,
    )


def classes_without_training(
    whole: Reader, builder: PipelineBuilder, labels: Sequence[str]
) -> list[Sequence[str]] | None:
    """Find the classes that a held-out label would have by itself, if taking the training classes changes no number.

    The order fingerprint then has these, so that a saved state holds whichever pipelines are served beside this one.
    """
    if (field := builder.source.fingerprinted_classes) and builder.computed.isdisjoint(labels):
        alone = open_source(replace(builder.source, classes_from=None), builder.context)
        own, taken = (reader.schema[builder.source.prefix + field].classes or () for reader in (alone, whole))
        if taken[: len(own)] != own:
            return None
        builder.others.taken["labels"] = alone.fingerprint["labels"]  # In `whole`, it has the training classes.
        return [own for name in labels if builder.schema[name].classes]
    if len(labels) != 1 or not (classes := builder.schema[name := labels[0]].classes):
        return None
    if name in builder.computed or name not in whole.schema or whole.schema[name].classes:
        return None
    if not whole.schema[name].is_text:
        are_places = not any(map(NUMBER.fullmatch, classes)) or classes == tuple(map(str, range(len(classes))))
        return [] if are_places else None
    own = tuple(sort_classes(stored_labels(name, builder.source, whole, builder.context) - {""}))
    return [own] if classes[: len(own)] == own else None


def _without_sizes(spec: FieldSpec) -> tuple[str, str, int]:
    return spec.name, DTYPE_NAMES[spec.dtype], len(spec.shape)
