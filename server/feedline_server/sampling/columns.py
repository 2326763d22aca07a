"""Reads each sample's class and weight."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from feedline_server.columns import first_difference
from feedline_server.errors import PipelineError
from feedline_server.pipeline import Pipeline
from feedline_server.samples import Field, Ids, Slice
from feedline_server.sampling.orders import Weights
from feedline_server.selection import match
from feedline_server.sources.base import Reader
from feedline_server.sources.classes import MAX_CLASSES, names_by_value
from feedline_server.sources.scanning import column_as_text, probes, scan
from feedline_server.sources.wrappers import Picked, ids_in
from feedline_server.steps import NumpyMap
from feedline_server.steps.draft import Draft
from feedline_server.steps.stages import Rewrite

_PROBES = 64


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
        if name in draft.drawn or (after_steps and self._varies_with_seed(name)):
            raise PipelineError(f'{option}: "{name}" depends on a random draw, so it cannot decide the order')
        if after_steps:
            self._note_skipped_code(name, option)
            return name, field, self._checked(draft.scan([name], f"Reading {name}"), option)
        reader = whole if (ids := ids_in(whole, draft.reader)) is None else Picked(whole, ids)
        return name, field, self._checked(scan(reader, [name], draft.context.progress, f"Reading {name}"), option)

    def _may_be_changed(self, name: str) -> bool:
        draft = self._draft
        if name in draft.made:
            return True
        if name in draft.fitted.get("categorical", ()):  # In a label, it may have made one class of the rare values.
            return draft.schema[name].classes is not None
        # What a `NumpyMap` changes is known from a few samples, and it may change only a rare class.
        return self._runs_python and name not in draft.fitted.get("standardize", ())

    def _varies_with_seed(self, name: str) -> bool:
        """Code may make it of an image that a random step has changed."""
        draft, way = self._draft, self._draft.route([name], shortest=True)
        if draft.random_step is None or not way.runs_code:
            return False
        again = (replace(s, keys=replace(s.keys, seed=1)) for s in probes(draft.reader, way.fields, _PROBES))
        pairs = zip(draft.probes([name], _PROBES), map(way.process, again), strict=True)
        return any(first_difference(one, other, name) is not None for one, other in pairs)

    def _note_skipped_code(self, name: str, option: str) -> None:
        """To run it on all samples, every image would have to be decoded at each start."""
        kept = set(map(id, self._draft.route([name], shortest=True).stages))
        if any(isinstance(s, Rewrite) and not s.exact and id(s) not in kept for s in self._draft.stages):
            self._draft.notes.append(
                f'{option}: "{name}" is read from before a NumpyMap that left it alone in the samples tried. If that '
                "changes it in others, put `cache` right after it, or use a Map"
            )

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
