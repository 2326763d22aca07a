"""Several processes behind one port, since the Python of one process is saturated at about four cores of decoding.

This module is the first process's side. It starts the secondary processes, restarts and reloads them, and gathers their
reports. They run `secondary.main`.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from prometheus_client import Metric

from feedline._display import logs as _logs
from feedline._protocol.backoff import Backoff
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.access import AccessFiles
from feedline_server.api.addresses import ListenAddress
from feedline_server.api.reports import ProcessReport, merged
from feedline_server.core.errors import PipelineError
from feedline_server.host.children import ChildEndedError, ChildProcess
from feedline_server.host.limits import Limits, ProcessPlan
from feedline_server.pipelines.opening import PipelineSettings

RESTART_PAUSES = 0.5, 60.0
_SCRAPE_SECONDS = 2.0
_ADOPT_SECONDS = 10.0
_STOP_SECONDS = 15.0  # How long a process may take to exit, after its time for draining.
_QUIET_SECONDS = 0.25
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class SecondarySetup:
    """The first message to a secondary process. The answer is None once it serves, or else why it cannot."""

    path: Path | str
    settings: PipelineSettings
    limits: Limits
    access: AccessFiles
    address: ListenAddress
    plan: ProcessPlan
    fingerprints: Mapping[str, str]
    """What the first process has found for the pipelines that wait for no cache."""


@dataclass(frozen=True)
class Prepare:
    """Open the pipelines anew, and expect these fingerprints. The answer is None, or why that has failed."""

    fingerprints: Mapping[str, str]


class Command(Enum):
    REPORT = auto()
    ADOPT = auto()
    DISCARD = auto()


# Each order gets one answer. A status is the whole server's, with which the process then answers `GetStatus`.
Order: TypeAlias = Prepare | Command | pb.Status


class SecondaryProcesses:
    """All processes beside the first. This is also the Prometheus collector of the whole server's series."""

    def __init__(self, own_report: Callable[[], ProcessReport]) -> None:
        self._own_report = own_report
        self._supervisors: list[_Supervisor] = []
        self._drained_by = 0.0

    def start(self, plan: ProcessPlan, setup_for: Callable[[ProcessPlan], SecondarySetup]) -> None:
        """Start the processes, and return when each is serving or has failed once."""
        for process in range(1, plan.processes):
            self._supervisors.append(_Supervisor(replace(plan, process=process), setup_for))
        for supervisor in self._supervisors:
            while not supervisor.tried.wait(0.2):  # A signal that reaches another thread does not end an endless wait.
                pass

    @property
    def serving(self) -> int:
        return sum(supervisor.is_serving for supervisor in self._supervisors)

    def collect(self) -> list[Metric]:
        return merged(self.reports(_SCRAPE_SECONDS))

    def reports(self, timeout: float) -> list[ProcessReport]:
        """The reports of all processes, this one included. One that is too slow counts as it last reported."""
        tickets, deadline = [supervisor.ask() for supervisor in self._supervisors], time.monotonic() + timeout
        reports = [self._own_report()]
        for supervisor, ticket in zip(self._supervisors, tickets, strict=False):
            reports += supervisor.reports(ticket, deadline)
        return reports

    def publish(self, status: pb.Status) -> None:
        for supervisor in self._supervisors:
            supervisor.publish(status)

    def prepare(self, fingerprints: Mapping[str, str], timeout: float) -> None:
        """Have each process open the pipelines anew. One that is down or frozen does not hold up the others."""
        for supervisor, refusal in self._order_all(Prepare(fingerprints), timeout):
            if refusal is not None:
                raise PipelineError(f"{supervisor.name} could not reload: {refusal}")

    def adopt(self) -> None:
        """Have each process serve what it has prepared. One that has not is restarted, and so opens the same."""
        for supervisor in self._supervisors:
            supervisor.kill_unless_prepared()
        self._order_all(Command.ADOPT, _ADOPT_SECONDS)

    def discard(self) -> None:
        self._order_all(Command.DISCARD, 0)

    def _order_all(self, order: Order, timeout: float) -> list[tuple["_Supervisor", str | None]]:
        deadline = time.monotonic() + timeout
        for supervisor in self._supervisors:
            supervisor.order(order)
        return [(supervisor, supervisor.answer(deadline)) for supervisor in self._supervisors]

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
        self.tried = threading.Event()
        self._setup = partial(setup_for, plan)
        self.name = f"Process {plan.process + 1} of {plan.processes}"
        self._changed = threading.Condition()
        self._process: ChildProcess | None = None
        self.is_serving = self._stopping = False
        self._status: pb.Status | None = None  # Only the latest, so that none pile up for a process that is frozen.
        self._asked = self._answered = 0
        self._orders: deque[Order] = deque()  # The first stays until it is answered.
        self._refusal: str | None = None
        self._prepared = False
        self._latest = self._of_ended = ProcessReport()
        self._thread = threading.Thread(target=self._run, name="feedline-supervisor", daemon=True)
        self._thread.start()

    def ask(self) -> int:
        """Ask for a report, and return a ticket for `reports`."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def reports(self, ticket: int, deadline: float) -> list[ProcessReport]:
        """What earlier processes counted, and a report made after `ask` gave the ticket, or else the latest."""
        with self._changed:
            self._changed.wait_for(lambda: self._answered >= ticket or not self.is_serving, deadline - time.monotonic())
            return [self._of_ended, self._latest]

    def publish(self, status: pb.Status) -> None:
        with self._changed:
            self._status = status
            self._changed.notify_all()

    def order(self, order: Order) -> None:
        with self._changed:
            self._refusal, self._prepared = None, False
            if self.is_serving:
                self._orders.append(order)
                self._changed.notify_all()

    def answer(self, deadline: float) -> str | None:
        """Why the process has refused the last order, if it has done so by the deadline."""
        with self._changed:
            while self._orders and not self._stopping and time.monotonic() < deadline:
                self._changed.wait(0.2)  # A signal that reaches another thread does not end a long wait.
            return None if self._orders else self._refusal

    def kill_unless_prepared(self) -> None:
        with self._changed:
            if not self._prepared and self._process is not None:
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
                self._of_ended = ProcessReport(merged([self._of_ended, self._latest.lasting()]))
                self._latest, self.is_serving, self._prepared = ProcessReport(), False, False
                self._orders.clear()
                self._changed.notify_all()
                # The warning waits a moment, since a signal to the whole service may reach a secondary process first.
                if not self._changed.wait_for(lambda: self._stopping, _QUIET_SECONDS):
                    _log.warning("%s %s. The others go on, and it is started again.", self.name, fate)
                self.tried.set()
                if self._changed.wait_for(lambda: self._stopping, pause - _QUIET_SECONDS):
                    return

    def _run_process(self) -> str:
        """Run the process to its end, and say how it ended."""
        with self._changed:
            if self._stopping:
                return "was not started"
            self._process = process = ChildProcess("feedline_server.server.secondary")
        refusal = None
        with suppress(ChildEndedError):
            if (refusal := _exchange(process, (_logs.style(), self._setup()))) is None:
                self._pass_on_orders(process)
        fate = process.close(grace=None)
        return fate if refusal is None else f"could not start: {refusal}"

    def _pass_on_orders(self, process: ChildProcess) -> None:
        self.is_serving = True
        self.tried.set()
        while True:
            while self._orders:
                refusal = _exchange(process, order := self._orders[0])
                with self._changed:
                    self._orders.popleft()
                    self._refusal = refusal
                    self._prepared = isinstance(order, Prepare) and refusal is None and not self._orders
                    self._changed.notify_all()
            if (ticket := self._asked) > self._answered:
                report = _exchange(process, Command.REPORT)
                with self._changed:
                    self._latest, self._answered = report, ticket
                    self._changed.notify_all()
            with self._changed:
                status, self._status = self._status, None
            if status is not None:
                _exchange(process, status)
            with self._changed:
                self._changed.wait_for(
                    lambda: self._asked > self._answered or self._orders or self._status or self._stopping
                )
                if self._stopping:
                    return


def _exchange(process: ChildProcess, message: object) -> Any:
    process.send(message)
    return process.receive()
