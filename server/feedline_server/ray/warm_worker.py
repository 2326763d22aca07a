"""A node's side of `feedline warm --ray`: it computes packs in a folder of its own, and the command fetches them.

Packs and borrowed caches travel through Ray in chunks, so a node need not see the command's cache folder.
"""

import functools
import itertools
import logging
import os
import queue
import shutil
import stat
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from feedline import FeedlineError
from feedline_server.cache.fill import CacheFill
from feedline_server.cache.packs import KEY, DamagedError, PartFile, load_pack
from feedline_server.cache.reading import CacheReader
from feedline_server.cache.work import CachedWork, Compute, StoppedError
from feedline_server.core.errors import PipelineError, StorageError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.samples import Ids
from feedline_server.engine.jpeg_indexer import open_jpeg_index
from feedline_server.host.locks import try_lock
from feedline_server.pipelines.catalog import Catalog
from feedline_server.pipelines.opening import PipelineSettings, open_catalog
from feedline_server.ray.node import SAME_PATHS, Invocation, NodeProcess

CHUNK_BYTES = 4 << 20
BORROWED_BYTES = 2 << 30
_NEWS_SECONDS = 0.2
_STOP_SECONDS = 2.0
_PREFIX, _IN_USE = "feedline-ray-", "in-use"


@dataclass(frozen=True)
class WorkIdentity:
    """Work with the same `digest` has the same code and the same inputs, in the same order."""

    digest: str
    what: str
    recipe: Mapping[str, str]


@dataclass(frozen=True)
class FillTask:
    """A cache to fill. A node finds its work by opening `pipeline`."""

    pipeline: str
    identity: WorkIdentity
    others: Sequence[WorkIdentity]
    """The other caches that the node may meet while it opens the pipeline."""


@dataclass(frozen=True)
class CacheRequest:
    """A node's request for a part of one of the command's caches."""

    kind: Literal["keys", "contents", "pack"]
    digest: str
    index: int = 0
    """For a pack, the number of one of its inputs."""


def all_caches(catalog: Catalog) -> list[CacheReader]:
    return [cache for name in catalog.definitions for cache in catalog.caches_of(name)]


def identity_of(work: CachedWork) -> WorkIdentity:
    return WorkIdentity(digest(digest_of_value(work.recipe).encode(), work.keys), work.what, dict(work.recipe))


class WarmWorker(NodeProcess):
    """Computes packs for the command, on one lane for each CPU. Each lane gets one call at a time."""

    def __init__(self, invocation: Invocation, settings: PipelineSettings) -> None:
        # The command has already logged the warnings about these pipelines.
        super().__init__(invocation, settings.compute.device, logging.ERROR)
        self._settings = settings
        self._parts, self._lanes = ExitStack(), ExitStack()
        self._opening, self._stopped = threading.Lock(), threading.Event()
        self._copy: CatalogCopy | None = None
        self._current: tuple[str, CachedWork] | None = None
        self._computes: dict[int, Compute] = {}
        self._progress: dict[int, tuple[int, int, int]] = {}  # For each busy lane: a serial number, samples and bytes.
        self._tickets, self._reports = itertools.count(), itertools.count(1)
        self._deliveries: dict[int, queue.Queue[bytes]] = {}

    def compute(self, task: FillTask, lane: int, inputs: Ids) -> int:
        """Compute the lane's pack, and return its size."""

        def report(samples: int, stored_bytes: int) -> None:
            if self._stopped.is_set():
                raise StoppedError
            self._progress[lane] = next(self._reports), samples, stored_bytes

        try:
            report(0, 0)
            with _blaming_own_disk():
                self._compute_of(task, lane)(inputs, pack := self._pack_of(lane), report)
                return pack.stat().st_size
        finally:
            self._progress.pop(lane, None)

    def take(self, lane: int, offset: int) -> bytes:
        """Read a chunk of the lane's pack. The pack is removed after its last chunk."""
        with _blaming_own_disk(), self._pack_of(lane).open("rb") as pack:
            pack.seek(offset)
            chunk = pack.read(CHUNK_BYTES)
            if not pack.read(1):
                self._pack_of(lane).unlink()
            return chunk

    def news(self) -> tuple[list[object], dict[int, tuple[int, int, int]]]:
        """The messages, each a `LogMessage` or a ticket with a `CacheRequest`, and the progress of the busy lanes."""
        return self.messages(_NEWS_SECONDS), self._progress.copy()

    def deliver(self, ticket: int, chunk: bytes) -> None:
        """Take in a chunk of the answer to a `CacheRequest`. An empty chunk ends the answer."""
        while (delivery := self._deliveries.get(ticket)) is not None:
            with suppress(queue.Full):
                delivery.put(chunk, timeout=_NEWS_SECONDS)
                return

    def stop(self) -> list[object]:
        self._stopped.set()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._progress and time.monotonic() < deadline:
            time.sleep(0.02)
        with self._parts:
            self._lanes.close()
        return self.messages(0)

    def _compute_of(self, task: FillTask, lane: int) -> Compute:
        with self._opening:
            if self._stopped.is_set():
                raise StoppedError
            if self._current is None or self._current[0] != task.identity.digest:
                self._lanes.close()
                self._computes.clear()
                self._current = task.identity.digest, self._work_of(task)
            if lane not in self._computes:
                self._computes[lane] = self._lanes.enter_context(self._current[1].lane(self._stopped.is_set))
            return self._computes[lane]

    def _work_of(self, task: FillTask) -> CachedWork:
        try:
            if self._copy is None:
                self._folder = self._parts.enter_context(scratch_folder())
                settings = self._settings.changed(cache_dir=self._folder)
                catalog = self._parts.enter_context(open_catalog(self.path, settings))
                self._copy = CatalogCopy(catalog, self._fetch, settings.compute.thread_count)
            return self._copy.work_of(task)
        except FeedlineError as error:
            cause = str(error).removeprefix(f"{task.pipeline}: ").rstrip(".")
            raise PipelineError(f"{cause}. {SAME_PATHS}") from None

    def _pack_of(self, lane: int) -> Path:
        return self._folder / f"lane-{lane}"

    def _fetch(self, request: CacheRequest, path: Path) -> None:
        ticket, delivery = next(self._tickets), queue.Queue[bytes](1)
        self._deliveries[ticket] = delivery
        try:
            with _blaming_own_disk(), PartFile(path) as file:
                self.outbox.put((ticket, request))
                while not self._stopped.is_set():
                    with suppress(queue.Empty):
                        if not (chunk := delivery.get(timeout=_NEWS_SECONDS)):
                            return file.commit()
                        file.write(chunk)
                raise StoppedError
        finally:
            del self._deliveries[ticket]


