"""Opens the caches of seek indexes in the background, and stores the indexes that serving makes."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from feedline import FeedlineError
from feedline_server.cache.fill import CacheFill
from feedline_server.cache.work import StoppedError
from feedline_server.host.progress import ProgressView, silent
from feedline_server.pipelines.catalog import Catalog
from feedline_server.steps.seek_indexes import SeekIndexedReader

_STOP_SECONDS = 2.0
_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 10.0
_log = logging.getLogger("feedline")


def open_jpeg_index(catalog: Catalog, name: str, progress: ProgressView = silent) -> CacheFill | None:
    """Open a pipeline's seek indexes, if it uses any, and return the fill that makes those which are missing."""
    reader = catalog.pipelines[name].reader
    return reader.open(progress) if isinstance(reader, SeekIndexedReader) else None


class JpegIndexer:
    """Nothing depends on this work: a JPEG without an index is decoded as usual. What fails is tried again later."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._waiting = list(catalog.definitions)
        self._opened: dict[str, SeekIndexedReader] = {}
        self._retry_at: dict[str, float] = {}  # For the pipelines whose last attempt has failed.
        self._due, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="feedline-indexer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Store the indexes that are still in memory, and stop."""
        self._closed = True
        self._due.set()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while (self._waiting or self._opened) and not self._closed:
            for name in filter(self._catalog.is_whole, self._waiting.copy()):
                self._attempt(name, partial(self._open, name))
            for name, reader in self._opened.items():
                self._attempt(name, reader.save)
            self._due.wait(_LOOK_SECONDS)
            self._due.clear()
        for name, reader in self._opened.items():
            self._attempt(name, partial(reader.save, at_once=True))

    def _open(self, name: str) -> None:
        reader = self._catalog.pipelines[name].reader
        if isinstance(reader, SeekIndexedReader) and reader.open(silent) is not None:
            self._opened[name], reader.fresh.on_due = reader, self._due.set
        self._waiting.remove(name)

    def _attempt(self, name: str, task: Callable[[], None]) -> None:
        if time.monotonic() < self._retry_at.get(name, 0) and not self._closed:
            return
        try:
            with suppress(StoppedError):
                task()
            self._retry_at.pop(name, None)
        except (FeedlineError, OSError) as error:
            if name not in self._retry_at:
                _log.info("%s cannot store its JPEG index for now: %s", name, error)
            self._retry_at[name] = time.monotonic() + _RETRY_SECONDS
