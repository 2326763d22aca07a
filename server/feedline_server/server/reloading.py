"""Reloading. The new pipelines are opened beside those that serve, and are then adopted or discarded."""

import gc
import importlib
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType

from feedline import FeedlineError, InvalidRequestError
from feedline_server.api.rpc.listener import run_on_loop
from feedline_server.api.rpc.service import Service
from feedline_server.core.errors import PipelineError
from feedline_server.engine.pipeline_set import PipelineSet
from feedline_server.engine.scheduler import Scheduler
from feedline_server.host.deadlines import BACKGROUND_SECONDS, HungError
from feedline_server.host.progress import CountedProgress, ProgressView, silent
from feedline_server.pipelines.loading import Pipelines
from feedline_server.pipelines.opening import PipelineSettings, open_catalog
from feedline_server.server.supervisor import SecondaryProcesses
from feedline_server.user_code.in_threads import while_it_advances
from feedline_server.user_code.libraries import is_library_module

_LEAST_PREPARE_SECONDS = 60.0
_STILL_SECONDS = 2 * BACKGROUND_SECONDS  # Users' code meets its own deadline first, whose message names it.
_log = logging.getLogger("feedline")


class PipelineReloader:
    """Opens the pipelines of one process, at the start and at each reload, and hands them to its service.

    The constructor only reads the definitions, so that a mistake in them shows at once.
    """

    def __init__(
        self, pipelines: Pipelines, settings: PipelineSettings, service: Service, progress: ProgressView = silent
    ) -> None:
        plan, limits = service.plan, service.limits
        self._service = service
        self._progress = CountedProgress(progress)
        own = settings.changed(threads=plan.own_threads)
        self._read = partial(open_catalog, pipelines, own, self._progress, processes=plan.processes, limits=limits)
        self._modules = _UserModules(pipelines)
        self._lock = threading.RLock()
        self._scheduler = Scheduler(plan.own_threads, limits)
        self._patience = max(_STILL_SECONDS, 2 * (settings.compute.code_timeout or 0))
        self._closed = False
        self.current = PipelineSet(self._read())
        self._next: PipelineSet | None = self.current
        self._all_sets = weakref.WeakSet([self.current])

    def stuck_seconds(self) -> float:
        return self._scheduler.stuck_seconds

    def prepare(self, expected: Mapping[str, str] | None = None) -> dict[str, str]:
        """Open the next set, and return its fingerprints. `expected` are those that the first process has found."""
        with self._lock:
            if self._closed:
                raise InvalidRequestError("the server has stopped")
            try:
                if self._next is None:
                    self._modules.set_aside()
                    self._next = PipelineSet(self._read(beside=self.current.catalog))
                    self._all_sets.add(self._next)
                self._open(self._next)
                _check_fingerprints(self._next, expected or {})
                return self._next.fingerprints()
            except BaseException:
                self.discard()
                raise

    def adopt(self) -> None:
        """Give new calls the set that was prepared."""
        with self._lock:
            if (prepared := self._next) is not None:
                self.current, self._next = prepared, None
                self._modules.keep_new()
                run_on_loop(self._service.adopt(prepared))

    def discard(self) -> None:
        """Close the set that was prepared, and go on with the current one."""
        with self._lock:
            self._modules.put_back()
            if (prepared := self._next) is not None:
                self._next = None
                prepared.close()
            if prepared is not self.current:
                gc.collect()  # Earlier reloads that failed may have left large arrays in reference cycles.

    def close(self) -> None:
        with self._lock:
            self._closed, self._next = True, None
            for pipeline_set in list(self._all_sets):
                pipeline_set.close()
            self._scheduler.close()

    def _open(self, new: PipelineSet) -> None:
        for name in new.catalog.definitions:
            if new is self.current:
                new.catalog.open(name)
                continue
            try:  # A reload that hung would hold up all later ones.
                while_it_advances(partial(new.catalog.open, name), lambda: self._progress.reports, self._patience)
            except HungError as hang:
                raise PipelineError(f"{name}: opening it stands still, as on storage that hangs: it {hang}") from None
        new.start(self._scheduler, self._service.limits.shared_memory, self._progress)
        for name, error in new.warmer.errors.copy().items():
            # At the start the new set is the current one, so a pipeline that fails leaves the others to be served.
            if name not in self.current.warmer.errors:
                raise PipelineError(f"{name}: {error}")


