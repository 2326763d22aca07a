"""Keeps missing values from reaching trainers as labels or as numbers."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Field, Schema, Slice
from feedline_server.sources.reader import ReaderWrapper
from feedline_server.sources.scanning import scan
from feedline_server.sources.tabular.chunks import NOT_A_TIME
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.labels import source_of_classes
from feedline_server.steps.remembered import scanned


def refuse_missing(
    builder: PipelineBuilder, names: Collection[str], role: str, advice: str = "", keeps_nan: bool = True
) -> None:
    """Refuse fields of numbers that still have missing values after any split, filter or code so far."""
    stored = {name: field for name, field in _stored(builder).items() if field.missing and field.kind == "data"}
    if not (suspects := [name for name in names if name in stored and not stored[name].is_text]):
        return
    # An empty label makes its row bad, and then the row's other gaps do not matter.
    labels = [name for name in builder.labels if name in stored and builder.schema[name].kind == "data"]

    def refuse(blocks: Iterable[Slice]) -> None:
        for samples in blocks:
            for name in suspects:
                if (rows := _rows_missing(samples, name)).any():
                    (key,) = builder.reader.keys(samples.ids[rows][:1])
                    nan = f', or ask for NaN with `defaults: {{"{name}": .nan}}`' if keeps_nan else ""
                    raise PipelineError(
                        f'{role}: "{name}" has missing values, the first in {key}. Say on the source what stands for '
                        f'them, as with `defaults: {{"{name}": 0}}`{nan}{advice and ". "}{advice}'
                    )

    scanned(builder, {*suspects, *labels}, "Looking for missing values", refuse, sorted(suspects))


def mark_empty_labels(builder: PipelineBuilder) -> bool:
    """Add a stage that makes a sample bad if its label is empty. If all are empty, add none and return True."""
    stored, labels = _stored(builder), builder.labels
    suspects = [name for name in labels if name in stored and _may_be_empty(name, stored[name], builder)]
    if not suspects:
        return False
    # Users' code is slow, so it is only run here where it decides whether there are labels at all.
    purpose, numbered = "Looking for empty labels", {name for name in suspects if builder.schema[name].classes}
    count = partial(_count_empty, names=suspects, numbered=numbered)
    before_code = builder.plan(suspects, shortest=True).runs_code and builder.reader.schema.keys() >= set(suspects)
    if before_code:
        empty, good = count(scan(builder.reader, suspects, builder.context.progress, purpose))
    if not before_code or min(empty.values()) == good:
        empty, good = scanned(builder, suspects, purpose, count)
    all_empty = good > 0 and all(empty.get(name) == good for name in labels)
    # A table has made floats of whole numbers, to have NaN for the missing ones.
    wholes = {name: stored[name].whole if name not in builder.computed else None for name in suspects}
    changed = {name: wholes[name] for name in suspects if empty[name] or wholes[name]}
    if not changed:
        return all_empty
    # A stored class's -1 is in the source's fingerprint, and saved states hold no digest of its being left out.
    if any(whole or not stored[name].classes for name, whole in changed.items()):
        builder.reader = reader = ReaderWrapper(builder.reader)
        labelling = digest_of_value([reader.fingerprint.get("labels"), empty, sorted(changed)])
        reader.fingerprint = {**reader.fingerprint, "labels": labelling}
    if all_empty:
        builder.notes.append(f'served without labels, since "{labels[0]}" is empty in every sample')
        return True
    builder.notes += [f'the label "{name}" is empty in {n:,} of the samples' for name, n in empty.items() if n]
    builder.stages.append(partial(_mark_empty, changed, numbered))
    for name, dtype in changed.items():
        builder.schema[name] = replace(builder.schema[name], dtype=dtype or builder.schema[name].dtype)
    return False


def _count_empty(
    blocks: Iterable[Slice], names: Collection[str], numbered: Collection[str]
) -> tuple[dict[str, int], int]:
    """Count the good samples in which each field is missing, and all good samples."""
    empty, good = dict.fromkeys(names, 0), 0
    for samples in blocks:
        good += int(samples.good().sum())
        for name in names:
            empty[name] += int(_rows_missing(samples, name, is_class=name in numbered).sum())
    return empty, good


def _stored(builder: PipelineBuilder) -> Schema:
    """Give the source's own fields, or none for a trainer's items, which are not checked for missing values."""
    return {} if builder.from_trainer else builder.source_schema


def _may_be_empty(name: str, stored: Field, builder: PipelineBuilder) -> bool:
    """Whether a label could be empty, so that a pass over the samples is needed."""
    field = builder.schema[name]
    if {field.kind, stored.kind} != {"data"} or field.ragged or builder.reader.live or (field.is_text and field.shape):
        return False
    if not field.is_text:
        return bool(stored.missing or stored.whole)
    classes = options.classes if (options := source_of_classes(name, builder)) else None
    if stored.missing is None:  # Outside tables, only classes are worth a pass over the samples.
        return builder.labels == [name] and name not in builder.computed and classes != () and "" not in (classes or ())
    return stored.missing and "" not in (classes or ())


def _rows_missing(samples: Slice, name: str, *, is_class: bool = False) -> NDArray[np.bool_]:
    column = samples.fields[name]
    if column.dtype == object:
        missing = np.fromiter((isinstance(v, str | bytes) and not v.strip() for v in column.flat), bool, column.size)
    elif is_class and column.dtype.kind == "i":
        missing = column < 0
    elif column.dtype == np.int64:
        missing = column == NOT_A_TIME
    else:
        missing = np.isnan(column)
    return np.asarray(missing.reshape(len(samples), column.size // len(samples)).any(axis=1) & samples.good())


def _mark_empty(dtypes: Mapping[str, np.dtype[Any] | None], numbered: Collection[str], samples: Slice) -> None:
    for name in (name for name in dtypes if name in samples.fields and len(samples)):
        for row in np.flatnonzero(_rows_missing(samples, name, is_class=name in numbered)).tolist():
            samples.mark_bad(row, "missing", f'its label "{name}" is empty')
        if (dtype := dtypes[name]) is not None:
            samples.fields[name] = np.nan_to_num(samples.fields[name]).astype(dtype)
