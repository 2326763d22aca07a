"""A server's work in the background: filling the caches that pipelines wait for, and indexing JPEGs while idle."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from feedline import FeedlineError, PipelineInfo, Warming
from feedline._display.terminal import counted, describe_warming
from feedline_server.cache.fill import CacheFill
from feedline_server.cache.work import Lanes, StoppedError
from feedline_server.core.errors import PipelineError
from feedline_server.host.progress import CountedProgress, ProgressView, silent
from feedline_server.pipelines.catalog import Catalog
from feedline_server.steps.seek_indexes import SeekIndexedReader

_STOP_SECONDS = 10.0
_LINGER_SECONDS = 5.0
_INDEXER_STOP_SECONDS = 1.0
_QUIET_SECONDS = 2.0  # Indexing waits so long after the start, when trainers are about to connect.
_log = logging.getLogger("feedline")


def fill_now(catalog: Catalog, name: str, run: Callable[[CacheFill], None]) -> None:
    """Open a pipeline completely. `run` must fill each cache that the pipeline waits for on the way."""
    catalog.open(name)
    while (fill := catalog.awaited.get(name)) is not None:
        run(fill)
        catalog.open(name)


def run_fill(
    fill: CacheFill,
    name: str,
    progress: ProgressView,
    *,
    title: str | None = None,
    on_tick: Callable[[CacheFill], None] = lambda fill: None,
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
            on_tick(fill)

        try:
            fill.run(tick, lanes=lanes)
        except FeedlineError as error:
            raise PipelineError(f"{name}: {error}") from None


def open_jpeg_index(catalog: Catalog, name: str, progress: ProgressView = silent) -> CacheFill | None:
    """Open a pipeline's seek indexes, if it uses any, and return the fill that makes those which are missing."""
    reader = catalog.pipelines[name].reader
    return reader.open(progress) if isinstance(reader, SeekIndexedReader) else None


class Warmer:
    """Fills the caches that pipelines wait for, one after another. If one fails, only its pipeline is given up."""

    def __init__(self, catalog: Catalog, progress: CountedProgress) -> None:
        self._catalog, self._progress = catalog, progress
        self.errors: dict[str, str] = {}
        """Why each pipeline was given up, by its name."""
        self._readable_at_opening: dict[str, int] = {}
        self._thread = threading.Thread(target=self._run, name="feedline-warmer", daemon=True)
        self._thread.start()

    def warming(self, name: str) -> Warming | None:
        if (fill := self._catalog.awaited.get(name)) is None:
            return None
        pipeline = self._catalog.pipelines.get(name)
        return replace(
            fill.meter.status(),
            # A pipeline that waits its turn is not stuck while another advances.
            work_done=self._progress.reports + self._catalog.work_done(),
            readable=0 if pipeline is None else len(pipeline.reader),
            error=self.errors.get(name, ""),
        )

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
        deadline = time.monotonic() + _LINGER_SECONDS
        while all(fill.work.often_quick for fill in list(self._catalog.awaited.values())) and self._thread.is_alive():
            self._thread.join(0.02)
            if time.monotonic() > deadline:
                return

    def close(self) -> None:
        self._catalog.close()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        awaited = self._catalog.awaited
        while waiting := [name for name in awaited if name not in self.errors]:
            name = min(waiting, key=lambda name: not awaited[name].contents.whole)  # Several may share a cache.
            try:
                # Ticks come even if a fill is stuck, so they must not be counted as progress.
                run = partial(run_fill, name=name, progress=self._progress.shown, on_tick=self._open_early)
                fill_now(self._catalog, name, run)
            except StoppedError:
                return
            except Exception as error:
                known = isinstance(error, FeedlineError)
                self.errors[name] = str(error).removeprefix(f"{name}: ") if known else f"internal error, {error!r}"
                _log.error("%s cannot be served: %s", name, self.errors[name], exc_info=not known)
            else:
                _log.info("%s is warm: %s.", name, counted(len(self._catalog.pipelines[name].reader), "sample"))

    def _open_early(self, fill: CacheFill) -> None:
        """Open the pipelines that wait for `fill` as soon as it has samples, and again when it has more."""
        readable = fill.contents.readable
        for other in [other for other, awaited in self._catalog.awaited.items() if awaited is fill]:
            pipeline, tried_at = self._catalog.pipelines.get(other), self._readable_at_opening.get(other, 0)
            behind = readable > 2 * tried_at if pipeline is None else readable > len(pipeline.reader)
            if behind and not fill.contents.whole and other not in self.errors:
                self._readable_at_opening[other] = readable
                try:
                    self._catalog.open(other)
                except PipelineError as error:
                    # More samples may mend the error, and the cache is worth finishing in any case.
                    if not tried_at:
                        _log.warning("Going by its first samples, a pipeline will fail. %s", error)
                    self._catalog.pipelines.pop(other, None)


class JpegIndexer:
    """Makes seek indexes while the server is idle. Nothing depends on them: a JPEG without one is decoded as usual."""

    def __init__(self, catalog: Catalog, is_idle: Callable[[], bool]) -> None:
        self._catalog = catalog
        self._is_idle = is_idle
        self._closed = threading.Event()
        self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self._thread = threading.Thread(target=self._run, name="feedline-indexer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_INDEXER_STOP_SECONDS)

    def _run(self) -> None:
        waiting = list(self._catalog.definitions)
        while waiting and not self._closed.is_set():
            whole = [name for name in waiting if self._catalog.is_whole(name)]
            waiting = [name for name in waiting if name not in whole]
            # All are opened first, so that no pipeline goes without the indexes that it has.
            fills = {name: self._attempt(name, partial(open_jpeg_index, self._catalog, name)) for name in whole}
            for name, fill in fills.items():
                if fill is not None:
                    self._attempt(name, partial(fill.run, partial(self._check, fill), self._may_run))
            self._closed.wait(0.5)

    def _attempt(self, name: str, task: Callable[[], CacheFill | None]) -> CacheFill | None:
        try:
            with suppress(StoppedError):
                return task()
        except (FeedlineError, OSError) as error:
            _log.info("%s goes on without the rest of its JPEG index: %s", name, error)
        return None

    def _may_run(self) -> bool:
        return time.monotonic() > self._quiet_until and self._is_idle() and not self._closed.is_set()

    def _check(self, fill: CacheFill) -> None:
        if self._closed.is_set() or fill.meter.will_not_fit:
            raise StoppedError
