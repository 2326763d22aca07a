"""Where the replicas of a fleet go: on which nodes, with how many CPUs, and on which ports."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline_server.ray.cluster import Node


@dataclass(frozen=True)
class Berth:
    node: Node
    port: int
    http_port: int


@dataclass(frozen=True)
class Needs:
    """Of each replica."""

    cpus: int
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, settings: Mapping[str, Any], replicas: int, nodes: Sequence[Node]) -> "Needs":
        """Unless `threads` is set, the most CPUs with which all still fit."""
        if settings.get("threads") is not None:
            return cls(settings["threads"], settings)
        sizes = (cls(cpus, settings) for cpus in range(max((node.cpus for node in nodes), default=0), 0, -1))
        return next((needs for needs in sizes if sum(map(needs.room_on, nodes)) >= replicas), cls(1, settings))

    def gpus_on(self, node: Node) -> int:
        return node.gpus_for(self.settings.get("device", "cpu"), self.settings.get("gpus"))

    def room_on(self, node: Node) -> int:
        """For how many replicas."""
        by_cpus = node.cpus // self.cpus
        return min(by_cpus, node.gpus // gpus) if (gpus := self.gpus_on(node)) else by_cpus


def choose(needs: Needs, nodes: Sequence[Node], others: Collection[Berth], former: Berth | None) -> Berth | None:
    """A replica goes back to its node, or else to that machine, on the same ports. Failing that, it goes to the node
    with the fewest, and counts up from the ports in the settings."""
    crowds = Counter(berth.node.id for berth in others)

    def rank(node: Node) -> tuple[bool, bool, int, int]:
        was = former and former.node
        return not was or node.id != was.id, not was or node.ip != was.ip, crowds[node.id], -node.cpus

    if (node := min(filter(needs.room_on, nodes), key=rank, default=None)) is None:
        return None
    if former is not None and former.node.ip == node.ip:
        return Berth(node, former.port, former.http_port)
    taken = {port for berth in others if berth.node.ip == node.ip for port in (berth.port, berth.http_port)}
    port = _first_free(needs.settings.get("port", 0), taken)
    return Berth(node, port, _first_free(needs.settings.get("http_port", 0), taken | {port}))


def _first_free(start: int, taken: Collection[int]) -> int:
    """0 leaves the choice to the node."""
    return start and next(port for port in itertools.count(start) if port not in taken)
