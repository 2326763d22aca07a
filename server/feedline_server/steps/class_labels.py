"""Gives a pipeline's label its classes: text becomes class numbers, and numbers can get names."""

import logging
from dataclasses import replace

import numpy as np

from feedline_server.errors import PipelineError
from feedline_server.samples import Field
from feedline_server.sources.base import Reader, Source
from feedline_server.sources.classes import given_classes, sort_classes
from feedline_server.sources.scanning import scan_as_text
from feedline_server.steps.draft import Draft
from feedline_server.steps.lookup import Lookup

MAX_CLASSES = 1_000_000
_log = logging.getLogger("feedline")


def number_classes(name: str, source: Source, whole: Reader, draft: Draft) -> None:
    """`whole` is the source before any split or limit, so that labels mean the same in all of its parts."""
    field, context = draft.schema[name], draft.context
    if name in draft.fitted.get("categorical", ()):
        draft.schema[name] = replace(field, classes=tuple(draft.fitted["categorical"][name]))
        return
    options = next((part for part in source.parts() if part.classes or part.classes_from is not None), source)
    classes, classes_from = options.classes, options.classes_from
    if field.classes is not None or field.shape or field.kind != "data" or classes == ():
        return
    known = classes if classes_from is None else context.classes_of(classes_from)
    if known is None and (draft.from_trainer or not field.is_text):
        return

    found = set() if draft.from_trainer else _distinct(name, whole, draft)
    if known is not None and not field.is_text and not (found and found <= set(known)):
        # The numbers are not the classes' names, so they are their places.
        if strangers := found - {str(number) for number in range(len(known))}:
            raise PipelineError(
                f'labels: "{name}" has the value {min(strangers)}, and the classes run from 0 to {len(known) - 1}'
            )
        draft.schema[name] = replace(field, classes=tuple(known))
        return
    names = given_classes(found, classes, classes_from, context, f'labels: "{name}"') or sort_classes(found)
    if "" in found:
        _log.warning('Some samples have no "%s". They form the class "", which is label %d.', name, names.index(""))
    draft.stages.append(Lookup({name: names}, strict=True))
    draft.schema[name] = Field(np.dtype(np.int64), classes=tuple(names))


def _distinct(name: str, reader: Reader, draft: Draft) -> set[str]:
    found: set[str | None] = set()
    for block in scan_as_text(reader, name, draft.context.progress, "labels"):
        found.update(block)
        if len(found) > MAX_CLASSES:
            raise PipelineError(
                f'labels: "{name}" has more than {MAX_CLASSES:,} different values, too many for classes. '
                "To serve it as text, set `classes: []` on the source"
            )
    return {value for value in found if value is not None}
