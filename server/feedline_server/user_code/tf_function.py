"""Traces a user's TensorFlow function once, and maps it over the records of a slice."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline_server.core.columns import value_at
from feedline_server.core.nesting import BYTES, STR, Array, MisfitError, Nesting, flatten, nested
from feedline_server.core.samples import Field, Ids, Schema, Slice
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.host.tf_data import map_rows
from feedline_server.user_code.tf_calls import GraphFunction, tf_data_config
from feedline_server.user_code.tf_draws import Streams
from feedline_server.user_code.tf_graphs import Graph, OriginFinder, RandomOp, draw_of, is_random, split
from feedline_server.user_code.tf_values import array_of, dense, served_dtype, static_shape, tensor_dtype

_LARGEST_CONSTANT_BYTES = 64 << 10
_MAKES_BYTES = re.compile(r"ReadFile|DecodeBase64|DecodeCompressed|Encode(?!Base64).*|Serialize.*")

Values = Array | list[Array]
"""One field of some rows: a column if the graph fixes its shape, and otherwise an array for each row."""


class TracedFunction:
    """A user's function as a graph, whose arguments are the fields of `schema` and then the seed."""

    def __init__(
        self,
        function: Callable[..., Any],
        tree: Nesting,
        schema: Schema,
        takes_seed: bool,
        *,
        place: str = "/CPU:0",
        as_pair: bool = False,
        keyed: bool = True,
    ) -> None:
        """Traces the function, and raises whatever it raises, or `MisfitError` if its result cannot be served.

        With `as_pair`, the function takes features and labels in place of a record, and must return both. With
        `keyed`, its stateful random ops draw from the seed.
        """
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
            except MisfitError as error:  # It is raised after the trace, since AutoGraph would wrap it.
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
            if keyed:
                self.function = _keyed(self.function)
        self.results = dict(zip(names, self.function.structured_outputs, strict=True))
        self.shapes = {name: static_shape(result) for name, result in self.results.items()}
        self.graph = Graph.of_function(self.function)
        finder = OriginFinder(self.graph)
        self.origins = {name: finder.of_result(self.graph.main, index) for index, name in enumerate(names)}

    @property
    def copies(self) -> dict[str, str]:
        """Maps each result that is an unchanged argument to the name of that argument."""
        inputs = dict(enumerate(self.schema))
        return {name: inputs[origin.copy_of] for name, origin in self.origins.items() if origin.copy_of in inputs}

    def field(self, name: str) -> Field:
        """Describes a result. TensorFlow has one type for text and bytes, so a field is `str` only if it was before."""
        result, before = self.results[name], self.schema.get(name, Field(BYTES))
        dtype = served_dtype(result.dtype)
        if dtype == BYTES and before.dtype == STR and not any(map(_MAKES_BYTES.fullmatch, self.origins[name].ops)):
            dtype = STR
        return Field(dtype, self.shapes[name] or (), longest=before.longest)

    def stateful_draw(self) -> RandomOp | None:
        """Returns the first op that draws random numbers without the seed, if there is one."""
        nodes = (node for body in self.graph.bodies() for node in body.nodes.values())
        return next((draw_of(node) for node in nodes if is_random(node.op)), None)


class RecordPipeline:
    """Runs a traced function on the records of a slice, in one call of a graph, and gives the results in `names`.

    Each record goes through the same ops whether it is alone or not. With vectorized ops, its bytes would depend on
    its neighbours. Several threads may call one pipeline at once.
    """

    def __init__(self, traced: TracedFunction, names: Sequence[str], *, like_tf_data: bool = False) -> None:
        """With `like_tf_data`, the results round as those of `Dataset.map` do."""
        tf = import_tensorflow()
        self._traced, self._like_tf_data = traced, like_tf_data
        self._is_fixed = {name: traced.results[name].shape.is_fully_defined() for name in names}
        columns, joined = {}, {}
        for name, field in traced.schema.items():
            if None in field.shape:
                columns[name] = tf.TensorSpec([None, 2 + len(field.shape)], tf.int64)
                joined[name] = tf.TensorSpec([None], tensor_dtype(field.dtype))
            else:
                columns[name] = tf.TensorSpec([None, *field.shape], tensor_dtype(field.dtype))
        seeds = tf.TensorSpec([None, 2], tf.int64)
        with tf.device("/CPU:0"):
            graph = tf.function(self._graph, autograph=False)
            self._run = graph.get_concrete_function(seeds, [*columns.values()], [*joined.values()])

    def __call__(self, samples: Slice, rows: Ids, seeds: Array) -> dict[str, Values]:
        """Returns the results for `rows`, in arrays that may be read-only."""
        tf, columns, joined = import_tensorflow(), [], []
        with tf.device("/CPU:0"):
            for name, field in self._traced.schema.items():
                if None in field.shape:
                    column, values = _joined_column(samples, name, field, rows)
                    columns.append(tf.constant(column))
                    joined.append(tf.constant(values, tensor_dtype(field.dtype)))
                else:
                    columns.append(tf.constant(_fixed_column(samples, name, field, rows), tensor_dtype(field.dtype)))
            _, *results = map(array_of, self._run(tf.constant(seeds[rows].view(np.int64)), columns, joined))
        arrays = iter(results)
        return {
            name: next(arrays) if is_fixed else list(_split(next(arrays), next(arrays)))
            for name, is_fixed in self._is_fixed.items()
        }

    def _graph(self, seeds: Any, columns: list[Any], joined: list[Any]) -> list[Any]:
        tf, traced = import_tensorflow(), self._traced
        inline = traced.graph.is_straight()
        config = tf_data_config() if self._like_tf_data else tf.compat.v1.ConfigProto()
        function = _optimized(traced.function, config) if inline else traced.function

        def map_record(seed: Any, *row: Any) -> list[Any]:
            sources, fields = iter(joined), zip(row, traced.schema.values(), strict=True)
            values = [_take(next(sources), cell, field) if None in field.shape else cell for cell, field in fields]
            results = dict(zip(traced.results, function(*values, seed), strict=True))
            outputs = [seed]  # A function that only checks its records has no other.
            for name, is_fixed in self._is_fixed.items():
                value = results[name]
                if is_fixed:
                    outputs.append(value)
                else:
                    outputs += [tf.reshape(value, [-1]), tf.concat([[tf.rank(value)], tf.shape(value)], 0)]
            return outputs

        return map_rows(
            map_record, [seeds, *columns], "inline" if inline else "ahead" if self._like_tf_data else "loop"
        )


