"""Reads each sample's class and weight."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from feedline import BadDataError
from feedline_server.core.columns import first_difference
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column, Field, Ids, Slice
from feedline_server.core.selection import match
from feedline_server.host.progress import silent
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.pipelines.sampling.orders import Weights
from feedline_server.sources.base import Reader
from feedline_server.sources.classes import MAX_CLASSES, names_by_value
from feedline_server.sources.scanning import column_as_text, scan
from feedline_server.sources.wrappers import Picked, ids_in
from feedline_server.steps import NumpyMap
from feedline_server.steps.draft import Draft


@dataclass(frozen=True)
class Classes:
    numbers: Ids
    """For each sample. They go by first appearance, and so do not depend on how labels are numbered."""
    names: list[str]
    unseen: list[str]
    """Classes of the field that no sample has."""


class Columns:
    """A field is read as the source has it, unless the steps may have changed its meaning. So `standardize` cannot
    shift weights, a `Map` may drop them, and a cache is neither read through nor changes the order."""

    def __init__(self, definition: Pipeline, whole: Reader, draft: Draft) -> None:
        self._draft, self._whole, self._fail = draft, whole, definition.on_error == "fail"
        self._runs_python = any(isinstance(step, NumpyMap) for step in definition.steps)
        self.readable: NDArray[np.bool_] = np.ones(len(draft.reader), np.bool_)
        """False for the samples that were bad in a field that has been read."""

    def classes(self, asked: str) -> Classes:
        name, field, blocks = self._open(asked, "sampling.balance")
        seen: dict[str, int] = {}
        numbers = np.zeros(len(self.readable), np.int64)
        for samples, good in blocks:
            values = samples.fields[name][good].ravel()
            if field.dtype.kind == "f" and (odd := np.flatnonzero(values != np.rint(values))).size:
                raise PipelineError(
                    f'sampling.balance: "{name}" is {values[odd[0]]:g} in {self._key(samples.ids[good][odd[0]])!r}, '
                    "and a class is a whole number or text"
                )
            numbers[samples.ids[good]] = [seen.setdefault(value, len(seen)) for value in column_as_text(values)]
            if len(seen) > MAX_CLASSES:
                raise PipelineError(f'sampling.balance: "{name}" has more than {MAX_CLASSES:,} different values')
        named = names_by_value(field, field.classes or self._draft.schema.get(name, field).classes or ())
        names = [named.get(value, value) for value in seen]
        return Classes(numbers, names, [text for value, text in named.items() if value not in seen])

    def weights(self, asked: str) -> Weights:
        name, field, blocks = self._open(asked, "sampling.weights")
        if field.is_text or field.classes:
            raise PipelineError(f'sampling.weights: "{name}" holds text or classes. To go by those, use `balance`')
        weights = np.zeros(len(self.readable))
        for samples, good in blocks:
            weights[samples.ids[good]] = samples.fields[name][good].ravel()
        if (wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
            value = weights[wrong[0]]
            raise PipelineError(
                f'sampling.weights: "{name}" is {"missing or NaN" if np.isnan(value) else f"{value:g}"} in '
                f"{self._key(wrong[0])!r}, and a weight is a finite number of at least 0"
                + ". The source's `defaults:` can stand in for missing ones"
                * bool(np.isnan(value))
            )
        return weights

    def _open(self, asked: str, option: str) -> tuple[str, Field, Iterator[tuple[Slice, NDArray[np.bool_]]]]:
        draft, whole = self._draft, self._whole
        name, *others = match(asked, draft.schema | whole.schema, whole.aliases, option)
        after_steps = name not in whole.schema or (name in draft.schema and self._may_be_changed(name))
        field = (draft.schema if after_steps else whole.schema)[name]
        if others or field.shape not in ((), (1,)) or field.kind != "data":
            raise PipelineError(f'{option}: "{asked}" must be one field, with one number or text for each sample')
        if name in draft.drawn:
            raise PipelineError(_drawn(option, name))
        if after_steps:
            return name, field, self._checked(self._after_steps(draft, name, option), option)
        if self._runs_python and name in draft.unscaled:
            before = draft.unscaled[name].fork()
            before.reader = self._narrowed(before.reader)
            return name, before.schema[name], self._checked(self._after_steps(before, name, option), option)
        blocks = scan(self._narrowed(whole), [name], draft.context.progress, f"Reading {name}")
        return name, field, self._checked(blocks, option)

    def _narrowed(self, reader: Reader) -> Reader:
        """To the samples that are served."""
        return reader if (ids := ids_in(reader, self._draft.reader)) is None else Picked(reader, ids)

    def _may_be_changed(self, name: str) -> bool:
        draft = self._draft
        if name in draft.made:
            return True
        if name in draft.fitted.get("categorical", ()):  # In a label, it may have made one class of the rare values.
            return self._runs_python or draft.schema[name].classes is not None
        # Only running a `NumpyMap` on every sample shows what it changes.
        return self._runs_python and name not in draft.unscaled

    def _after_steps(self, draft: Draft, name: str, option: str) -> Iterator[Slice]:
        """Code may make the field of a draw, or of an image that a random step has changed. Two seeds show that at
        start-up unless it is very rare, and streams fail if they meet it all the same."""
        way, blocks = draft.route([name], shortest=True), draft.scan([name], f"Reading {name}")
        if way.renders and way.runs_code:
            draft.notes.append(
                f'{option}: every image is decoded at each start, since code on it may change "{name}". `cache` after '
                "that code spares this, and so does code of the form `record | {'image': ...}`"
            )
        if not (draft.may_draw and way.runs_code):
            yield from blocks
            return
        values, good = [], []
        quiet = draft.fork()
        quiet.context = replace(draft.context, progress=silent)
        for samples, again in zip(blocks, quiet.scan([name], "", seed=1), strict=True):
            if first_difference(samples, again, name) is not None:
                raise PipelineError(_drawn(option, name))
            values.append(samples.fields[name].copy())
            good.append(samples.good())
            yield samples
        draft.checks.setdefault(name, partial(_as_read, option, name, np.concatenate(values), np.concatenate(good)))

    def _checked(self, blocks: Iterator[Slice], option: str) -> Iterator[tuple[Slice, NDArray[np.bool_]]]:
        for samples in blocks:
            if samples.bad and self._fail:  # No stream would ever come to it, and so none would fail.
                row = min(samples.bad)
                cause = samples.bad[row].cause
                raise PipelineError(f"{option}: the sample {self._key(samples.ids[row])!r} is bad: {cause}")
            self.readable[samples.ids] &= (good := samples.good())
            yield samples, good

    def _key(self, number: int) -> str:
        return self._draft.reader.keys(np.array([number]))[0]


def _drawn(option: str, name: str) -> str:
    return f'{option}: "{name}" depends on a random draw, so it cannot decide the order'


def _as_read(option: str, name: str, values: Column, good: NDArray[np.bool_], samples: Slice) -> None:
    differs = (samples.fields[name] != values[samples.ids]).ravel() & samples.good() & good[samples.ids]
    if differs.any():
        raise BadDataError(f"{_drawn(option, name)}. It has changed in {samples.locate(samples.ids[differs])[0]!r}")
