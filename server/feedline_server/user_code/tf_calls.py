"""Calls a function that is known only by its graph, such as that of a dataset's `map`, from other TensorFlow code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline_server.core.fingerprint import digest
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.tf_draws import Streams, key_draws
from feedline_server.user_code.tf_draws_state import references


@dataclass(frozen=True, eq=False)
class GraphFunction:
    """A `FunctionDef`, with the functions that it calls and the values that it captures."""

    functions: Mapping[str, Any]
    name: str
    captured: Sequence[Any]
    """The function's last inputs, before any seed."""
    live: Sequence[Any] = ()
    """The user's own tensors, of which `captured` may have copies. They tell which Keras layers share a seed."""
    draws: tuple[str, ...] = ()
    """The stateful ops that have been replaced. If there are any, the function's very last input is a seed."""
    dropped: tuple[int, ...] = ()
    """The indexes that the seed variables had in `captured`, before they were replaced."""

    @property
    def arguments(self) -> int:
        return len(self.functions[self.name].signature.input_arg) - len(self.captured) - bool(self.draws)

    def library(self) -> Any:
        """Returns a copy of the function and of all that it calls, as a `FunctionDefLibrary`."""
        library = import_tensorflow().compat.v1.GraphDef().library
        library.function.extend(reachable(self.functions, [self.name]))
        return library

    def ops(self) -> set[str]:
        return {node.op for function in reachable(self.functions, [self.name]) for node in function.node_def}

    def keyed(self, streams: Streams) -> "GraphFunction":
        """Returns the function with all its draws taken from a seed. Functions that get one seed share `streams`."""
        library, first = self.library(), self.arguments
        if (keyed := key_draws(library, self.name, self.live, streams)) is None:
            return self
        dropped = tuple(index - first for index in keyed.dropped)
        return replace(
            self,
            functions={function.signature.name: function for function in library.function},
            name=keyed.name,
            captured=[value for index, value in enumerate(self.captured) if index not in dropped],
            live=(),
            draws=keyed.draws or ("SeedGenerator",),
            dropped=dropped,
        )

    def __call__(self, arguments: Sequence[Any], seed: Any = None, *, like_tf_data: bool = False) -> list[Any]:
        """Adds a call to the graph being traced.

        With `like_tf_data`, the call is optimized apart from that graph, and so rounds as it would in a dataset.
        """
        tf = import_tensorflow()
        graph = tf.compat.v1.GraphDef(library=self.library())
        if like_tf_data:
            graph.library.function[0].attr["_noinline"].b = True
        # All functions of a process have one namespace.
        suffix = f"_{digest(graph.SerializeToString(deterministic=True))}"
        graph.versions.producer = tf.version.GRAPH_DEF_VERSION
        for function in graph.library.function:
            function.signature.name += suffix
            for node in function.node_def:
                node.op += suffix * (node.op in self.functions)
                for named in references(node):
                    named.name += suffix * (named.name in self.functions)
        with tf.init_scope():  # Only an import outside any trace makes functions known to the runtime.
            tf.graph_util.import_graph_def(graph)
        given = [*arguments, *self.captured, *([seed] if self.draws else [])]
        signature, call = graph.library.function[0].signature, graph.node.add(name="call", op="StatefulPartitionedCall")
        call.attr["f"].func.name = signature.name
        for name, each in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
            call.attr[name].list.SetInParent()
            call.attr[name].list.type.extend(argument.type for argument in each)
        for number, argument in enumerate(signature.input_arg):
            call.input.append(f"input_{number}")
            graph.node.add(name=call.input[-1], op="Placeholder").attr["dtype"].type = argument.type
        if like_tf_data:
            call.attr["config_proto"].s = tf_data_config().SerializeToString()
        inputs = dict(zip(call.input, map(tf.identity, given), strict=True))
        outputs = [f"call:{number}" for number in range(len(signature.output_arg))]
        return list(tf.graph_util.import_graph_def(graph, inputs, outputs))


def tf_data_config() -> Any:
    """Returns the settings with which tf.data optimizes a function. Folding constants would change how `x / 255`
    rounds."""
    config = import_tensorflow().compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.constant_folding = options.layout_optimizer = options.OFF
    return config


def reachable(functions: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    """Returns the named functions, followed by all that they call."""
    found = [name for name in dict.fromkeys(names) if name in functions]
    for name in found:
        called = (each for node in functions[name].node_def for each in names_called_by(node))
        found += [each for each in dict.fromkeys(called) if each in functions and each not in found]
    return [functions[name] for name in found]


def names_called_by(node: Any) -> list[str]:
    """Returns the names under which a node may call functions. Its op is among them."""
    return [node.op, *(named.name for named in references(node))]
