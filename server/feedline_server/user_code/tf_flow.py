"""What each result of a traced function is computed from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline_server.user_code.tf_graphs import CALLS, Body, Graph, inputs_of, split

_BRANCHING = ("If", "StatelessIf", "Case", "StatelessCase")


@dataclass(frozen=True)
class Flow:
    arguments: frozenset[int]
    """Those that it depends on."""
    ops: frozenset[str]
    """The kinds of op on the way."""
    copy_of: int | None
    """The argument that it is, unchanged."""


def flows(graph: Graph) -> list[Flow]:
    """Calls and branches are followed result by result. All results of a loop count as depending on all of it."""
    known: dict[tuple[int, int], Flow] = {}

    def flow(body: Body, result: int) -> Flow:
        if (key := (id(body), result)) not in known:
            copy_of = _copy_of(graph, body, body.results[result], flow)
            known[key] = Flow(*_ancestry(graph, body, body.results[result], flow), copy_of)
        return known[key]

    return [flow(graph.main, result) for result in range(len(graph.main.results))]


def _ancestry(
    graph: Graph, body: Body, tensor: str, flow: Callable[[Body, int], Flow]
) -> tuple[frozenset[int], frozenset[str]]:
    arguments, ops, seen, waiting = set(), set[str](), set(), [tensor]
    while waiting:
        if (place := split(waiting.pop())) in seen:
            continue
        seen.add(place)
        name, index = place
        if (node := body.nodes.get(name)) is None:
            arguments.add(body.arguments.index(name))
        elif (first := _first_argument(node)) is None:
            ops.update(inner.op for inner in graph.within(node))
            waiting += inputs_of(node)
        else:
            waiting += node.input[:first]
            for inner in (flow(called, index) for called in graph.called_by(node)):
                ops |= inner.ops
                waiting += [node.input[first + argument] for argument in inner.arguments]
    return frozenset(arguments), frozenset(ops)


def _copy_of(graph: Graph, body: Body, tensor: str, flow: Callable[[Body, int], Flow]) -> int | None:
    name, index = split(tensor)
    if (node := body.nodes.get(name)) is None:
        return body.arguments.index(name)
    if node.op in ("Identity", "IdentityN"):
        return _copy_of(graph, body, node.input[index], flow)
    if (first := _first_argument(node)) is None:
        return None
    copied = {flow(called, index).copy_of for called in graph.called_by(node)}
    argument = copied.pop() if len(copied) == 1 else None
    return None if argument is None else _copy_of(graph, body, node.input[first + argument], flow)


def _first_argument(node: Any) -> int | None:
    """Which of its inputs is the first that it hands to a function, if its results are that function's."""
    return 0 if node.op in CALLS else 1 if node.op in _BRANCHING else None
