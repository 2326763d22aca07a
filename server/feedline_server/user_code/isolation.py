"""Runs each user's Python function where it can harm nothing else: in worker processes, or failing that in threads."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from feedline_server.cache.dependencies import Dependencies, DependencyLog
from feedline_server.cache.work import StoppedError
from feedline_server.core.errors import StorageError
from feedline_server.host.children import ChildEndedError, private_bytes
from feedline_server.host.deadlines import Deadline, HungError, Patience
from feedline_server.host.machine import granted_memory
from feedline_server.user_code.calls import DONE, Call, Supervision, Task
from feedline_server.user_code.faults import CallFailedError, summary_of
from feedline_server.user_code.functions import is_same
from feedline_server.user_code.home import FunctionLocation, functions_in
from feedline_server.user_code.identity import CodeIdentity
from feedline_server.user_code.in_threads import ThreadedCode
from feedline_server.user_code.sending import ways_to
from feedline_server.user_code.survey import DependencySurvey
from feedline_server.user_code.watching import ReadTracker
from feedline_server.user_code.worker_main import Load, Outcome, Role, Run
from feedline_server.user_code.workers import Worker, WorkerLimits, WorkerPool, start_process

_T = TypeVar("_T")
_NUMBERS = itertools.count(1)
_MOST_DEATHS = 3
_log = logging.getLogger("feedline")


class _NotLoadedError(Exception):
    """A worker could not load a function, which has noted why."""


class Isolation:
    """The workers of one set of pipelines, and the functions that run in them."""

    def __init__(
        self,
        limits: WorkerLimits | None = None,
        timeout: float | None = None,
        home: FunctionLocation | None = None,
        definitions: Mapping[str, object] | None = None,
    ) -> None:
        """`home` is the file that defines the pipelines `definitions`, and `timeout` is --code-timeout."""
        self.pool = WorkerPool(limits or WorkerLimits(1, granted_memory(), granted_memory()))
        self.timeout, self._home, self._definitions = timeout, home, definitions or {}
        self._steps: list[IsolatedFunction] = []

    def step(
        self,
        what: str,
        function: Callable[..., Any],
        identity: CodeIdentity,
        dependencies: Dependencies | None,
        role: Role,
        timeout: float | None = None,
    ) -> "IsolatedFunction":
        """Returns a step's function, which is the same however often its pipeline is opened."""
        for known in self._steps:
            if is_same(known.function, function) and (known.what, known.role, known.dependencies) == (
                what,
                role,
                dependencies,
            ):
                return known
        self._steps.append(made := IsolatedFunction(self, what, function, identity, dependencies, role, timeout))
        return made

    def locate(self, function: Callable[..., Any]) -> FunctionLocation | None:
        for name, pipeline in self._definitions.items():
            for number, other in enumerate(functions_in(pipeline)):
                if self._home is not None and is_same(other, function):
                    return replace(self._home, pipeline=name, part=number)
        return None


