"""Where the replicas of a fleet go: on which nodes, with how many CPUs, and on which ports."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from feedline_server.ray.cluster import Node
from feedline_server.server.settings import ServerSettings


@dataclass(frozen=True)
class Placement:
    node: Node
    port: int
    http_port: int


@dataclass(frozen=True)
class ReplicaNeeds:
    """What each replica needs of a node."""

    cpus: int
    settings: ServerSettings

    @classmethod
    def of(cls, settings: ServerSettings, replicas: int, nodes: Sequence[Node]) -> "ReplicaNeeds":
        """Unless `threads` is set, each replica gets the most CPUs with which all replicas still fit."""
        if (threads := settings.pipelines.compute.threads) is not None:
            return cls(threads, settings)
        sizes = (cls(cpus, settings) for cpus in range(max((node.cpus for node in nodes), default=0), 0, -1))
        return next((needs for needs in sizes if sum(map(needs.room_on, nodes)) >= replicas), cls(1, settings))

    def gpus_on(self, node: Node) -> int:
        compute = self.settings.pipelines.compute
        return node.gpus_for(compute.device, compute.gpus)

    def room_on(self, node: Node) -> int:
        """How many replicas fit on a node."""
        by_cpus = node.cpus // self.cpus
        return min(by_cpus, node.gpus // gpus) if (gpus := self.gpus_on(node)) else by_cpus


def choose_placement(
    needs: ReplicaNeeds, nodes: Sequence[Node], others: Collection[Placement], former: Placement | None
) -> Placement | None:
    """A replica goes back to its node, or else to that machine, on the same ports. Failing that, it goes to the node
    with the fewest replicas, and counts up from the ports in the settings."""
    counts = Counter(placement.node.id for placement in others)

    def rank(node: Node) -> tuple[bool, bool, int, int]:
        was = former and former.node
        return not was or node.id != was.id, not was or node.ip != was.ip, counts[node.id], -node.cpus

    if (node := min(filter(needs.room_on, nodes), key=rank, default=None)) is None:
        return None
    if former is not None and former.node.ip == node.ip:
        return Placement(node, former.port, former.http_port)
    taken = {
        port for placement in others if placement.node.ip == node.ip for port in (placement.port, placement.http_port)
    }
    port = _first_free(needs.settings.listen.port, taken)
    return Placement(node, port, _first_free(needs.settings.listen.http_port, taken | {port}))


def _first_free(start: int, taken: Collection[int]) -> int:
    """The first port from `start` that is not taken. 0 stays 0, which leaves the choice to the node."""
    return start and next(port for port in itertools.count(start) if port not in taken)
