"""A user's TensorFlow function, traced once; and one of a record, run over many records in one call."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline_server.core.columns import value_at
from feedline_server.core.nesting import BYTES, STR, Array, MisfitError, Nesting, flatten, nested
from feedline_server.core.samples import Field, Ids, Schema, Slice
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.tf_graphs import Graph, RandomOp, draw_of, flows, is_random
from feedline_server.user_code.tf_values import array_of, dense, served_dtype, static_shape, tensor_dtype

_MAKES_BYTES = re.compile(r"ReadFile|DecodeBase64|DecodeCompressed|Encode(?!Base64).*|Serialize.*")

Values = Array | list[Array]
"""One field of some rows: a column if its shape is known from the graph, and otherwise an array for each."""


class TracedFunction:
    """Its arguments are the fields of `schema` and then the seed. Raises whatever the function does, or MisfitError."""

    def __init__(
        self,
        function: Callable[..., Any],
        tree: Nesting,
        schema: Schema,
        takes_seed: bool,
        *,
        place: str = "/CPU:0",
        as_pair: bool = False,
    ) -> None:
        """`as_pair`, the function takes features and labels in place of a record, and must return both."""
        tf = import_tensorflow()
        self.schema = schema
        self.nesting: Nesting = {}
        names: list[str] = []
        misfits: list[MisfitError] = []

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def arguments(tensors: Sequence[Any]) -> tuple[Any, ...]:
            record = nested(tree, dict(zip(schema, tensors, strict=False)).__getitem__)
            data = (record["features"], record.get("labels")) if as_pair else (record,)
            return (*data, tensors[-1]) if takes_seed else data

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def results(result: object) -> list[Any]:
            try:
                if as_pair and not (isinstance(result, tuple) and len(result) == 2):
                    raise MisfitError("it must be a tuple of two, `features, labels`, with None for no labels")
                self.nesting, fields = flatten(result, dense)
            except MisfitError as error:  # AutoGraph would wrap it.
                misfits.append(error)
                return []
            names[:] = fields
            return list(fields.values())

        def call(*tensors: Any) -> Any:
            return results(function(*arguments(tensors)))

        specs = [tf.TensorSpec(field.shape, tensor_dtype(field.dtype)) for field in schema.values()]
        with tf.device(place):
            self.function = tf.function(call).get_concrete_function(*specs, tf.TensorSpec([2], tf.int64))
        if misfits:
            raise misfits[0]
        self.results = dict(zip(names, self.function.structured_outputs, strict=True))
        self._graph = Graph.of_function(self.function)
        self.flows = dict(zip(names, flows(self._graph), strict=False))

    @property
    def copies(self) -> dict[str, str]:
        """The results that are an argument, unchanged, and which one."""
        inputs = dict(enumerate(self.schema))
        return {name: inputs[flow.copy_of] for name, flow in self.flows.items() if flow.copy_of in inputs}

    def field(self, name: str) -> Field:
        """Of a result. TensorFlow has one type for text and bytes, so it is `str` only if it was before."""
        result, before = self.results[name], self.schema.get(name, Field(BYTES))
        dtype = served_dtype(result.dtype)
        if dtype == BYTES and before.dtype == STR and not any(map(_MAKES_BYTES.fullmatch, self.flows[name].ops)):
            dtype = STR
        return Field(dtype, static_shape(result) or (), longest=before.longest)

    def stateful_draw(self) -> RandomOp | None:
        for body in self._graph.bodies():
            for node in body.nodes.values():
                if is_random(node.op):
                    return draw_of(node, self._callers(node) if body is self._graph.main else ())
        return None

    def _callers(self, node: Any) -> list[str]:
        made = (op for op in self.function.graph.get_operations() if op.name == node.name)
        return [frame.name for op in made for frame in op.traceback or () if "tensorflow" in frame.filename]


class Loop:
    """Gives the results `names`. Every row goes through the same ops whether it is alone or not, so its bytes do not
    depend on its neighbours, as they would with vectorized ops."""

    def __init__(self, traced: TracedFunction, names: Sequence[str]) -> None:
        tf = import_tensorflow()
        self._traced, self._names = traced, names
        self._fixed = [traced.results[name].shape.is_fully_defined() for name in names]
        specs = [_column_specs(field) for field in traced.schema.values()]
        with tf.device("/CPU:0"):
            loop = tf.function(self._loop, autograph=False)
            self._function = loop.get_concrete_function(specs, tf.TensorSpec([None, 2], tf.int64))

    def __call__(self, samples: Slice, rows: Ids, seeds: Array) -> dict[str, Values]:
        """The arrays may be read-only. TensorFlow's single-threaded executor is no way to speed this up: it hangs."""
        tf = import_tensorflow()
        with tf.device("/CPU:0"):
            columns = [_column(samples, name, field, rows) for name, field in self._traced.schema.items()]
            _, results = self._function(columns, tf.constant(seeds[rows].view(np.int64)))
        arrays = ([array_of(tensor) for tensor in result] for result in results)
        return {
            name: parts[0] if fixed else list(_cut(*parts))
            for name, fixed, parts in zip(self._names, self._fixed, arrays, strict=True)
        }

    def _loop(self, columns: list[list[Any]], seeds: Any) -> Any:
        tf, traced = import_tensorflow(), self._traced
        count = tf.shape(seeds)[0]

        def collectors(result: Any, fixed: bool) -> list[Any]:
            if fixed:
                return [tf.TensorArray(result.dtype, count, element_shape=static_shape(result))]
            return [tf.TensorArray(t, count, infer_shape=False, element_shape=[None]) for t in (result.dtype, tf.int32)]

        def body(row: Any, collected: list[list[Any]]) -> tuple[Any, list[list[Any]]]:
            values = [_value(column, field, row) for column, field in zip(columns, traced.schema.values(), strict=True)]
            results = dict(zip(traced.results, traced.function(*values, tf.gather(seeds, row)), strict=True))
            written = []
            for name, fixed, arrays in zip(self._names, self._fixed, collected, strict=True):
                value = results[name]
                parts = (
                    [value] if fixed else [tf.reshape(value, [-1]), tf.concat([[tf.rank(value)], tf.shape(value)], 0)]
                )
                written.append([array.write(row, part) for array, part in zip(arrays, parts, strict=True)])
            return row + 1, written

        empty = [collectors(traced.results[name], fixed) for name, fixed in zip(self._names, self._fixed, strict=True)]
        done, full = tf.while_loop(lambda row, _: row < count, body, (0, empty), parallel_iterations=1)
        pairs = zip(self._fixed, full, strict=True)
        return done, [[array.stack() if fixed else array.concat() for array in arrays] for fixed, arrays in pairs]


