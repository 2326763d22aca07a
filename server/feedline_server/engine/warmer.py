"""Fills the caches that a catalog's pipelines wait for, one after another."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from feedline import FeedlineError, PipelineInfo, Warming
from feedline._display.terminal import counted
from feedline_server.cache.fill import Fill
from feedline_server.cache.work import Lanes, StoppedError
from feedline_server.core.errors import PipelineError
from feedline_server.host.progress import Pulse
from feedline_server.pipelines.catalog import Catalog

_STOP_SECONDS = 10.0
_LINGER_SECONDS = 5.0
_log = logging.getLogger("feedline")


def fill_now(catalog: Catalog, name: str, run: Callable[[Fill], None]) -> None:
    """Open a pipeline whole. `run` is given each cache that this takes."""
    catalog.open(name)
    while (fill := catalog.awaited.get(name)) is not None:
        run(fill)
        catalog.open(name)


def run_fill(fill: Fill, name: str, on_tick: Callable[[Fill], None], lanes: Lanes | None = None) -> None:
    try:
        fill.run(partial(on_tick, fill), lanes=lanes)
    except FeedlineError as error:
        raise PipelineError(f"{name}: {error}") from None


class Warmer:
    """Does that in the background, for a server. A pipeline that fails is given up, and the others go on."""

    def __init__(self, catalog: Catalog, pulse: Pulse, show: Callable[[str, Warming | None], None]) -> None:
        self._catalog = catalog
        self._pulse = pulse
        self._show = show
        self.errors: dict[str, str] = {}
        """Why pipelines were given up."""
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
            work_done=self._pulse.beats + self._catalog.work_done(),
            readable=0 if pipeline is None else len(pipeline.reader),
            error=self.errors.get(name, ""),
        )

    def status(self, name: str) -> Warming | None:
        """That of the cache that the pipeline waits for, or else of the last that it opened."""
        last = [shelf.fill.meter.status() for shelf in self._catalog.shelves(name)[-1:]]
        return self.warming(name) or next((replace(status, seconds_left=0) for status in last), None)

    def info(self, name: str) -> PipelineInfo:
        warming = self.warming(name)  # First, since a pipeline is in place before it stops being awaited.
        if (pipeline := self._catalog.pipelines.get(name)) is not None:
            return pipeline.info if pipeline.reader.unfilled is None else replace(pipeline.info, warming=warming)
        definition = self._catalog.definitions[name]
        facts = definition.deterministic, bool(definition.shuffle), definition.max_bad_fraction
        return PipelineInfo(name, None, None, None, None, *facts, {}, "", warming=warming)

    def linger(self) -> None:
        """Wait a moment, if only quick work is left."""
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
                fill_now(self._catalog, name, partial(run_fill, name=name, on_tick=partial(self._on_tick, name)))
            except StoppedError:
                return
            except Exception as error:
                known = isinstance(error, FeedlineError)
                self.errors[name] = str(error).removeprefix(f"{name}: ") if known else f"internal error, {error!r}"
                _log.error("%s cannot be served: %s", name, self.errors[name], exc_info=not known)
            else:
                _log.info("%s is warm: %s.", name, counted(len(self._catalog.pipelines[name].reader), "sample"))
            finally:
                self._show(name, None)

    def _on_tick(self, name: str, fill: Fill) -> None:
        """Lets streams read along as soon as there are samples, and again whenever those have shown another shape."""
        self._show(name, fill.meter.status())
        readable = fill.contents.readable
        for other in [other for other, awaited in self._catalog.awaited.items() if awaited is fill]:
            pipeline, tried_at = self._catalog.pipelines.get(other), self._readable_at_opening.get(other, 0)
            behind = readable > 2 * tried_at if pipeline is None else readable > len(pipeline.reader)
            if behind and not fill.contents.whole and other not in self.errors:
                self._readable_at_opening[other] = readable
                try:
                    self._catalog.open(other)
                except PipelineError as error:
                    # More samples may mend it. Either way the cache is worth finishing.
                    if not tried_at:
                        _log.warning("Going by its first samples, a pipeline will fail. %s", error)
                    self._catalog.pipelines.pop(other, None)