def _check_fingerprints(new: PipelineSet, expected: Mapping[str, str]) -> None:
    found = new.fingerprints()
    for name, fingerprint in expected.items():
        if name not in new.catalog.definitions or found.get(name, fingerprint) != fingerprint:
            raise PipelineError(
                f"it finds other samples or steps in {name!r} than the first process did. If they have changed, reload "
                "the server; if they differ every time that they are opened, use --processes 1"
            )


class ServerReloader:
    """Reloads a whole server: all of its processes take up the new pipelines, or none does."""

    def __init__(self, own: PipelineReloader, secondaries: SecondaryProcesses) -> None:
        self.own, self.secondaries = own, secondaries
        self.counts = {"succeeded": 0, "failed": 0}
        self.last_succeeded = True
        self._lock = threading.Lock()

    def reload(self) -> None:
        with self._lock:
            before = self.own.current.fingerprints()
            try:
                after = self._prepare()
            except Exception as error:
                known = isinstance(error, FeedlineError)
                cause = str(error) if known else f"internal error, {error!r}"
                self._count("failed")
                _log.error("The reload failed, and the pipelines stay as they were. %s", cause, exc_info=not known)
                raise PipelineError(cause) from None
            self.own.adopt()
            self.secondaries.adopt()
            self._count("succeeded")
            changed = [name for name, fingerprint in before.items() if after.get(name) != fingerprint]
            _log.info("Reloaded.%s", f" Changed or removed: {', '.join(changed)}." if changed else "")

    def _prepare(self) -> dict[str, str]:
        """This process goes first, so that listings and indexes are made only once."""
        began = time.monotonic()
        fingerprints = self.own.prepare()
        try:
            self.secondaries.prepare(fingerprints, _LEAST_PREPARE_SECONDS + 3 * (time.monotonic() - began))
        except BaseException:
            self.secondaries.discard()
            self.own.discard()
            raise
        return fingerprints

    def _count(self, result: str) -> None:
        self.counts[result] += 1
        self.last_succeeded = result == "succeeded"


class _UserModules:
    """Lets a pipeline file in Python import the modules beside it anew.

    Create it before the file first runs. Modules that an embedding program has imported by then are left alone.
    """

    def __init__(self, pipelines: Pipelines) -> None:
        path = Path(os.path.expanduser(pipelines)) if isinstance(pipelines, str | os.PathLike) else Path()
        self._folder = path.absolute().parent if path.suffix.lower() == ".py" else None
        self._earlier = sys.modules.copy()
        self._aside: dict[str, ModuleType] | None = None

    def set_aside(self) -> None:
        """Take the modules out of `sys.modules`. Functions that are in use keep the ones that they have."""
        self._aside = self._remove()
        importlib.invalidate_caches()

    def put_back(self) -> None:
        if self._aside is not None:
            self._remove()
            sys.modules.update(self._aside)
            self._aside = None

    def keep_new(self) -> None:
        self._aside = None

    def _remove(self) -> dict[str, ModuleType]:
        later = {name: module for name, module in sys.modules.copy().items() if self._earlier.get(name) is not module}
        names = [name for name, module in later.items() if self._is_beside(module)]
        return {name: sys.modules.pop(name) for name in names}

    def _is_beside(self, module: object) -> bool:
        if self._folder is None or type(module) is not ModuleType:
            return False
        place = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), "")
        return Path(str(place)).is_relative_to(self._folder) and not is_library_module(module)
