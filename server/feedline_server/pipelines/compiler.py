"""From a pipeline's definition and its opened source to its stages."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from feedline import FieldSpec, PipelineInfo
from feedline._protocol.schema import DTYPE_NAMES, Structure, leaves
from feedline_server.core.definition import build, describe
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value, without_pictures
from feedline_server.core.samples import Field, Schema
from feedline_server.core.selection import names_of, single_name
from feedline_server.kernels import Kernel, looks_like_image
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.pipelines.content import with_content
from feedline_server.pipelines.held_out import Training
from feedline_server.pipelines.outputs import Renaming, add_output, features_of, labels_of, rename
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.pipelines.sampling.orders import WeightedOrder
from feedline_server.pipelines.sampling.shares import weighted_order
from feedline_server.sources import Coco, Context, Reader
from feedline_server.sources.block_shuffle import BlockShuffle
from feedline_server.sources.classes import NUMBER, sort_classes
from feedline_server.sources.on_request import Items
from feedline_server.sources.opening import open_source
from feedline_server.sources.scanning import scan_as_text
from feedline_server.sources.subsets import Limit
from feedline_server.steps import Cache, FieldOptions, Filter
from feedline_server.steps.base import finish_grey
from feedline_server.steps.batch.base import device_model
from feedline_server.steps.batch.draft import BatchDraft
from feedline_server.steps.batch.stages import BatchRoute
from feedline_server.steps.class_labels import number_classes
from feedline_server.steps.code import CodeStep
from feedline_server.steps.declaring import declare_waiting, pad
from feedline_server.steps.draft import Draft, Fitted
from feedline_server.steps.missing_values import mark_unlabelled
from feedline_server.steps.seek_indexes import with_seek_indexes


def compile_pipeline(
    definition: Pipeline,
    whole: Reader,
    context: Context,
    kernel: Kernel,
    fitted_in: Callable[[str], Fitted],
    training: Training | None,
) -> CompiledPipeline:
    """`whole` is the opened source, or the items of a request."""
    name, from_trainer = context.pipeline, isinstance(whole, Items)
    if whole.live and (definition.steps or definition.split or definition.limit or definition.fields):
        raise PipelineError("a LiveDataset is served as it is, with no steps, split, limit or fields. Use TFDataset")
    if whole.live and definition.batch_steps:
        raise PipelineError(
            "a LiveDataset is served as it is, with no batch_steps. Use TFDataset, or the dataset's map"
        )
    reader = whole
    for subset in () if from_trainer else (definition.split, definition.limit):
        if subset is not None:
            reader = (Limit(subset) if isinstance(subset, int) else subset).of(reader, context.progress)

    draft = Draft(
        definition.source,
        reader,
        context,
        kernel,
        None if definition.labels is None else names_of(definition.labels),
        lambda other: draft.fitted if other == name else fitted_in(other),
        from_trainer,
        definition.deterministic,
        training.name if training else None,
    )
    if training and training.gives_classes:
        draft.related.remove(training.name)
    draft.labels_are_optional = (
        from_trainer or definition.source.classes_from in draft.related or bool(training and training.has_same_labels)
    )
    _add_steps(draft, definition)
    labels, label_fields = labels_of(definition, draft)
    features, feature_fields = features_of(definition, draft, label_fields)
    if draft.unlabelled:
        labels, label_fields, draft.labels_are_optional = None, [], True
    if single_name(labels) is not None and len(label_fields) == 1 and not whole.live:
        number_classes(label_fields[0], whole, draft)
    structures = (
        add_output(draft, features, feature_fields, "features"),
        add_output(draft, labels, label_fields, "labels"),
    )

    weighted = weighted_order(definition, whole, draft, label_fields)
    structures, renaming = rename(draft, (features, labels), structures)
    schema = renaming.schema(draft.schema)
    if isinstance(definition.shuffle, BlockShuffle):
        draft.reader = definition.shuffle.of(draft.reader, context)
    reader, outputs, route = draft.reader, leaves(structures), draft.route([*feature_fields, *label_fields])
    row_bytes = sum(spec.typical_bytes for spec in outputs)
    exact = [spec for spec in outputs if not spec.is_text and None not in spec.shape]
    if not route.renders and len(exact) < len(outputs):
        row_bytes = max(reader.sample_bytes, sum(spec.typical_bytes for spec in exact), 1)
    drawn_labels = draft.drawn.intersection(label_fields)
    takes_classes = (training and training.gives_classes) or draft.training_source
    alone = _classes_alone(whole, draft, label_fields) if takes_classes else None
    sample_info = _info(definition, draft, weighted, structures, renaming, feature_fields, label_fields, alone)
    stored = (whole.schema[name].classes for name in (*context.label_names, "label") if name in whole.schema)
    info, batch_route = _add_batch_steps(draft, definition, sample_info, schema, row_bytes)
    return CompiledPipeline(
        definition=definition,
        info=with_content(info, reader),
        sample_info=sample_info,
        reader=with_seek_indexes(draft, route),
        weighted=weighted,
        kernel=kernel,
        route=renaming.around(route),
        label_route=None if drawn_labels else renaming.around(draft.route(label_fields, shortest=True)),
        draws=draft.may_draw,
        checks=list(draft.checks.values()),
        label_fields=label_fields,
        source_schema=whole.schema,
        source_classes=next(stored, None) or sample_info.classes,
        schema=schema,
        outputs=outputs,
        batch_route=batch_route,
        fitted=draft.fitted,
        notes=[*reader.notes, *draft.notes, *_undecoded(draft, [*feature_fields, *label_fields])],
        row_bytes=row_bytes,
        decoded_bytes=draft.decoded_bytes() if route.renders else 0,
    )


def _add_steps(draft: Draft, definition: Pipeline) -> None:
    draft.waiting = {pattern: build(FieldOptions, given) for pattern, given in (definition.fields or {}).items()}
    # Users' code may fill or drop empty labels, and what a cache keeps must not depend on which field is the label.
    own = [n for n, step in enumerate(definition.steps) if isinstance(step, CodeStep | Cache | Filter)]
    if not own:
        mark_unlabelled(draft)
    for number, step in enumerate(definition.steps):
        declare_waiting(draft)
        draft.following = definition.steps[number + 1 :]
        draft.history.append(step.recipe(draft.context))
        step.add_to(draft)
        finish_grey(draft)
        if own[-1:] == [number]:
            mark_unlabelled(draft)
    declare_waiting(draft, last=True)
    draft.render(final=True)
    pad(draft)


def _add_batch_steps(
    draft: Draft, definition: Pipeline, info: PipelineInfo, schema: Schema, row_bytes: int
) -> tuple[PipelineInfo, BatchRoute | None]:
    if not definition.batch_steps:
        return info, None
    context, awaits_items = draft.context, draft.from_trainer and not len(draft.reader)
    batches = BatchDraft(
        context,
        info.features,
        info.labels,
        schema,
        draft.purpose,
        definition.deterministic,
        awaits_items,
        draft.labels_are_optional,
    )
    steps = definition.batch_steps
    making = [[step.recipe(context) for step in steps], device_model(steps, context.device)]
    for step in steps:
        step.add_to(batches)
    outputs, early = leaves(batches.features, batches.labels), info.early_output_fingerprint
    early = early and digest_of_value([early, making, [*map(_without_sizes, outputs)]])
    output = digest_of_value([info.output_fingerprint, making, [f"{spec.name} {spec}" for spec in outputs]])
    info = replace(
        info,
        features=batches.features,
        labels=batches.labels,
        classes=batches.classes,
        output_fingerprint=output if draft.reader.unfilled is None else early,
        early_output_fingerprint=early,
    )
    return info, batches.route(row_bytes)


def _info(
    definition: Pipeline,
    draft: Draft,
    weighted: WeightedOrder | None,
    structures: tuple[Structure, Structure],
    renaming: Renaming,
    feature_fields: list[str],
    label_fields: list[str],
    classes_alone: list[Sequence[str]] | None,
) -> PipelineInfo:
    reader, outputs, whole = draft.reader, leaves(structures), draft.reader.unfilled is None
    schema = renaming.schema(draft.schema)
    classes = [schema[spec.name].classes for spec in leaves(structures[1]) if schema[spec.name].classes]
    order = without_pictures(reader.fingerprint) | draft.taken
    if label_fields and not all(field in reader.schema and reader.schema[field].classes for field in label_fields):
        numbering = classes if classes_alone is None else classes_alone
        order["labels"] = digest_of_value([order.get("labels"), sorted(label_fields), numbering])
    if isinstance(definition.shuffle, BlockShuffle):
        order["shuffle blocks"] = f"{definition.shuffle.block} {definition.shuffle.window}"
    if weighted is not None:
        order["weights"] = weighted.fingerprint
    making = {
        "steps": [draft.history, describe(sorted(draft.options.items()))],
        "fitted": draft.fitted,
        "fields": [feature_fields, label_fields, classes],
        "kernel": draft.kernel.pixel_version if draft.has_pictures else None,
    }
    if renamed := {name: field for name, field in renaming.fields.items() if name != field}:
        making["renamed"] = renamed
    early_order = reader.origin and digest_of_value([reader.origin, sorted(label_fields), *sorted(draft.taken.items())])
    early_output = reader.origin and digest_of_value([early_order, making, [*map(_without_sizes, outputs)]])
    output = digest_of_value([order, reader.options, making, [f"{spec.name} {spec}" for spec in outputs]])
    return PipelineInfo(
        name=draft.context.pipeline,
        num_samples=len(reader) if whole and not draft.from_trainer and not reader.live else None,
        features=structures[0],
        labels=structures[1],
        classes=list(classes[0] or ()) if len(classes) == 1 else None,
        deterministic=definition.deterministic and not reader.live,
        shuffle=bool(definition.shuffle) and not reader.live,
        max_bad_fraction=definition.max_bad_fraction,
        order_fingerprint=order if whole else {},
        output_fingerprint=output if whole else early_output,
        on_request=draft.from_trainer,
        vocabularies=draft.fitted.get("categorical", {}),
        statistics=draft.fitted.get("standardize", {}),
        box_formats={spec.name: form for spec in outputs if (form := schema[spec.name].box_format)},
        live=reader.live,
        early_order_fingerprint=early_order,
        early_output_fingerprint=early_output,
        kernel="{} {}".format(*draft.kernel.pixel_version) if draft.has_pictures else "",
    )


def _classes_alone(whole: Reader, draft: Draft, labels: Sequence[str]) -> list[Sequence[str]] | None:
    """The classes that a held-out label would have by itself, if those that it has taken leave its numbers as they
    are. Its states then hold, whichever pipelines it is served beside."""
    if isinstance(source := draft.source, Coco) and draft.made.isdisjoint(labels):
        coco = open_source(replace(source, classes_from=None), draft.context)
        own, taken = (reader.schema[source.prefix + "labels"].classes or () for reader in (coco, whole))
        if taken[: len(own)] != own:
            return None
        draft.taken["labels"] = coco.fingerprint["labels"]  # The source has digested the classes that it took.
        return [own for name in labels if draft.schema[name].classes]
    if len(labels) != 1 or not (classes := draft.schema[name := labels[0]].classes):
        return None
    if name in draft.made or name not in whole.schema or whole.schema[name].classes:
        return None
    if not whole.schema[name].is_text:
        are_places = not any(map(NUMBER.fullmatch, classes)) or classes == tuple(map(str, range(len(classes))))
        return [] if are_places else None
    blocks = scan_as_text(whole, name, draft.context.progress, "labels")
    own = tuple(sort_classes({value for block in blocks for value in block if value}))
    return [own] if classes[: len(own)] == own else None


def _without_sizes(spec: FieldSpec) -> tuple[str, str, int]:
    return spec.name, DTYPE_NAMES[spec.dtype], len(spec.shape)


def _undecoded(draft: Draft, fields: Collection[str]) -> Iterator[str]:
    """Records may hold boxes or points that a crop would make wrong, so their images are only decoded when asked."""
    names = sorted(name for name in set(fields) - draft.made if draft.schema[name] == Field(np.dtype(bytes)))
    for samples in draft.probes(names, 1) if names and not draft.from_trainer and not draft.reader.live else ():
        for name in names:
            if not samples.bad and looks_like_image(samples.fields[name][0][:32]):
                yield f'"{name}" is served encoded. For pixels, add the step `decode_image: {name}` and a crop'
