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


class Task(Protocol):
    """One slice's stages. Its methods are called on a thread, and must not raise."""

    trainer: str
    due: tuple[int, ...]
    pipeline: Hashable
    is_copy: bool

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

    One pipeline has at most `threads` turns. There is one more, so that its slow stages cannot shut out the others.
    """

    def __init__(self, threads: int) -> None:
        self._limit = threads
        self._threads = DaemonThreadPool("feedline-decode")
        self._lock = threading.Lock()
        self._waiting: dict[_Line, list[Task]] = {}
        self._running: list[Task] = []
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
            if waits := task in (line := self._waiting.get(_Line.of(task), [])):
                line.remove(task)
                if not line:
                    del self._waiting[_Line.of(task)]
        return waits

    def set_aside(self, task: Task) -> None:
        """Give the turn of a task that hangs to the next, which gets another thread."""
        with self._lock:
            if task in self._running:
                self._running.remove(task)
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
                (self._running if task in self._running else self._hung).remove(task)
                following = self._next()
                self._start_all()
            task.end()
            task = following

    def _next(self) -> Task | None:
        """Give a turn to the task that is next, if there is one for it."""
        if not self._waiting or len(self._running) > self._limit:
            return None
        trainers, pipelines = [task.trainer for task in self._running], [task.pipeline for task in self._running]
        for line in sorted(self._waiting, key=lambda line: (not line.is_copy, trainers.count(line.trainer))):
            if pipelines.count(line.pipeline) < self._limit and not self.is_jammed(line.pipeline):
                task, *others = self._waiting.pop(line)
                if others:  # Lines whose trainers have equally many turns take turns.
                    self._waiting[line] = others
                self._running.append(task)
                self.note_progress()
                return task
        return None
