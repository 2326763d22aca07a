"""Shares the threads that run stages fairly between trainers.

A thread that has finished one slice takes the next by itself, so the cores never wait for the event loop.
"""

import threading
import time
from bisect import insort
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple, Protocol

from feedline_server.host.threads import DaemonThreadPool

_HUNG_PER_THREAD = 2
_GIVE_WAY_SECONDS = 0.5


class Lead(NamedTuple):
    """Where a task lies among the rows that trainers share, and from where its trainer has lately come."""

    rows: Hashable
    since: int
    place: int

    def is_just_ahead_of(self, other: "Lead | None") -> bool:
        return other is not None and self.since <= other.place < self.place and self.rows == other.rows


class Task(Protocol):
    """One slice's stages. Its methods are called on a thread, and must not raise."""

    trainer: str
    due: tuple[int, ...]
    pipeline: Hashable
    is_copy: bool
    lead: Lead | None

    def process(self) -> None: ...

    def end(self) -> None:
        """Called once the task's turn has been given back."""


class _Line(NamedTuple):
    trainer: str
    pipeline: Hashable
    is_copy: bool

    @classmethod
    def of(cls, task: Task) -> "_Line":
        return cls(task.trainer, task.pipeline, task.is_copy)


class Turns:
    """The trainer with the fewest turns goes next, with its task that is due first. Any thread may use it.

    Copies of shared rows go before all else. If each cost a turn, a trainer that is behind would never catch up.

    A trainer that is just ahead of another in the same rows gives its turns to that one, since each row is made only
    once from when they meet. It gives way only to tasks that are waiting, and each of its own does so only briefly.

    One pipeline has at most `threads` turns. There is one more, so that its slow stages cannot shut out the others.
    """

    def __init__(self, threads: int) -> None:
        self._limit = threads
        self._threads = DaemonThreadPool("feedline-decode")
        self._lock = threading.Lock()
        self._waiting: dict[_Line, list[Task]] = {}
        self._running: dict[Task, str] = {}  # Each with the trainer whose turn it has.
        self._giving_way: dict[_Line, float] = {}  # Since when each line has given away all its turns.
        self._hung: list[Task] = []
        self._moved_at = 0.0

    @property
    def stuck_seconds(self) -> float:
        """For how long tasks have waited while no turn has ended or advanced."""
        with self._lock:
            waits = any(not self.is_jammed(line.pipeline) for line in self._waiting)
            return time.monotonic() - self._moved_at if waits else 0.0

    def note_progress(self) -> None:
        self._moved_at = time.monotonic()

    def is_hung(self, task: Task) -> bool:
        return task in self._hung

    def is_jammed(self, pipeline: Hashable) -> bool:
        """Whether so many of a pipeline's tasks hang that it gets no further turns."""
        return [task.pipeline for task in self._hung].count(pipeline) >= _HUNG_PER_THREAD * self._limit

    def submit(self, task: Task) -> None:
        with self._lock:
            insort(self._waiting.setdefault(_Line.of(task), []), task, key=lambda each: each.due)
            self._start_all()

    def withdraw(self, task: Task) -> bool:
        """Take a task out of the line. Return False if it is not waiting."""
        with self._lock:
            if waits := task in self._waiting.get(_Line.of(task), []):
                self._leave_line(task)
        return waits

    def set_aside(self, task: Task) -> None:
        """Give the turn of a task that hangs to the next, which gets another thread."""
        with self._lock:
            if task in self._running:
                del self._running[task]
                self._hung.append(task)
                self._start_all()

    def close(self) -> None:
        self._threads.close()

    def _start_all(self) -> None:
        while (task := self._next()) is not None:
            self._threads.start(partial(self._serve, [task]))

    def _serve(self, first: list[Task]) -> None:
        task: Task | None = first.pop()  # The thread may go on for hours, and must not keep this task's slice alive.
        while task is not None:
            task.process()
            with self._lock:
                if self._running.pop(task, None) is None:
                    self._hung.remove(task)
                following = self._next()
                self._start_all()
            task.end()
            task = following

    def _next(self) -> Task | None:
        """Give a turn to the task that is next, if there is one for it."""
        if not self._waiting or len(self._running) > self._limit:
            return None
        trainers, pipelines = [*self._running.values()], [task.pipeline for task in self._running]
        for line in sorted(self._waiting, key=lambda line: (not line.is_copy, trainers.count(line.trainer))):
            if pipelines.count(line.pipeline) < self._limit and not self.is_jammed(line.pipeline):
                self._waiting[line] = self._waiting.pop(line)  # Lines with equally many turns take turns.
                self._leave_line(task := self._task_for(line))
                self._running[task] = line.trainer
                self.note_progress()
                return task
        return None

    def _task_for(self, line: _Line) -> Task:
        """The task that gets a line's turn: its own first, or the one furthest back that this gives way to."""
        task, now = self._waiting[line][0], time.monotonic()
        if task.lead is not None and now - self._giving_way.setdefault(line, now) < _GIVE_WAY_SECONDS:
            for other, *_ in self._waiting.values():
                if other.pipeline == line.pipeline and task.lead and task.lead.is_just_ahead_of(other.lead):
                    task = other
        return task

    def _leave_line(self, task: Task) -> None:
        self._waiting[line := _Line.of(task)].remove(task)
        self._giving_way.pop(line, None)
        if not self._waiting[line]:
            del self._waiting[line]
