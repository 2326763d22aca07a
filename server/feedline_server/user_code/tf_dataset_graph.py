"""Reads the values and functions in a dataset's graph, and makes datasets of parts of it.

All of this goes through the graph that TensorFlow writes for tf.data service, and through raw ops. The one exception is
`python_functions`, since a graph has only a token for Python code.
"""

import dis
import inspect
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from feedline_server.core.nesting import Array
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.tf_calls import GraphFunction, names_called_by, reachable
from feedline_server.user_code.tf_graphs import Graph, GraphBody, OriginFinder, split
from feedline_server.user_code.tf_stamp import digest_of_ops
from feedline_server.user_code.tf_values import array_of

_KIND = re.compile(r"(?:Experimental)?(?:Parallel)?(\w+?)Dataset(?:V\d)?")
_ENDINGS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS"}  # Python compiles these only where they can be reached.
_TELLING = ("LOAD", "CALL", "RETURN", "STORE", "JUMP", "POP")
_METHODS = {
    "directed_interleave": "sample_from_datasets or choose_from_datasets",
    "group_by_window": "bucket_by_sequence_length or group_by_window",
    "list": "from_list",
    "tensor": "from_tensors",
    "tensor_slice": "from_tensor_slices",
}
_IDLE = ("OptionsDataset", "CacheDataset")  # These change no element of a dataset that is not random.


class DatasetGraph:
    """The graph of one dataset. Each node that is a dataset stands for that op with all that comes before it."""

    def __init__(self, graph: Graph, live: Mapping[str, Sequence[Any]] | None = None) -> None:
        """`live` has the tensors that the dataset's own functions capture, by the function's name."""
        self.graph, self._main, self._live = graph, graph.main, live or {}
        self._functions = {name: body.definition for name, body in graph.functions.items()}
        self.last = self.input(graph.main.results[0])

    def input(self, tensor: str) -> Any:
        """Returns the node that makes a tensor."""
        node = self._main.producer(tensor)
        return self.input(node.input[0]) if node.op == "FileIdentity" else node

    def value(self, tensor: str) -> Any:
        """Returns a tensor of the graph's top level. A table or a variable is a copy of the dataset's own."""
        tf, node = import_tensorflow(), self.input(tensor)
        if node.op == "Const" and node.attr["dtype"].type not in (tf.variant, tf.resource):
            return tf.io.parse_tensor(node.attr["value"].tensor.SerializeToString(), node.attr["dtype"].type)
        holder = tf.compat.v1.NodeDef(name="holder", op="TensorDataset", input=[tensor])
        is_variant = "Dataset" in node.op or (node.op == "Const" and node.attr["dtype"].type == tf.variant)
        dtype = tf.variant if is_variant else tf.resource
        holder.attr["Toutput_types"].list.type.append(dtype.as_datatype_enum)
        holder.attr["output_shapes"].list.shape.add(unknown_rank=True)
        held = self._variant([*self._ancestors(tensor), holder], holder.name)
        return tf.raw_ops.DatasetToSingleElement(dataset=held, output_types=[dtype], output_shapes=[None])[0]

    def array(self, tensor: str) -> Array:
        return array_of(self.value(tensor))

    def number(self, tensor: str) -> int:
        return int(self.array(tensor))

    def captures(self, node: Any) -> list[str]:
        return list(node.input[1 : 1 + len(node.attr["Targuments"].list.type)])

    def function(self, node: Any) -> GraphFunction:
        """Returns the function of a `map`, a `filter` or the like."""
        name = node.attr["predicate" if "predicate" in node.attr else "f"].func.name
        return GraphFunction(self._functions, name, [*map(self.value, self.captures(node))], self._live.get(name, ()))

    def is_identity(self, node: Any) -> bool:
        """Tells whether a map returns its arguments and does nothing else."""
        body, finder = self.graph.functions[node.attr["f"].func.name], OriginFinder(self.graph)
        copies = [finder.of_result(body, index).copy_of for index in range(len(body.results))]
        is_idle = not self.captures(node) and all(each.op in ("Identity", "NoOp") for each in body.nodes.values())
        return (
            is_idle
            and copies == [*range(len(body.arguments))]
            and specs_of(node) == specs_of(self.input(node.input[0]))
        )

    def digest_of(self, tensor: str) -> str:
        """Digests a captured value, in a way that is the same in every process."""
        nodes = {node.name: node for node in self._ancestors(tensor)}
        return digest_of_ops(Graph(GraphBody(nodes, (), [tensor]), self.graph.functions))

    def dataset(self, node: Any, without: Collection[str] = ()) -> Any:
        """Makes the dataset that ends in a node, with flat tuples as elements. It leaves out the nodes that are named
        in `without`, and gives its elements in a fixed order."""
        tf, nodes = import_tensorflow(), []

        def skipping(tensor: str) -> str:
            before = self._main.nodes.get(split(tensor)[0])
            if before is not None and (before.name in without or before.op.startswith(_IDLE)):
                return skipping(before.input[0])
            return tensor

        for original in self._ancestors(node.name):
            nodes.append(copy := type(original)())
            copy.CopyFrom(original)
            copy.input[:] = map(skipping, original.input)
            if "deterministic" in copy.attr:
                copy.attr["deterministic"].s = b"true"
            if has_one_order(copy):  # This op takes only seeds. Later ones also take a resource of this process.
                copy.op, copy.input[:] = "ShuffleDataset", copy.input[:4]
        variant = self._variant(nodes, skipping(node.name))
        return tf.data.experimental.from_variant(variant, tuple(specs_of(node)))

    def _variant(self, nodes: Sequence[Any], last: str) -> Any:
        tf = import_tensorflow()
        graph = tf.compat.v1.GraphDef(node=nodes)
        graph.versions.producer = tf.version.GRAPH_DEF_VERSION
        graph.library.function.extend(reachable(self._functions, [n for node in nodes for n in names_called_by(node)]))
        result = graph.node.add(name="result", op="_Retval", input=[last])
        result.attr["T"].type, result.attr["index"].i = tf.variant.as_datatype_enum, 0
        return tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())

    def _ancestors(self, tensor: str) -> list[Any]:
        names = [split(tensor)[0]]
        for name in names:
            before = (split(each.removeprefix("^"))[0] for each in self._main.nodes[name].input)
            names += [each for each in dict.fromkeys(before) if each not in names]
        return [self._main.nodes[name] for name in names]


