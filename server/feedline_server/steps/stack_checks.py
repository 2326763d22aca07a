"""Refuses a stack whose matrix would not hold what its columns do."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Slice
from feedline_server.sources.tabular.digits import Digits, changes_whole_numbers
from feedline_server.steps.draft import Draft
from feedline_server.steps.missing_values import refuse_missing


def check_stack(draft: Draft, columns: Sequence[str], dtype: np.dtype[Any], role: str) -> None:
    """For fields of numbers that have a fixed shape, before the stage that stacks them is added."""
    refuse_missing(draft, columns, role)
    narrowed = [name for name in columns if not _always_fits(draft.schema[name].dtype, dtype)]
    if not narrowed or draft.reader.live:
        return
    way = draft.route(narrowed, shortest=True)
    if draft.from_trainer or draft.reader.unfilled is not None or way.runs_code or way.renders:
        draft.stages.append(partial(_mark_rounded, narrowed, dtype, role))
        return
    digits = {name: Digits(name) for name in narrowed if draft.schema[name].dtype == np.float64 != dtype}
    for samples in draft.scan(narrowed, f"Checking the stack of {role}"):
        good = samples.good() if samples.bad else slice(None)
        for name in narrowed:
            values = samples.fields[name][good].ravel()
            if (wrong := changes_whole_numbers(values, dtype)).any():
                raise PipelineError(_rounding(name, values[wrong.argmax()], dtype, role))
            if name in digits:
                digits[name].add(values)
    for name, seen in digits.items():
        if seen.lost:
            raise PipelineError(_rounding(name, seen.lost, dtype, role))


def _always_fits(own: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    return own.itemsize <= dtype.itemsize if own.kind == "f" else own.itemsize < dtype.itemsize


def _mark_rounded(names: Sequence[str], dtype: np.dtype[Any], role: str, samples: Slice) -> None:
    """For values that are only known when they are served."""
    for name in (name for name in names if name in samples.fields):
        column = samples.fields[name]
        for place in np.argwhere(changes_whole_numbers(column, dtype)):
            samples.mark_bad(int(place[0]), "unsupported", _rounding(name, column[tuple(place)], dtype, role))


def _rounding(name: str, value: object, dtype: np.dtype[Any], role: str) -> str:
    wider = "No `dtype` is wider" if dtype == np.float64 else "Or give the stack `dtype: float64`"
    return (
        f'{role}: "{name}" has values such as {value}, which a stack of {dtype} would round. Add the step '
        f'`standardize`, which works in float64, or leave "{name}" out. {wider}. To accept the rounding, add '
        f'the step `cast: {{dtype: {dtype}, fields: "{name}"}}`'
    )
