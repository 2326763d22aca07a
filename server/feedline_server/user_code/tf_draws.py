"""Rewrites a TensorFlow function so that all its draws come from one seed, with their distributions unchanged.

Each stateful random op becomes its stateless twin, whose key is the seed mixed with a constant, the op's salt. Ops get
equal salts where TensorFlow would keep them in step, as it does for an image and a mask that are flipped with one
`seed=`, and different salts otherwise. A function is copied for each place that calls it, and a loop carries a key that
changes with each turn. Salts come from the graph's structure alone, so they are the same in every process.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline_server.core.errors import PipelineError
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code import tf_draws_state as state
from feedline_server.user_code.tf_draws_twins import (
    GENERATOR_OPS,
    INT32,
    INT64,
    RESOURCE,
    SEEDED_OPS,
    Draw,
    Nodes,
    op_definition,
    pace_of,
)
from feedline_server.user_code.tf_graphs import inputs_of, is_random, split

_Label = tuple[Any, ...]
"""Numbers and words that tell a draw from all those that are independent of it."""
_Causes = frozenset[_Label]
"""The draws on which a value depends."""
# These attributes describe inputs and outputs by position. TensorFlow does without them.
_POSITIONAL = ("_input_shapes", "_num_original_outputs", "_output_shapes", "_read_only_resource_inputs")


@dataclass(frozen=True)
class KeyedFunction:
    """A function that takes the original's inputs without those in `dropped`, and then a seed of two int64."""

    name: str
    dropped: tuple[int, ...]
    """The indexes of the inputs that were seed variables."""
    draws: tuple[str, ...]
    """The kinds of stateful op that were replaced."""


@dataclass
class Streams:
    """Numbers the streams of random numbers in functions that get the same seed, such as the maps of one dataset.

    A user's seeds are numbered as they appear, since their values may differ between processes.
    """

    _numbers: dict[Hashable, int] = field(default_factory=dict)
    steps: Counter[Hashable] = field(default_factory=Counter)
    """How many of the ops that advance each seed variable have been passed."""

    def number(self, seed: Hashable) -> int:
        return self._numbers.setdefault(seed, len(self._numbers))


@dataclass(frozen=True)
class _SeedVariable:
    identity: Hashable
    seed: Hashable
    """Equal for variables that stay in step."""


def key_draws(
    library: Any, name: str, captured: Sequence[Any] = (), streams: Streams | None = None
) -> KeyedFunction | None:
    """Adds a keyed copy of a function to its `FunctionDefLibrary`. Returns None if the function draws nothing.

    State of other kinds stays in the copy, where `state_in` finds it.

    Args:
        captured: The live tensors that are the function's last inputs. They tell which Keras layers have one seed.

    Raises:
        PipelineError: If a draw cannot be keyed.
    """
    functions, seeds = state.functions_of(library), {}
    arguments, finder = functions[name].signature.input_arg, state.SeedFinder(functions)
    handles = dict(enumerate(captured, len(arguments) - len(captured)))
    for index, argument in enumerate(arguments):
        if argument.type == RESOURCE and (uses := finder.advances(name, index)):
            seeds[index] = _seed_variable(handles.get(index), uses)
    if not seeds and not _draws_within(functions, name):
        return None
    rewrite = _Rewrite(functions, streams or Streams())
    keyed = _Copy(rewrite, name, seeds, key_type=INT64).finish()
    library.function.extend(function for name, function in rewrite.added.items() if name not in functions)
    return KeyedFunction(keyed, tuple(seeds), tuple(sorted(rewrite.replaced)))


def captured_in(dataset: Any) -> dict[str, list[Any]]:
    """Returns the tensors that each function of a dataset captures, by the function's name.

    This needs private attributes: a serialized dataset does not tell one layer in two maps from two equal layers.
    """
    found, waiting, seen = dict[str, list[Any]](), [dataset], set()
    while waiting:
        if id(part := waiting.pop()) not in seen:
            seen.add(id(part))
            waiting += part._inputs()
            traced = [each.function for each in part._functions()]
            found |= {each.function_def.signature.name: each.captured_inputs for each in traced}
    return found


def _seed_variable(handle: Any, uses: Sequence[str]) -> _SeedVariable:
    if handle is None:
        return _SeedVariable(unique := object(), unique)
    tf = import_tensorflow()
    with tf.init_scope():
        words = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64).numpy().tolist()
    # Keras keeps the seed in the first word, and counts in the second how often the layer has run.
    return _SeedVariable(handle.ref(), (len(uses), *(words[:1] if "AssignVariableOp" in uses else words)))


def _is_draw(node: Any) -> bool:
    return node.op in SEEDED_OPS or state.is_unmarked_draw(node) or (is_random(node.op) and not _is_write(node.op))


