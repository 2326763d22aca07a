"""The worker processes of one set of pipelines: who gets which, how many there are, and how much memory they take.

Functions share workers, so that a file's imports and arrays are in memory only about once for each core. A generator,
and a function that has ever hung or crashed, gets workers of its own.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from feedline_server.cache.work import StoppedError
from feedline_server.host.allocator import give_back_freed_memory
from feedline_server.host.children import ChildProcess, family_bytes, private_bytes
from feedline_server.host.shared_arrays import SharedArrays
from feedline_server.host.spare_memory import SpareMemory
from feedline_server.user_code.home import IN_WORKER

# There is already a worker for each core, so libraries should start no threads of their own.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_LEAST_BYTES = 48 << 20  # What a worker takes before it has loaded anything.
_NEAR = 7 / 8  # Of the ceiling. The rest is for what a worker may allocate between two looks at it.
_STUCK_SECONDS = 1.0
_IDLE_SECONDS = 300.0
_IDLE_FACTOR = 100  # A worker that was slow to start may be idle for so many times as long as that took.
_TICK_SECONDS = 0.1
_CLOSE_SECONDS = 5.0

# The workers of all pools count against one budget, since a reload has two sets of pipelines open for a while.
_changed = threading.Condition()
_workers: list["Worker"] = []


@dataclass(frozen=True)
class WorkerLimits:
    """Sizes are in bytes."""

    threads: int
    """How many workers may compute for one function at once."""
    budget: int
    """No worker is started that would take the workers beyond this, unless a function could otherwise get none."""
    ceiling: int
    """If the workers come near this, the largest is killed."""
    server: int | None = None
    """The server's first process, if it and all its children count towards the ceiling. A user's program does not,
    since its memory cannot be told from the server's."""
    spare: SpareMemory | None = None
    """Keeps a worker that starts and a huge sample from counting on the same memory."""


class Worker:
    """One process. It is idle, or else the one thread that has taken it may talk to it."""

    child: ChildProcess
    shared: SharedArrays

    def __init__(self, pool: "WorkerPool", owner: Hashable, size: int) -> None:
        self.pool, self.owner, self.size = pool, owner, size
        self.loaded: set[int] = set()
        self.taken_by: Hashable = None
        """The function that has the worker, or for which it is starting."""
        self.affinity: Hashable = None
        self.is_starting = True
        self.advanced_at = time.monotonic()
        self.killed_for: str | None = None
        self.ended = threading.Event()

    @property
    def is_stuck(self) -> bool:
        is_working = self.taken_by is not None and not self.is_starting
        return is_working and time.monotonic() - self.advanced_at > _STUCK_SECONDS

    def kill(self) -> None:
        if hasattr(self, "child"):
            self.child.kill()


