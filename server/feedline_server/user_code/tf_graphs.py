"""TensorFlow's graphs as plain structures to search, whether of a traced function or of a dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline_server.host.tensorflow import import_tensorflow

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IGNORE_EXTERNAL_STATE = 1


@dataclass(frozen=True)
class Body:
    """A function, or a graph's top level. Tensors are named `node`, `node:index` or `node:output:index`."""

    nodes: dict[str, Any]
    arguments: Sequence[str]
    results: Sequence[str]

    @classmethod
    def of(cls, function: Any) -> "Body":
        arguments, results = function.signature.input_arg, function.signature.output_arg
        nodes = {node.name: node for node in function.node_def}
        return cls(nodes, [argument.name for argument in arguments], [function.ret[result.name] for result in results])

    def producer(self, tensor: str) -> Any:
        """The node that makes it, looking through copies. None for an argument."""
        node = self.nodes.get(split(tensor)[0])
        return self.producer(node.input[0]) if node is not None and node.op == "Identity" else node

    def number(self, tensor: str) -> int | None:
        """Its value, if it is a constant."""
        node = self.producer(tensor)
        if node is None or node.op != "Const":
            return None
        return int(import_tensorflow().make_ndarray(node.attr["value"].tensor).item())


@dataclass(frozen=True)
class Graph:
    main: Body
    functions: dict[str, Body]

    @classmethod
    def of_function(cls, traced: Any) -> "Graph":
        return cls(Body.of(traced.function_def), _library(traced.graph.as_graph_def()))

    @classmethod
    def of_dataset(cls, dataset: Any) -> "Graph | None":
        """None if TensorFlow cannot write it down, as when it holds more than 2 GiB."""
        tf = import_tensorflow()
        try:
            serialized = tf.raw_ops.DatasetToGraphV2(
                input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=_IGNORE_EXTERNAL_STATE
            )
        except tf.errors.OpError:
            return None
        graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
        results = [node.input[0] for node in graph.node if node.op == "_Retval"]
        return cls(Body({node.name: node for node in graph.node}, (), results), _library(graph)) if results else None

    def bodies(self) -> list[Body]:
        return [self.main, *self.functions.values()]

    def called_by(self, node: Any) -> list[Body]:
        functions = (function for _, value in sorted(node.attr.items()) for function in (value.func, *value.list.func))
        return [self.functions[function.name] for function in functions if function.name in self.functions]

    def within(self, node: Any) -> Iterator[Any]:
        """The node, and all in the functions that it calls."""
        yield node
        for body in self.called_by(node):
            for inner in body.nodes.values():
                yield from self.within(inner)


def split(tensor: str) -> tuple[str, int]:
    """Into the name of its node or argument, and its index there."""
    name, *rest = tensor.split(":")
    return name, int(rest[-1]) if rest else 0


def inputs_of(node: Any) -> list[str]:
    """Without those that only order it after other nodes."""
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def _library(graph: Any) -> dict[str, Body]:
    return {function.signature.name: Body.of(function) for function in graph.library.function}
