"""Makes JPEG indexes while a server has nothing else to do."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from feedline import FeedlineError
from feedline_server.cache.fill import Fill
from feedline_server.cache.work import StoppedError
from feedline_server.host.progress import silent
from feedline_server.pipelines.catalog import Catalog
from feedline_server.steps.seek_indexes import Indexed

_QUIET_SECONDS = 2.0  # At the start, when trainers are about to connect.
_STOP_SECONDS = 1.0
_log = logging.getLogger("feedline")


class Indexer:
    """Nothing depends on it: without an index, a file takes the plain path."""

    def __init__(self, catalog: Catalog, is_idle: Callable[[], bool]) -> None:
        self._catalog = catalog
        self._is_idle = is_idle
        self._closed = threading.Event()
        self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self._thread = threading.Thread(target=self._run, name="feedline-indexer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        waiting = list(self._catalog.definitions)
        while waiting and not self._closed.is_set():
            whole = [name for name in waiting if self._catalog.is_whole(name)]
            waiting = [name for name in waiting if name not in whole]
            # All are opened first, so that no pipeline goes without the indexes that it has.
            fills = {name: self._attempt(name, partial(self._open, name)) for name in whole}
            for name, fill in fills.items():
                if fill is not None:
                    self._attempt(name, partial(fill.run, partial(self._check, fill), self._may_run))
            self._closed.wait(0.5)

    def _open(self, name: str) -> Fill | None:
        reader = self._catalog.pipelines[name].reader
        return reader.open(silent) if isinstance(reader, Indexed) else None

    def _attempt(self, name: str, task: Callable[[], Fill | None]) -> Fill | None:
        try:
            return task()
        except StoppedError:
            return None
        except (FeedlineError, OSError) as error:
            _log.info("%s goes on without the rest of its JPEG index: %s", name, error)
            return None

    def _may_run(self) -> bool:
        return time.monotonic() > self._quiet_until and self._is_idle() and not self._closed.is_set()

    def _check(self, fill: Fill) -> None:
        if self._closed.is_set() or fill.meter.will_not_fit:
            raise StoppedError
