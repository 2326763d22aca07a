"""Gives a pipeline's label its classes: text becomes class numbers, and numbers can get names."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from feedline_server.errors import PipelineError
from feedline_server.samples import Field
from feedline_server.sources.base import Reader
from feedline_server.sources.classes import MAX_CLASSES, NUMBER, given_classes, sort_classes
from feedline_server.sources.scanning import column_as_text, scan_as_text
from feedline_server.steps.draft import Draft
from feedline_server.steps.lookup import Lookup

_log = logging.getLogger("feedline")


def number_classes(name: str, whole: Reader, draft: Draft) -> None:
    """`whole` is the source before any split or limit, so that labels mean the same in all of its parts."""
    field, context = draft.schema[name], draft.context
    if name in draft.fitted.get("categorical", ()):
        draft.schema[name] = replace(field, classes=tuple(draft.fitted["categorical"][name]))
        return
    owners = draft.owners(name)
    options = next((source for source, _ in owners if (source.classes, source.classes_from) != (None, None)), None)
    classes, classes_from = (options.classes, options.classes_from) if options else (None, None)
    if draft.from_trainer and field.is_text and (own := owners[-1][1].schema.get(name)) and own.classes:
        classes, classes_from = own.classes, None
    if field.classes is not None or field.shape or field.kind != "data" or classes == ():
        return
    known = classes if classes_from is None else context.classes_of(classes_from)
    if known is None and (draft.from_trainer or not field.is_text):
        return

    found = set() if draft.from_trainer else _distinct(name, whole, draft)
    # Numbers are the classes' places, unless classes are named by numbers. Never judged by the values that this data
    # happens to have, or a label could mean one thing in one split and another in the next.
    if known is not None and not field.is_text and not any(map(NUMBER.fullmatch, known)):
        if strangers := found - {str(number) for number in range(len(known))}:
            raise PipelineError(
                f'labels: "{name}" has the value {min(strangers) or "NaN"}, not one from 0 to {len(known) - 1}'
            )
        draft.schema[name] = replace(field, classes=tuple(known))
        return
    names = given_classes(found, classes, classes_from, context, f'labels: "{name}"') or sort_classes(found)
    if known is None:
        _question(name, names)
    draft.stages.append(Lookup({name: names}, strict=True))
    draft.schema[name] = Field(np.dtype(np.int64), classes=tuple(names))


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


def _question(name: str, classes: Sequence[str]) -> None:
    if "" in classes:
        _log.warning('Some samples have no "%s". They form the class "", which is label %d.', name, classes.index(""))
    words = [value for value in classes if value and not NUMBER.fullmatch(value)]
    if words and len(words) < len(classes) / 2:
        _log.warning(
            'The label "%s" is mostly numbers, but has values such as "%s", so it is served as %d classes. If it is a '
            "quantity, list those values under the source's `missing:`.",
            *(name, words[0], len(classes)),
        )
