"""Gives a pipeline's label its classes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Slice
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.classes import MAX_CLASSES, NUMBER, as_in_training, given_classes, sort_classes
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.sources.remembered import Remembered
from feedline_server.sources.scanning import column_as_text, scan_as_text
from feedline_server.sources.side_fields.asking import with_side_fields
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.categorical import NumberingStage
from feedline_server.steps.remembered import scanned


def number_classes(name: str, whole: Reader, builder: PipelineBuilder) -> None:
    """Turn a label's text into class numbers, or give its numbers class names.

    `whole` is the source before any split or limit, so that a label means the same in all of its parts.
    """
    field, context = builder.schema[name], builder.context
    if name in builder.fitted.get("categorical", ()):
        builder.schema[name] = replace(field, classes=tuple(builder.fitted["categorical"][name]))
        return
    owners = builder.owners(name)
    options = source_of_classes(name, builder)
    classes, classes_from = (options.classes, options.classes_from) if options else (None, None)
    if builder.from_trainer and field.is_text and (own := owners[-1][1].schema.get(name)) and own.classes:
        classes, classes_from = own.classes, None
    if field.classes is not None or field.shape or field.kind != "data" or classes == ():
        return
    known = classes if classes_from is None else context.classes_of(classes_from)
    if known is None and (builder.from_trainer or not field.is_text):
        return

    found = set() if builder.from_trainer else _distinct(name, builder.source, whole, builder)
    if not (field.is_text and owners[0][1].schema.get(name, field).missing is False):
        found = {value for value in found if value.strip() or value in (known or ())}  # The others are bad samples.
    # Numbers are the classes' places, unless classes are named by numbers. The values that this data happens to have
    # do not decide that, or a label could mean one thing in one split and another in the next.
    if known is not None and not field.is_text and not any(map(NUMBER.fullmatch, known)):
        if strangers := found - {str(number) for number in range(len(known))}:
            raise PipelineError(f'labels: "{name}" has the value {min(strangers)}, not one from 0 to {len(known) - 1}')
        builder.schema[name] = replace(field, classes=tuple(known))
        return
    names = given_classes(found, classes, classes_from, context, f'labels: "{name}"') or sort_classes(found)
    if known is None and all(source.dtype_of(name.removeprefix(source.prefix)) is None for source, _ in owners):
        _refuse_quantities(name, names)
    if known is None and (theirs := _training_classes(name, builder)):
        names = as_in_training(names, theirs, f'labels: "{name}"')
    builder.stages.append(NumberingStage({name: names}, strict=True))
    builder.schema[name] = Field(np.dtype(np.int64), classes=tuple(names))


def source_of_classes(name: str, builder: PipelineBuilder) -> Source | None:
    """Find the source whose `classes` or `classes_from` applies to a field, if there is one."""
    sources = (source for source, _ in builder.owners(name))
    return next((source for source in sources if (source.classes, source.classes_from) != (None, None)), None)


def _training_classes(name: str, builder: PipelineBuilder) -> list[str]:
    source = builder.others.training_source
    if source is None:
        return []
    reader = with_side_fields(open_source(source, builder.context), [name], builder.context)
    if name not in reader.schema or reader.schema[name].classes:
        return []
    return sort_classes({value for value in _distinct(name, source, reader, builder) if value.strip()})


def stored_labels(name: str, source: Source, reader: Reader, context: Context) -> set[str]:
    """Find the different values that a field has in a source's reader, as text."""
    blocks = scan_as_text(reader, name, context.progress, "labels")
    remembered = Remembered(source, reader, context)
    return set(remembered.value(f'the values of "{name}"', None, partial(_collect, name, blocks)))


def _distinct(name: str, source: Source, reader: Reader, builder: PipelineBuilder) -> set[str]:
    def collect(slices: Iterable[Slice]) -> list[str]:
        return _collect(name, (column_as_text(samples.fields[name][samples.good()]) for samples in slices))

    if name in builder.computed:
        return set(scanned(builder, [name], f"Reading {name}", collect))
    return stored_labels(name, source, reader, builder.context)


def _collect(name: str, blocks: Iterable[Iterable[str | None]]) -> list[str]:
    found: set[str | None] = set()
    for block in blocks:
        found.update(block)
        if len(found) > MAX_CLASSES:
            raise PipelineError(
                f'labels: "{name}" has more than {MAX_CLASSES:,} different values, too many for classes. '
                "To serve it as text, set `classes: []` on the source"
            )
    return [value for value in found if value is not None]


def _refuse_quantities(name: str, classes: Sequence[str]) -> None:
    """Refuse text labels that are mostly numbers, since class numbers would pass for the numbers that they spell."""
    numerals = [value for value in classes if NUMBER.fullmatch(value)]
    odd = [value for value in classes if not NUMBER.fullmatch(value) or "." in value]
    if odd and 2 * len(numerals) > len(classes):
        example = min(odd, key=lambda value: bool(NUMBER.fullmatch(value)))
        raise PipelineError(
            f'labels: "{name}" is text that is mostly numbers, with values such as "{example}". If it is a quantity, '
            f'set `dtypes: {{"{name}": float32}}` on the source, and remove what is no number or list it under '
            f'`missing:`. If these are classes, set `dtypes: {{"{name}": str}}`, or list them under `classes:`'
        )
