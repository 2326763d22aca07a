"""From a pipeline's definition and its opened source to its stages."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from feedline import PipelineInfo
from feedline._schema import leaves
from feedline_server.definition import build, describe
from feedline_server.engine.compiled import CompiledPipeline
from feedline_server.engine.outputs import add_output, label_fields_of
from feedline_server.errors import PipelineError
from feedline_server.fingerprint import digest_of_value
from feedline_server.kernels import Kernel, looks_like_image
from feedline_server.pipeline import Pipeline
from feedline_server.samples import Field
from feedline_server.selection import Stack, match
from feedline_server.sources import Context, Reader
from feedline_server.sources.on_request import Items
from feedline_server.sources.scanning import probes
from feedline_server.steps import FieldOptions
from feedline_server.steps.class_labels import number_classes
from feedline_server.steps.draft import Draft, Fitted
from feedline_server.steps.pictures import Image, Mask, Picture
from feedline_server.steps.render import Render
from feedline_server.subsets import Limit


def compile_pipeline(
    name: str, definition: Pipeline, whole: Reader, context: Context, kernel: Kernel, fitted_in: Callable[[str], Fitted]
) -> CompiledPipeline:
    """`whole` is the opened source, or the items of a request."""
    from_trainer = isinstance(whole, Items)
    reader = whole
    for subset in () if from_trainer else (definition.split, definition.limit):
        if subset is not None:
            reader = (Limit(subset) if isinstance(subset, int) else subset).of(reader, context.progress)

    labels, label_fields = label_fields_of(name, definition, reader, from_trainer)
    draft = Draft(
        definition.source,
        reader,
        context,
        dict(reader.schema),
        label_fields,
        lambda other: draft.fitted if other == name else fitted_in(other),
        from_trainer,
    )
    options = {
        field: build(FieldOptions, given)
        for pattern, given in (definition.fields or {}).items()
        for field in match(pattern, draft.schema, reader.aliases, "fields")
    }
    for field, option in options.items():
        if option.kind is not None:
            draft.mark_picture(field, option.kind)
    for step in definition.steps:
        step.add_to(draft)
    draft.open_named_files()
    for field, option in options.items():
        option.pad(field, draft)
    pictures = _render(draft, options, kernel)
    if isinstance(labels, str) and len(label_fields) == 1:
        number_classes(label_fields[0], whole, draft)

    features = definition.features
    if features is None:
        features = reader.main_field or [field for field in draft.schema if field not in label_fields]
    if not features:
        raise PipelineError("features: no field is left for them")
    feature_fields = draft.match(features.stack if isinstance(features, Stack) else features, "features")
    structures = (
        add_output(draft, features, feature_fields, "features"),
        add_output(draft, labels, label_fields, "labels"),
    )

    fields = {*feature_fields, *label_fields}
    if decodes := not fields.isdisjoint(pictures):
        fields.add(pictures[0])  # Masks are checked against it.
    reader, outputs = draft.reader, leaves(structures)
    classes = [draft.schema[spec.name].classes for spec in leaves(structures[1]) if draft.schema[spec.name].classes]
    order = dict(reader.fingerprint)
    if label_fields and not all(reader.schema[field].classes for field in label_fields):
        order["labels"] = digest_of_value([order.get("labels"), sorted(label_fields), classes])
    output = {
        "order": order,
        "options": reader.options,
        "steps": describe([definition.steps, sorted(options.items())]),
        "fitted": draft.fitted,
        "outputs": [[f"{spec.name} {spec}" for spec in outputs], feature_fields, label_fields, classes],
        "kernel": [kernel.name, kernel.pixel_version] if decodes else None,
    }
    info = PipelineInfo(
        name=name,
        num_samples=None if from_trainer else len(reader),
        features=structures[0],
        labels=structures[1],
        classes=list(classes[0] or ()) if len(classes) == 1 else None,
        deterministic=True,
        shuffle=definition.shuffle,
        max_bad_fraction=definition.max_bad_fraction,
        order_fingerprint=order,
        output_fingerprint=digest_of_value(output),
        on_request=from_trainer,
        vocabularies=draft.fitted.get("categorical", {}),
        statistics=draft.fitted.get("standardize", {}),
    )
    row_bytes = sum(spec.typical_bytes for spec in outputs)
    if not decodes and any(spec.is_text or None in spec.shape for spec in outputs):
        row_bytes = max(reader.sample_bytes, 1)
    return CompiledPipeline(
        definition=definition,
        info=info,
        reader=reader,
        fields=frozenset(fields),
        label_fields=label_fields,
        stages=draft.stages,
        schema=draft.schema,
        outputs=outputs,
        fitted=draft.fitted,
        notes=[*reader.notes, *_undecoded(draft, fields)],
        row_bytes=row_bytes,
        decodes=decodes,
    )


def _render(draft: Draft, options: Mapping[str, FieldOptions], kernel: Kernel) -> list[str]:
    """Add the fused stage, and return the fields that it makes, images first."""
    pictures: list[Picture] = []
    for name, field in draft.schema.items():
        if field.kind == "image":
            pictures.append(Image(name, field, kernel))
        elif field.kind == "mask":
            option = options.get(name, FieldOptions())
            pictures.append(Mask(name, field, option.fill, option.dtype))
    if not pictures:
        if draft.moves:
            raise PipelineError("the steps crop, resize or flip, but no field is an image. Begin with `decode_image`")
        return []
    render = Render(pictures, draft.moves)
    names = [picture.name for picture in render.pictures]
    if not draft.from_trainer:
        render.settle(probes(draft.reader, names))
    draft.stages.append(render)
    draft.schema |= {picture.name: picture.field() for picture in pictures}
    return names


def _undecoded(draft: Draft, fields: set[str]) -> Iterator[str]:
    """Records may hold boxes or points that a crop would make wrong, so their images are only decoded when asked."""
    names = sorted(name for name in fields if draft.schema[name] == Field(np.dtype(bytes)))
    for samples in probes(draft.reader, names, 1) if names and not draft.from_trainer else ():
        for name in names:
            if not samples.bad and looks_like_image(samples.fields[name][0][:32]):
                yield f'"{name}" is served encoded. For pixels, add the step `decode_image: {name}` and a crop'