class WorkerPool:
    """Starts workers as they are needed, and ends those that are idle for long. Any thread may use it."""

    def __init__(self, limits: WorkerLimits) -> None:
        self._limits = limits
        self.is_closed = False
        self._waiting: Counter[Hashable] = Counter()
        self._loaded_bytes: int | None = None
        self._keepers: list[threading.Thread] = []

    def take(
        self,
        user: Hashable,
        is_alone: bool,
        prepare: Callable[[Worker], None],
        while_waiting: Callable[[], None],
        affinity: Hashable = None,
    ) -> Worker:
        """Returns a worker, which must be given back or ended.

        Args:
            user: Stands for the function.
            is_alone: Whether the function gets only workers of its own.
            prepare: Is called with each worker that is started for the function, on another thread. If it raises,
                the worker ends.
            while_waiting: Is called several times a second, and may raise.
            affinity: The worker that was last taken with this value is preferred, since it may have kept something.
        """
        owner = user if is_alone else None
        with _changed:
            self._waiting[user] += 1
        try:
            while True:
                with _changed:
                    if (worker := self._idle(user, owner, affinity)) is None:
                        self._grow(user, owner, prepare)
                        _changed.wait(_TICK_SECONDS)
                    if worker := worker or self._idle(user, owner, affinity):
                        worker.taken_by, worker.affinity, worker.advanced_at = user, affinity, time.monotonic()
                        return worker
                while_waiting()
        finally:
            with _changed:
                self._waiting[user] -= 1

    def give_back(self, worker: Worker) -> None:
        with _changed:
            worker.taken_by, worker.is_starting, worker.advanced_at = None, False, time.monotonic()
            if self.is_closed or worker.killed_for:
                self.end(worker)
            _changed.notify_all()

    def end(self, worker: Worker) -> None:
        with _changed:
            if not worker.ended.is_set():
                _workers.remove(worker)
                worker.kill()
                worker.ended.set()
                _changed.notify_all()

    def release(self, owner: Hashable) -> None:
        """Ends the workers that a function has to itself. None of its calls may be under way."""
        with _changed:
            for worker in self._own():
                if worker.owner == owner and worker.taken_by is None:
                    self.end(worker)
                elif worker.owner == owner:
                    worker.killed_for = "is no longer needed"
                    worker.kill()

    def close(self) -> None:
        with _changed:
            self.is_closed = True
            for worker in self._own():
                self.end(worker) if worker.taken_by is None else worker.kill()
            _changed.notify_all()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for keeper in self._keepers:
            keeper.join(max(deadline - time.monotonic(), 0))

    def check_memory(self, worker: Worker) -> None:
        """Measures a worker, and kills it if it is the largest while the workers are near the ceiling."""
        worker.size = max(private_bytes(worker.child.pid), _LEAST_BYTES) + worker.shared.file.held_bytes
        if not self._is_near_ceiling():
            return
        if self._limits.server and worker is max(_workers.copy(), key=lambda each: each.size, default=None):
            give_back_freed_memory()
        with _changed:
            while self._is_near_ceiling() and end_idle_worker(spared=worker):
                pass
            if self._is_near_ceiling() and worker is max(_workers, key=lambda each: each.size, default=None):
                worker.killed_for = f"took {worker.size >> 20:,} MiB, for which --memory has no room"
                self.end(worker) if worker.taken_by is None else worker.kill()

    def _is_near_ceiling(self) -> bool:
        """Workers within their budget are never at fault, since the server's other budgets leave room for that."""
        if (total := workers_bytes()) <= self._limits.budget:
            return False
        if self._limits.server is not None:
            total = max(total + private_bytes(os.getpid()), family_bytes(self._limits.server))
        return total > _NEAR * self._limits.ceiling

    def _own(self) -> list[Worker]:
        return [worker for worker in _workers if worker.pool is self]

    def _idle(self, user: Hashable, owner: Hashable, affinity: Hashable) -> Worker | None:
        if self.is_closed:
            raise StoppedError
        idle = (worker for worker in self._own() if worker.owner == owner and worker.taken_by is None)
        return max(
            idle, key=lambda each: (user in each.loaded, each.affinity == affinity, each.advanced_at), default=None
        )

    def _grow(self, user: Hashable, owner: Hashable, prepare: Callable[[Worker], None]) -> None:
        """Starts a worker if the function can use one more, and there is room."""
        own, threads = self._own(), self._limits.threads
        held = [worker for worker in own if worker.taken_by == user]
        starting, stuck = sum(each.is_starting for each in held), sum(each.is_stuck for each in held)
        if starting >= self._waiting[user] or len(held) >= threads + min(stuck, threads):
            return
        # Until a worker has shown its size, the best guess is this process, which has run the same code.
        size = self._loaded_bytes or max(private_bytes(os.getpid()), _LEAST_BYTES)
        size = max([size, *(worker.size for worker in own if worker.owner == owner and not worker.is_stuck)])
        if not held and all(worker.is_stuck for worker in own if worker.owner == owner):
            while workers_bytes() + size > self._limits.budget and end_idle_worker():
                pass
        elif workers_bytes() + size > self._limits.budget:
            end_idle_worker(after=_STUCK_SECONDS)
            return
        _workers.append(worker := Worker(self, owner, size if self._loaded_bytes else min(size, self._limits.budget)))
        worker.taken_by = user
        keeper = threading.Thread(target=self._keep, args=(worker, [prepare]), name="feedline-worker", daemon=True)
        keeper.start()
        self._keepers = [*filter(threading.Thread.is_alive, self._keepers), keeper]

    def _keep(self, worker: Worker, handed_over: list[Callable[[Worker], None]]) -> None:
        """Starts a worker, and watches over it to its end. Linux kills a process when the thread that started it ends.

        The preparation comes in a list, so that this thread does not keep a function alive.
        """
        began, spare = time.monotonic(), self._limits.spare
        try:
            with contextlib.suppress(Exception):  # The preparation tells those who wait what has gone wrong.
                with spare.starting_worker(worker.size) if spare else contextlib.nullcontext():
                    handed_over.pop()(worker)
                self._loaded_bytes = worker.size
                self.give_back(worker)
            most_idle = max(_IDLE_SECONDS, _IDLE_FACTOR * (time.monotonic() - began))
            while not worker.is_starting and not worker.ended.wait(_TICK_SECONDS):
                self.check_memory(worker)
                with _changed:
                    if worker.taken_by is None and self._is_spare(worker, most_idle):
                        self.end(worker)
        finally:
            self.end(worker)
            if hasattr(worker, "child"):
                worker.child.close()

    def _is_spare(self, worker: Worker, most_idle: float) -> bool:
        others = (each for each in self._own() if each is not worker and each.owner == worker.owner)
        can_go = any(not (each.is_stuck or each.is_starting) for each in others)
        return time.monotonic() - worker.advanced_at > most_idle or (can_go and workers_bytes() > self._limits.budget)


def start_process(worker: Worker) -> None:
    worker.shared = SharedArrays()
    # What users' code prints goes to standard error, where it cannot mix with a command's JSON.
    environment = {**_ONE_THREAD, **os.environ, IN_WORKER: "1"}
    worker.child = ChildProcess("feedline_server.user_code.worker_main", env=environment, stdout=2)
    worker.child.send_file(worker.shared.file.handle)


def end_idle_worker(spared: Worker | None = None, after: float = 0.0) -> bool:
    """Ends the worker that has been idle longest, and at least `after` seconds. Returns whether there was one."""
    since = time.monotonic() - after
    with _changed:
        idle = (each for each in _workers if each.taken_by is None and each is not spared and each.advanced_at <= since)
        if (oldest := min(idle, key=lambda worker: worker.advanced_at, default=None)) is not None:
            oldest.pool.end(oldest)
    return oldest is not None


def workers_bytes() -> int:
    """Returns the memory of all the workers of this process."""
    return sum(worker.size for worker in _workers.copy())
