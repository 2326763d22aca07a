"""Several processes behind one port, since the Python of one process is saturated at about four cores of decoding.

This module is the first process's side. It starts the secondary processes, restarts and reloads them, and gathers their
reports. They run `secondary.main`.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from feedline._display import logs as _logs
from feedline._protocol.backoff import Backoff
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.access import AccessSettings
from feedline_server.api.addresses import ListenAddress
from feedline_server.api.reports import ProcessReport, merged
from feedline_server.core.errors import PipelineError
from feedline_server.host.children import ChildEndedError, ChildProcess
from feedline_server.host.deadlines import Deadline, HungError, Patience
from feedline_server.host.limits import Limits, ProcessPlan
from feedline_server.pipelines.opening import PipelineSettings
from feedline_server.server import health

RESTART_PAUSES = 0.5, 60.0
_ADOPT_SECONDS = 10.0
_STOP_SECONDS = 15.0  # How long a process may take to exit, after its time for draining.
_QUIET_SECONDS = 0.25
_SIGNAL_SECONDS = 0.2  # Waits are cut this short, since a signal that reaches another thread does not end them.
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class SecondarySetup:
    """The first message to a secondary process. The answer is None once it serves, or else why it cannot."""

    path: Path | str
    settings: PipelineSettings
    limits: Limits
    access: AccessSettings
    address: ListenAddress
    plan: ProcessPlan
    fingerprints: Mapping[str, str]
    """What the first process has found for the pipelines that wait for no cache."""


class Order(Enum):
    """What the first process asks of a secondary one. Each order comes with an argument, and gets one answer."""

    REPORT = auto()
    PUBLISH = auto()  # The argument is the whole server's status, with which the process then answers `GetStatus`.
    PREPARE = auto()  # The argument holds the fingerprints to expect. The answer is None, or why it has failed.
    ADOPT = auto()
    DISCARD = auto()


class SecondaryProcesses:
    """All processes beside the first. One that is down or frozen does not hold up the others."""

    def __init__(self, own_report: Callable[[], ProcessReport]) -> None:
        self._own_report = own_report
        self._supervisors: list[_Supervisor] = []
        self._drained_by = 0.0

    def start(self, plan: ProcessPlan, setup_for: Callable[[ProcessPlan], SecondarySetup]) -> None:
        """Start the processes, and return when each is serving or has failed once."""
        for process in range(1, plan.processes):
            self._supervisors.append(_Supervisor(replace(plan, process=process), setup_for))
        for supervisor in self._supervisors:
            while not supervisor.tried.wait(_SIGNAL_SECONDS):
                pass

    @property
    def serving(self) -> int:
        return sum(supervisor.is_serving for supervisor in self._supervisors)

    def reports(self, timeout: float) -> list[ProcessReport]:
        """The reports of all processes, this one included. One that is too slow counts as it last reported."""
        self._ask_all(Order.REPORT, timeout=timeout)
        return [self._own_report(), *(report for supervisor in self._supervisors for report in supervisor.reports)]

    def publish(self, status: pb.Status) -> None:
        self._ask_all(Order.PUBLISH, status)

    def prepare(self, fingerprints: Mapping[str, str], timeout: float) -> None:
        """Have each process open the pipelines anew."""
        for name, refusal in self._ask_all(Order.PREPARE, fingerprints, timeout).items():
            if refusal is not None:
                raise PipelineError(f"{name} could not reload: {refusal}")

    def adopt(self) -> None:
        """Have each process serve what it has prepared. One that has not is restarted, and so opens the same."""
        for supervisor in self._supervisors:
            supervisor.kill_unless_prepared()
        self._ask_all(Order.ADOPT, timeout=_ADOPT_SECONDS)

    def discard(self) -> None:
        self._ask_all(Order.DISCARD)

    def _ask_all(self, order: Order, argument: object = None, timeout: float = 0.0) -> dict[str, Any]:
        """Give each process an order, and return the answers that come in time, by the names of their processes."""
        answers = {supervisor.name: supervisor.ask(order, argument) for supervisor in self._supervisors}
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0 and wait(answers.values(), min(left, _SIGNAL_SECONDS)).not_done:
            pass
        return {name: answer.result() for name, answer in answers.items() if answer.done()}

    def ask_to_stop(self, drain_seconds: float = 0.0) -> None:
        self._drained_by = max(self._drained_by, time.monotonic() + drain_seconds)
        for supervisor in self._supervisors:
            supervisor.ask_to_stop()

    def close(self) -> None:
        self.ask_to_stop()
        deadline = self._drained_by + _STOP_SECONDS
        for supervisor in self._supervisors:
            supervisor.join(deadline)


class _Supervisor:
    """Keeps one secondary process running. A thread does all the talking, so a frozen process holds up nothing else."""

    def __init__(self, plan: ProcessPlan, setup_for: Callable[[ProcessPlan], SecondarySetup]) -> None:
        self.name = f"Process {plan.process + 1} of {plan.processes}"
        self.tried = threading.Event()
        self.is_serving = self._stopping = False
        self.reports = ProcessReport(), ProcessReport()
        """What the processes that have ended here counted, and the latest report of the one that runs."""
        self._setup = partial(setup_for, plan)
        self._changed = threading.Condition()
        self._process: ChildProcess | None = None
        self._unsent: dict[Order, tuple[object, Future[Any]]] = {}
        self._preparing: Future[Any] | None = None  # The answer of the running process to its latest PREPARE.
        self._thread = threading.Thread(target=self._run, name="feedline-supervisor", daemon=True)
        self._thread.start()

    def ask(self, order: Order, argument: object) -> Future[Any]:
        """Queue an order. The answer is None if the process is down, or ends first.

        An order replaces an unsent one of its kind, so that none pile up for a process that is frozen.
        """
        with self._changed:
            _, answer = self._unsent.pop(order, (None, Future()))
            if not self.is_serving:
                answer.set_result(None)
                return answer
            self._unsent[order] = argument, answer
            if order is Order.PREPARE:
                self._preparing = answer
            self._changed.notify_all()
            return answer

    def kill_unless_prepared(self) -> None:
        with self._changed:
            answer = self._preparing
            if self._process is not None and not (answer and answer.done() and answer.result() is None):
                self._process.kill()

    def ask_to_stop(self) -> None:
        with self._changed:
            if self._process is not None and not self._stopping:
                self._process.terminate()
            self._stopping = True
            self._changed.notify_all()

    def join(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._process is not None:
            self._process.kill()
        self._thread.join()

    def _run(self) -> None:
        backoff = Backoff(*RESTART_PAUSES)
        while True:
            began = time.monotonic()
            try:
                fate = self._run_process()
            except OSError as error:
                fate = f"could not start: {error}"
            pause = backoff.next_pause(after_running=time.monotonic() - began)
            with self._changed:
                self._note_end()
                # The warning waits a moment, since a signal to the whole service may reach a secondary process first.
                if not self._changed.wait_for(lambda: self._stopping, _QUIET_SECONDS):
                    _log.warning("%s %s. The others go on, and it is started again.", self.name, fate)
                self.tried.set()
                if self._changed.wait_for(lambda: self._stopping, pause - _QUIET_SECONDS):
                    return

    def _note_end(self) -> None:
        counters = [family for family in merged(self.reports) if family.type != "gauge"]
        self.reports = ProcessReport(counters), ProcessReport()
        self.is_serving, self._preparing = False, None
        while self._unsent:
            _, (_, answer) = self._unsent.popitem()
            answer.set_result(None)

    def _run_process(self) -> str:
        """Run the process to its end, and say how it ended."""
        with self._changed:
            if self._stopping:
                return "was not started"
            self._process = process = ChildProcess("feedline_server.server.secondary")
        refusal = None
        with suppress(ChildEndedError):
            process.send((_logs.style(), self._setup()))
            if (refusal := process.receive()) is None:
                self._pass_on_orders(process)
        fate = process.close(grace=None)
        return fate if refusal is None else f"could not start: {refusal}"

    def _pass_on_orders(self, process: ChildProcess) -> None:
        self.is_serving = True
        self.tried.set()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._stopping)
                if self._stopping:
                    return
                argument, answer = self._unsent.pop(order := next(iter(self._unsent)))
            result = None
            try:
                result = self._exchange(process, order, argument)
                if order is Order.REPORT:
                    self.reports = self.reports[0], result
            finally:
                answer.set_result(result)

    def _exchange(self, process: ChildProcess, order: Order, argument: object) -> Any:
        """Give an order, and kill a process that is frozen. A reload may take as long as it is waited for."""
        deadline = Deadline(Patience(health.STUCK_SECONDS), process.pid)

        def check() -> None:
            try:
                if order is not Order.PREPARE or Order.DISCARD in self._unsent:
                    deadline.check()
            except HungError:
                _log.error("%s has not answered for %.0f s.", self.name, deadline.seconds)
                process.kill()

        process.send((order, argument))
        return process.receive(check)
