"""The batch step that runs a user's TensorFlow function on whole batches.

Each batch is one call of the traced graph. It does not go through tf.data, whose `map` runs only on the CPU.
TensorFlow's op determinism stays off, since it would slow every tf.data pipeline in the process. Under
`jit_compile=True`, XLA compiles anew for each shape of batch, and accepts no text.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from feedline import BadDataError, FieldSpec, InvalidRequestError
from feedline_server.cache.work import StoppedError
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError, elided
from feedline_server.core.nesting import MisfitError, Nesting, flatten, nested
from feedline_server.core.samples import Column, Field, Slice
from feedline_server.host.tensorflow import import_tensorflow, places_on
from feedline_server.steps.batch.base import KEEP_ROWS, BatchBuilder, BatchStage, BatchStep
from feedline_server.steps.code import Code
from feedline_server.user_code.faults import CallFailedError, hung_among, key_at
from feedline_server.user_code.in_threads import ThreadedCode
from feedline_server.user_code.tf_function import TracedFunction
from feedline_server.user_code.tf_values import array_of, decoded, short_summary, tensor_dtype, tracing_failure

_log = logging.getLogger("feedline")


@definition
class BatchMap(Code, BatchStep, name="batch_map"):
    """Replaces each batch by `function(features, labels, seed)`, which is traced as TensorFlow code and runs on the
    server's device.

    The function returns `(features, labels)` with as many rows as it was given, which may be any number. Random ops
    draw by the stream's seed, the epoch and the batch's first position. So does `seed`, which is for TensorFlow's
    stateless random ops and may be left out.
    """

    runs_on_device: ClassVar[bool] = True

    def fixed_rows(self) -> int | None:
        """The number of rows that the function must be given, if it cannot take any number."""
        return None

    def add_to(self, builder: BatchBuilder) -> None:
        places = places_on(builder.context.settings.device)
        # The function's arguments and results go by their paths, such as `features.tokens`, and fields by their names.
        tree, specs = flatten((builder.features, builder.labels), lambda spec: spec)
        inputs = {path: spec.name for path, spec in specs.items()}
        traced = self.in_time(partial(self._trace, builder, tree, specs, places[0]), builder.context)
        if (draw := traced.stateful_draw()) is not None and builder.deterministic:
            raise draw.refusal(self.what)

        passed = {path: inputs[source] for path, source in traced.copies.items()}
        made = _names((path for path in traced.results if path not in passed), inputs, taken=passed.values())
        fields = {name: self._field(traced, path) for path, name in made.items()}
        purpose, threads, turns = builder.purpose(self.name), self.threaded(builder.context), itertools.cycle(places)
        run = _BatchMapper(
            self.what, traced, list(inputs.values()), made, fields, turns, purpose, threads, self.fixed_rows()
        )
        names, schema = passed | made, builder.schema | fields
        results = nested(traced.nesting, lambda path: schema[names[path]].spec(names[path]))
        stage = BatchStage(self.what, run, fields, frozenset(passed.values()))
        builder.add(stage, results["features"], results.get("labels"))

    def _trace(
        self, builder: BatchBuilder, tree: Nesting, specs: Mapping[str, FieldSpec], place: str
    ) -> TracedFunction:
        schema = {path: Field(spec.dtype, (None, *spec.shape)) for path, spec in specs.items()}
        try:
            takes_seed, keyed = self.takes_randomness(after=2), builder.deterministic
            return TracedFunction(self.function, tree, schema, takes_seed, place=place, as_pair=True, keyed=keyed)
        except PipelineError as error:
            raise PipelineError(f"{self.what}: {error}; or give the pipeline deterministic=False") from None
        except MisfitError as error:
            raise PipelineError(f"what {self.what} returns cannot be served: {error}") from None
        except Exception as error:
            given = elided([f"{path} {f.spec(path)}" for path, f in schema.items()], 12)
            given += ", and None for the labels" * (builder.labels is None)
            raise builder.misfit(
                f"{tracing_failure(self.what, error)}. It is given symbolic tensors: {given}"
            ) from None

    def _field(self, traced: TracedFunction, path: str) -> Field:
        if (shape := traced.shapes[path]) is None:
            raise PipelineError(f'{self.what} gives "{path}" an unknown rank; declare its shape with tf.ensure_shape')
        if not shape or shape[0] is not None:
            raise PipelineError(f'{self.what} gives "{path}" the shape {list(shape)} for any batch. {KEEP_ROWS}')
        return replace(traced.field(path), shape=shape[1:])


def _names(paths: Iterable[str], before: Mapping[str, str], taken: Iterable[str]) -> dict[str, str]:
    """Names each result after the field that it replaces, or after its own path if it replaces none."""
    names, used = {}, set(taken)
    for path in paths:
        name = before[path] if path in before and before[path] not in used else path
        while name in used:
            name += "'"
        used.add(name)
        names[path] = name
    return names


@dataclass(frozen=True)
class _BatchMapper:
    """Calls the traced graph on one batch, taking the devices in turn. Several threads may call it at once."""

    what: str
    traced: TracedFunction
    inputs: list[str]
    made: Mapping[str, str]
    fields: Mapping[str, Field]
    places: Iterator[str]
    purpose: str
    threads: ThreadedCode
    rows: int | None

    def __call__(self, batch: Slice) -> dict[str, Column]:
        place = next(self.places)
        try:
            compute, first = partial(self._compute, batch, place), partial(key_at, batch, 0)
            return self.threads.call(compute, first, batch.ids.tobytes())
        except CallFailedError as error:
            raise hung_among(self.what, batch, np.arange(len(batch)), error) from None
        except StoppedError:
            raise
        except Exception as error:
            named = f"the batch that begins with {key_at(batch, 0)!r}"
            _log.error("%s failed on %s.", self.what, named, exc_info=error)
            if isinstance(error, import_tensorflow().errors.ResourceExhaustedError):
                raise InvalidRequestError(
                    f"{self.what} ran out of memory on {place} with a batch of {len(batch):,} rows. Lower "
                    "batch_size or, on a GPU, start the server with a larger --gpu-memory"
                ) from None
            raise BadDataError(f"{named} failed: {self.what} raised {short_summary(error)}") from None

    def _compute(self, batch: Slice, place: str) -> dict[str, Column]:
        if self.rows is None or self.rows == len(batch):
            return self._call(batch, place)
        parts = []
        for start in range(0, len(batch), self.rows):  # The batch's first rows fill up its last part.
            rows = np.arange(start, start + self.rows) % len(batch)
            fields = {name: batch.fields[name][rows] for name in self.inputs}
            parts.append(self._call(Slice(batch.ids[rows], batch.keys[rows], fields), place))
            if any(len(column) != self.rows for column in parts[-1].values()):
                raise ValueError(KEEP_ROWS)
        return {name: np.concatenate([part[name] for part in parts])[: len(batch)] for name in self.fields}

    def _call(self, batch: Slice, place: str) -> dict[str, Column]:
        tf, traced = import_tensorflow(), self.traced
        # The call copies its arguments to the device, except text, which only the CPU can hold.
        with tf.device("/CPU:0"):
            fields = zip(self.inputs, traced.schema.values(), strict=True)
            arguments = [tf.constant(batch.fields[name], tensor_dtype(field.dtype)) for name, field in fields]
            seed = tf.constant(batch.keys[:1].seeds(self.purpose)[0].view(np.int64))
        with tf.device(place):
            results = dict(zip(traced.results, traced.function(*arguments, seed), strict=True))
        return {name: decoded(name, self.fields[name], array_of(results[path])) for path, name in self.made.items()}
