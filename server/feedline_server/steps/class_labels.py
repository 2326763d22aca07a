"""Gives a pipeline's label its classes: text becomes class numbers, and numbers can get names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field
from feedline_server.sources.base import Reader, Source
from feedline_server.sources.classes import MAX_CLASSES, NUMBER, as_in_training, given_classes, sort_classes
from feedline_server.sources.opening import open_source
from feedline_server.sources.scanning import column_as_text, scan_as_text
from feedline_server.steps.draft import Draft
from feedline_server.steps.lookup import Lookup


def number_classes(name: str, whole: Reader, draft: Draft) -> None:
    """`whole` is the source before any split or limit, so that labels mean the same in all of its parts."""
    field, context = draft.schema[name], draft.context
    if name in draft.fitted.get("categorical", ()):
        draft.schema[name] = replace(field, classes=tuple(draft.fitted["categorical"][name]))
        return
    owners = draft.owners(name)
    options = class_options(name, draft)
    classes, classes_from = (options.classes, options.classes_from) if options else (None, None)
    if draft.from_trainer and field.is_text and (own := owners[-1][1].schema.get(name)) and own.classes:
        classes, classes_from = own.classes, None
    if field.classes is not None or field.shape or field.kind != "data" or classes == ():
        return
    known = classes if classes_from is None else context.classes_of(classes_from)
    if known is None and (draft.from_trainer or not field.is_text):
        return

    found = set() if draft.from_trainer else _distinct(name, whole, draft)
    if not (field.is_text and owners[0][1].schema.get(name, field).missing is False):
        found = {value for value in found if value.strip() or value in (known or ())}  # The others are bad samples.
    # Numbers are the classes' places, unless classes are named by numbers. Never judged by the values that this data
    # happens to have, or a label could mean one thing in one split and another in the next.
    if known is not None and not field.is_text and not any(map(NUMBER.fullmatch, known)):
        if strangers := found - {str(number) for number in range(len(known))}:
            raise PipelineError(f'labels: "{name}" has the value {min(strangers)}, not one from 0 to {len(known) - 1}')
        draft.schema[name] = replace(field, classes=tuple(known))
        return
    names = given_classes(found, classes, classes_from, context, f'labels: "{name}"') or sort_classes(found)
    if known is None and all(source.dtype_of(name.removeprefix(source.prefix)) is None for source, _ in owners):
        _refuse_quantities(name, names)
    if known is None and (theirs := _training_classes(name, draft)):
        names = as_in_training(names, theirs, f'labels: "{name}"')
    draft.stages.append(Lookup({name: names}, strict=True))
    draft.schema[name] = Field(np.dtype(np.int64), classes=tuple(names))


def class_options(name: str, draft: Draft) -> Source | None:
    """The source that says what the classes of a field are, if one does."""
    sources = (source for source, _ in draft.owners(name))
    return next((source for source in sources if (source.classes, source.classes_from) != (None, None)), None)


def _training_classes(name: str, draft: Draft) -> list[str]:
    reader = None if draft.training_source is None else open_source(draft.training_source, draft.context)
    if reader is None or name not in reader.schema:
        return []
    return sort_classes({value for value in _distinct(name, reader, draft) if value.strip()})


def _distinct(name: str, reader: Reader, draft: Draft) -> set[str]:
    found: set[str | None] = set()
    blocks: Iterable[Iterable[str | None]] = scan_as_text(reader, name, draft.context.progress, "labels")
    if name in draft.made:
        slices = draft.scan([name], f"Reading {name}")
        blocks = (column_as_text(samples.fields[name][samples.good()]) for samples in slices)
    for block in blocks:
        found.update(block)
        if len(found) > MAX_CLASSES:
            raise PipelineError(
                f'labels: "{name}" has more than {MAX_CLASSES:,} different values, too many for classes. '
                "To serve it as text, set `classes: []` on the source"
            )
    return {value for value in found if value is not None}


def _refuse_quantities(name: str, classes: Sequence[str]) -> None:
    """Class numbers would pass for the numbers that the text spells."""
    numerals = [value for value in classes if NUMBER.fullmatch(value)]
    odd = [value for value in classes if not NUMBER.fullmatch(value) or "." in value]
    if odd and 2 * len(numerals) > len(classes):
        example = min(odd, key=lambda value: bool(NUMBER.fullmatch(value)))
        raise PipelineError(
            f'labels: "{name}" is text that is mostly numbers, with values such as "{example}". If it is a quantity, '
            f'set `dtypes: {{"{name}": float32}}` on the source, and remove what is no number or list it under '
            f'`missing:`. If these are classes, set `dtypes: {{"{name}": str}}`, or list them under `classes:`'
        )
