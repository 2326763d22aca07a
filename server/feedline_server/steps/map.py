"""The step that runs a user's TensorFlow function on each record."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from feedline._protocol.batch import blank_of
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, UnknownFieldError
from feedline_server.core.nesting import Array, MisfitError, ObservedSchema
from feedline_server.core.samples import Field, Ids, Schema, Slice
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.steps.builder import PipelineBuilder, Record
from feedline_server.steps.code import MapStep
from feedline_server.user_code.faults import CallFailedError, Failure, hung_among, key_at
from feedline_server.user_code.in_threads import ThreadedCode
from feedline_server.user_code.tf_function import RecordPipeline, TracedFunction, Values
from feedline_server.user_code.tf_graphs import is_random
from feedline_server.user_code.tf_values import decoded, short_summary, tracing_failure

_PROBES = 16, 64


@definition
class Map(MapStep, name="map"):
    """Replaces each record by `function(record, seed)`, which is traced as TensorFlow code.

    The record is a dict of tensors. Random ops draw by the stream's seed, the epoch and the sample's position. So does
    `seed`, which is for TensorFlow's stateless random ops and may be left out.
    """

    rounds_like_tf_data: ClassVar[bool] = False

    def failure(self, error: Exception) -> Failure:
        return Failure.of(error, short_summary(error))

    def add_to(self, builder: PipelineBuilder) -> None:
        builder.decode()
        traced, inputs = self.in_time(partial(self._trace, builder), builder.context), list(builder.schema)
        if (draw := traced.stateful_draw()) is not None and builder.deterministic:
            raise draw.refusal(self.what)
        copies = traced.copies
        passed = {name for name, source in copies.items() if name == source and name not in (self.shapes or {})}
        drawn = {
            name
            for name, origin in traced.origins.items()
            if len(inputs) in origin.arguments
            or (draw and any(is_random(op) or op == "ReadVariableOp" for op in origin.ops))
        }
        if drawn or draw:
            builder.draws.add_step(self.what)

        schema = {
            name: builder.schema[copies[name]] if name in copies else traced.field(name) for name in traced.results
        }
        schema = {name: field if name in passed else replace(field, kind="data") for name, field in schema.items()}
        made = {name: field for name, field in schema.items() if name not in passed}
        run = _SliceMapper(self, traced, made, builder.draws.purpose(self.name), self.threaded(builder.context))
        unsure = [name for name in schema if name not in copies and name not in (self.shapes or {})]
        schema = self.declared(schema | self._probed(builder, run, traced, unsure))
        stage = partial(self._apply, run, schema, passed)
        builder.add_code_stage(stage, traced.nesting, schema, passed=passed, drawn=drawn, certain=passed)

    def _trace(self, builder: PipelineBuilder) -> TracedFunction:
        try:
            schema, takes_seed = dict(builder.schema), self.takes_randomness()
            return TracedFunction(self.function, builder.tree, schema, takes_seed, keyed=builder.deterministic)
        except MisfitError as error:
            raise PipelineError(f"what {self.what} returns cannot be served: {error}") from None
        except PipelineError as error:
            raise PipelineError(f"{self.what}: {error}; or give the pipeline deterministic=False") from None
        except Exception as error:
            failure = tracing_failure(self.what, error)
            if isinstance(error, KeyError):
                raise UnknownFieldError(f"{failure}. The record has {', '.join(builder.tree)}") from None
            raise PipelineError(f"{failure}. It is given symbolic tensors; for other code, use NumpyMap") from None

    def _probed(
        self, builder: PipelineBuilder, run: "_SliceMapper", traced: TracedFunction, names: list[str]
    ) -> Schema:
        """Runs a few samples to find the shapes that the graph leaves too open for padding, and returns their
        fields."""
        shapes = {name: traced.shapes[name] for name in names}
        # The items of one `load` request say nothing about the sizes in the next request.
        names = [
            name for name, shape in shapes.items() if shape is None or (None in shape[1:] and not builder.from_trainer)
        ]
        if not names:
            return {}
        if not len(builder.reader):
            raise UnknownFieldError(f'the shape of "{names[0]}" from {self.what} depends on them')

        def attempt(samples: Slice) -> Record | None:
            rows, values = run(samples)
            return ({}, {name: values[name][0] for name in names}) if len(rows) else None

        list(self.try_on_samples(builder, _PROBES, attempt, observed := ObservedSchema()))
        probed, inputs = {}, list(builder.schema.values())
        for name, field in observed.schema().items():
            # A size that varied before the step may be equal in these few samples by chance.
            sources = [inputs[index] for index in traced.origins[name].arguments if index < len(inputs)]
            shape, static = field.shape, shapes[name]
            if builder.from_trainer:
                shape = (None,) * len(shape)
            elif static is not None and any(source.ragged for source in sources):
                shape = static
            elif static is not None and any(source.varies for source in sources):
                shape = (static[0], *shape[1:])
            probed[name] = Field(run.fields[name].dtype, shape, longest=field.longest)
        return probed

    def _apply(self, run: "_SliceMapper", schema: Schema, passed: set[str], samples: Slice) -> None:
        rows, results = run(samples)
        samples.fields = {name: samples.fields[name] for name in passed}
        samples.lengths = {name: lengths for name, lengths in samples.lengths.items() if name in passed}
        for name in run.fields:
            field, values = schema[name], results.get(name, [])
            if isinstance(values, np.ndarray) and values.shape[1:] == field.shape:
                column = samples.allocate(name, values.shape[1:], values.dtype)
                column[rows], column[list(samples.bad)] = values, blank_of(field.dtype)
                continue
            by_row: list[Array | None] = [None] * len(samples)
            for index, row in enumerate(rows.tolist()):
                by_row[row] = values[index, ...] if isinstance(values, np.ndarray) else values[index]
            self.store(samples, name, field, by_row)


class _SliceMapper:
    """Runs the function on the good rows of a slice, and finds the samples on which it fails."""

    def __init__(self, step: Map, traced: TracedFunction, fields: Schema, purpose: str, threads: ThreadedCode) -> None:
        self.fields, self._what, self._threads = fields, step.what, threads
        self._pipeline = RecordPipeline(traced, list(fields), like_tf_data=step.rounds_like_tf_data)
        self._purpose, self._faults, self._failure = purpose, step.faults(), step.failure
        self._errors = (import_tensorflow().errors.OpError, UnicodeError)

    def __call__(self, samples: Slice) -> tuple[Ids, dict[str, Values]]:
        """Returns the rows that are still good after the function has run, and their new values."""
        rows, seeds = np.flatnonzero(samples.good()), samples.keys.seeds(self._purpose)
        if len(rows) > 1:
            try:
                return rows, self._compute(samples, rows, seeds)
            except self._errors:
                pass  # TensorFlow's error does not say which sample failed, so each is run alone.
        singles = []
        for row in rows.tolist():
            try:
                singles.append(self._compute(samples, np.array([row]), seeds))
            except self._errors as error:
                self._faults.meet(samples, row, self._failure(error))
        joined = {name: _joined([single[name] for single in singles]) for name in self.fields if singles}
        return np.flatnonzero(samples.good()), joined

    def _compute(self, samples: Slice, rows: Ids, seeds: Array) -> dict[str, Values]:
        try:
            compute, first = partial(self._pipeline, samples, rows, seeds), partial(key_at, samples, rows[0])
            results = self._threads.call(compute, first, samples.ids.tobytes())
        except CallFailedError as error:
            raise hung_among(self._what, samples, rows, error) from None
        for name, values in results.items():
            decode = partial(decoded, name, self.fields[name])
            results[name] = list(map(decode, values)) if isinstance(values, list) else decode(values)
        return results


def _joined(parts: list[Values]) -> Values:
    return [part[0] for part in parts] if isinstance(parts[0], list) else np.concatenate(parts)
