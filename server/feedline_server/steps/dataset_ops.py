"""The steps that a tf.data dataset's own ops become. They run as `Map`, `Filter` and `BatchMap` do."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline_server.cache.packs import PackWriter
from feedline_server.core.definition import definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.core.nesting import Array, nested
from feedline_server.core.samples import Column, Field, Ids, Slice
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.sources.context import Context
from feedline_server.sources.tf_listings import Selection, subset_of
from feedline_server.steps.base import Step
from feedline_server.steps.batch.base import BatchBuilder, BatchStage, BatchStep
from feedline_server.steps.batch.batch_map import BatchMap
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.filter import keep_judged
from feedline_server.steps.map import Map
from feedline_server.steps.sample_work import StepWork
from feedline_server.user_code.faults import Failure, key_at
from feedline_server.user_code.tf_calls import GraphFunction
from feedline_server.user_code.tf_datasets import Components
from feedline_server.user_code.tf_draws import Streams
from feedline_server.user_code.tf_graphs import Graph, GraphBody
from feedline_server.user_code.tf_stamp import digest_of_ops
from feedline_server.user_code.tf_values import Shape, static_shape

# Another server, or the same one later, might not meet these errors. So they say nothing about the sample.
_PASSING_ERRORS = (
    "Aborted Cancelled DeadlineExceeded PermissionDenied ResourceExhausted Unauthenticated Unavailable Unknown"
)


@dataclass(frozen=True)
class MapCall:
    """One `map` or predicate of a dataset."""

    function: GraphFunction
    captured: Sequence[str]
    """A digest of each value that the function captures."""
    specs: Sequence[Any]
    """What it returns."""
    first: int = 0
    """The first component that it takes. Within a `zip`, a map has only those of its own branch."""

    def __call__(self, components: list[Any], seed: Any, *, is_batch: bool = False) -> list[Any]:
        end = self.first + self.function.arguments
        results = self.function(components[self.first : end], seed, like_tf_data=is_batch)
        for number, (result, spec) in enumerate(zip(results, self.specs, strict=True)):
            has_rows = is_batch and spec.shape.rank
            result.set_shape(shape := [None, *spec.shape[1:]] if has_rows else spec.shape)
            if has_rows and result.shape[0] is not None:  # The stream's batches may have any number of rows.
                results[number] = import_tensorflow().raw_ops.PlaceholderWithDefault(input=result, shape=shape)
        return [*components[: self.first], *results, *components[end:]]

    def keyed(self, streams: Streams) -> "MapCall":
        function = self.function.keyed(streams)
        kept = [each for index, each in enumerate(self.captured) if index not in function.dropped]
        return replace(self, function=function, captured=kept)

    def digest(self) -> str:
        bodies = {function.signature.name: GraphBody.of(function) for function in self.function.library().function}
        return digest_of_value([digest_of_ops(Graph(bodies[self.function.name], bodies)), self.captured, self.first])


@dataclass(frozen=True)
class MapChain:
    """Maps that run as one function, so that sparse and ragged tensors can pass between them."""

    calls: Sequence[MapCall]
    inputs: Components
    outputs: Components

    @classmethod
    def keyed(cls, calls: Sequence[MapCall], inputs: Components, outputs: Components) -> "MapChain":
        streams = Streams()
        return cls([call.keyed(streams) for call in calls], inputs, outputs)

    def function(self, *, is_batch: bool = False, finish: Callable[[list[Any]], list[Any]] = list) -> Any:
        """Returns the function for a `Map`, or for a `BatchMap`."""

        def run(record: Any, seed: Any) -> Any:
            components = self.inputs.unpack(record)
            for call in self.calls:
                components = call(components, seed, is_batch=is_batch)
            return self.outputs.pack(finish(components))

        def run_on_batch(features: Any, labels: Any, seed: Any) -> Any:
            record = run((features, labels), seed)
            return record["features"], record.get("labels")

        return import_tensorflow().autograph.experimental.do_not_convert(run_on_batch if is_batch else run)

    def recipe(self, kind: str, *more: object) -> dict[str, Any]:
        calls = [call.digest() for call in self.calls]
        return {"steps": [kind, self.outputs.names, *more], "code": digest_of_value(calls)}


@dataclass(frozen=True)
class Padding:
    """How `padded_batch` pads one component. A size of None is that of the batch's largest sample."""

    shape: Shape
    value: Array

    @property
    def flattens(self) -> bool:
        """Slices are padded along their first axis alone. Any other value reaches its batch flat, with its shape."""
        return None in self.shape[1:]


