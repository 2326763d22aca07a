"""What the options under `fields:` do to a draft."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.nesting import names_in
from feedline_server.core.samples import Field
from feedline_server.steps.draft import Draft
from feedline_server.steps.field_options import FieldOptions
from feedline_server.steps.read_boxes import ReadBoxes

_PROBES = 16


def declare_waiting(draft: Draft, *, last: bool = False) -> None:
    """The options take hold of a field as soon as it exists. The `last` time, those that match none are an error."""
    for pattern, options in list(draft.waiting.items()):
        try:
            _declare(draft, pattern, options)
        except UnknownFieldError:
            if last:
                raise
            continue
        del draft.waiting[pattern]


def _declare(draft: Draft, pattern: str, options: FieldOptions) -> None:
    """Raises an UnknownFieldError, and changes nothing, while the fields do not exist."""
    if options.columns is not None:
        columns = draft.match(options.columns, "fields", with_labels=True)
        _declare_boxes(draft, pattern, columns, options)
        return
    for name in draft.match(pattern, "fields", with_labels=True):
        if options.kind == "boxes":
            _declare_boxes(draft, name, [name], options)
            continue
        draft.options[name] = options
        if options.kind is not None:
            draft.mark_picture(name, options.kind)


def pad(draft: Draft) -> None:
    """Add the stages for `pad_to`. That of some boxes also holds for the fields that go with them."""
    given = {name: options for name, options in draft.options.items() if options.pad_to is not None}
    shared = {other: options for name, options in given.items() for other in draft.per_box.get(name, ())}
    for name, options in (shared | given).items():
        if name in draft.schema:
            stage, draft.schema[name] = options.padding(name, draft.schema[name])
            draft.stages.append(stage)


def _declare_boxes(draft: Draft, name: str, columns: Sequence[str], options: FieldOptions) -> None:
    if name in draft.per_box:
        if options.format != "xyxy" or options.normalized or options.columns:
            raise PipelineError(
                f'fields: "{name}" is already xyxy in pixels. To serve another format, add the step `convert_boxes`'
            )
        draft.per_box[name] += _per_box(draft, name, options.per_box or (), single=False)
        draft.options[name] = options
        return

    count = _count(draft, name, columns)
    if options.per_box is None:
        _refuse_unlisted(draft, name, columns, count)
    per_box = _per_box(draft, name, options.per_box or (), single=count == 1)
    scalars = {other for other in per_box if not draft.schema[other].shape}
    longest = max(draft.schema[column].longest for column in columns)
    for column in set(columns) - {name}:
        _remove(draft, column)
    draft.stages.append(ReadBoxes(name, columns, options.format, options.normalized, scalars))
    draft.schema |= {other: replace(draft.schema[other], shape=(None,), longest=1) for other in scalars}
    draft.schema[name] = Field(np.dtype(np.float32), (None, 4), "boxes", longest=count or longest)
    draft.options[name], draft.per_box[name], draft.unplaced[name] = options, per_box, options.normalized
    draft.left_behind = draft.left_behind.after_declaring(name, draft.schema)
    if not options.normalized and not draft.from_trainer:
        _refuse_fractions(draft, name)


def _count(draft: Draft, name: str, columns: Sequence[str]) -> int | None:
    """How many boxes each sample has, if that is always the same."""
    first, *others = fields = [draft.schema[column] for column in columns]
    for column, field in zip(columns, fields, strict=True):
        if others:
            fits, form = len(field.shape) <= 1, "one number for each box"
        else:
            fits = field.shape[1:] == (4,) or (len(field.shape) == 1 and (field.shape[0] or 0) % 4 == 0)
            form = "four numbers for each box, as (n, 4) or as one flat list"
        if not fits or field.dtype.kind not in "iuf" or field.kind != "data":
            raise PipelineError(f'fields: "{column}" is {field.spec(column)}, and should hold {form}')
    if others and (len(columns) != 4 or (name in draft.schema and name not in columns)):
        raise PipelineError(f'fields: the columns of "{name}" must be four fields, and no other may have its name')
    if not others and f"{name}_lengths" in draft.schema:  # As a table calls what it has padded.
        raise PipelineError(f'fields: some of the boxes under "{name}" have fewer than four numbers')
    count = first.shape[0] if first.shape else 1
    return count and (count if others or len(first.shape) == 2 else count // 4)


def _per_box(draft: Draft, name: str, names: str | Sequence[str], *, single: bool) -> tuple[str, ...]:
    try:
        found = draft.match(names, f"fields: {name}: per_box", with_labels=True)
    except UnknownFieldError as error:  # The boxes cannot wait for them, or they would miss the steps until then.
        raise PipelineError(str(error)) from None
    found = [other for other in found if other != name and other not in draft.per_box.get(name, ())]
    for other in found:
        field = draft.schema[other]
        if field.kind != "data" or field.ragged or not (field.shape or single):
            raise PipelineError(f'fields: "{other}" is {field.spec(other)}, not one value for each box of "{name}"')
        if other in draft.box_fields:
            raise PipelineError(f'fields: "{other}" cannot go with two fields of boxes')
    return tuple(found)


def _refuse_unlisted(draft: Draft, name: str, columns: Sequence[str], count: int | None) -> None:
    """A list of labels that was forgotten here would slip out of line as soon as a box is dropped."""
    taken = {*columns, *draft.box_fields}
    lists = [
        other
        for other, field in draft.schema.items()
        if field.shape[:1] == (count,) and field.kind == "data" and not field.ragged and other not in taken
    ]
    if lists:
        raise PipelineError(
            f'fields: say which fields have a value for each box of "{name}", so that they are dropped with it: '
            f"`per_box: [{', '.join(lists)}]`, or `per_box: []` for none"
        )


def _refuse_fractions(draft: Draft, name: str) -> None:
    """One box in pixels settles it, so all samples are read only if the first few have none."""
    greatest = 0.0
    for samples in chain(draft.probes([name], _PROBES), draft.scan([name], f"Reading {name}")):
        greatest = max(greatest, np.nan_to_num(samples.fields[name][samples.present(name)]).max(initial=0))
        if greatest > 1.01:
            return
    if greatest > 0:
        raise PipelineError(f'fields: the boxes under "{name}" all lie within one pixel. Add `normalized: true`')


def _remove(draft: Draft, column: str) -> None:
    """It would not move with the boxes that are made of it."""
    draft.nesting = {name: tree for name, tree in draft.nesting.items() if tree != column}
    if column in names_in(draft.nesting):
        raise PipelineError(f'fields: columns: "{column}" is nested. Have the code that makes it give whole boxes')
    del draft.schema[column]
