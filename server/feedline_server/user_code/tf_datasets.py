"""Builds and iterates a user's tf.data dataset, and tells from its graph whether it is random, endless or batched."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import MisfitError, Nesting, flatten, is_pair, nested
from feedline_server.host.machine import usable_cores
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.tf_graphs import CALLS, Graph, GraphBody, draw_of, inputs_of, is_random
from feedline_server.user_code.tf_values import short_summary, users_line

_AUTOTUNE_BYTES = 1 << 30
_log = logging.getLogger("feedline")
_BATCHING = re.compile(r"(Experimental)?(|Padded|Parallel|MapAnd|DenseToSparse)BatchDataset(V\d)?|RebatchDataset.*")
_NESTING = re.compile(r"FlatMapDataset|(?!Directed).*InterleaveDataset.*|GroupByWindowDataset")
_COUNTLESS = 2**62


@dataclass(frozen=True)
class Components:
    """Names the tensors of a dataset's elements, which a graph has as a flat list, as the fields of a record."""

    nesting: Nesting
    names: Sequence[str]

    @classmethod
    def flat(cls, count: int) -> "Components":
        return cls.of({"features": tuple(range(count))})

    @classmethod
    def of(cls, element: Any) -> "Components":
        """Reads the features and the labels from an element that has each component's number in its place."""
        if isinstance(element, tuple) and len(element) == 3:
            element = element[0], element[1:]
        elif isinstance(element, Mapping) and "label" in element and len(element) > 1:
            element = {key: value for key, value in element.items() if key != "label"}, element["label"]
        elif isinstance(element, Mapping) and not is_pair(element):
            element = element, None
        nesting, numbers = flatten(element, int)
        return cls(nesting, sorted(numbers, key=numbers.__getitem__))

    def pack(self, components: Sequence[Any]) -> Any:
        return nested(self.nesting, dict(zip(self.names, components, strict=True)).__getitem__)

    def unpack(self, record: Any) -> list[Any]:
        fields = flatten(record, lambda value: value)[1]
        return [fields[name] for name in self.names]


def make_dataset(what: str, function: Callable[..., Any], *arguments: int) -> Any:
    """Calls the user's function, and checks that it returns a dataset."""
    tf = import_tensorflow()
    try:
        with tf.device("/CPU:0"):
            dataset = function(*arguments)
    except (Exception, SystemExit) as error:
        _log.error("%s could not make its dataset.", what, exc_info=error)
        raise PipelineError(f"{what} failed{users_line(error)}: {short_summary(error)}") from None
    if not isinstance(dataset, tf.data.Dataset):
        raise PipelineError(f"{what} must return a tf.data.Dataset, and it returned a {type(dataset).__name__}")
    return dataset


def flattened(
    what: str, dataset: Any, convert: Callable[[Any], Any], finish: Callable[[dict[str, Any]], Any] = dict
) -> tuple[Nesting, Any]:
    """Returns how a dataset's elements are nested, and a dataset of `finish(fields)` for each element's flat fields.

    Keras's `(x, y, sample_weight)` gets the labels `(y, sample_weight)`.
    """
    tf = import_tensorflow()
    nestings: list[Nesting] = []

    def flat(element: Any) -> Any:
        if isinstance(element, tuple) and len(element) == 3:
            element = element[0], element[1] if element[2] is None else element[1:]
        nesting, fields = flatten(element, convert)
        nestings.append(nesting)
        return finish(fields)

    try:
        with tf.device("/CPU:0"):
            # `zip` wraps each element, since `map` would spread a tuple over the arguments.
            dataset = tf.data.Dataset.zip((dataset,)).map(tf.autograph.experimental.do_not_convert(flat))
    except MisfitError as error:
        raise PipelineError(f"the elements of {what} cannot be served: {error}") from None
    return nestings[0], dataset


def iterate(dataset: Any) -> Any:
    """Starts an iterator with limits. By default tf.data would add a buffer of its own, let autotuning take half the
    machine's memory, and block in the thread pool that all other datasets and every `Map` need."""
    tf = import_tensorflow()
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.threading.private_threadpool_size = dataset.options().threading.private_threadpool_size or usable_cores()
    options.autotune.ram_budget = dataset.options().autotune.ram_budget or _AUTOTUNE_BYTES
    with tf.device("/CPU:0"):
        return iter(dataset.with_options(options))


