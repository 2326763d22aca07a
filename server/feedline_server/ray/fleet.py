"""`feedline serve --ray`: keeps a number of servers running on a Ray cluster, and says where they are."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_address

from feedline import FeedlineError, InvalidRequestError
from feedline._display import logs as _logs
from feedline._display.terminal import counted
from feedline._protocol.backoff import Backoff
from feedline_server.cache.work import StoppedError
from feedline_server.core.errors import PipelineError
from feedline_server.host.limits import THREADS_PER_PROCESS
from feedline_server.host.machine import granted_memory
from feedline_server.ray.cluster import Actor, ActorLostError, Cluster, Node, connect
from feedline_server.ray.node import Invocation, LogMessage, NodeLink, NodeProcess
from feedline_server.ray.placement import Placement, ReplicaNeeds, choose_placement
from feedline_server.server.serving import Server, dedicate_process, serve
from feedline_server.server.settings import ServerSettings
from feedline_server.server.supervisor import RESTART_PAUSES

_TICK_SECONDS = 0.2
_ROOM_SECONDS = 5.0  # Ray takes a moment to count the CPUs of a process that has ended as free.
_STOP_SECONDS = 15.0  # How long a replica may take to exit, after its time for draining.
_SILENT_SECONDS = 60.0
_LEAST_MIB = 1024  # The memory of a process with its usual number of threads.
_TRIES_AT_HOME = 3
_log = logging.getLogger("feedline")


@contextmanager
def start_fleet(path: str, address: str, replicas: int, settings: ServerSettings) -> Iterator["Fleet"]:
    """Join a cluster, and yield a fleet for the main thread to `tend`. Its replicas are stopped at the end."""
    if settings.pipelines.cache.cache_dir is not None:  # A node may lack the current folder.
        settings = settings.changed(cache_dir=os.path.abspath(settings.pipelines.cache.folder))
    say = partial(_logs.announce, file=sys.stdout)  # Taken before `connect` redirects standard output.
    with (
        connect(address) as cluster,
        closing(Fleet(cluster, Invocation.of(path), settings, replicas, say)) as fleet,
    ):
        yield fleet


class _ReplicaState:
    """What the command knows of one replica, through all of its processes."""

    def __init__(self, number: int) -> None:
        self.name = f"Replica {number + 1}"
        self.link: _ReplicaLink | None = None
        self.placement: Placement | None = None
        """Where its latest process was started."""
        self.home: Placement | None = None
        """Where it last served. `target` is the address there."""
        self.target: str | None = None
        self.is_announced = self.is_known_to_wait = False
        # These count failed starts since it last served. Other failures are no reason to give up its address.
        self.losses = self.port_refusals = 0
        self.backoff, self.due = Backoff(*RESTART_PAUSES), time.monotonic()


class Fleet:
    def __init__(
        self,
        cluster: Cluster,
        invocation: Invocation,
        settings: ServerSettings,
        replicas: int,
        say: Callable[[str], None],
    ) -> None:
        self._cluster, self._invocation, self._settings, self._say = cluster, invocation, settings, say
        self._host = settings.listen.host
        self._stop_seconds = settings.limits.drain_seconds + _STOP_SECONDS
        self._target: str | None = None
        if not _is_any(self._host) and any(node.ip != cluster.own_ip for node in cluster.nodes()):
            raise InvalidRequestError(
                f"--host {self._host} is an address of one machine, and the cluster has others. Use --host 0.0.0.0, "
                "with TLS and either --token-file or client certificates, or with --insecure"
            )
        self._needs = self._await_room(replicas)
        self._replicas = [_ReplicaState(number) for number in range(replicas)]

    def tend(self) -> None:
        """Start the replicas that are due, and report those that have begun to serve or have ended."""
        for replica in self._replicas:
            if replica.link is None:
                if time.monotonic() >= replica.due:
                    self._start(replica)
            elif replica.link.ended.done():
                self._note_end(replica, replica.link)
            elif replica.link.serving is not None and not replica.is_announced:
                self._announce(replica, replica.link.serving)
        targets = [replica.target for replica in self._replicas if replica.target is not None]
        if len(targets) == len(self._replicas) and (target := ",".join(dict.fromkeys(targets))) != self._target:
            self._say(f"{'Target' if self._target is None else 'New target'} for trainers: {target}")
            self._target = target

    def reload(self) -> None:
        for replica in self._replicas:
            if replica.link is not None:
                replica.link.outdated.set()

    def close(self) -> None:
        links = [replica.link for replica in self._replicas if replica.link is not None]
        for link in links:
            link.stopping.set()
        wait([link.ended for link in links], self._stop_seconds)

    def _nodes(self) -> list[Node]:
        return [node for node in self._cluster.nodes() if _is_any(self._host) or node.ip == self._cluster.own_ip]

    def _await_room(self, replicas: int) -> ReplicaNeeds:
        deadline = time.monotonic() + _ROOM_SECONDS
        while True:
            needs = ReplicaNeeds.of(self._settings, replicas, nodes := self._nodes())
            if (room := sum(map(needs.room_on, nodes))) >= replicas:
                return needs
            if time.monotonic() > deadline:
                on_gpus = self._settings.pipelines.compute.device == "gpu"
                each = counted(needs.cpus, "free CPU") + " and the GPUs" * on_gpus
                raise InvalidRequestError(
                    f"each replica needs {each} of one node, and the Ray cluster has room for {room} of "
                    f"{counted(replicas, 'replica')}. Lower --replicas or --threads, or add nodes"
                )
            time.sleep(_TICK_SECONDS)

    def _start(self, replica: _ReplicaState) -> None:
        needs, nodes, overdue = self._needs, self._nodes(), time.monotonic() - replica.due > _ROOM_SECONDS
        home, last = replica.home, replica.placement
        if home and not overdue and any(node.id == home.node.id and not needs.room_on(node) for node in nodes):
            return
        neighbours = [other for other in self._replicas if other is not replica]
        others = {placement for other in neighbours for placement in (other.placement, other.home) if placement}
        if last is not None and replica.port_refusals >= _TRIES_AT_HOME:
            home, others = None, {*others, last, home or last}
        elif last is not None and replica.losses >= _TRIES_AT_HOME:
            nodes = [node for node in nodes if node.id != last.node.id and needs.room_on(node)] or nodes
        if (placement := choose_placement(needs, nodes, others, home)) is None:
            if overdue and not replica.is_known_to_wait:
                replica.is_known_to_wait = True
                _log.warning("%s waits for a Ray node with %s.", replica.name, counted(needs.cpus, "free CPU"))
            return
        gpus = needs.gpus_on(placement.node)
        settings = self._settings.changed(port=placement.port, http_port=placement.http_port, threads=needs.cpus)
        if gpus:  # The replica sees only the GPUs that Ray has reserved for it.
            settings = settings.changed(gpus="all")
        actor = self._cluster.place(placement.node, needs.cpus, gpus)
        make = partial(Replica, self._invocation, settings, needs.cpus / placement.node.all_cpus)
        replica.link = _ReplicaLink(replica.name, actor, make, self._stop_seconds)
        replica.placement, replica.is_announced, replica.is_known_to_wait = placement, False, False

    def _announce(self, replica: _ReplicaState, serving: "ReplicaStarted") -> None:
        assert replica.placement is not None
        if all(other.target is None for other in self._replicas):
            self._say(serving.summary.rpartition("\nServing on ")[0])
        node, (scheme, _, http) = replica.placement.node, serving.http_url.partition("://")
        (host, _, port), http_port = serving.target.rpartition(":"), http.rpartition(":")[2]
        if _is_any(self._host):
            host = f"[{node.ip}]" if ":" in node.ip else node.ip
        replica.placement = replica.home = replace(replica.placement, port=int(port), http_port=int(http_port))
        replica.target, replica.is_announced, replica.losses, replica.port_refusals = f"{host}:{port}", True, 0, 0
        self._say(
            f"{replica.name} serves on {replica.target}, with {counted(self._needs.cpus, 'CPU')} of {node}. "
            f"Metrics at {scheme}://{host}:{http_port}/metrics"
        )

    def _note_end(self, replica: _ReplicaState, link: "_ReplicaLink") -> None:
        """Schedule a restart. But a refusal ends a fleet that has never been whole, since only the user can mend it."""
        error, node = link.ended.exception(), link.actor.node
        if self._target is None and error is not None and not isinstance(error, ActorLostError):
            raise PipelineError(f"on {node}: {error}") if isinstance(error, FeedlineError) else error
        pause = replica.backoff.next_pause(after_running=time.monotonic() - link.began)
        replica.link, replica.due = None, time.monotonic() + pause
        replica.losses += isinstance(error, ActorLostError) and not link.serving
        replica.port_refusals += str(error).startswith("cannot listen on")
        fate = error if isinstance(error, ActorLostError) else f"could not start: {error}"
        _log.warning("%s on %s %s. It is started again.", replica.name, node, fate)


def _is_any(host: str) -> bool:
    """Whether a host, such as 0.0.0.0, stands for all addresses of any machine."""
    try:
        return ip_address(host.strip("[]")).is_unspecified
    except ValueError:
        return False


@dataclass(frozen=True)
class ReplicaStarted:
    target: str
    http_url: str
    summary: str


class Replica(NodeProcess):
    """One server on a node."""

    def __init__(self, invocation: Invocation, settings: ServerSettings, share: float) -> None:
        """`share` is the replica's part of the node's CPUs. By default it gets the same part of the memory."""
        compute = settings.pipelines.compute
        super().__init__(invocation, compute.device, logging.INFO)
        dedicate_process(compute.device)
        processes = max(settings.limits.processes or 1, math.ceil(compute.thread_count / THREADS_PER_PROCESS))
        memory = max(int((granted_memory() >> 20) * 0.8 * share), _LEAST_MIB * processes)
        self._settings = settings.changed(memory=settings.limits.memory or memory)
        self._server: Server | None = None

    def serve(self) -> ReplicaStarted:
        self._server = server = serve(self.path, **self._settings.keywords())
        return ReplicaStarted(server.target, server.http_url, server.summary or "")

    def reload(self) -> None:
        if self._server is not None:
            with suppress(PipelineError):  # The server has logged it.
                self._server.reload()

    def stop(self) -> list[object]:
        if self._server is not None:
            self._server.stop()
        return self.messages(0)


class _ReplicaLink(NodeLink[Replica]):
    def __init__(self, name: str, actor: Actor[Replica], make: Callable[[], Replica], stop_seconds: float) -> None:
        self._name, self._stop_seconds = name, stop_seconds
        self.began = time.monotonic()
        self.serving: ReplicaStarted | None = None
        self.outdated = threading.Event()
        super().__init__(actor, make)

    def talk(self, make: Callable[[], Replica]) -> None:
        self.actor.start(make, self.check_stopping)
        self.serving = self.actor.call(Replica.serve, waiting=self._listen)
        with suppress(StoppedError):
            while True:
                self._listen(_TICK_SECONDS)
                if self.outdated.is_set():
                    self.outdated.clear()
                    self.actor.call(Replica.reload, waiting=self._listen)
        self._log(self.actor.call(Replica.stop, seconds=self._stop_seconds))

    def _listen(self, seconds: float = 0.0) -> None:
        self.check_stopping()
        self._log(self.actor.call(Replica.messages, seconds, seconds=_SILENT_SECONDS))

    def _log(self, messages: list[object]) -> None:
        for message in messages:
            if isinstance(message, LogMessage):
                message.log(self._name)