def specs_of(node: Any) -> list[Any]:
    """Returns a `TensorSpec` for each component of a dataset's elements."""
    tf = import_tensorflow()
    kinds = next((node.attr[name] for name in ("output_types", "Toutput_types") if name in node.attr), None)
    if kinds is None or "output_shapes" not in node.attr:
        return [tf.TensorSpec([], tf.string)]  # The ops that read files do not say.
    pairs = zip(node.attr["output_shapes"].list.shape, kinds.list.type, strict=True)
    return [tf.TensorSpec(tf.TensorShape(shape), kind) for shape, kind in pairs]


def kind_of(node: Any) -> str:
    """Returns what an op's versions and its parallel form have in common, such as `Map`."""
    return match[1] if (match := _KIND.fullmatch(node.op)) else str(node.op)


def has_one_order(node: Any) -> bool:
    """Tells whether a node is a shuffle with `reshuffle_each_iteration=False`."""
    is_told = kind_of(node) == "Shuffle" and "reshuffle_each_iteration" in node.attr
    return is_told and not node.attr["reshuffle_each_iteration"].b


def name_of_op(node: Any) -> str:
    """Names a dataset's op for its author, as in `flat_map (the op FlatMapDataset)`."""
    words = re.sub(r"^(Experimental|Legacy)?(Parallel)?|Dataset(V\d)?$", "", node.op)
    method = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()
    return f"{_METHODS.get(method, method)} (the op {node.op})"


def endless_loop_in(graph: Graph, generator: Any) -> str | None:
    """Names the function of a `from_generator` if it has no way to end, as when `while True` has no `break`."""
    for function in python_functions(graph, graph.within(generator)) or ():
        while isinstance(function, partial):
            function = function.func
        function = _called_by(function) or function
        function = getattr(function, "__func__", function)
        is_known = isinstance(function, types.FunctionType) and inspect.isgeneratorfunction(function)
        if is_known and _ENDINGS.isdisjoint(each.opname for each in dis.get_instructions(function)):
            return f"the endless loop in the generator {function.__name__} (the op {generator.op})"
    return None


def _called_by(function: Any) -> Any:
    """Returns `f` if a function is as plain as `lambda: f(x, y)`."""
    if not isinstance(function, types.FunctionType):
        return None
    steps = [each for each in dis.get_instructions(function) if each.opname.startswith(_TELLING)]
    if [each.opname[:4] for each in steps if not each.opname.startswith("LOAD")] != ["CALL", "RETU"]:
        return None
    is_returned = steps[-2].opname.startswith("CALL") and not inspect.isgeneratorfunction(function)
    if not is_returned or steps[0].opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
        return None
    names = inspect.getclosurevars(function)
    return {**names.globals, **names.nonlocals}.get(steps[0].argval)


def python_functions(graph: Graph, nodes: Iterable[Any] | None = None) -> list[Callable[..., Any]] | None:
    """Returns the user's Python functions that a graph, or some of its nodes, call. Returns None if none is found."""
    from tensorflow.python.ops.script_ops import _py_funcs

    nodes = (node for body in graph.bodies() for node in body.nodes.values()) if nodes is None else nodes
    called = {node.attr["token"].s.decode() for node in nodes if "PyFunc" in node.op}
    tokens = sorted(called, key=lambda token: (len(token), token))
    found = [list(_wrapped_by(_py_funcs.get(token), set())) for token in tokens]
    if tokens and not any(found):
        return None
    return list({id(function): function for each in found for function in each}.values())


def _wrapped_by(wrapper: Any, seen: set[int]) -> Iterator[Callable[..., Any]]:
    """Yields the user's functions within the closures and objects that TensorFlow has put around them."""
    if id(wrapper) in seen or wrapper is None:
        return
    seen.add(id(wrapper))
    wrapper_itself = getattr(wrapper, "__func__", wrapper)
    is_function = isinstance(wrapper_itself, types.FunctionType)
    module = wrapper_itself.__globals__.get("__name__", "") if is_function else type(wrapper).__module__
    if not module.startswith("tensorflow.python."):
        yield from [wrapper] if callable(wrapper) else []
    elif isinstance(wrapper, types.MethodType):
        yield from _wrapped_by(wrapper.__self__, seen)
    elif is_function:
        for cell in wrapper.__closure__ or ():
            yield from _wrapped_by(cell.cell_contents, seen) if cell != types.CellType() else ()
    else:
        for name in ("_func", "_generator"):
            yield from _wrapped_by(getattr(wrapper, "__dict__", {}).get(name), seen)
