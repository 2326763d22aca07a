"""Fills the caches that pipelines wait for: at once for a command, and in the background for a server."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from math import inf

from feedline import FeedlineError, PipelineInfo, Warming
from feedline._display.terminal import counted, describe_warming
from feedline_server.cache.fill import CacheFill
from feedline_server.cache.work import Lanes, StoppedError
from feedline_server.core.errors import OutageError, PipelineError, StorageError, causes_of, is_full
from feedline_server.host.progress import CountedProgress, ProgressView
from feedline_server.pipelines.catalog import Catalog
from feedline_server.storage.watch import may_pass
from feedline_server.user_code.faults import HungSampleError

_STOP_SECONDS = 10.0
_LINGER_SECONDS = 5.0
_TICK_SECONDS = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0
_PASSING = OutageError, HungSampleError
_log = logging.getLogger("feedline")


def fill_now(catalog: Catalog, name: str, run: Callable[[CacheFill], None]) -> None:
    """Open a pipeline completely. `run` must fill each cache that the pipeline waits for on the way."""
    catalog.open(name)
    while (fill := catalog.awaited.get(name)) is not None:
        try:
            run(fill)
        except FeedlineError as error:
            raise PipelineError(f"{name}: {error}") from None
        catalog.open(name)


def run_fill(
    fill: CacheFill,
    name: str,
    progress: ProgressView,
    *,
    title: str | None = None,
    lanes: Lanes | None = None,
) -> None:
    """Fill one cache of the pipeline `name`, and report how that advances."""
    first, reported = fill.meter.status(), 0
    with progress(f"Warming {title or name}", first.unit, first.total) as advance:

        def tick() -> None:
            nonlocal reported
            status = fill.meter.status()
            advance(status.done - reported, describe_warming(status))
            reported = status.done

        fill.run(tick, lanes=lanes)


@dataclass(frozen=True)
class _Failure:
    """Why a pipeline's warming has failed, and when it is tried again."""

    message: str
    may_pass: bool
    """Whether trainers should wait, as for a full disk, rather than be refused."""
    done: int
    """How many inputs had been done. The failure is over as soon as there are more."""
    pause: float
    retry_at: float


