"""Searches TensorFlow's graphs, for the inputs that each result depends on and for ops that are random."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.host.tensorflow import import_tensorflow

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IGNORE_EXTERNAL_STATE = 1
_BRANCHING = ("If", "StatelessIf", "Case", "StatelessCase")
_FUNCTIONS = {
    "RandomUniform": "random.uniform",
    "RandomUniformInt": "random.uniform",
    "RandomStandardNormal": "random.normal",
    "TruncatedNormal": "random.truncated_normal",
    "ParameterizedTruncatedNormal": "random.parameterized_truncated_normal",
    "RandomGamma": "random.gamma",
    "RandomPoisson": "random.poisson",
    "RandomPoissonV2": "random.poisson",
    "Multinomial": "random.categorical",
    "RandomShuffle": "random.shuffle",
    "RandomCrop": "image.random_crop",
    "SampleDistortedBoundingBox": "image.sample_distorted_bounding_box",
    "SampleDistortedBoundingBoxV2": "image.sample_distorted_bounding_box",
}
_GENERATOR = re.compile(r"Rng(ReadAnd)?Skip|Stateful(?!PartitionedCall).*|NonDeterministicInts")
_SAMPLER = re.compile(r"(?!All).*CandidateSampler|(Shuffle|Random|Sampling).*Dataset.*")
# Keras's layers use the stateless ops, with a seed that they keep in a variable and advance.
_ASSIGNMENT = re.compile(r"Assign(Add|Sub)?VariableOp|ResourceScatter.*")


@dataclass(frozen=True, eq=False)
class GraphBody:
    """The nodes of a function, or of a graph's top level. Tensors are named `node`, `node:index` or
    `node:output:index`."""

    nodes: dict[str, Any]
    arguments: Sequence[str]
    results: Sequence[str]
    definition: Any = None
    """The `FunctionDef`, if this is a function."""

    @classmethod
    def of(cls, function: Any) -> "GraphBody":
        arguments, results = function.signature.input_arg, function.signature.output_arg
        nodes = {node.name: node for node in function.node_def}
        return cls(nodes, [each.name for each in arguments], [function.ret[each.name] for each in results], function)

    def producer(self, tensor: str) -> Any:
        """Returns the node that makes a tensor, looking through `Identity` ops. Returns None for an argument."""
        node = self.nodes.get(split(tensor)[0])
        return self.producer(node.input[0]) if node is not None and node.op == "Identity" else node

    def number(self, tensor: str) -> int | None:
        """Returns a tensor's value if it is a constant."""
        node = self.producer(tensor)
        if node is None or node.op != "Const":
            return None
        return int(import_tensorflow().make_ndarray(node.attr["value"].tensor).item())


@dataclass(frozen=True)
class Graph:
    """The graph of a traced function or of a dataset, with the functions that it calls."""

    main: GraphBody
    functions: dict[str, GraphBody]

    @classmethod
    def of_function(cls, traced: Any) -> "Graph":
        return cls(GraphBody.of(traced.function_def), _library(traced.graph.as_graph_def()))

    @classmethod
    def of_dataset(cls, dataset: Any) -> "Graph | None":
        """Returns a dataset's graph, or None if TensorFlow cannot serialize it, as when it holds more than 2 GiB."""
        return cls.of_variant(import_tensorflow().data.experimental.to_variant(dataset))

    @classmethod
    def of_variant(cls, dataset: Any) -> "Graph | None":
        tf = import_tensorflow()
        try:
            serialized = tf.raw_ops.DatasetToGraphV2(
                input_dataset=dataset, external_state_policy=_IGNORE_EXTERNAL_STATE
            )
        except tf.errors.OpError:
            return None
        graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
        results = [node.input[0] for node in graph.node if node.op == "_Retval"]
        main = GraphBody({node.name: node for node in graph.node}, (), results)
        return cls(main, _library(graph)) if results else None

    def bodies(self) -> list[GraphBody]:
        return [self.main, *self.functions.values()]

    def ops(self) -> set[str]:
        return {node.op for body in self.bodies() for node in body.nodes.values()}

    def called_by(self, node: Any) -> list[GraphBody]:
        functions = (function for _, value in sorted(node.attr.items()) for function in (value.func, *value.list.func))
        return [self.functions[function.name] for function in functions if function.name in self.functions]

    def is_straight(self) -> bool:
        """Tells whether the graph is one list of ops once its calls are inlined: no branch, loop, dataset or XLA."""
        calls = (node for body in self.bodies() for node in body.nodes.values() if self.called_by(node))
        return all(node.op in CALLS and not {"_XlaMustCompile", "_noinline"} & {*node.attr} for node in calls)

    def within(self, node: Any) -> Iterator[Any]:
        """Yields a node, and all the nodes of the functions that it calls."""
        yield node
        for body in self.called_by(node):
            for inner in body.nodes.values():
                yield from self.within(inner)