def _column_specs(field: Field) -> list[Any]:
    """Values of differing shapes travel flattened and joined, with their bounds and their shapes."""
    tf = import_tensorflow()
    if None not in field.shape:
        return [tf.TensorSpec([None, *field.shape], tensor_dtype(field.dtype))]
    shapes = tf.TensorSpec([None, len(field.shape)], tf.int64)
    return [tf.TensorSpec([None], tensor_dtype(field.dtype)), tf.TensorSpec([None], tf.int64), shapes]


def _column(samples: Slice, name: str, field: Field, rows: Ids) -> list[Any]:
    tf, column = import_tensorflow(), samples.fields[name]
    if None not in field.shape:
        column = column if len(rows) == len(column) else column[rows]
        return [
            tf.constant(
                np.stack(list(column)) if column.dtype == object and not field.is_text else column,
                tensor_dtype(field.dtype),
            )
        ]
    values = [value_at(samples, name, row) for row in rows.tolist()]
    empty = [size or 0 for size in field.shape]  # An empty list has one axis, whatever its field has.
    shapes = np.array([value.shape if value.ndim == len(empty) else empty for value in values], np.int64)
    joined = np.concatenate([value.reshape(-1) for value in values])
    return [
        tf.constant(joined, tensor_dtype(field.dtype)),
        tf.constant(np.append(0, shapes.prod(1).cumsum())),
        tf.constant(shapes),
    ]


def _value(column: list[Any], field: Field, row: Any) -> Any:
    """Always a copy, since some ops round differently on memory that is aligned differently."""
    tf = import_tensorflow()
    if None not in field.shape:
        return tf.gather(column[0], row)
    joined, bounds, shapes = column
    flat = tf.raw_ops.DeepCopy(x=joined[bounds[row] : bounds[row + 1]])
    return tf.ensure_shape(tf.reshape(flat, shapes[row]), field.shape)


def _cut(joined: Array, shapes: Array) -> Iterator[Array]:
    """`shapes` has each value's rank, and then its sizes."""
    numbers, start = iter(shapes.tolist()), 0
    for rank in numbers:
        shape = [next(numbers) for _ in range(rank)]
        yield joined[start : (start := start + math.prod(shape))].reshape(shape)
