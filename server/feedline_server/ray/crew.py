"""The command's side of a warm on Ray: a lane for each free CPU of the cluster, for as long as its node lives."""

import logging
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from feedline_server.cache.work import Compute, Lane, Lanes, Report, Work
from feedline_server.core.samples import Ids
from feedline_server.pipelines.catalog import Catalog
from feedline_server.pipelines.opening import Settings
from feedline_server.ray.cluster import Cluster
from feedline_server.ray.filler import Filler
from feedline_server.ray.guest import Origin
from feedline_server.ray.lending import Lender, Task
from feedline_server.ray.losses import Losses
from feedline_server.ray.member import Member

_LOOK_SECONDS = 0.5
_ALONE_SECONDS = 5.0
_STOP_SECONDS = 10.0
_CHUNKS_AT_ONCE = 8
_log = logging.getLogger("feedline")


class Crew:
    """Takes no CPU before the first input is missing."""

    def __init__(self, cluster: Cluster, origin: Origin, settings: Settings, catalog: Catalog) -> None:
        self._cluster, self._origin, self._settings = cluster, origin, settings
        self._lender = Lender(catalog)
        self._chunks = threading.Semaphore(_CHUNKS_AT_ONCE)
        self._members: list[Member] = []
        self._next_look = 0.0
        self._warn_at: float | None = None

    def lanes_for(self, pipeline: str, work: Work) -> Lanes | None:
        """None for work whose inputs can only be done one after another."""
        if work.open_ended:
            return None
        return partial(self._lanes, self._lender.task(pipeline, work), Losses(work))

    def close(self) -> None:
        for member in self._members:
            member.stopping.set()
        wait([member.ended for member in self._members], _STOP_SECONDS)

    def _lanes(self, task: Task, losses: Losses) -> dict[Hashable, Lane]:
        for member in [member for member in self._members if member.ended.done()]:
            self._members.remove(member)
            member.ended.result()
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self._recruit()
        return {
            (member, number): partial(_lane, member, number, task, losses)
            for member in self._members
            if member.is_ready
            for number in range(member.actor.cpus)
        }

    def _recruit(self) -> None:
        settings = self._settings
        for node in self._cluster.nodes():
            allowed = node.cpus if settings.threads is None else settings.threads - self._cluster.cpus_held(node)
            cpus, gpus = min(node.cpus, allowed), node.gpus_for(settings.device, settings.gpus)
            if cpus > 0 and gpus <= node.gpus:
                make = partial(Filler, self._origin, replace(settings, threads=cpus, gpus="all" if gpus else None))
                self._members.append(Member(self._cluster.place(node, cpus, gpus), make, self._lender, self._chunks))
        if self._members:
            self._warn_at = None
        elif self._warn_at is None:
            self._warn_at = time.monotonic() + _ALONE_SECONDS
        elif time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            _log.warning("Waiting for a Ray node with a free CPU%s.", " and GPU" * (settings.device == "gpu"))


def _lane(
    member: Member, number: int, task: Task, losses: Losses, stopped: Callable[[], bool]
) -> AbstractContextManager[Compute]:
    def compute(inputs: Ids, pack: Path, report: Report) -> None:
        with losses.counting(member, inputs):
            member.compute(task, number, inputs, pack, report, stopped)

    return nullcontext(compute)