class IsolatedFunction:
    """One user's function. Several threads may call it at once, and no worker starts before the first call."""

    def __init__(
        self,
        isolation: Isolation,
        what: str,
        function: Callable[..., Any],
        identity: CodeIdentity,
        dependencies: Dependencies | None,
        role: Role,
        timeout: float | None = None,
    ) -> None:
        """`dependencies` gets what the function reads, unless it is a generator, whose packs record that. `timeout`
        replaces the usual deadline for a sample."""
        self.what, self.function, self.dependencies, self.role = what, function, dependencies, role
        self._pool, self._timeout, self._identity = isolation.pool, isolation.timeout, identity
        self._number, self._patience = next(_NUMBERS), Patience(timeout or isolation.timeout)
        self._is_alone, self._writes_packs = role != "step", role == "generator"
        self._lock = threading.Lock()
        self._sessions = self._advances = self._loading = 0
        self._has_loaded = False
        self._start_faults: list[str] = []
        self._unreachable: str | None = None
        self._threads, self._tracker = ThreadedCode(what, self._patience), list[ReadTracker]()
        self._log = None if dependencies is None else DependencyLog([dependencies])
        home = isolation.locate(function)
        self._ways = [cache(way) for way in ways_to(function, home)]
        if home is None or not home.is_pipeline_file:  # A program goes on, and may change what the function captures.
            with contextlib.suppress(Exception):
                self._ways[0]()

    @property
    def notes(self) -> list[str]:
        """Lines for the start-up summary."""
        if self._unreachable is None:
            return []
        return [
            f"{self.what} runs in the server's threads, where it holds the GIL and a crash ends the server, "
            f"since it cannot reach a worker process: {self._unreachable}"
        ]

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """The workers that the function has to itself end with the last session."""
        with self._lock:
            self._sessions += 1
        try:
            yield
        finally:
            with self._lock:
                self._sessions -= 1
                if not self._sessions:
                    self._pool.release(self._number)

    @contextlib.contextmanager
    def call(
        self, task: Task[_T], supervision: Supervision, same: Hashable = None, affinity: Hashable = None
    ) -> Iterator[_T]:
        """Yields the task's result, whose large arrays are valid only within the block.

        If the worker dies, the task runs again, since only a second crash on one sample shows that the sample is at
        fault. `same` is equal for calls on the same samples. Calls of equal `affinity` prefer the same worker.

        Raises:
            CallFailedError: If the function hangs, or its workers keep dying.
        """
        deaths = set[tuple[str, int]]()
        while True:
            try:
                if (worker := self._take(supervision, affinity)) is None:
                    break
                result = self._run(worker, task, supervision)
            except CallFailedError as error:
                death = error.fault, error.done if error.fault == "crash" and not self._writes_packs else 0
                if error.fault == "hang" or death in deaths:
                    raise
                deaths.add(death)
                if len(deaths) == _MOST_DEATHS:
                    raise CallFailedError(f"{error}, as others had on other samples", error.done, "kill") from None
                continue
            finally:
                supervision.end()
            try:
                if isinstance(result, Exception):
                    raise result
                yield result
            finally:
                worker.shared.trim()
                self._pool.give_back(worker)
            return
        yield self._threads.run(task, Call(self.function, [0, 0, 0], log=self._log), supervision, same)

    def _take(self, supervision: Supervision, affinity: Hashable) -> Worker | None:
        """Returns a worker that has loaded the function, or None if none can."""
        faults, advances, loading = len(self._start_faults), self._advances, self._loading

        def while_waiting() -> None:
            nonlocal advances, loading
            if self._unreachable is not None:
                raise _NotLoadedError
            if len(self._start_faults) > faults + 1:
                raise StorageError(f"a worker process could not load {self.what}: {self._start_faults[-1]}")
            # A fill's other servers must see that this one is alive. A trainer's slice should rather step aside.
            moves, advances = self._advances != advances or self._writes_packs, self._advances
            loads, loading = self._loading != loading, self._loading
            supervision.wait_in_line(self.what, moves=moves, loads=loads)

        while self._unreachable is None:
            with contextlib.suppress(_NotLoadedError):
                worker = self._pool.take(self._number, self._is_alone, self._start, while_waiting, affinity)
                if self._number in worker.loaded:
                    return worker
                try:
                    self._load(worker, while_waiting)
                except BaseException:
                    self._pool.end(worker)
                    raise
                return worker
        return None

    def _start(self, worker: Worker) -> None:
        try:
            start_process(worker)
        except OSError as error:
            raise self._not_started(f"it could not start ({error})") from None
        self._load(worker, lambda: None)

    def _load(self, worker: Worker, while_waiting: Callable[[], None]) -> None:
        """Has a worker load the function, in the first way that works."""
        deadline = Deadline(Patience.for_loading(self._timeout), worker.child.pid)
        largest = 0

        def look() -> None:
            nonlocal largest
            # Imports take ever more memory, which code that only waits or spins does not.
            if (size := private_bytes(worker.child.pid)) > largest:
                largest, self._loading = size, self._loading + 1
            if self._pool.is_closed or worker.killed_for:
                worker.kill()
            while_waiting()
            deadline.check()
            self._pool.check_memory(worker)

        refusals, useless = [], []
        for make in self._ways:
            try:
                useless.append(make)
                way, file = make()
            except Exception as error:
                refusals.append(summary_of(error))
                continue
            worker.child.send(Load(self._number, way, self._identity, self.dependencies, self.role))
            if file is None:
                useless.pop()  # Even where a file gives another function, it sets up the libraries for a copy.
            else:
                worker.child.send_file(file.handle)
            try:
                refusal = worker.child.receive(look)
                self._pool.check_memory(worker)
                if worker.killed_for:
                    raise ChildEndedError
            except (ChildEndedError, HungError) as error:
                raise self._not_started(f"it {worker.killed_for or error}") from None
            if refusal is None:
                worker.loaded.add(self._number)
                self._has_loaded = True
                self._ways = [each for each in self._ways if each is make or each not in useless]
                return
            refusals.append(refusal)
        raise self._give_up("; ".join(dict.fromkeys(refusals)))

    def _not_started(self, fault: str) -> Exception:
        if self._pool.is_closed or (self._writes_packs and not self._sessions):
            return StoppedError()
        if not self._has_loaded and self._start_faults:
            return self._give_up(fault)
        self._start_faults.append(fault)
        return _NotLoadedError()

    def _give_up(self, why: str) -> Exception:
        with self._lock:
            if self._unreachable is None:
                if self._writes_packs and self.dependencies is not None:  # A step's function is tracked here already.
                    self._tracker = [ReadTracker(DependencySurvey.of(self.function), self.dependencies)]
                self._unreachable, self._ways = why, []
                _log.warning("%s.", self.notes[0])
        return _NotLoadedError()

    def _run(self, worker: Worker, task: Task[_T], supervision: Supervision) -> _T | Exception:
        """Runs a task. If this raises, the worker has been ended."""
        shared, deadline = worker.shared, Deadline(self._patience, worker.child.pid)
        look = supervision.follow(self.what, shared.words, deadline)

        def while_waiting() -> None:
            if look():
                worker.advanced_at = time.monotonic()
                self._advances += 1

        try:
            shared.rewind()
            worker.child.send(Run(self._number, shared.pack(task)))
            outcome: Outcome = worker.child.receive(while_waiting)
            result: _T | Exception = shared.unpack(outcome.result)
        except BaseException as error:
            self._pool.end(worker)
            if self._pool.is_closed:
                raise StoppedError from None
            self._is_alone |= isinstance(error, ChildEndedError | CallFailedError)
            if isinstance(error, ChildEndedError):
                if not error.was_killed:
                    raise CallFailedError(f"crashed: its worker process {error}", shared.words[DONE], "crash") from None
                cause = worker.killed_for or f"did not finish: its worker process {error}, perhaps for lack of memory"
                raise CallFailedError(cause, shared.words[DONE], "kill") from None
            raise
        deadline.note_return()
        self._advances += 1
        if self.dependencies is not None:
            self.dependencies.own.update(outcome.own)
            for key, state in outcome.noted:
                self.dependencies.note(key, state)
        return result
