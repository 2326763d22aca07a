"""The pipelines that a process serves. A reload replaces the whole set, and a call stays with the set it began on."""

import gc
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

from feedline_server.engine.jpeg_indexer import JpegIndexer
from feedline_server.engine.scheduler import Scheduler
from feedline_server.engine.shared_rows import SharedRows
from feedline_server.engine.warmer import Warmer
from feedline_server.host.progress import CountedProgress
from feedline_server.pipelines.catalog import Catalog
from feedline_server.pipelines.composed import LoadRequestCompiler

_COLLECTION_PAUSES = 0.05, 1.0, 10.0  # The last call, or a read that hangs, may hold on to a set for a moment.


class PipelineSet:
    """The pipelines from one reading of their definitions, with the background work that fills their caches."""

    def __init__(self, opening: AbstractContextManager[Catalog], release: str = "") -> None:
        self.release = release
        """The earlier release whose form of one pipeline this set has, if it comes from `as_released`."""
        self._released: dict[tuple[str, str], tuple[PipelineSet, Future[None]]] = {}
        self._parts = ExitStack()
        self._closing = threading.Lock()
        self._calls = 0
        self.is_retired = False
        self.catalog = self._parts.enter_context(opening)
        self.load_compiler = LoadRequestCompiler(self.catalog)
        self.listed: dict[str, bytes] = {}
        """The serialized descriptions of the pipelines that no longer change."""

    def start(self, scheduler: Scheduler, shared_memory: int, progress: CountedProgress) -> None:
        """Begin the work in the background, once the catalog is open."""
        catalog, self.scheduler, self._progress = self.catalog, scheduler, progress
        # A pipeline may keep its name and even its fingerprint through a reload, and still have other files.
        self.shared_rows = SharedRows(shared_memory)
        self.warmer = Warmer(catalog, progress)
        self._parts.callback(self.warmer.close)
        self._parts.callback(JpegIndexer(catalog).close)
        self.warmer.linger()

    def as_released(self, name: str, release: str) -> "PipelineSet | None":
        """The set that has a pipeline in an earlier release's form, or None while it opens. Use this on the loop."""
        if (name, release) not in self._released:
            other, opened = PipelineSet(nullcontext(self.catalog.as_released(release)), release), Future[None]()
            self._released[name, release] = other, opened
            self._parts.callback(other.close)
            opening = partial(other._open_beside, self, name, opened)
            threading.Thread(target=opening, name="feedline-released", daemon=True).start()
        other, opened = self._released[name, release]
        if not opened.done():
            return None
        if error := opened.exception():
            del self._released[name, release]  # The fault may pass.
            raise error
        return other

    def _open_beside(self, main: "PipelineSet", name: str, opened: Future[None]) -> None:
        try:
            self.catalog.open(name)
        except Exception as error:
            opened.set_exception(error)
            return
        self.scheduler, self.shared_rows = main.scheduler, SharedRows(0)
        self.warmer = Warmer(self.catalog, main._progress)
        self._parts.callback(self.warmer.close)
        opened.set_result(None)

    def fingerprints(self) -> dict[str, str]:
        """The output fingerprints of the pipelines that wait for no cache, by name."""
        names = filter(self.catalog.is_whole, self.catalog.definitions)
        return {name: self.catalog.pipelines[name].info.output_fingerprint for name in names}

    @contextmanager
    def in_use(self) -> Iterator["PipelineSet"]:
        """Keep the set open during a call. Use this on the event loop."""
        self._calls += 1
        try:
            yield self
        finally:
            self._calls -= 1
            self._close_if_done()

    def retire(self) -> None:
        """Close the set after its last call. Call this on the event loop, once no new call can reach the set."""
        self.is_retired = True
        for other, _ in self._released.values():
            other.is_retired = True
        self.shared_rows.close()
        self._close_if_done()

    def close(self) -> None:
        with self._closing:
            self._parts.close()

    def _close_if_done(self) -> None:
        if self.is_retired and not self._calls:
            threading.Thread(target=_close_and_free, args=([self],), name="feedline-retire", daemon=True).start()


def _close_and_free(handed_over: list[PipelineSet]) -> None:
    """Close a retired set, which is passed in a list so that the thread's arguments do not keep it alive.

    A pipeline file's globals and functions refer to each other, so only a full collection frees what they hold. Python
    starts one by the number of new objects and not by their size, and so might keep any number of large arrays.
    """
    catalog = weakref.ref(handed_over[0].catalog)
    handed_over.pop().close()
    for pause in _COLLECTION_PAUSES:
        time.sleep(pause)
        gc.collect()
        if catalog() is None:
            return
