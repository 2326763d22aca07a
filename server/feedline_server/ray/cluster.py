"""The connection to a Ray cluster: its nodes, the room on them, and the actors that Feedline places there."""

import contextlib
import importlib
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Generic, Literal, TypeVar, TypeVarTuple

from feedline import InvalidRequestError, UnavailableError
from feedline_server.core.errors import PipelineError
from feedline_server.user_code.faults import summary_of

_G = TypeVar("_G")
_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_POLL_SECONDS = 0.1
_START_SECONDS = 120.0
_TRANSFER_SECONDS = 120.0
_SPARE_THREADS = 4  # An actor takes so many calls at once, beside one for each of its CPUs.
_KNOCK_SECONDS = 5.0
_CONNECT_SECONDS = 30.0


class ActorLostError(Exception):
    """An actor's process is gone, or has been given up. The message says how."""


def _actor_class(ray: Any) -> Any:
    # Ray sends a local class by value. This one imports nothing of Feedline, so it can report that a node lacks it.
    class Feedline:
        def version(self) -> tuple[str | None, str]:
            import importlib.metadata

            try:
                importlib.import_module("feedline_server")
                return importlib.metadata.version("feedline"), ""
            except Exception as error:
                return None, f"{type(error).__name__}: {error}"

        def hold(self, make: Any) -> None:
            self.held = make()

        def call(self, method: Any, *arguments: Any) -> tuple[Any, Exception | None]:
            import traceback

            try:
                return method(self.held, *arguments), None
            except Exception as error:
                error.add_note(traceback.format_exc())
                return None, error

    return ray.remote(Feedline)


class Actor(Generic[_G]):
    """A process on a node that holds one object, whose methods the command calls.

    Ray never restarts the process, and ends it with the command, even if the command is killed.
    """

    def __init__(self, ray: Any, actor_class: Any, node: "Node", cpus: int, gpus: int) -> None:
        self._ray = ray
        self.node, self.cpus, self.gpus = node, cpus, gpus
        self.is_placed = False
        self._fate: str | None = None
        there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)
        options = {"num_cpus": cpus, "num_gpus": gpus, "max_concurrency": cpus + _SPARE_THREADS, "max_restarts": 0}
        self._handle = actor_class.options(scheduling_strategy=there, **options).remote()

    @property
    def has_ended(self) -> bool:
        return self._fate is not None

    def start(self, make: Callable[[], _G], waiting: Callable[[], None]) -> None:
        theirs, fault = self._request("version", (), _START_SECONDS, waiting)
        self.is_placed = True
        if theirs != (ours := version("feedline")):
            found = f"cannot import Feedline ({fault})" if theirs is None else f"has Feedline {theirs}"
            raise PipelineError(f"{self.node} {found}. Install Feedline {ours} in the Python that runs Ray there")
        self._request("hold", (make,), _START_SECONDS, waiting)

    def call(
        self,
        method: Callable[[_G, *_Arguments], _T],
        *arguments: *_Arguments,
        seconds: float = math.inf,
        waiting: Callable[[], None] = lambda: None,
    ) -> _T:
        """Return or raise what the method does. `waiting` is called meanwhile. After `seconds`, give the actor up."""
        value: _T
        value, error = self._request("call", (method, *arguments), seconds, waiting)
        if error is not None:
            raise error
        return value

    def close(self, fate: str = "was stopped") -> None:
        if self._fate is None:
            self._fate = fate
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.kill(self._handle)

    def _request(self, name: str, arguments: Sequence[object], seconds: float, waiting: Callable[[], None]) -> Any:
        if self._fate is not None:
            raise ActorLostError(self._fate)
        ray, deadline = self._ray, time.monotonic() + seconds
        reference = getattr(self._handle, name).remote(*arguments)
        while self._fate is None:
            # A `get` that times out drops what it has fetched, so the short waits fetch nothing.
            if ray.wait([reference], timeout=_POLL_SECONDS, fetch_local=False)[0]:
                try:
                    return ray.get(reference, timeout=_TRANSFER_SECONDS)
                except ray.exceptions.RayTaskError:
                    raise
                except ray.exceptions.RayError as error:
                    short = isinstance(error, ray.exceptions.OutOfMemoryError)
                    self.close("was killed for lack of memory" if short else f"was lost ({type(error).__name__})")
            elif time.monotonic() > deadline:
                self.close(f"did not answer for {seconds:.0f} seconds")
            else:
                waiting()
        raise ActorLostError(self._fate)


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    all_cpus: int
    cpus: int
    """The free CPUs. Likewise, `gpus` counts only the free GPUs."""
    gpus: int

    def __str__(self) -> str:
        return f"the Ray node {self.ip} ({self.id[:8]})"

    def gpus_for(self, device: str, wanted: Sequence[int] | Literal["all"] | None) -> int:
        """How many GPUs to reserve on this node. Ray chooses which ones."""
        if device != "gpu":
            return 0
        return max(self.gpus, 1) if wanted == "all" else len(set(wanted or [0]))


class Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray, self._actor_class = ray, _actor_class(ray)
        self._actors: list[Actor[Any]] = []
        self._lock = threading.Lock()
        self.own_ip: str = ray.util.get_node_ip_address()

    def nodes(self) -> list[Node]:
        """The nodes that are alive and have any CPUs, free or not."""
        # Ray's figures lag, so what this command has reserved is subtracted from them.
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
            self._actors.append(actor := Actor[Any](self._ray, self._actor_class, node, cpus, gpus))
        return actor

    def close(self) -> None:
        for actor in self._live_actors():
            actor.close()
        self._ray.shutdown()

    def _live_actors(self) -> list[Actor[Any]]:
        with self._lock:
            self._actors = [actor for actor in self._actors if not actor.has_ended]
            return list(self._actors)


def _held(actors: list[Actor[Any]], node: str, kind: str) -> int:
    return sum(actor.cpus if kind == "CPU" else actor.gpus for actor in actors if actor.node.id == node)


@contextlib.contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """Join a cluster. Standard output is redirected to standard error meanwhile, since Ray prints notices to it.

    A cluster's token is found by Ray itself, in RAY_AUTH_TOKEN or ~/.ray/auth_token.
    """
    if address != "auto":
        _check_reachable(address)
    ray = _import_ray()
    with contextlib.redirect_stdout(sys.stderr):
        _join(ray, address)
        with contextlib.closing(Cluster(ray)) as cluster:
            yield cluster


def _import_ray() -> Any:
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # Otherwise a late call from a thread would start a new cluster.
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise InvalidRequestError(
            f"--ray needs Ray ({error}). In a checkout of Feedline: pip install '.[ray]'"
        ) from None


def _check_reachable(address: str) -> None:
    """Fail at once on a wrong address, which Ray would go on trying for many minutes."""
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
    """Call `ray.init` in a thread, since its attempts can neither be given a time limit nor be interrupted."""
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
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has replaced the handler with its crash report.
    if not joined.done():
        raise UnavailableError(
            f"cannot join a Ray cluster at {address} within {_CONNECT_SECONDS:.0f} seconds. That must be the port that "
            "`ray start --head` printed, and this machine must be one of the nodes"
        )
    if error := joined.exception():
        raise UnavailableError(f"cannot join the Ray cluster at {address}: {summary_of(error)}")