def _is_write(op: str) -> bool:
    return op.startswith(("Assign", "ResourceScatter"))


def _draws_within(functions: state.Functions, name: str) -> list[str]:
    return [node.op for node in state.nodes_within(functions, name) if _is_draw(node)]


@dataclass
class _Rewrite:
    """What the copies of one function and of those that it calls have in common."""

    functions: state.Functions
    streams: Streams
    added: dict[str, Any] = field(default_factory=dict)
    replaced: set[str] = field(default_factory=set)


class _Copy:
    """The keyed copy of a function, for one place that calls it."""

    def __init__(
        self,
        rewrite: _Rewrite,
        name: str,
        seeds: Mapping[int, _SeedVariable],
        causes: Sequence[_Causes] = (),
        scope: _Label = (),
        key_type: int = INT32,
    ) -> None:
        """Copies a function. `seeds` and `causes` describe its arguments, and `scope` names the loops and the random
        branches around it: ops with one seed stay in step only if they run equally often."""
        original = rewrite.functions[name]
        self._rewrite, self._scope, self._dropped = rewrite, scope, seeds.keys()
        self._function = function = type(original)()
        function.CopyFrom(original)
        self._nodes, self._renamed = Nodes(function), dict[str, str]()
        arguments = [argument.name for argument in function.signature.input_arg]
        self._seeds = {arguments[index]: seed for index, seed in seeds.items()}
        self._causes = dict(zip(arguments, causes, strict=False))
        key = self._nodes.free_name("key")
        _drop_arguments(function, self._dropped)
        function.signature.input_arg.add(name=key, type=key_type)
        self._key = self._nodes.cast(key, key_type, INT32)
        copies = {node.name: node for node in function.node_def}
        for node in _in_order(original, self._seeds):
            self._visit(copies[node.name])
        self.causes = self._causes_of(list(original.ret.values()))

    def carry_key(self) -> None:
        """Makes the function a loop's body, which returns a new key for the next turn."""
        results = self._function.signature.output_arg
        for index in sorted(self._dropped, reverse=True):
            del self._function.ret[results[index].name], results[index]
        result = results.add(name=self._nodes.free_name("next_key"), type=INT32)
        self._function.ret[result.name] = self._nodes.bits(self._salted(("turn", *self._scope)), 2, INT32)

    def finish(self) -> str:
        """Returns the copy's name. That is a digest, since TensorFlow holds one function of each name in a process."""
        function = self._function
        for node in function.node_def:
            node.input[:] = [self._renamed.get(tensor, tensor) for tensor in node.input]
        for result, tensor in list(function.ret.items()):
            function.ret[result] = self._renamed.get(tensor, tensor)
        digest = hashlib.blake2b(function.SerializeToString(deterministic=True), digest_size=12).hexdigest()
        function.signature.name = name = f"keyed_{digest}"
        self._rewrite.added[name] = function
        return name

    def _visit(self, node: Any) -> None:
        inputs, streams = inputs_of(node), self._rewrite.streams
        # An image and its mask have one shape, whatever else has been drawn for either.
        self._causes[node.name] = self._causes_of([] if node.op in ("Shape", "Size", "Rank") else inputs)
        if state.references(node) or node.op in self._rewrite.functions:
            self._key_call(node)
        elif inputs and (variable := self._seeds.get(inputs[0])) is not None:
            label: _Label = (streams.number(variable.seed), streams.steps[variable.identity])
            streams.steps[variable.identity] += node.op != "ReadVariableOp"
            self._replace(node, (*label, *self._scope))
        elif node.op in SEEDED_OPS:
            seed = tuple(node.attr[key].i if key in node.attr else 0 for key in ("seed", "seed2"))
            label = (streams.number(("op", seed)), pace_of(node.op)) if any(seed) else (streams.number(object()),)
            self._replace(node, (*label, *self._scope), is_shared=any(seed))
        elif node.op in GENERATOR_OPS or node.op == "RngSkip":
            raise PipelineError(f"the op {node.op} draws from a tf.random.Generator that is also read or reset")
        elif _is_draw(node):
            raise PipelineError(f"the op {node.op} is random, and TensorFlow has no stateless op like it")

    def _replace(self, node: Any, label: _Label, is_shared: bool = True) -> None:
        """Builds a node's twin. The node stays as an op that does nothing, since others may be ordered after it."""
        op, controls = node.op, [tensor for tensor in node.input if tensor.startswith("^")]
        twin = None
        if op == "ReadVariableOp":
            twin = self._nodes.cast(self._salted(label), INT32, INT64)
        elif op not in state.WRITES:
            twin = (SEEDED_OPS | GENERATOR_OPS)[op](Draw(self._nodes, node, self._salted(label), is_shared))
        if twin is not None:
            self._rewrite.replaced.add("SeedGenerator" if op == "ReadVariableOp" else op)
            self._causes[node.name] |= {label}
            self._renamed |= _outputs(node, twin)
        node.CopyFrom(type(node)(name=node.name, op="NoOp", input=controls))

    def _key_call(self, node: Any) -> None:
        functions, inputs, first = self._rewrite.functions, inputs_of(node), state.first_argument(node)
        names = [name for name in (node.op, *(each.name for each in state.references(node))) if name in functions]
        draws = [op for name in names for op in _draws_within(functions, name)]
        if first is None:
            if draws:
                raise PipelineError(f"the op {draws[0]} draws inside the op {node.op}, which cannot pass it a seed")
            return
        arguments = inputs[first:]
        seeds = {index: self._seeds[tensor] for index, tensor in enumerate(arguments) if tensor in self._seeds}
        if not draws and not seeds:
            return
        causes, chosen_by = [self._causes_of([tensor]) for tensor in arguments], self._causes_of(inputs[:first])
        for index, reference in enumerate(state.references(node)):
            scope = self._scope
            if node.op in state.LOOPS or chosen_by:
                scope += ((node.op in state.LOOPS, index, *sorted(map(repr, chosen_by))),)
            copy = _Copy(self._rewrite, reference.name, seeds, causes, scope)
            if node.op in state.LOOPS and reference.name == node.attr["body"].func.name:
                copy.carry_key()
            reference.name = copy.finish()
            self._causes[node.name] |= copy.causes
        kept = [index for index in range(len(arguments)) if index not in seeds]
        node.input[:] = [*inputs[:first], *(arguments[index] for index in kept), self._key, *node.input[len(inputs) :]]
        types = node.attr["T" if node.op in state.LOOPS else "Tin"].list.type
        types[:] = [*(types[index] for index in kept), INT32]
        _forget_positions(node)
        if node.op in state.LOOPS:
            node.ClearField("experimental_type")
            self._renamed |= {f"{node.name}:output:{old}": f"{node.name}:output:{new}" for new, old in enumerate(kept)}
            if shapes := node.attr["output_shapes"].list.shape:
                for index in sorted(seeds, reverse=True):
                    del shapes[index]
                shapes.add().dim.add(size=2)

    def _salted(self, label: _Label) -> str:
        salt = np.frombuffer(hashlib.blake2b(repr(label).encode(), digest_size=8).digest(), "<i4")
        return self._nodes.xor(self._key, self._nodes.constant(salt))

    def _causes_of(self, tensors: Sequence[str]) -> _Causes:
        return _Causes().union(*(self._causes.get(split(tensor)[0], ()) for tensor in tensors))