@definition
class _DatasetMap(Map):
    rounds_like_tf_data: ClassVar[bool] = True

    @property
    def what(self) -> str:
        return "the dataset's map"

    def failure(self, error: Exception) -> Failure:
        return replace(Map.failure(self, error), may_pass=type(error).__name__[:-5] in _PASSING_ERRORS.split())


@dataclass(frozen=True)
class DatasetMaps(Step):
    """Runs maps on each sample. A sample on which they fail is a bad one."""

    chain: MapChain
    specs: Sequence[Any] | None = None
    """What the maps return, if their results need not form batches. No size is then taken from a few samples."""
    paddings: Sequence[Padding] = ()

    def recipe(self, context: Context) -> dict[str, Any]:
        return self.chain.recipe("dataset map", [[each.shape, repr(each.value.item())] for each in self.paddings])

    def add_to(self, builder: PipelineBuilder) -> None:
        known = zip(self.chain.outputs.names, map(static_shape, self.specs or ()), strict=False)
        shapes = {name: shape for name, shape in known if shape is not None and None in shape}
        _DatasetMap(self.chain.function(finish=self._padded), shapes=shapes, on_error="fill").add_to(builder)

    def _padded(self, components: list[Any]) -> list[Any]:
        """Pads to the sizes that are given, and appends the shapes of the components that it flattens."""
        tf = import_tensorflow()
        for number, padding in enumerate(self.paddings):
            if (value := components[number]).shape.rank is None:
                value = tf.ensure_shape(value, [None] * len(padding.shape))
            if any(size is not None for size in padding.shape):
                gaps = [[0, 0 if size is None else size - tf.shape(value)[n]] for n, size in enumerate(padding.shape)]
                filler = tf.constant(padding.value.item(), value.dtype)
                value = tf.ensure_shape(tf.pad(value, gaps, constant_values=filler), padding.shape)
            if padding.flattens:
                components.append(tf.shape(value))
            components[number] = tf.reshape(value, [-1]) if padding.flattens else value
        return components


@dataclass(frozen=True)
class DatasetFilter(Step):
    """Keeps the samples that a predicate accepts. It comes before the maps that the predicate follows, and runs them
    itself as far as it needs them."""

    chain: MapChain
    """The maps, and then the predicate."""

    def recipe(self, context: Context) -> dict[str, Any]:
        return self.chain.recipe("dataset filter")

    def add_to(self, builder: PipelineBuilder) -> None:
        DatasetMaps(self.chain).add_to(judge := builder.fork())
        if judge.draws.first_step is not None:
            raise PipelineError(
                "filter (the op FilterDataset) depends on a random draw, so epochs would differ in length. Filter "
                "before the draw, or serve the dataset as it is with fs.LiveDataset"
            )
        maps = replace(self.chain, calls=self.chain.calls[:-1])
        checker, true = builder.fork(), lambda _: [import_tensorflow().constant(True)]
        _DatasetMap(maps.function(finish=true), on_error="fill").add_to(checker)
        keep_judged(builder, _VerdictWork(judge, checker), "filter")


class _VerdictWork(StepWork):
    """Caches the verdicts. A sample that cannot be read or mapped is kept, so that it shows as a bad one."""

    often_quick = True

    def __init__(self, judge: PipelineBuilder, checker: PipelineBuilder) -> None:
        super().__init__(judge, "the dataset's filter")
        self._maps_alone = checker.plan(checker.schema)

    def write(self, ids: Ids, pack: PackWriter) -> Iterator[None]:
        samples = self.read(ids)
        if samples.bad and (rows := samples.bad.keys() - self.read(ids, self._maps_alone).bad.keys()):
            row = min(rows)
            raise PipelineError(f"the dataset's filter failed on {key_at(samples, row)!r}: {samples.bad[row].cause}")
        (verdicts,) = samples.fields.values()
        for row in range(len(ids)):
            if row in samples.bad or verdicts[row]:
                pack.add({}, {})
            yield


