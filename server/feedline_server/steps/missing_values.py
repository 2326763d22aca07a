"""Keeps a table's missing values from reaching the trainer as if they were values: as labels, or among numbers."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.sources.opening import open_source
from feedline_server.sources.scanning import scan
from feedline_server.sources.tabular.casting import NOT_A_TIME
from feedline_server.sources.wrappers import Wrapper
from feedline_server.steps.class_labels import class_options
from feedline_server.steps.draft import Draft


def refuse_missing(draft: Draft, names: Collection[str], role: str, advice: str = "", keeps_nan: bool = True) -> None:
    """Goes by the samples as they are by now, since a split, a filter or users' code may have removed the gaps."""
    stored = {name: field for name, field in _stored(draft).items() if field.missing and field.kind == "data"}
    if not (suspects := [name for name in names if name in stored and not stored[name].is_text]):
        return
    # An empty label makes its row bad, and then the row's other gaps do not matter.
    labels = [name for name in draft.labels if name in stored and draft.schema[name].kind == "data"]
    for samples in draft.scan({*suspects, *labels}, "Looking for missing values"):
        for name in suspects:
            if (rows := _rows_missing(samples, name)).any():
                (key,) = draft.reader.keys(samples.ids[rows][:1])
                nan = f', or ask for NaN with `defaults: {{"{name}": .nan}}`' if keeps_nan else ""
                raise PipelineError(
                    f'{role}: "{name}" has missing values, the first in {key}. Say on the source what stands for them, '
                    f'as with `defaults: {{"{name}": 0}}`{nan}{advice and ". "}{advice}'
                )


def mark_unlabelled(draft: Draft) -> None:
    """Makes a sample bad if its label is empty. If all are, the pipeline has no labels."""
    stored, labels = _stored(draft), draft.labels
    suspects = [name for name in labels if name in stored and _may_be_empty(name, stored[name], draft)]
    if not suspects:
        return
    # Users' code is slow, so it is only run here where it decides whether there are labels at all.
    purpose, before_code = "Looking for empty labels", draft.route(suspects, shortest=True).runs_code
    if before_code := before_code and draft.reader.schema.keys() >= set(suspects):
        empty, good = _count_empty(scan(draft.reader, suspects, draft.context.progress, purpose), suspects)
    if not before_code or min(empty.values()) == good:
        empty, good = _count_empty(draft.scan(suspects, purpose), suspects)
    draft.unlabelled = good > 0 and all(empty.get(name) == good for name in labels)
    # A table has made floats of whole numbers, to have NaN for the missing ones.
    wholes = {name: stored[name].whole if name not in draft.made else None for name in suspects}
    changed = {name: wholes[name] for name in suspects if empty[name] or wholes[name]}
    if not changed:
        return
    draft.reader = reader = Wrapper(draft.reader)
    labelling = digest_of_value([reader.fingerprint.get("labels"), empty, sorted(changed)])
    reader.fingerprint = {**reader.fingerprint, "labels": labelling}
    if draft.unlabelled:
        draft.notes.append(f'served without labels, since "{labels[0]}" is empty in every sample')
        return
    draft.notes += [f'the label "{name}" is empty in {n:,} of the samples' for name, n in empty.items() if n]
    draft.stages.append(partial(_mark, changed))
    for name, dtype in changed.items():
        draft.schema[name] = replace(draft.schema[name], dtype=dtype or draft.schema[name].dtype)


def _count_empty(blocks: Iterable[Slice], names: Collection[str]) -> tuple[dict[str, int], int]:
    """In how many good samples each field is missing, and how many good samples there are."""
    empty, good = dict.fromkeys(names, 0), 0
    for samples in blocks:
        good += int(samples.good().sum())
        for name in names:
            empty[name] += int(_rows_missing(samples, name).sum())
    return empty, good


def _stored(draft: Draft) -> Schema:
    """The source's fields. What trainers send is theirs to judge."""
    return {} if draft.from_trainer else open_source(draft.source, draft.context).schema


def _may_be_empty(name: str, stored: Field, draft: Draft) -> bool:
    field = draft.schema[name]
    if {field.kind, stored.kind} != {"data"} or field.ragged or draft.reader.live or (field.is_text and field.shape):
        return False
    if not field.is_text:
        return bool(stored.missing or stored.whole)
    classes = options.classes if (options := class_options(name, draft)) else None
    if stored.missing is None:  # Outside tables, only classes are worth a pass over the samples.
        return draft.labels == [name] and name not in draft.made and classes != () and "" not in (classes or ())
    return stored.missing and "" not in (classes or ())


def _rows_missing(samples: Slice, name: str) -> NDArray[np.bool_]:
    column = samples.fields[name]
    if column.dtype == object:
        missing = np.fromiter((isinstance(v, str | bytes) and not v.strip() for v in column.flat), bool, column.size)
    elif column.dtype == np.int64:
        missing = column == NOT_A_TIME
    else:
        missing = np.isnan(column)
    return np.asarray(missing.reshape(len(samples), column.size // len(samples)).any(axis=1) & samples.good())


def _mark(dtypes: Mapping[str, np.dtype[Any] | None], samples: Slice) -> None:
    for name in (name for name in dtypes if name in samples.fields and len(samples)):
        for row in np.flatnonzero(_rows_missing(samples, name)).tolist():
            samples.mark_bad(row, "missing", f'its label "{name}" is empty')
        if (dtype := dtypes[name]) is not None:
            samples.fields[name] = np.nan_to_num(samples.fields[name]).astype(dtype)
