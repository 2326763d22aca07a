"""The first process's side of the others: starts them, starts them again, reloads them, and gathers their series."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from prometheus_client import Metric

from feedline._display import logs as _logs
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.access import Access
from feedline_server.api.addresses import Address
from feedline_server.core.errors import PipelineError
from feedline_server.host.limits import Limits
from feedline_server.host.team import Team
from feedline_server.pipelines.opening import Settings
from feedline_server.server.processes.orders import Do, Order, Prepare, Publish
from feedline_server.server.processes.reports import Report, merged

# The path comes first, so that a sibling imports what the first process does, and nothing from the current folder.
_START = """\
import sys; _, handle, first, *sys.path[:] = sys.argv
from feedline_server.server.processes.sibling import main; main(int(handle), int(first))"""
_SCRAPE_SECONDS = 2.0
_ADOPT_SECONDS = 10.0
_STOP_SECONDS = 15.0  # After the time for draining.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Brief:
    """All that a sibling is told."""

    path: Path | str
    settings: Settings
    limits: Limits
    access: Access
    address: Address
    team: Team
    fingerprints: Mapping[str, str]
    """Of the pipelines that the first process has whole."""


class Siblings:
    """Also the collector of the whole server's series."""

    def __init__(self, own_report: Callable[[], Report]) -> None:
        self._own_report = own_report
        self._siblings: list[_Sibling] = []
        self._drained_by = 0.0

    def start(self, team: Team, brief_for: Callable[[Team], Brief]) -> None:
        """Returns when each is serving, or has failed once."""
        for process in range(1, team.processes):
            self._siblings.append(_Sibling(replace(team, process=process), brief_for))
        for sibling in self._siblings:
            while not sibling.tried.wait(0.2):  # A signal that reaches another thread does not end an endless wait.
                pass

    @property
    def serving(self) -> int:
        return sum(sibling.is_serving for sibling in self._siblings)

    def collect(self) -> list[Metric]:
        return merged(self.reports(_SCRAPE_SECONDS))

    def reports(self, patience: float) -> list[Report]:
        """Of all processes. What one has counted since it was last asked is lost if it dies."""
        tickets, deadline = [sibling.ask() for sibling in self._siblings], time.monotonic() + patience
        reports = [self._own_report()]
        for sibling, ticket in zip(self._siblings, tickets, strict=False):
            reports += sibling.reports(ticket, deadline)
        return reports

    def publish(self, status: pb.Status) -> None:
        for sibling in self._siblings:
            sibling.publish(status)

    def prepare(self, fingerprints: Mapping[str, str], patience: float) -> None:
        """Have each open the pipelines anew. One that is down or frozen does not hold up the others."""
        for sibling, refusal in self._order_all(Prepare(fingerprints), patience):
            if refusal is not None:
                raise PipelineError(f"{sibling.name} could not reload: {refusal}")

    def adopt(self) -> None:
        """After the first process has. Those that cannot follow are started again, and so open the new pipelines."""
        for sibling in self._siblings:
            sibling.kill_unless_prepared()
        self._order_all(Do.ADOPT, _ADOPT_SECONDS)

    def discard(self) -> None:
        self._order_all(Do.DISCARD, 0)

    def _order_all(self, order: Order, patience: float) -> list[tuple["_Sibling", str | None]]:
        deadline = time.monotonic() + patience
        for sibling in self._siblings:
            sibling.order(order)
        return [(sibling, sibling.answer(deadline)) for sibling in self._siblings]

    def ask_to_stop(self, drain_seconds: float = 0.0) -> None:
        self._drained_by = max(self._drained_by, time.monotonic() + drain_seconds)
        for sibling in self._siblings:
            sibling.ask_to_stop()

    def close(self) -> None:
        self.ask_to_stop()
        deadline = self._drained_by + _STOP_SECONDS
        for sibling in self._siblings:
            sibling.join(deadline)


class _Sibling:
    """One thread does all the talking, so a process that is frozen holds up nothing else."""

    def __init__(self, team: Team, brief_for: Callable[[Team], Brief]) -> None:
        self.tried = threading.Event()
        self._brief = partial(brief_for, team)
        self.name = f"Process {team.process + 1} of {team.processes}"
        self._changed = threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self.is_serving = self._stopping = False
        self._news: Publish | None = None  # Only the latest, so that none pile up for a process that is frozen.
        self._asked = self._answered = 0
        self._orders: deque[Order] = deque()  # The first stays until it is answered.
        self._refusal: str | None = None
        self._prepared = False
        self._latest = self._of_the_dead = Report()
        self._thread = threading.Thread(target=self._run, name="feedline-sibling", daemon=True)
        self._thread.start()

    def ask(self) -> int:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def reports(self, ticket: int, deadline: float) -> list[Report]:
        """Made after `ask` gave the ticket, unless that takes too long."""
        with self._changed:
            self._changed.wait_for(lambda: self._answered >= ticket or not self.is_serving, deadline - time.monotonic())
            return [self._of_the_dead, self._latest]

    def publish(self, status: pb.Status) -> None:
        with self._changed:
            self._news = Publish(status)
            self._changed.notify_all()

    def order(self, order: Order) -> None:
        with self._changed:
            self._refusal, self._prepared = None, False
            if self.is_serving:
                self._orders.append(order)
                self._changed.notify_all()

    def answer(self, deadline: float) -> str | None:
        """Why it has refused the last order, if it has done so in time."""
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
            self._process.wait()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                fate = self._live()
            except OSError as error:
                fate = f"could not start: {error}"
            pause = _FIRST_PAUSE if time.monotonic() - began > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            with self._changed:
                self._of_the_dead = Report(merged([self._of_the_dead, self._latest.lasting()]))
                self._latest, self.is_serving, self._prepared = Report(), False, False
                self._orders.clear()
                self._changed.notify_all()
                # Not logged at once, since a signal to the whole service may reach a sibling first.
                if not self._changed.wait_for(lambda: self._stopping, _FIRST_PAUSE):
                    _log.warning("%s %s. The others go on, and it is started again.", self.name, fate)
                self.tried.set()
                if self._changed.wait_for(lambda: self._stopping, pause - _FIRST_PAUSE):
                    return

    def _live(self) -> str:
        """Run the process to its end, and say what that was."""
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as connection:
            with theirs, self._changed:
                if self._stopping:
                    return "was not started"
                self._process = process = subprocess.Popen(
                    [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *sys.path],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the first process, which stops the others.
                )
            refusal = None
            with suppress(EOFError, OSError):
                connection.send((sys.argv, _logs.style(), self._brief()))
                if (refusal := connection.recv()) is None:
                    self._follow(connection)
        status = process.wait()
        if refusal is not None:
            return f"could not start: {refusal}"
        return f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"

    def _follow(self, connection: Connection) -> None:
        self.is_serving = True
        self.tried.set()
        while True:
            while self._orders:
                connection.send(order := self._orders[0])
                refusal = connection.recv()
                with self._changed:
                    self._orders.popleft()
                    self._refusal = refusal
                    self._prepared = isinstance(order, Prepare) and refusal is None and not self._orders
                    self._changed.notify_all()
            if (ticket := self._asked) > self._answered:
                connection.send(Do.REPORT)
                report = connection.recv()
                with self._changed:
                    self._latest, self._answered = report, ticket
                    self._changed.notify_all()
            with self._changed:
                news, self._news = self._news, None
            if news is not None:
                connection.send(news)
                connection.recv()
            with self._changed:
                self._changed.wait_for(
                    lambda: self._asked > self._answered or self._orders or self._news or self._stopping
                )
                if self._stopping:
                    return