@dataclass(frozen=True)
class DatasetSubset(Step):
    """A `take`, `skip` or `shard` of samples that a filter or a cache has passed."""

    selection: Selection

    def recipe(self, context: Context) -> dict[str, Any]:
        return {"steps": "dataset subset"}  # The reader's fingerprint has the ids.

    def add_to(self, builder: PipelineBuilder) -> None:
        builder.reader = subset_of(builder.reader, self.selection)
        if not len(builder.reader):
            raise PipelineError("the dataset has no elements")


@dataclass(frozen=True)
class DatasetPadding(BatchStep):
    """Finishes the padding of a batch as `padded_batch` does: with its values, and along all axes."""

    inputs: Components
    """The components, followed by the shapes of those that have been flattened."""
    outputs: Components
    paddings: Sequence[Padding]

    def recipe(self, context: Context) -> dict[str, Any]:
        return {"steps": ["dataset padding", [repr(each.value.item()) for each in self.paddings]]}

    def add_to(self, builder: BatchBuilder) -> None:
        shapes, passed = iter(self.inputs.names[len(self.paddings) :]), set[str]()
        fields, makers = dict[str, Field](), dict[str, Callable[[Slice], Column]]()
        for source, name, padding in zip(self.inputs.names, self.outputs.names, self.paddings, strict=False):
            field = fields[name] = builder.schema[source]
            if padding.flattens:
                fields[name] = Field(field.dtype, padding.shape)
                makers[name] = partial(_unflattened, source, next(shapes), padding.value)
                continue
            if field.varies and padding.value:
                makers[name] = partial(_filled, source, padding.value)
            elif source != name:
                makers[name] = partial(_unchanged, source)
            if source == name:
                passed.add(name)
        if makers:
            made = {name: fields[name] for name in makers}
            stage = BatchStage("padded_batch", partial(_made_by, makers), made, frozenset(passed))
            results = nested(self.outputs.nesting, lambda name: fields[name].spec(name))
            builder.add(stage, results["features"], results.get("labels"))


def _made_by(makers: Mapping[str, Callable[[Slice], Column]], batch: Slice) -> dict[str, Column]:
    return {name: make(batch) for name, make in makers.items()}


def _unchanged(name: str, batch: Slice) -> Column:
    return batch.fields[name]


def _filled(name: str, value: Array, batch: Slice) -> Column:
    column = batch.fields[name].copy()
    column[np.arange(column.shape[1]) >= batch.lengths[name][:, None]] = value
    return column


def _unflattened(name: str, name_of_shapes: str, value: Array, batch: Slice) -> Column:
    flat, shapes = batch.fields[name], batch.fields[name_of_shapes]
    column = np.full((len(flat), *shapes.max(0)), value, flat.dtype)
    for row, shape in enumerate(shapes.tolist()):
        column[row][tuple(slice(size) for size in shape)] = flat[row, : math.prod(shape)].reshape(shape)
    return column


@definition
class _DatasetBatchMap(BatchMap):
    _: KW_ONLY
    traced_rows: int | None = None

    @property
    def what(self) -> str:
        return "the dataset's map after batch"

    def fixed_rows(self) -> int | None:
        return self.traced_rows


@dataclass(frozen=True)
class DatasetBatchMaps(BatchStep):
    """Runs the maps that follow `batch`."""

    runs_on_device: ClassVar[bool] = True

    chain: MapChain
    rows: int | None
    """The number of rows that the maps were traced for, as after `drop_remainder=True`."""

    def recipe(self, context: Context) -> dict[str, Any]:
        return self.chain.recipe("dataset batch map", self.rows)

    def add_to(self, builder: BatchBuilder) -> None:
        _DatasetBatchMap(self.chain.function(is_batch=True), traced_rows=self.rows).add_to(builder)
