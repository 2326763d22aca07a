"""Finds the state in a TensorFlow function: the variables that only seed its draws, and any state of another kind."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from feedline_server.user_code.tf_draws_twins import GENERATOR_OPS, INT64, op_definition
from feedline_server.user_code.tf_graphs import CALLS, GraphBody, inputs_of, split

Functions = Mapping[str, Any]
"""The `FunctionDef`s of a library, by name."""
_Use = tuple[str, Any, int]
"""The name of a function, a node in it, and the index of one of the node's inputs."""

BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
WRITES = ("AssignVariableOp", "RngSkip")
"""The ops that advance a seed variable and draw nothing."""
_ARITHMETIC = ("Add", "AddV2", "Cast", "FloorMod", "Identity", "Mul")
_TAKES_SEED = re.compile(r"Stateless(Random.*|Multinomial|.*TruncatedNormal|SampleDistortedBoundingBox)")
# TensorFlow marks these as stateful, though their results depend only on their inputs and on what they read.
_HARMLESS = re.compile(
    r"StatefulPartitionedCall|If|Case|While|Assert|CheckNumerics(V2)?|Print(V2)?|DeepCopy|Empty|GuaranteeConst"
    r"|ReadVariableOp|ResourceGather(Nd)?|VariableShape|VarIsInitializedOp|DisableCopyOnRead|StatelessRandomGetAlg"
    r"|LookupTable(Find|Size|Export)V2|HashTableV2|TensorArray.*V3|Stack(Push|Pop|Close)?V2"
    r"|(Tensor|TensorSlice|SparseTensorSlice|Range|TextLine|TFRecord|FixedLengthRecord|CSV|Reduce)Dataset(V2)?"
    r"|DatasetToSingleElement"
)
_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def functions_of(library: Any) -> dict[str, Any]:
    return {function.signature.name: function for function in library.function}


def references(node: Any) -> list[Any]:
    """Returns the attributes by which a node names functions. Setting their `name` changes the node."""
    values = (node.attr[key] for key in sorted(node.attr))
    return [each for value in values for each in (value.func, *value.list.func) if each.name]


def first_argument(node: Any) -> int | None:
    """Returns the first input that a call, branch or loop passes to its functions, and None for other nodes."""
    return 0 if node.op in (*CALLS, *LOOPS) else 1 if node.op in BRANCHES else None


def nodes_within(functions: Functions, name: str) -> Iterator[Any]:
    """Yields the nodes of a function and of all that it calls."""
    waiting, seen = [name], {name}
    while waiting:
        for node in functions[waiting.pop()].node_def:
            yield node
            for called in (node.op, *(each.name for each in references(node))):
                if called in functions and called not in seen:
                    seen.add(called)
                    waiting.append(called)


def is_unmarked_draw(node: Any) -> bool:
    """Tells whether a node is random although TensorFlow does not mark its op as stateful."""
    is_pool = node.op in ("FractionalAvgPool", "FractionalMaxPool")
    return is_pool and not ("deterministic" in node.attr and node.attr["deterministic"].b)


def state_in(library: Any, name: str) -> str | None:
    """Names an op through which a function's results may depend on earlier calls or on the process, if it has one."""
    functions = functions_of(library)
    for node in nodes_within(functions, name):
        if node.op in functions or _HARMLESS.fullmatch(node.op):
            continue
        definition = op_definition(node.op)
        if definition is None or definition.is_stateful or node.op in _PYTHON or is_unmarked_draw(node):
            return str(node.op)
    return None


class SeedFinder:
    """Finds the variables that only seed draws.

    Such a variable is a `tf.random.Generator`'s, or is used as Keras's `SeedGenerator` uses its own: it is read, and
    the value goes through arithmetic with constants to stateless random ops and back into the variable.
    """

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._body, self._readers = cache(self._body_of), cache(self._readers_in)

    def advances(self, function: str, index: int) -> list[str]:
        """Returns the ops that advance one of a function's inputs. There are none unless it is a seed variable."""
        uses = list(self._uses(function, self._body(function).arguments[index]))
        if any(node is None or place != 0 for _, node, place in uses):
            return []
        ops = [node.op for _, node, _ in uses]
        if all(op in GENERATOR_OPS or op == "RngSkip" for op in ops):
            return ops
        if {*ops} != {"ReadVariableOp", "AssignVariableOp"}:
            return []
        if any(node.attr["dtype"].type != INT64 for _, node, _ in uses):
            return []
        writes = {(body, node.name) for body, node, _ in uses if node.op == "AssignVariableOp"}
        reads = [(body, node.name) for body, node, _ in uses if node.op == "ReadVariableOp"]
        ends = [end for read in reads for end in self._ends(*read)]
        others = {(body, node and node.name) for body, node, place in ends if not _is_seed(node, place)}
        # A write that does not come from a read sets the seed, and the draws then depend on what it writes.
        is_seed = others == writes and any(_is_seed(node, place) for _, node, place in ends)
        return [op for op in ops if op in WRITES] if is_seed else []

    def _body_of(self, function: str) -> GraphBody:
        return GraphBody.of(self._functions[function])

    def _readers_in(self, function: str) -> dict[str, list[tuple[Any, int]]]:
        readers = defaultdict(list)
        for node in self._body(function).nodes.values():
            for place, tensor in enumerate(inputs_of(node)):
                readers[split(tensor)[0]].append((node, place))
        return readers

    def _uses(self, function: str, source: str, carried: int = -1) -> Iterator[_Use]:
        """Yields each use of an argument or a node, looking into calls. A loop's body must return its argument as the
        result `carried`, and returning it in any other way is a use without a node."""
        results, readers = self._body(function).results, self._readers(function)
        if any((split(result)[0] == source) != (place == carried) for place, result in enumerate(results)):
            yield function, None, 0
        for node, place in readers[source]:
            if (first := first_argument(node)) is None or place < first:
                yield function, node, place
                continue
            for called in (each.name for each in references(node)):
                is_body = node.op in LOOPS and called == node.attr["body"].func.name
                yield from self._uses(called, self._body(called).arguments[place - first], place if is_body else -1)
            read = [*results, *(reader.input[index] for reader, index in readers[node.name])]
            if node.op in LOOPS and f"{node.name}:output:{place}" in read:
                yield function, None, 0

    def _ends(self, function: str, source: str) -> Iterator[_Use]:
        """Yields each use of a value, looking through arithmetic with constants."""
        for body, node, place in self._uses(function, source):
            others = [tensor for index, tensor in enumerate(inputs_of(node)) if index != place] if node else []
            if node and node.op in _ARITHMETIC and all(self._is_constant(body, tensor) for tensor in others):
                yield from self._ends(body, node.name)
            else:
                yield body, node, place

    def _is_constant(self, function: str, tensor: str) -> bool:
        node = self._body(function).nodes.get(split(tensor)[0])
        is_fixed = node is not None and node.op in ("Const", *_ARITHMETIC)
        return is_fixed and all(self._is_constant(function, each) for each in inputs_of(node))


def _is_seed(node: Any, place: int) -> bool:
    takes_seed = node is not None and _TAKES_SEED.fullmatch(node.op)
    return bool(takes_seed) and op_definition(node.op).input_arg[place].name == "seed"
