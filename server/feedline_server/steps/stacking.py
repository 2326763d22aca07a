"""Makes the matrix of a `Stack`, in an order that related pipelines share and without losing values."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from feedline import FieldSpec
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.samples import Column, Field, Schema, Slice
from feedline_server.core.selection import Stack, as_list, match
from feedline_server.sources.folders.listing import natural_order
from feedline_server.sources.tabular.digits import PrecisionCheck, changes_whole_numbers
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.missing_values import refuse_missing
from feedline_server.steps.remembered import scanned

_WORTH_JOINING = 512  # In fewer rows, finding neighbours takes longer than copying each column.


def add_stack(builder: PipelineBuilder, stack: Stack, columns: list[str], role: str) -> FieldSpec:
    """Add the stage for a stack, and give the field that it makes.

    A matrix has no column names, so the columns' order must not depend on how a file or a request happens to list
    them.
    """
    if builder.from_trainer:
        if not len(builder.reader):
            raise UnknownFieldError(f"the {role} are a stack of fields")
        schema = {name: builder.schema[name] for name in sorted(columns, key=natural_order)}
        columns = match(stack.stack, schema, {}, role)
    columns = _in_shared_order(builder, stack, columns, role)
    builder.fitted.setdefault("stack", {})[role] = {"selection": stack.stack, "columns": columns}

    name = f"stacked {role}"
    while name in builder.schema:
        name += "'"
    places, width = {}, 0
    for column in columns:
        places[column] = slice(width, width + _width(column, builder.schema[column], role))
        width = places[column].stop
    field = Field(np.dtype(stack.dtype), (width,))
    _check_values(builder, columns, field.dtype, role)
    builder.stages.append(partial(_stack, name, places, width, field.dtype))
    builder.schema[name] = field
    return field.spec(name)


def _in_shared_order(builder: PipelineBuilder, stack: Stack, columns: list[str], role: str) -> list[str]:
    """Order the columns as a pipeline does that feeds the same model. Columns that are all named keep their order."""
    is_listed = columns == as_list(stack.stack)
    for other in [*builder.others.named, *filter(None, [builder.others.training])]:
        if (theirs := builder.others.fitted_in(other).get("stack", {}).get(role)) is None:
            continue
        ordered: list[str] = theirs["columns"]
        is_asked = other in builder.others.named and theirs["selection"] == stack.stack
        if not is_asked and (other != builder.others.training or is_listed or set(ordered).isdisjoint(columns)):
            continue
        if odd := set(columns) ^ set(ordered):
            has = f'has "{min(odd)}", unlike' if min(odd) in columns else f'lacks "{min(odd)}", unlike'
            raise PipelineError(
                f'{role}: the stack {has} that of the pipeline "{other}". List the columns that it is to have'
            )
        if not is_asked and ordered != columns:
            builder.others.taken[f"stacked {role}"] = digest_of_value(ordered)
        return ordered
    return columns


def _width(name: str, field: Field, role: str) -> int:
    """Count the matrix's columns that a field takes."""
    if field.is_text:
        raise PipelineError(
            f'{role}: "{name}" is text, so it cannot be stacked. Leave it out; or add the step `categorical` '
            "if it names categories, or else a `NumpyMap` that makes numbers of it, as for dates"
        )
    if None in field.shape:
        raise PipelineError(f'{role}: "{name}" varies in length, so it cannot be stacked. Give it a `pad_to`')
    return math.prod(size or 0 for size in field.shape)


def _stack(name: str, places: Mapping[str, slice], width: int, dtype: np.dtype[Any], samples: Slice) -> None:
    if samples.fields.keys() >= places.keys():
        matrix = samples.allocate(name, (width,), dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # Bad rows hold anything.
            for place, values in _joined([(place, samples.fields[column]) for column, place in places.items()]):
                matrix[:, place] = values.reshape(len(matrix), -1)


def _joined(columns: list[tuple[slice, Column]]) -> Iterator[tuple[slice, Column]]:
    """Make one view of neighbouring columns that lie side by side in memory, as a table's do, to copy them at once."""
    if len(columns[0][1]) < _WORTH_JOINING:
        yield from columns
        return

    def origin(item: tuple[slice, Column]) -> object:
        place, column = item
        if column.ndim > 1 or column.base is None:
            return place.start
        return id(column.base), column.dtype, column.strides, column.ctypes.data - place.start * column.itemsize

    for _, group in groupby(columns, origin):
        (place, first), *others = group
        if others:
            place = slice(place.start, others[-1][0].stop)
            first = as_strided(first, (len(first), 1 + len(others)), (*first.strides, first.itemsize))
        yield place, first


def _check_values(builder: PipelineBuilder, columns: Sequence[str], dtype: np.dtype[Any], role: str) -> None:
    """Refuse columns that have missing values, or values that the matrix's dtype would round."""
    refuse_missing(builder, columns, role)
    narrowed = [name for name in columns if not _always_fits(builder.schema[name].dtype, dtype)]
    if not narrowed or builder.reader.live:
        return
    plan = builder.plan(narrowed, shortest=True)
    if builder.from_trainer or builder.reader.unfilled is not None or plan.runs_code or plan.decodes_any:
        builder.stages.append(partial(_mark_rounded, narrowed, dtype, role))
        return
    refuse = partial(_refuse_rounded, builder.schema, narrowed, dtype, role)
    scanned(builder, narrowed, f"Checking the stack of {role}", refuse, dtype.name)


def _refuse_rounded(
    schema: Schema, narrowed: Sequence[str], dtype: np.dtype[Any], role: str, blocks: Iterable[Slice]
) -> None:
    digits = {name: PrecisionCheck(name) for name in narrowed if schema[name].dtype == np.float64 != dtype}
    for samples in blocks:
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
    """Mark the samples that the stack would round, where values are not known before they are served."""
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
