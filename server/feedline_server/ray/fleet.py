"""`feedline serve --ray`: keeps a number of servers running on a Ray cluster, and says where they are."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from typing import Any

from feedline import FeedlineError, InvalidRequestError
from feedline._display import logs as _logs
from feedline._display.terminal import counted
from feedline._protocol.arguments import whole_number
from feedline_server.core.errors import PipelineError
from feedline_server.ray.actors import LostError
from feedline_server.ray.berths import Berth, Needs, choose
from feedline_server.ray.cluster import Cluster, Node, connect
from feedline_server.ray.guest import Origin
from feedline_server.ray.life import Life
from feedline_server.ray.replica import Replica, Serving

_FILES = ("cache_dir", "token_file", "tls_cert", "tls_key", "tls_client_ca")
_TICK_SECONDS = 0.2
_ROOM_SECONDS = 5.0  # Ray takes a moment to count the CPUs of a process that has ended as free.
_STOP_SECONDS = 15.0  # After the time to drain.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0
_TRIES_AT_HOME = 3
_log = logging.getLogger("feedline")


def run_fleet(path: str | os.PathLike[str], address: str, replicas: int, settings: Mapping[str, Any]) -> None:
    """Returns after KeyboardInterrupt, once the replicas have stopped. SIGHUP reloads them. `settings` are those of
    `serve`. For the main thread."""
    replicas = whole_number("replicas", replicas, 1, bits=16)
    files = [name for name in _FILES if settings.get(name) is not None]  # A node may lack the current folder.
    settings = {**settings, **{name: os.path.abspath(os.path.expanduser(settings[name])) for name in files}}
    say = partial(_logs.announce, file=sys.stdout)
    hangups: list[int] = []  # Not an Event, whose lock the interrupted code may hold.
    signal.signal(signal.SIGHUP, lambda number, frame: hangups.append(number))
    with (
        suppress(KeyboardInterrupt),
        connect(address) as cluster,
        closing(_Fleet(cluster, Origin.of(path), settings, replicas, say)) as fleet,
    ):
        while True:
            fleet.tend()
            time.sleep(_TICK_SECONDS)
            if hangups:
                hangups.clear()
                fleet.reload()


class _Slot:
    """One replica, through all its processes."""

    def __init__(self, number: int) -> None:
        self.name = f"Replica {number + 1}"
        self.life: Life | None = None
        self.berth: Berth | None = None
        """Of its last process."""
        self.home: Berth | None = None
        """Where it last served, which is its `target`."""
        self.target: str | None = None
        self.is_announced = self.is_known_homeless = False
        self.losses = self.port_refusals = 0
        """Of the processes since it last served. A start that fails otherwise is no reason to give up the address."""
        self.pause, self.due = _FIRST_PAUSE, time.monotonic()


class _Fleet:
    def __init__(
        self, cluster: Cluster, origin: Origin, settings: Mapping[str, Any], replicas: int, say: Callable[[str], None]
    ) -> None:
        self._cluster, self._origin, self._settings, self._say = cluster, origin, settings, say
        self._host = settings.get("host", "127.0.0.1")
        self._stop_seconds = settings.get("drain_seconds", 0) + _STOP_SECONDS
        self._target: str | None = None
        if not _is_any(self._host) and any(node.ip != cluster.own_ip for node in cluster.nodes()):
            raise InvalidRequestError(
                f"--host {self._host} is an address of one machine, and the cluster has others. Use --host 0.0.0.0, "
                "with TLS and either --token-file or client certificates, or with --insecure"
            )
        self._needs = self._await_room(replicas)
        self._slots = [_Slot(number) for number in range(replicas)]

    def tend(self) -> None:
        for slot in self._slots:
            if slot.life is None:
                if time.monotonic() >= slot.due:
                    self._start(slot)
            elif slot.life.ended.done():
                self._bury(slot, slot.life)
            elif slot.life.serving is not None and not slot.is_announced:
                self._announce(slot, slot.life.serving)
        targets = [slot.target for slot in self._slots if slot.target is not None]
        if len(targets) == len(self._slots) and (target := ",".join(dict.fromkeys(targets))) != self._target:
            self._say(f"{'Target' if self._target is None else 'New target'} for trainers: {target}")
            self._target = target

    def reload(self) -> None:
        for slot in self._slots:
            if slot.life is not None:
                slot.life.outdated.set()

    def close(self) -> None:
        lives = [slot.life for slot in self._slots if slot.life is not None]
        for life in lives:
            life.stopping.set()
        wait([life.ended for life in lives], self._stop_seconds)

    def _nodes(self) -> list[Node]:
        return [node for node in self._cluster.nodes() if _is_any(self._host) or node.ip == self._cluster.own_ip]

    def _await_room(self, replicas: int) -> Needs:
        deadline = time.monotonic() + _ROOM_SECONDS
        while True:
            needs = Needs.of(self._settings, replicas, nodes := self._nodes())
            if (room := sum(map(needs.room_on, nodes))) >= replicas:
                return needs
            if time.monotonic() > deadline:
                each = counted(needs.cpus, "free CPU") + " and the GPUs" * (self._settings.get("device") == "gpu")
                raise InvalidRequestError(
                    f"each replica needs {each} of one node, and the Ray cluster has room for {room} of "
                    f"{counted(replicas, 'replica')}. Lower --replicas or --threads, or add nodes"
                )
            time.sleep(_TICK_SECONDS)

    def _start(self, slot: _Slot) -> None:
        needs, nodes, overdue = self._needs, self._nodes(), time.monotonic() - slot.due > _ROOM_SECONDS
        home, last = slot.home, slot.berth
        if home and not overdue and any(node.id == home.node.id and not needs.room_on(node) for node in nodes):
            return
        others = {berth for other in self._slots if other is not slot for berth in (other.berth, other.home) if berth}
        if last is not None and slot.port_refusals >= _TRIES_AT_HOME:
            home, others = None, {*others, last, home or last}
        elif last is not None and slot.losses >= _TRIES_AT_HOME:
            nodes = [node for node in nodes if node.id != last.node.id and needs.room_on(node)] or nodes
        if (berth := choose(needs, nodes, others, home)) is None:
            if overdue and not slot.is_known_homeless:
                slot.is_known_homeless = True
                _log.warning("%s waits for a Ray node with %s.", slot.name, counted(needs.cpus, "free CPU"))
            return
        gpus = needs.gpus_on(berth.node)
        own = {"port": berth.port, "http_port": berth.http_port, "threads": needs.cpus}
        settings = {**self._settings, **own, **({"gpus": "all"} if gpus else {})}
        actor = self._cluster.place(berth.node, needs.cpus, gpus)
        make = partial(Replica, self._origin, settings, needs.cpus / berth.node.all_cpus)
        slot.life = Life(slot.name, actor, make, self._stop_seconds)
        slot.berth, slot.is_announced, slot.is_known_homeless = berth, False, False

    def _announce(self, slot: _Slot, serving: Serving) -> None:
        assert slot.berth is not None
        if all(other.target is None for other in self._slots):
            self._say(serving.summary.rpartition("\nServing on ")[0])
        node, (scheme, _, http) = slot.berth.node, serving.http_url.partition("://")
        (host, _, port), http_port = serving.target.rpartition(":"), http.rpartition(":")[2]
        if _is_any(self._host):
            host = f"[{node.ip}]" if ":" in node.ip else node.ip
        slot.berth = slot.home = replace(slot.berth, port=int(port), http_port=int(http_port))
        slot.target, slot.is_announced, slot.losses, slot.port_refusals = f"{host}:{port}", True, 0, 0
        self._say(
            f"{slot.name} serves on {slot.target}, with {counted(self._needs.cpus, 'CPU')} of {node}. "
            f"Metrics at {scheme}://{host}:{http_port}/metrics"
        )

    def _bury(self, slot: _Slot, life: Life) -> None:
        """A refusal ends a fleet that has never been whole, since it is the user's to mend."""
        assert slot.berth is not None
        error, node = life.ended.exception(), slot.berth.node
        if self._target is None and error is not None and not isinstance(error, LostError):
            raise PipelineError(f"on {node}: {error}") if isinstance(error, FeedlineError) else error
        was_long = time.monotonic() - life.began > _LONGEST_PAUSE
        slot.pause = _FIRST_PAUSE if was_long else min(2 * slot.pause, _LONGEST_PAUSE)
        slot.life, slot.due = None, time.monotonic() + slot.pause
        slot.losses += isinstance(error, LostError) and not life.serving
        slot.port_refusals += str(error).startswith("cannot listen on")
        fate = error if isinstance(error, LostError) else f"could not start: {error}"
        _log.warning("%s on %s %s. It is started again.", slot.name, node, fate)


def _is_any(host: str) -> bool:
    """Whether it stands for all addresses of whichever machine."""
    try:
        return ip_address(host.strip("[]")).is_unspecified
    except ValueError:
        return False