def split(tensor: str) -> tuple[str, int]:
    """Splits a tensor's name into the name of its node or argument, and its index there."""
    name, *rest = tensor.split(":")
    return name, int(rest[-1]) if rest else 0


def inputs_of(node: Any) -> list[str]:
    """Returns a node's data inputs, without the control inputs that only order it after other nodes."""
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def _library(graph: Any) -> dict[str, GraphBody]:
    return {function.signature.name: GraphBody.of(function) for function in graph.library.function}


@dataclass(frozen=True)
class ResultOrigin:
    """What one result of a traced function is computed from."""

    arguments: set[int]
    """The numbers of the arguments that the result depends on."""
    ops: set[str]
    """The kinds of op that compute the result."""
    copy_of: int | None
    """The number of the argument that the result is an unchanged copy of, if any."""


class OriginFinder:
    """Finds what results are computed from. Calls and branches are followed result by result, while every result of a
    loop counts as depending on the whole loop."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.of_result = cache(self._of_result)

    def _of_result(self, body: GraphBody, result: int) -> ResultOrigin:
        arguments, ops, seen, waiting = set(), set[str](), set(), [body.results[result]]
        while waiting:
            if (place := split(waiting.pop())) in seen:
                continue
            seen.add(place)
            name, index = place
            if (node := body.nodes.get(name)) is None:
                arguments.add(body.arguments.index(name))
            elif (first := _first_argument(node)) is None:
                ops.update(inner.op for inner in self._graph.within(node))
                waiting += inputs_of(node)
            else:
                waiting += node.input[:first]
                for inner in (self.of_result(called, index) for called in self._graph.called_by(node)):
                    ops |= inner.ops
                    waiting += [node.input[first + argument] for argument in inner.arguments]
        return ResultOrigin(arguments, ops, self._copy_of(body, body.results[result]))

    def _copy_of(self, body: GraphBody, tensor: str) -> int | None:
        name, index = split(tensor)
        if (node := body.nodes.get(name)) is None:
            return body.arguments.index(name)
        if node.op in ("Identity", "IdentityN"):
            return self._copy_of(body, node.input[index])
        if (first := _first_argument(node)) is None:
            return None
        copied = {self.of_result(called, index).copy_of for called in self._graph.called_by(node)}
        argument = copied.pop() if len(copied) == 1 else None
        return None if argument is None else self._copy_of(body, node.input[first + argument])


def _first_argument(node: Any) -> int | None:
    """Returns the first input that a call or a branch passes to its function, and None for other nodes."""
    return 0 if node.op in CALLS else 1 if node.op in _BRANCHING else None


@dataclass(frozen=True)
class RandomOp:
    """An op whose result differs from call to call."""

    op: str
    function: str
    """The function that the user has called, as far as the graph shows it."""

    def __str__(self) -> str:
        return f"{self.function} (the op {self.op})"

    def refusal(self, what: str) -> PipelineError:
        return PipelineError(
            f"{what} uses {self}, so equal requests would give different bytes. Take that out, or give the "
            "pipeline deterministic=False"
        )


def is_random(op: str) -> bool:
    return op in _FUNCTIONS or any(kind.fullmatch(op) for kind in (_GENERATOR, _SAMPLER, _ASSIGNMENT))


def draw_of(node: Any) -> RandomOp:
    """Describes a random node."""
    if _GENERATOR.fullmatch(node.op):
        return RandomOp(node.op, "a tf.random.Generator")
    if _ASSIGNMENT.fullmatch(node.op):
        return RandomOp(node.op, "a variable that changes, as in Keras's random layers")
    if (function := _FUNCTIONS.get(node.op)) is None:
        return RandomOp(node.op, "a sampler")
    # Many functions draw through tf.random.uniform, and some leave their name in the node's.
    for caller in node.name.split("/"):
        name = re.sub(r"_v?\d+$", "", caller)
        if name == "dropout" or hasattr(import_tensorflow().image, f"stateless_{name}"):
            function = f"nn.{name}" if name == "dropout" else f"image.{name}"
            break
    return RandomOp(node.op, f"tf.{function}")
