"""Applies the options under a pipeline's `fields` to its builder."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.nesting import names_in
from feedline_server.core.samples import Field
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.stages.boxes import ReadBoxesStage

_PROBES = 16


def declare_fields(builder: PipelineBuilder, *, last: bool = False) -> None:
    """Apply the pending options to the fields that exist by now. The `last` time, any that match none are an error."""
    for pattern, options in list(builder.pending_options.items()):
        try:
            _declare(builder, pattern, options)
        except UnknownFieldError:
            if last:
                raise
            continue
        del builder.pending_options[pattern]


def _declare(builder: PipelineBuilder, pattern: str, options: FieldOptions) -> None:
    """Apply one entry. While its fields do not exist, this raises an UnknownFieldError and changes nothing."""
    if options.columns is not None:
        columns = builder.match(options.columns, "fields", with_labels=True)
        _declare_boxes(builder, pattern, columns, options)
        return
    for name in builder.match(pattern, "fields", with_labels=True):
        # A fill that changes nothing is left out, so that it changes no cache's key either.
        own = replace(options, fill=None) if options.fill == builder.schema[name].fill else options
        if own.fill is not None and own.kind is None:
            builder.schema[name] = replace(builder.schema[name], fill=own.fill)
        if own.kind == "boxes":
            _declare_boxes(builder, name, [name], own)
            continue
        builder.options[name] = own
        if own.kind is not None:
            builder.mark_picture(name, own.kind)


def _declare_boxes(builder: PipelineBuilder, name: str, columns: Sequence[str], options: FieldOptions) -> None:
    if name in builder.boxes.per_box:
        if options.format != "xyxy" or options.normalized or options.columns:
            raise PipelineError(
                f'fields: "{name}" is already xyxy in pixels. To serve another format, add the step `convert_boxes`'
            )
        builder.boxes.per_box[name] += _per_box(builder, name, options.per_box or (), single=False)
        builder.options[name] = options
        return

    count = _count(builder, name, columns)
    if options.per_box is None:
        _refuse_unlisted(builder, name, columns, count)
    per_box = _per_box(builder, name, options.per_box or (), single=count == 1)
    scalars = {other for other in per_box if not builder.schema[other].shape}
    longest = max(builder.schema[column].longest for column in columns)
    for column in set(columns) - {name}:
        _remove(builder, column)
    builder.stages.append(ReadBoxesStage(name, columns, options.format, options.normalized, scalars))
    builder.schema |= {other: replace(builder.schema[other], shape=(None,), longest=1) for other in scalars}
    builder.schema[name] = Field(np.dtype(np.float32), (None, 4), "boxes", longest=count or longest)
    builder.options[name] = options
    builder.boxes.per_box[name] = per_box
    builder.boxes.awaiting_image[name] = options.normalized
    builder.unmoved = builder.unmoved.after_declaring(name, builder.schema)
    if not options.normalized and not builder.from_trainer:
        _refuse_fractions(builder, name)


def _count(builder: PipelineBuilder, name: str, columns: Sequence[str]) -> int | None:
    """Check the fields that boxes are read from, and give each sample's number of boxes if that is fixed."""
    first, *others = fields = [builder.schema[column] for column in columns]
    for column, field in zip(columns, fields, strict=True):
        if others:
            fits, form = len(field.shape) <= 1, "one number for each box"
        else:
            fits = field.shape[1:] == (4,) or (len(field.shape) == 1 and (field.shape[0] or 0) % 4 == 0)
            form = "four numbers for each box, as (n, 4) or as one flat list"
        if not fits or field.dtype.kind not in "iuf" or field.kind != "data":
            raise PipelineError(f'fields: "{column}" is {field.spec(column)}, and should hold {form}')
    if others and (len(columns) != 4 or (name in builder.schema and name not in columns)):
        raise PipelineError(f'fields: the columns of "{name}" must be four fields, and no other may have its name')
    if not others and f"{name}_lengths" in builder.schema:  # A table has had to pad them.
        raise PipelineError(f'fields: some of the boxes under "{name}" have fewer than four numbers')
    count = first.shape[0] if first.shape else 1
    return count and (count if others or len(first.shape) == 2 else count // 4)


def _per_box(builder: PipelineBuilder, name: str, names: str | Sequence[str], *, single: bool) -> tuple[str, ...]:
    """Find and check the fields that have one value for each box. With a `single` box, they need not be lists."""
    try:
        found = builder.match(names, f"fields: {name}: per_box", with_labels=True)
    except UnknownFieldError as error:  # The boxes cannot wait for them, or they would miss the steps until then.
        raise PipelineError(str(error)) from None
    found = [other for other in found if other != name and other not in builder.boxes.per_box.get(name, ())]
    for other in found:
        field = builder.schema[other]
        if field.kind != "data" or field.ragged or not (field.shape or single):
            raise PipelineError(f'fields: "{other}" is {field.spec(other)}, not one value for each box of "{name}"')
        if other in builder.box_fields:
            raise PipelineError(f'fields: "{other}" cannot go with two fields of boxes')
    return tuple(found)


def _refuse_unlisted(builder: PipelineBuilder, name: str, columns: Sequence[str], count: int | None) -> None:
    """Demand `per_box` if a field could belong there, since it would slip out of line when a box is dropped."""
    taken = {*columns, *builder.box_fields}
    lists = [
        other
        for other, field in builder.schema.items()
        if field.shape[:1] == (count,) and field.kind == "data" and not field.ragged and other not in taken
    ]
    if lists:
        raise PipelineError(
            f'fields: say which fields have a value for each box of "{name}", so that they are dropped with it: '
            f"`per_box: [{', '.join(lists)}]`, or `per_box: []` for none"
        )


def _refuse_fractions(builder: PipelineBuilder, name: str) -> None:
    """Refuse boxes that all lie within one pixel. All samples are read only if the first few do not settle that."""
    greatest = 0.0
    for samples in chain(builder.probes([name], _PROBES), builder.scan([name], f"Reading {name}")):
        greatest = max(greatest, np.nan_to_num(samples.fields[name][samples.present(name)]).max(initial=0))
        if greatest > 1.01:
            return
    if greatest > 0:
        raise PipelineError(f'fields: the boxes under "{name}" all lie within one pixel. Add `normalized: true`')


def _remove(builder: PipelineBuilder, column: str) -> None:
    """Drop a column that boxes are made of, since it would not move with them."""
    builder.nesting = {name: tree for name, tree in builder.nesting.items() if tree != column}
    if column in names_in(builder.nesting):
        raise PipelineError(f'fields: columns: "{column}" is nested. Have the code that makes it give whole boxes')
    del builder.schema[column]