def randomness(graph: Graph) -> str | None:
    """Names what makes a dataset's elements or their order differ between passes, if anything does."""
    nodes = [(body, node) for body in graph.bodies() for node in body.nodes.values()]
    for body, node in nodes:
        op = f"(the op {node.op})"
        if "Dataset" not in node.op:
            # The top level has no ops of the user's, but it assigns the variables that the dataset only reads.
            if body is not graph.main and is_random(node.op):
                return str(draw_of(node))
        elif node.op == "ShuffleDataset" and not _attribute(node, "reshuffle_each_iteration").b:
            if not any(map(body.number, node.input[2:4])):
                return f"a shuffle without a seed {op}"
        elif "Shuffle" in node.op:
            listed = (source := body.producer(node.input[0])) is not None and _attribute(source, "is_files").b
            return f"the shuffle that list_files does unless shuffle=False {op}" if listed else f"shuffle {op}"
        elif is_random(node.op):
            mixes = "DirectedInterleaveDataset" in graph.ops()
            return f"{'sample_from_datasets' if mixes else 'random'} {op}"
        elif _attribute(node, "deterministic").s == b"false" or _attribute(node, "sloppy").b:
            return f"deterministic=False {op}"
    return None


def endlessness(graph: Graph, of_generator: Callable[[Any], str | None] = lambda node: None) -> str | None:
    """Names what keeps a dataset from ending, if anything does. Unlike the cardinality, this sees through filters.

    The graph does not show whether a Python generator ends, so `of_generator` answers for the node of each.
    """
    return _endless(graph, of_generator, graph.main, graph.main.producer(graph.main.results[0]))


def may_be_endless(graph: Graph) -> bool:
    """Tells whether a dataset would be endless if its Python generators were."""
    return endlessness(graph, lambda node: "a generator") is not None


def is_batched(graph: Graph) -> bool:
    return _batched(graph, graph.main, graph.main.producer(graph.main.results[0]))


def _endless(graph: Graph, of_generator: Callable[[Any], str | None], body: GraphBody, node: Any) -> str | None:
    if node is None or node.op == "TakeWhileDataset":
        return None
    if node.op == "GeneratorDataset":
        return of_generator(node)
    if node.op in ("TakeDataset", "RepeatDataset"):
        unlimited = (count := body.number(node.input[1])) is not None and count < 0
        if node.op == "RepeatDataset" and unlimited:
            return "repeat (the op RepeatDataset)"
        if count == 0 or (node.op == "TakeDataset" and not unlimited):
            return None
    if node.op == "RangeDataset":
        return "counter (the op RangeDataset)" if abs(body.number(node.input[1]) or 0) >= _COUNTLESS else None
    causes = [_endless(graph, of_generator, body, source) for source in _sources(body, node)]
    causes += [_endless(graph, of_generator, *made) for made in _made_inside(graph, node)]
    if node.op == "ScanDataset" and any(causes) and _repeats_one_element(body, body.producer(node.input[0])):
        return "counter (the ops RepeatDataset and ScanDataset)"
    if node.op == "ZipDataset" and not all(causes):
        return None
    if node.op == "DirectedInterleaveDataset":
        choices, *chosen = causes
        goes_on = all(chosen) if _attribute(node, "stop_on_empty_dataset").b else any(chosen)
        return choices if goes_on else None
    return next(filter(None, causes), None)


def _repeats_one_element(body: GraphBody, node: Any) -> bool:
    repeated = body.producer(node.input[0]) if node is not None and node.op == "RepeatDataset" else None
    return repeated is not None and repeated.op == "TensorDataset"


def _batched(graph: Graph, body: GraphBody, node: Any) -> bool:
    if node is None or node.op == "UnbatchDataset":
        return False
    if _BATCHING.fullmatch(node.op):
        return True
    if inside := _made_inside(graph, node):
        # Batching each window is how sequences are made, and each of those is one sample.
        of_windows = any(source is not None and source.op == "WindowDataset" for source in _sources(body, node))
        return not of_windows and all(_batched(graph, *made) for made in inside)
    sources = _sources(body, node)[node.op == "DirectedInterleaveDataset" :]
    return bool(sources) and all(_batched(graph, body, source) for source in sources)


def _sources(body: GraphBody, node: Any) -> list[Any]:
    """Returns the nodes of the datasets that a node reads. None stands for an argument of the enclosing function."""
    producers = [body.producer(tensor) for tensor in inputs_of(node)]
    if node.op in ("ZipDataset", "ConcatenateDataset", "DirectedInterleaveDataset"):
        return producers
    return [first for first in producers[:1] if first is not None and ("Dataset" in first.op or first.op in CALLS)]


def _made_inside(graph: Graph, node: Any) -> list[tuple[GraphBody, Any]]:
    """Returns the datasets that a node's functions return, if the node gives their elements, as `flat_map` does."""
    if node.op not in (*CALLS, "If", "StatelessIf") and not _NESTING.fullmatch(node.op):
        return []
    bodies = (
        [graph.functions[node.attr["reduce_func"].func.name]] if "reduce_func" in node.attr else graph.called_by(node)
    )
    return [(body, body.producer(body.results[0])) for body in bodies if body.results]


def _attribute(node: Any, name: str) -> Any:
    """Returns a node's attribute or an empty value. Indexing would add a missing attribute to the node."""
    return node.attr.get(name) or type(node).AttrEntry().value
