"""Decides when users' code has hung, and lets the engine see which sample that code is working on."""

import contextlib
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

STREAM_SECONDS = 50.0  # This is less than a trainer's default timeout, so the trainer learns the cause.
BACKGROUND_SECONDS = 300.0
LEAST_LOADING_SECONDS = 60.0
COMPUTING_FACTOR = 12  # In the background, code that computes gets so many times as long as code that only waits.
SLOWEST_FACTOR = 20  # A call may take so many times as long as the slowest one that has returned.
_LOOK_SECONDS = 1.0
_COMPUTING_SHARE = 0.02  # A loop that only polls uses less of a core than this.


class StageWatch(Protocol):
    """What the engine knows about a slice in users' code. The slice stands still while it has a `step` and `accesses`
    does not grow."""

    step: str
    key: str
    """The sample in hand, or "" while the slice waits for a worker."""
    accesses: int
    loading: int
    """Grows while a worker loads the step's code. That is progress for a trainer, though not for the slice."""
    abandoned_at: float | None


STAGE_WATCH: ContextVar[StageWatch | None] = ContextVar("stage_watch", default=None)
"""The watch of the slice that this thread is processing for a trainer. It is None in the background."""


@dataclass
class _PlainWatch:
    step: str = ""
    key: str = ""
    accesses: int = 0
    loading: int = 0
    abandoned_at: float | None = None


@contextlib.contextmanager
def as_for_trainer() -> Iterator[None]:
    """Give the code that runs within the block a stream's deadline, and abandon what is left of it at the end."""
    if STAGE_WATCH.get() is not None:
        yield
        return
    token = STAGE_WATCH.set(watch := _PlainWatch())
    try:
        yield
    finally:
        watch.abandoned_at = time.monotonic()
        STAGE_WATCH.reset(token)


class HungError(Exception):
    """Code has passed its deadline. The message completes a sentence about that code."""


class Patience:
    """Says how long one function may work on one sample: `timeout` seconds, or else long enough for any slow one."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self.slowest: float | None = None

    @classmethod
    def for_loading(cls, timeout: float | None) -> Self:
        """A short `timeout` is meant for samples, and not for imports."""
        return cls(timeout and max(timeout, LEAST_LOADING_SECONDS))

    def note_return(self, seconds: float) -> None:
        self.slowest = max(self.slowest or 0.0, seconds)

    def allowed(self, *, for_trainer: bool, computes: bool) -> float:
        if self._timeout is not None:
            return self._timeout
        if for_trainer:  # The very first call may load a model.
            return BACKGROUND_SECONDS if self.slowest is None else max(STREAM_SECONDS, SLOWEST_FACTOR * self.slowest)
        least = BACKGROUND_SECONDS * (COMPUTING_FACTOR if computes else 1)
        return max(least, SLOWEST_FACTOR * (self.slowest or 0.0))


class Deadline:
    """Times one sample's work in a process and its descendants, or in one `thread` of this process.

    Time in which the work waits for a CPU does not count, and neither does time in which this process is suspended.
    """

    seconds: float
    """For how long the work has been at its sample."""
    _spent: float
    _looked_at: float
    _times: dict[str, tuple[float, float]] | None

    def __init__(self, patience: Patience, process: int | None = None, thread: int | None = None) -> None:
        self.patience, self._process, self._thread = patience, process or os.getpid(), thread
        self._for_trainer = STAGE_WATCH.get() is not None
        self._start()

    def note_return(self) -> None:
        """Start anew, since the code has finished a sample."""
        self.patience.note_return(self.seconds)
        self._start()

    def check(self) -> None:
        """Call this several times a second. Raises `HungError` once the deadline has passed."""
        if (passed := time.monotonic() - self._looked_at) < _LOOK_SECONDS:
            return
        before, self._times, self._looked_at = self._times, self._scheduled(), time.monotonic()
        if before is None:
            return
        gains = [(now, before.get(task, (0.0, 0.0))) for task, now in self._times.items()]
        ran, queued = (sum(now[part] - then[part] for now, then in gains) for part in (0, 1))
        counted = min(passed, 2 * _LOOK_SECONDS) * (1 - queued / max(ran + queued, passed))
        computes = not self._times or ran > _COMPUTING_SHARE * passed
        self.seconds += counted
        self._spent += counted / self.patience.allowed(for_trainer=self._for_trainer, computes=computes)
        if self._spent >= 1:
            raise HungError(f"did not return within {self.seconds:.0f} s. If it needs longer, raise --code-timeout")

    def _start(self) -> None:
        self.seconds = self._spent = 0.0
        self._times = None
        self._looked_at = time.monotonic()

    def _scheduled(self) -> dict[str, tuple[float, float]]:
        """The seconds for which each thread has run, and has waited to run. It is empty where Linux does not say."""
        tasks = _threads_of(self._process) if self._thread is None else [Path(f"/proc/self/task/{self._thread}")]
        times = {}
        for task in tasks:
            with contextlib.suppress(OSError, ValueError):
                ran, queued, _ = (task / "schedstat").read_text().split()
                times[task.name] = int(ran) / 1e9, int(queued) / 1e9
        return times


def _threads_of(process: int) -> Iterator[Path]:
    """Yield the folders of a process's threads, and of those of the programs that it has started, such as ffmpeg."""
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{process}/task").iterdir():
            yield task
            with contextlib.suppress(OSError):
                for child in (task / "children").read_text().split():
                    yield from _threads_of(int(child))