class Warmer:
    """Fills the caches that pipelines wait for. A fill that fails or hangs holds up only its own pipelines.

    Fills run one after another, since each uses all cores, but the next one starts as soon as the others stand still.
    After a fault of the storage, or a lack of space, time or memory, a fill is tried again while the server runs.
    """

    def __init__(self, catalog: Catalog, progress: CountedProgress) -> None:
        self._catalog, self._progress = catalog, progress
        self._failures: dict[str, _Failure] = {}
        self._running: dict[CacheFill, Future[None]] = {}
        self._readable_at_opening: dict[str, int] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="feedline-warmer", daemon=True)
        self._thread.start()

    @property
    def errors(self) -> dict[str, str]:
        """Why each pipeline that is refused to trainers cannot be served, by its name."""
        return {name: failure.message for name, failure in self._failures.copy().items() if not failure.may_pass}

    def warming(self, name: str) -> Warming | None:
        if (fill := self._catalog.awaited.get(name)) is None:
            return None
        pipeline, failure, status = self._catalog.pipelines.get(name), self._failures.get(name), fill.meter.status()
        status = replace(status, readable=0 if pipeline is None else len(pipeline.reader))
        if failure is not None:  # Attempts that fail are no progress.
            status = replace(status, seconds_left=None, work_done=fill.contents.done)
            return (
                replace(status, obstacle=failure.message)
                if failure.may_pass
                else replace(status, error=failure.message)
            )
        if fill in self._running:
            return replace(status, work_done=fill.meter.advances)
        # A pipeline that waits its turn is not stuck while another advances.
        return replace(status, work_done=self._progress.reports + self._catalog.work_done())

    def status(self, name: str) -> Warming | None:
        """The status of the cache that a pipeline waits for, or else of the last cache that it opened."""
        last = [cache.fill.meter.status() for cache in self._catalog.caches_of(name)[-1:]]
        return self.warming(name) or next((replace(status, seconds_left=0) for status in last), None)

    def info(self, name: str) -> PipelineInfo:
        warming = self.warming(name)  # Read first, since a pipeline is in the catalog before it stops being awaited.
        if (pipeline := self._catalog.pipelines.get(name)) is not None:
            return pipeline.info if pipeline.reader.unfilled is None else replace(pipeline.info, warming=warming)
        definition = self._catalog.definitions[name]
        facts = definition.deterministic, bool(definition.shuffle), definition.max_bad_fraction
        return PipelineInfo(name, None, None, None, None, *facts, {}, "", warming=warming)

    def linger(self) -> None:
        """Wait up to a few seconds for the caches, if only work that is often quick is left."""
        deadline, awaited = time.monotonic() + _LINGER_SECONDS, self._catalog.awaited
        while all(fill.work.often_quick for fill in list(awaited.values())) and {*awaited} - {*self._failures}:
            self._thread.join(0.02)
            if time.monotonic() > deadline or not self._thread.is_alive():
                return

    def close(self) -> None:
        self._closed.set()
        self._catalog.close()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        """Only this thread opens pipelines. Each fill runs on a thread of its own."""
        while not self._closed.is_set() and (self._running or min(self._due_times().values(), default=inf) < inf):
            self._collect_ended()
            for name, due in self._due_times().items():
                if due <= time.monotonic() and not self._closed.is_set():
                    try:
                        self._advance(name)
                    except Exception as error:
                        self._fail(name, error)
            if self._running:
                wait(self._running.values(), _TICK_SECONDS, FIRST_COMPLETED)
            elif min(self._due_times().values(), default=0) > time.monotonic():
                self._closed.wait(_TICK_SECONDS)
        wait(self._running.values(), _STOP_SECONDS)

    def _due_times(self) -> dict[str, float]:
        """Returns when each waiting pipeline may next be worked on."""
        return {name: self._failures[name].retry_at if name in self._failures else 0 for name in self._catalog.awaited}

    def _advance(self, name: str) -> None:
        fill = self._catalog.awaited[name]
        if fill in self._running:
            if name in self._failures and fill.contents.done > self._failures[name].done:
                _log.info("%s is warming again.", name)
                del self._failures[name]
            self._open_early(name, fill)
        elif fill.contents.whole:
            self._catalog.open(name)
            self._failures.pop(name, None)
            if self._catalog.is_whole(name):
                pipeline = self._catalog.pipelines[name]
                _log.info("%s is warm: %s.", name, counted(len(pipeline.reader), "sample"))
                for note in pipeline.notes:  # The start-up summary may have come before these were known.
                    _log.info("%s: %s", name, note)
        elif all(other.meter.stands_still() for other in self._running):
            fill.meter.start()
            ended = self._running[fill] = Future()
            threading.Thread(target=self._fill, args=(name, fill, ended), name="feedline-warm", daemon=True).start()

    def _fill(self, name: str, fill: CacheFill, ended: Future[None]) -> None:
        try:
            # Ticks come even if a fill is stuck, so they must not be counted as progress.
            run_fill(fill, name, self._progress.shown)
        except Exception as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    def _collect_ended(self) -> None:
        for fill, ended in list(self._running.items()):
            if ended.done():
                del self._running[fill]
                for name in [name for name, awaited in self._catalog.awaited.items() if awaited is fill]:
                    if (error := ended.exception()) is not None:
                        self._fail(name, error)

    def _fail(self, name: str, error: BaseException) -> None:
        if isinstance(error, StoppedError):
            self._closed.set()
            return
        is_known, causes, before = isinstance(error, FeedlineError), list(causes_of(error)), self._failures.get(name)
        message = str(error).removeprefix(f"{name}: ") if is_known else f"internal error, {error!r}"
        passes = any(isinstance(cause, _PASSING) or may_pass(cause) or is_full(cause) for cause in causes)
        can_heal = passes or any(isinstance(cause, StorageError | OSError) for cause in causes)
        pause = _FIRST_PAUSE if before is None else min(2 * before.pause, _LONGEST_PAUSE)
        retry_at, done = time.monotonic() + pause if can_heal else inf, self._catalog.awaited[name].contents.done
        self._failures[name] = _Failure(message, passes, done, pause, retry_at)
        if before is None or before.may_pass != passes:
            state = "waits, and goes on by itself once it can" if passes else "cannot be served"
            _log.error("%s %s: %s", name, state, message, exc_info=None if is_known else error)

    def _open_early(self, name: str, fill: CacheFill) -> None:
        """Open a pipeline as soon as the fill that it waits for has samples, and again when that has more."""
        readable = fill.contents.readable
        pipeline, tried_at = self._catalog.pipelines.get(name), self._readable_at_opening.get(name, 0)
        behind = readable > 2 * tried_at if pipeline is None else readable > len(pipeline.reader)
        if behind and not fill.contents.whole:
            self._readable_at_opening[name] = readable
            try:
                self._catalog.open(name)
            except PipelineError as error:
                # More samples may mend the error, and the cache is worth finishing in any case.
                if not tried_at:
                    _log.warning("Going by its first samples, a pipeline will fail. %s", error)
                self._catalog.pipelines.pop(name, None)