def _keyed(traced: Any) -> Any:
    """Returns a function like `traced` that takes all its draws from its last argument, the seed."""
    tf, graph = import_tensorflow(), Graph.of_function(traced)
    functions = {body.definition.signature.name: body.definition for body in graph.bodies()}
    captured = traced.captured_inputs
    function = GraphFunction(functions, graph.main.definition.signature.name, captured, captured)
    if not (function := function.keyed(Streams())).draws:
        return traced

    def call(*tensors: Any) -> list[Any]:
        results = function(tensors, tensors[-1])
        for result, original in zip(results, traced.outputs, strict=True):
            result.set_shape(original.shape)
        return results

    keyed = tf.function(call, autograph=False).get_concrete_function(*traced.structured_input_signature[0])
    keyed.original = traced  # It owns the tables and the Python functions that the graph refers to.
    return keyed


def _optimized(function: Any, config: Any) -> Callable[..., list[Any]]:
    """Runs TensorFlow's graph optimizer on a function. The result adds the optimized ops to the graph being traced.

    tf.data folds no constants, so without this `x / 255` would round otherwise than in the samples already cached.
    """
    from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

    tf, effects = import_tensorflow(), [op.name for op in function.graph.control_outputs]
    inputs, outputs = [each.name for each in function.inputs], [each.name for each in function.outputs]
    whole = tf.compat.v1.train.export_meta_graph(graph=function.graph, collection_list=[])
    whole.collection_def["train_op"].node_list.value.extend([*inputs, *outputs, *effects])  # These nodes are kept.
    graph = OptimizeGraph(config, whole)
    graph.ClearField("library")  # All calls have been inlined.
    # TensorFlow never frees a function that tf.data has run, so large constants become arguments, which a reload frees.
    tables = []
    after_inputs = {f"^{split(each)[0]}" for each in inputs}  # An import would not replace these uses of an input.
    for node in graph.node:
        node.input[:] = [each for each in node.input if each not in after_inputs]
        array = tf.make_ndarray(node.attr["value"].tensor) if node.op == "Const" else None
        if array is not None and array.nbytes > _LARGEST_CONSTANT_BYTES:
            with tf.init_scope():
                tables.append(tf.constant(array, node.attr["dtype"].type))
            inputs.append(f"{node.name}:0")
            node.op = "Placeholder"
            del node.attr["value"]

    def call(*arguments: Any) -> list[Any]:
        given = map(tf.identity, [*arguments, *function.captured_inputs, *tables])
        results = tf.graph_util.import_graph_def(graph, dict(zip(inputs, given, strict=True)), outputs)
        for result, original in zip(results, function.outputs, strict=True):
            result.set_shape(original.shape)  # A shape that Python code has declared is not among the ops.
        return list(results)

    return call


def _fixed_column(samples: Slice, name: str, field: Field, rows: Ids) -> Array:
    column = samples.fields[name]
    column = column if len(rows) == len(column) else column[rows]
    return np.stack(list(column)) if column.dtype == object and not field.is_text else column


def _joined_column(samples: Slice, name: str, field: Field, rows: Ids) -> tuple[Array, Array]:
    """Flattens and joins values of differing shapes. Returns each one's start, end and shape, and the joined values."""
    values = [value_at(samples, name, row) for row in rows.tolist()]
    empty = [size or 0 for size in field.shape]  # An empty list has one axis, whatever its field has.
    shapes = np.array([value.shape if value.ndim == len(empty) else empty for value in values], np.int64)
    ends = (sizes := shapes.prod(1)).cumsum()
    return np.column_stack([ends - sizes, ends, shapes]), np.concatenate([value.reshape(-1) for value in values])


def _take(joined: Any, place: Any, field: Field) -> Any:
    """Copies one value out of a joined column. Some ops round differently on memory that is aligned differently."""
    tf = import_tensorflow()
    flat = tf.raw_ops.DeepCopy(x=joined[place[0] : place[1]])
    return tf.ensure_shape(tf.reshape(flat, place[2:]), field.shape)


def _split(joined: Array, shapes: Array) -> Iterator[Array]:
    """Cuts joined results apart. For each of them, `shapes` holds its rank and then its sizes."""
    numbers, start = iter(shapes.reshape(-1).tolist()), 0
    for rank in numbers:
        shape = [next(numbers) for _ in range(rank)]
        yield joined.reshape(-1)[start : (start := start + math.prod(shape))].reshape(shape)
