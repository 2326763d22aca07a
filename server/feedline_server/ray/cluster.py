"""The connection to a Ray cluster: which nodes it has, and what room there is on them."""

import contextlib
import importlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Literal

from feedline import InvalidRequestError, UnavailableError
from feedline_server.ray.actors import Actor
from feedline_server.user_code.faults import summary_of

_KNOCK_SECONDS = 5.0
_CONNECT_SECONDS = 30.0


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    all_cpus: int
    cpus: int
    """Those that are free, as are its `gpus`."""
    gpus: int

    def __str__(self) -> str:
        return f"the Ray node {self.ip} ({self.id[:8]})"

    def gpus_for(self, device: str, wanted: Sequence[int] | Literal["all"] | None) -> int:
        """How many to reserve. Ray chooses which."""
        if device != "gpu":
            return 0
        return max(self.gpus, 1) if wanted == "all" else len(set(wanted or [0]))


class Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._actors: list[Actor[Any]] = []
        self._lock = threading.Lock()
        self.own_ip: str = ray.util.get_node_ip_address()

    def nodes(self) -> list[Node]:
        """Those that are alive and have any CPUs, free or not."""
        # Ray's figures lag, so what has been asked for here is taken off them.
        actors = self._live_actors()
        starting = [actor for actor in actors if not actor.is_placed]
        free, nodes = self._ray._private.state.available_resources_per_node(), []
        for node in self._ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1:
                name, room = node["NodeID"], []
                for kind in ("CPU", "GPU"):
                    reported = free.get(name, {}).get(kind, 0) - _held(starting, name, kind)
                    room.append(max(int(min(reported, node["Resources"].get(kind, 0) - _held(actors, name, kind))), 0))
                nodes.append(Node(name, node["NodeManagerAddress"], int(node["Resources"]["CPU"]), *room))
        return nodes

    def cpus_held(self, node: Node) -> int:
        return _held(self._live_actors(), node.id, "CPU")

    def place(self, node: Node, cpus: int, gpus: int) -> Actor[Any]:
        with self._lock:
            self._actors.append(actor := Actor[Any](self._ray, node.id, str(node), cpus, gpus))
        return actor

    def close(self) -> None:
        for actor in self._live_actors():
            actor.end()
        self._ray.shutdown()

    def _live_actors(self) -> list[Actor[Any]]:
        with self._lock:
            self._actors = [actor for actor in self._actors if not actor.has_ended]
            return list(self._actors)


def _held(actors: list[Actor[Any]], node: str, kind: str) -> int:
    return sum(actor.cpus if kind == "CPU" else actor.gpus for actor in actors if actor.node == node)


@contextlib.contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """Meanwhile standard output goes to standard error, since Ray prints its own notices there."""
    if address != "auto":
        _knock(address)
    ray = _import_ray()
    with contextlib.redirect_stdout(sys.stderr):
        _join(ray, address)
        with contextlib.closing(Cluster(ray)) as cluster:
            yield cluster


def _import_ray() -> Any:
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # Or a late call from a thread would start a cluster of its own.
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise InvalidRequestError(
            f"--ray needs Ray ({error}). In a checkout of Feedline: pip install '.[ray]'"
        ) from None


def _knock(address: str) -> None:
    """Ray would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if "/" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidRequestError(
            f'--ray takes the host:port of the cluster\'s head, such as 10.0.0.1:6379, or "auto", not {address!r}. '
            "Run the command on one of the cluster's nodes"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnavailableError(f"cannot reach a Ray cluster at {address}: {cause}") from None


def _join(ray: Any, address: str) -> None:
    """In a thread, since Ray's attempts can neither be given a limit nor be interrupted."""
    joined = Future[None]()

    def init() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    on_sigterm = signal.getsignal(signal.SIGTERM)
    threading.Thread(target=init, name="feedline-ray", daemon=True).start()
    wait([joined], _CONNECT_SECONDS)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has taken it for a crash report.
    if not joined.done():
        raise UnavailableError(
            f"cannot join a Ray cluster at {address} within {_CONNECT_SECONDS:.0f} seconds. That must be the port that "
            "`ray start --head` printed, and this machine must be one of the nodes"
        )
    if error := joined.exception():
        raise UnavailableError(f"cannot join the Ray cluster at {address}: {summary_of(error)}")
