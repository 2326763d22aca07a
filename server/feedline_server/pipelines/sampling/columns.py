"""Reads each sample's class and weight, which decide a weighted order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from feedline import BadDataError
from feedline_server.core.columns import first_difference
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Column, Field, Slice
from feedline_server.core.selection import match
from feedline_server.host.progress import silent
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.pipelines.sampling.orders import Weights
from feedline_server.sources.classes import MAX_CLASSES, names_by_value
from feedline_server.sources.reader import Reader, SubsetReader, ids_in
from feedline_server.sources.scanning import column_as_text, scan
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.numpy_map import NumpyMap
from feedline_server.steps.stages import Stage


@dataclass(frozen=True)
class SampleClasses:
    numbers: NDArray[np.int32]
    """Each sample's class. Classes are numbered by first appearance, so the labels' numbering does not matter."""
    names: list[str]
    unseen: list[str]
    """The field's classes that no sample has."""


class SamplingColumns:
    """Reads the fields that `sampling` names, from the source unless the steps may have changed their meaning.

    That way `standardize` cannot shift weights, a `Map` may drop them, and a cache does not change the order.
    """

    def __init__(self, definition: Pipeline, whole: Reader, builder: PipelineBuilder) -> None:
        self._builder, self._whole, self._fail = builder, whole, definition.on_error == "fail"
        self._runs_python = any(isinstance(step, NumpyMap) for step in definition.steps)
        self.checks: dict[str, Stage] = {}
        """By field, what streams run on each slice to see that the field is still as it was read here."""
        self._classes: dict[str, SampleClasses] = {}  # Each phase of a schedule asks again.
        self._weights: dict[str, Weights] = {}

    @cached_property
    def readable(self) -> NDArray[np.bool_]:
        """False for the samples that were bad in a field that has been read."""
        return np.ones(len(self._builder.reader), np.bool_)

    def classes(self, asked: str) -> SampleClasses:
        if asked not in self._classes:
            self._classes[asked] = self._read_classes(asked)
        return self._classes[asked]

    def weights(self, asked: str) -> Weights:
        if asked not in self._weights:
            self._weights[asked] = self._read_weights(asked)
        return self._weights[asked]

    def _read_classes(self, asked: str) -> SampleClasses:
        name, field, blocks = self._open(asked, "sampling.balance")
        seen: dict[str, int] = {}
        numbers = np.zeros(len(self.readable), np.int32)
        for samples, good in blocks:
            values = samples.fields[name][good].ravel()
            if field.dtype.kind == "f" and (odd := np.flatnonzero(values != np.rint(values))).size:
                raise PipelineError(
                    f'sampling.balance: "{name}" is {values[odd[0]]:g} in {self._key(samples.ids[good][odd[0]])!r}, '
                    "and a class is a whole number or text"
                )
            texts = column_as_text(values)
            for text in dict.fromkeys(texts):
                seen.setdefault(text, len(seen))
            numbers[samples.ids[good]] = np.fromiter(map(seen.__getitem__, texts), np.int32, len(texts))
            if len(seen) > MAX_CLASSES:
                raise PipelineError(f'sampling.balance: "{name}" has more than {MAX_CLASSES:,} different values')
        named = names_by_value(field, field.classes or self._builder.schema.get(name, field).classes or ())
        names = [named.get(value, value) for value in seen]
        return SampleClasses(numbers, names, [text for value, text in named.items() if value not in seen])

    def _read_weights(self, asked: str) -> Weights:
        name, field, blocks = self._open(asked, "sampling.weights")
        if field.is_text or field.classes:
            raise PipelineError(f'sampling.weights: "{name}" holds text or classes. To go by those, use `balance`')
        weights = np.zeros(len(self.readable))
        for samples, good in blocks:
            weights[samples.ids[good]] = samples.fields[name][good].ravel()
        if (wrong := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
            value, advice = f"{weights[wrong[0]]:g}", ""
            if np.isnan(weights[wrong[0]]):
                value, advice = "missing or NaN", ". The source's `defaults:` can stand in for missing ones"
            raise PipelineError(
                f'sampling.weights: "{name}" is {value} in {self._key(wrong[0])!r}, and a weight is a finite number '
                f"of at least 0{advice}"
            )
        return weights

    def _open(self, asked: str, option: str) -> tuple[str, Field, Iterator[tuple[Slice, NDArray[np.bool_]]]]:
        """Give a field's name and type, and all samples in blocks, each with a mask of its good rows."""
        builder, whole = self._builder, self._whole
        name, *others = match(asked, builder.schema | whole.schema, whole.aliases, option)
        after_steps = name not in whole.schema or (name in builder.schema and self._may_be_changed(name))
        field = (builder.schema if after_steps else whole.schema)[name]
        if others or field.shape not in ((), (1,)) or field.kind != "data":
            raise PipelineError(f'{option}: "{asked}" must be one field, with one number or text for each sample')
        if name in builder.draws.fields:
            raise PipelineError(_depends_on_draw(option, name))
        if after_steps:
            return name, field, self._checked(self._after_steps(builder, name, option), option)
        if self._runs_python and name in builder.before_standardize:
            before = builder.before_standardize[name].fork()
            before.reader = self._narrowed(before.reader)
            return name, before.schema[name], self._checked(self._after_steps(before, name, option), option)
        blocks = scan(self._narrowed(whole), [name], builder.context.progress, f"Reading {name}")
        return name, field, self._checked(blocks, option)

    def _narrowed(self, reader: Reader) -> Reader:
        """Restrict a reader to the samples that are served."""
        return reader if (ids := ids_in(reader, self._builder.reader)) is None else SubsetReader(reader, ids)

    def _may_be_changed(self, name: str) -> bool:
        builder = self._builder
        if name in builder.computed:
            return True
        if name in builder.fitted.get("categorical", ()):  # In a label, it may have made one class of the rare values.
            return self._runs_python or builder.schema[name].classes is not None
        # Only running a `NumpyMap` on every sample shows what it changes.
        return self._runs_python and name not in builder.before_standardize

    def _after_steps(self, builder: PipelineBuilder, name: str, option: str) -> Iterator[Slice]:
        """Read a field through the stages, and refuse it if it depends on a draw.

        Reading with two seeds shows that at start-up unless it is very rare. Streams fail if they still meet it.
        """
        plan, blocks = builder.plan([name], shortest=True), builder.scan([name], f"Reading {name}")
        if plan.decodes and plan.runs_code:
            builder.notes.append(
                f'{option}: every image is decoded at each start, since code on it may change "{name}". `cache` after '
                "that code spares this, and so does code of the form `record | {'image': ...}`"
            )
        if not (builder.draws.possible and plan.runs_code):
            yield from blocks
            return
        values, good = [], []
        quiet = builder.fork()
        quiet.context = replace(builder.context, progress=silent)
        for samples, again in zip(blocks, quiet.scan([name], "", seed=1), strict=True):
            if first_difference(samples, again, name) is not None:
                raise PipelineError(_depends_on_draw(option, name))
            values.append(samples.fields[name].copy())
            good.append(samples.good())
            yield samples
        check = partial(_check_unchanged, option, name, np.concatenate(values), np.concatenate(good))
        self.checks.setdefault(name, check)

    def _checked(self, blocks: Iterator[Slice], option: str) -> Iterator[tuple[Slice, NDArray[np.bool_]]]:
        for samples in blocks:
            if samples.bad and self._fail:  # A bad sample is never drawn, so no stream would fail on it.
                row = min(samples.bad)
                cause = samples.bad[row].cause
                raise PipelineError(f"{option}: the sample {self._key(samples.ids[row])!r} is bad: {cause}")
            self.readable[samples.ids] &= (good := samples.good())
            yield samples, good

    def _key(self, number: int) -> str:
        return self._builder.reader.keys(np.array([number]))[0]


def _depends_on_draw(option: str, name: str) -> str:
    return f'{option}: "{name}" depends on a random draw, so it cannot decide the order'


def _check_unchanged(option: str, name: str, values: Column, good: NDArray[np.bool_], samples: Slice) -> None:
    differs = (samples.fields[name] != values[samples.ids]).ravel() & samples.good() & good[samples.ids]
    if differs.any():
        raise BadDataError(
            f"{_depends_on_draw(option, name)}. It has changed in {samples.locate(samples.ids[differs])[0]!r}"
        )