def _outputs(node: Any, twin: str) -> dict[str, str]:
    """Maps the names of a node's outputs to those of its twin, of which `twin` is the first."""
    first, *others = (output.name for output in op_definition(node.op).output_arg)
    renamed = {f"{node.name}:{output}:0": f"{split(twin)[0]}:{output}:0" for output in others}
    return {f"{node.name}:{first}:0": twin, **renamed}


def _in_order(function: Any, variables: Collection[str]) -> Iterator[Any]:
    """Yields each node after its inputs, working back from the results, so that neither names nor the order in which
    unrelated ops were made affect the order. Only the uses of each seed variable keep the order of the program."""
    nodes = {node.name: node for node in function.node_def}
    places = {name: place for place, name in enumerate(nodes)}
    results = [split(function.ret[result.name])[0] for result in function.signature.output_arg]
    waiting, seen = [(name, False) for name in reversed([*results, *nodes])], set()
    while waiting:
        name, is_ready = waiting.pop()
        if is_ready:
            yield nodes[name]
        elif name in nodes and name not in seen:
            seen.add(name)
            needs = [split(tensor)[0] for tensor in inputs_of(nodes[name])]
            shared = {need for need in needs if need in variables}
            earlier = (nodes[tensor[1:]] for tensor in nodes[name].input[len(needs) :] if tensor[1:] in nodes)
            needs += sorted((node.name for node in earlier if shared & {*node.input}), key=places.__getitem__)
            waiting += [(name, True), *((need, False) for need in reversed(needs))]


def _drop_arguments(function: Any, dropped: Collection[int]) -> None:
    arguments = function.signature.input_arg
    kept = [index for index in range(len(arguments)) if index not in dropped]
    described = type(function)(arg_attr=function.arg_attr).arg_attr
    for name in ("arg_attr", "resource_arg_unique_id"):
        function.ClearField(name)
    for new, old in enumerate(kept):
        if old in described:
            function.arg_attr[new].CopyFrom(described[old])
    for index in sorted(dropped, reverse=True):
        del arguments[index]
    _forget_positions(function)


def _forget_positions(proto: Any) -> None:
    for key in _POSITIONAL:
        if key in proto.attr:
            del proto.attr[key]
