"""One process's editions. The next is prepared beside the one that serves, and then adopted or discarded."""

import threading
import weakref
from collections.abc import Mapping
from functools import partial

from feedline import InvalidRequestError
from feedline_server.api.rpc.listener import run_on_loop
from feedline_server.api.rpc.service import Service
from feedline_server.core.errors import PipelineError
from feedline_server.engine.pipeline_set import OnWarming, PipelineSet
from feedline_server.engine.scheduler import Scheduler
from feedline_server.host.limits import Limits
from feedline_server.host.progress import Progress, Pulse, silent
from feedline_server.pipelines.loading import Pipelines
from feedline_server.pipelines.opening import Settings, catalog_of
from feedline_server.server.editions.user_modules import UserModules


class Succession:
    def __init__(
        self,
        pipelines: Pipelines,
        settings: Settings,
        service: Service,
        progress: Progress = silent,
        on_warming: OnWarming = lambda name, warming: None,
    ) -> None:
        """Reads the definitions, so that a mistake in them shows at once, and opens none."""
        self._service, self._threads = service, settings.cores
        self._pulse, self._on_warming = Pulse(progress), on_warming
        self._read = partial(catalog_of, pipelines, settings, self._pulse)
        self._modules = UserModules(pipelines)
        self._lock = threading.RLock()
        self._scheduler: Scheduler | None = None
        self._closed = False
        self.current = PipelineSet(self._read())
        self._next: PipelineSet | None = self.current
        self._unclosed = weakref.WeakSet([self.current])
        self.names = list(self.current.catalog.definitions)
        """Of the current pipelines. The list is changed in place."""

    def prepare(self, expected: Mapping[str, str] | None = None) -> dict[str, str]:
        """Open the next edition, and give its fingerprints. `expected` are those that the first process has found."""
        with self._lock:
            if self._closed:
                raise InvalidRequestError("the server has stopped")
            try:
                if self._next is None:
                    self._modules.set_aside()
                    self._next = PipelineSet(self._read(beside=self.current.catalog))
                    self._unclosed.add(self._next)
                self._open(self._next, self._service.limits)
                _compare(self._next, expected or {})
                return self._next.fingerprints()
            except BaseException:
                self.discard()
                raise

    def adopt(self) -> None:
        with self._lock:
            if (edition := self._next) is not None:
                self.current, self._next = edition, None
                self.names[:] = edition.catalog.definitions
                self._modules.keep_new()
                run_on_loop(self._service.adopt(edition))

    def discard(self) -> None:
        with self._lock:
            self._modules.put_back()
            if (edition := self._next) is not None:
                self._next = None
                edition.close()

    def close(self) -> None:
        with self._lock:
            self._closed, self._next = True, None
            for edition in list(self._unclosed):
                edition.close()
            if self._scheduler is not None:
                self._scheduler.close()

    def _open(self, edition: PipelineSet, limits: Limits) -> None:
        for name in edition.catalog.definitions:
            edition.catalog.open(name)
        self._scheduler = self._scheduler or Scheduler(self._threads, limits)
        edition.start(self._scheduler.for_other_pipelines(), self._pulse, self._on_warming)
        for name, error in edition.warmer.errors.copy().items():
            if name not in self.current.warmer.errors:  # At the start, the others are served all the same.
                raise PipelineError(f"{name}: {error}")


def _compare(edition: PipelineSet, expected: Mapping[str, str]) -> None:
    whole = edition.fingerprints()
    for name, fingerprint in expected.items():
        if name not in edition.catalog.definitions or whole.get(name, fingerprint) != fingerprint:
            raise PipelineError(
                f"it finds other samples or steps in {name!r} than the first process did. If they have changed, reload "
                "the server; if they differ every time that they are opened, use --processes 1"
            )