@contextmanager
def _blaming_own_disk() -> Iterator[None]:
    """Report an OSError as a fault of this node's disk. The command would take it for a fault of its own cache."""
    try:
        yield
    except OSError as error:
        raise PipelineError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror or error}. Free some space there, or start Ray "
            "with another TMPDIR"
        ) from None


class CatalogCopy:
    """A node's copy of the command's pipelines. It checks that they are the same, and borrows their earlier caches.

    `fetch` writes the answer to a request to a path. No other process may use the catalog's cache folder.
    """

    def __init__(self, catalog: Catalog, fetch: Callable[[CacheRequest, Path], None], lanes: int) -> None:
        self._catalog = catalog
        self._fetch = fetch
        self._identity_of = functools.cache(identity_of)
        self._least_packs = 2 * lanes  # With fewer, lanes would evict each other's packs.
        self._borrowed: deque[tuple[Path, int]] = deque()
        self._borrowed_bytes = 0
        self._lock = threading.Lock()

    def work_of(self, task: FillTask) -> CachedWork:
        catalog, name, copied = self._catalog, task.pipeline, set[CacheFill]()
        if name not in catalog.definitions:
            raise PipelineError(f"it finds no pipeline {name!r}")
        while True:
            catalog.open(name)
            if (fill := catalog.awaited.get(name)) is None:
                fill = open_jpeg_index(catalog, name)
            for cache in all_caches(catalog):
                if self._identity_of(cache.fill.work).digest == task.identity.digest:
                    return cache.fill.work
            if fill is None or fill in copied:
                raise PipelineError(f"it finds other steps, without {task.identity.what}")
            if (digest := self._identity_of(fill.work).digest) not in [identity.digest for identity in task.others]:
                raise PipelineError(self._difference(fill, task))
            copied.add(fill)
            fill.contents.load(self._read(CacheRequest("contents", digest), fill), fill.store.folder)
            cache = next(cache for cache in all_caches(catalog) if cache.fill is fill)
            cache.borrow(functools.partial(self._borrow, fill, digest))

    def _read(self, request: CacheRequest, fill: CacheFill) -> bytes:
        self._fetch(request, path := fill.store.folder / request.kind)
        data = path.read_bytes()
        path.unlink()
        return data

    def _borrow(self, fill: CacheFill, digest: str, inputs: Ids) -> None:
        self._fetch(CacheRequest("pack", digest, int(inputs[0])), path := fill.path_of(inputs[0]))
        try:
            fill.adopt(pack := load_pack(path), inputs)
        except DamagedError:
            raise StorageError(f"the cached samples of {fill.work.name(int(inputs[0]))!r} came damaged") from None
        with self._lock:
            self._borrowed.append((path, pack.size))
            self._borrowed_bytes += pack.size
            while self._borrowed_bytes > BORROWED_BYTES and len(self._borrowed) > self._least_packs:
                oldest, size = self._borrowed.popleft()
                oldest.unlink(missing_ok=True)
                self._borrowed_bytes -= size

    def _difference(self, fill: CacheFill, task: FillTask) -> str:
        work, identities = fill.work, [task.identity, *task.others]
        if (same := next((identity for identity in identities if identity.recipe == work.recipe), None)) is None:
            if (named := next((identity for identity in identities if identity.what == work.what), None)) is None:
                return f"it finds other steps: {work.what} in place of {task.identity.what}"
            parts = [key for key in {**named.recipe, **work.recipe} if named.recipe.get(key) != work.recipe.get(key)]
            return f"{work.what} differs there in its {' and '.join(parts)}"
        theirs = np.frombuffer(self._read(CacheRequest("keys", same.digest), fill), KEY)
        if len(theirs) != len(work.keys):
            return f"it finds other data: {work.what} has {len(work.keys):,} {work.unit} there, not {len(theirs):,}"
        index = int(np.flatnonzero(theirs != work.keys)[0])
        changed = theirs["name"][index] == work.keys["name"][index]
        how = "has another size or modification time there" if changed else "stands in place of another input there"
        return f"it finds other data: {work.name(index)!r} {how}"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder, after removing those that killed processes have left."""
    for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            status = other.lstat()
            is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
            if is_ours and (left := try_lock(other / _IN_USE)) is not None:
                _remove(other, left)
    handle = None
    while handle is None:  # Another process may take a new folder for one that was left.
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        with suppress(FileNotFoundError):
            handle = try_lock(folder / _IN_USE)
    try:
        yield folder
    finally:
        _remove(folder, handle)


def _remove(folder: Path, handle: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(handle)
