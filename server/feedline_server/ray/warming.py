"""The command's side of `feedline warm --ray`: a lane for each free CPU of the cluster, while its node lives."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

from feedline import FeedlineError
from feedline_server.cache.packs import PartFile
from feedline_server.cache.reading import CacheReader
from feedline_server.cache.work import CachedWork, Compute, Lane, LaneLostError, Lanes, OnSamples, StoppedError
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Ids
from feedline_server.pipelines.catalog import Catalog
from feedline_server.pipelines.opening import PipelineSettings
from feedline_server.ray.cluster import Actor, ActorLostError, Cluster
from feedline_server.ray.node import Invocation, LogMessage, NodeLink
from feedline_server.ray.warm_worker import CHUNK_BYTES, CacheRequest, FillTask, WarmWorker, all_caches, identity_of

_LOOK_SECONDS = 0.5
_ALONE_SECONDS = 5.0
_STOP_SECONDS = 10.0
_WORKER_STOP_SECONDS = 5.0
_SILENT_SECONDS = 300.0  # Users' native code may hold the GIL for long.
_CHUNKS_AT_ONCE = 8
_SUSPECT_LOSSES = 2  # After one loss, inputs still run together, since nodes are lost for many reasons.
_log = logging.getLogger("feedline")


class ClusterWarmer:
    """Gives fills their lanes on a cluster. It reserves no CPU until a fill has an input to compute."""

    def __init__(self, cluster: Cluster, path: str, settings: PipelineSettings, catalog: Catalog) -> None:
        self._cluster, self._invocation, self._settings = cluster, Invocation.of(path), settings
        self._sender = CacheSender(catalog)
        self._chunks = threading.Semaphore(_CHUNKS_AT_ONCE)
        self._workers: list[_WorkerLink] = []
        self._next_look = 0.0
        self._warn_at: float | None = None

    def lanes_for(self, pipeline: str, work: CachedWork) -> Lanes | None:
        """The lanes for a fill, or None if its inputs can only be computed one after another."""
        if work.open_ended:
            return None
        return partial(self._lanes, self._sender.task(pipeline, work), CrashTracker(work))

    def close(self) -> None:
        for worker in self._workers:
            worker.stopping.set()
        wait([worker.ended for worker in self._workers], _STOP_SECONDS)

    def _lanes(self, task: FillTask, crashes: "CrashTracker") -> dict[Hashable, Lane]:
        for worker in [worker for worker in self._workers if worker.ended.done()]:
            self._workers.remove(worker)
            worker.ended.result()
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self._start_workers()
        return {
            (worker, number): partial(_lane, worker, number, task, crashes)
            for worker in self._workers
            if worker.is_ready
            for number in range(worker.actor.cpus)
        }

    def _start_workers(self) -> None:
        compute = self._settings.compute
        for node in self._cluster.nodes():
            allowed = node.cpus if compute.threads is None else compute.threads - self._cluster.cpus_held(node)
            cpus, gpus = min(node.cpus, allowed), node.gpus_for(compute.device, compute.gpus)
            if cpus > 0 and gpus <= node.gpus:
                own = self._settings.changed(threads=cpus, gpus="all" if gpus else None)
                actor, make = self._cluster.place(node, cpus, gpus), partial(WarmWorker, self._invocation, own)
                self._workers.append(_WorkerLink(actor, make, self._sender, self._chunks))
        if self._workers:
            self._warn_at = None
        elif self._warn_at is None:
            self._warn_at = time.monotonic() + _ALONE_SECONDS
        elif time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            _log.warning("Waiting for a Ray node with a free CPU%s.", " and GPU" * (compute.device == "gpu"))


def _lane(
    worker: "_WorkerLink", number: int, task: FillTask, crashes: "CrashTracker", stopped: Callable[[], bool]
) -> AbstractContextManager[Compute]:
    def compute(inputs: Ids, pack: Path, report: OnSamples) -> None:
        with crashes.counting(worker, inputs):
            worker.compute(task, number, inputs, pack, report, stopped)

    return nullcontext(compute)


class _WorkerLink(NodeLink[WarmWorker]):
    """Asks one `WarmWorker` for packs, and sends it the parts of the cache that it requests.

    `chunks` bounds how many chunks are in Ray's object store at once, over all workers. Each worker moves one at a
    time, so one that hangs holds only one place.
    """

    def __init__(
        self,
        actor: Actor[WarmWorker],
        make: Callable[[], WarmWorker],
        sender: "CacheSender",
        chunks: threading.Semaphore,
    ) -> None:
        self._sender, self._all_chunks, self._own_chunk = sender, chunks, threading.Lock()
        self._started = False
        self._progress: dict[int, tuple[int, int, int]] = {}
        super().__init__(actor, make)

    @property
    def is_ready(self) -> bool:
        return self._started and not self.stopping.is_set() and not self.actor.has_ended

    def compute(
        self, task: FillTask, lane: int, inputs: Ids, pack: Path, report: OnSamples, stopped: Callable[[], bool]
    ) -> None:
        seen = self._progress.get(lane)

        def waiting() -> None:
            nonlocal seen
            if stopped():
                raise StoppedError
            if (latest := self._progress.get(lane)) is not None and latest != seen:
                seen = latest
                report(*latest[1:])

        try:
            size = self.actor.call(WarmWorker.compute, task, lane, inputs, waiting=waiting)
            with PartFile(pack) as file:
                for offset in range(0, size, CHUNK_BYTES):
                    with self._own_chunk, self._all_chunks:
                        waiting()
                        file.write(self.actor.call(WarmWorker.take, lane, offset, waiting=waiting))
                file.commit()
        except (FeedlineError, StoppedError) as error:
            if self.stopping.is_set():  # `ended` has the cause.
                raise LaneLostError from None
            if isinstance(error, StoppedError):
                raise
            raise PipelineError(f"on {self.actor.node}: {error}") from None

    def talk(self, make: Callable[[], WarmWorker]) -> None:
        """An exception from here means that the warm cannot go on."""
        try:
            self.actor.start(make, self.check_stopping)
            self._started = True
            while not self.stopping.is_set():
                messages, self._progress = self.actor.call(WarmWorker.news, seconds=_SILENT_SECONDS)
                self._answer(messages)
        except (ActorLostError, StoppedError) as fate:
            if not self.stopping.is_set():
                _log.warning("The process on %s %s. Its inputs in flight are done again.", self.actor.node, fate)
        finally:
            self.stopping.set()
            with suppress(Exception):
                if self._started:
                    last = self.actor.call(WarmWorker.stop, seconds=_WORKER_STOP_SECONDS)
                    self._answer(message for message in last if isinstance(message, LogMessage))

    def _answer(self, messages: Iterable[object]) -> None:
        for message in messages:
            match message:
                case LogMessage():
                    message.log(f"On {self.actor.node}")
                case (int(ticket), CacheRequest() as request):
                    self._deliver(ticket, request)

    def _deliver(self, ticket: int, request: CacheRequest) -> None:
        for chunk in chain(self._sender.chunks(request), [b""]):
            with self._own_chunk, self._all_chunks:
                self.check_stopping()
                self.actor.call(WarmWorker.deliver, ticket, chunk, seconds=_SILENT_SECONDS, waiting=self.check_stopping)


class CacheSender:
    """Tells workers which caches the command has, and reads the parts that they request."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._identity_of = lru_cache(maxsize=None)(identity_of)  # It hashes the keys, of which there may be millions.
        self._dumps: dict[str, bytes] = {}  # All nodes are sent the same dump of a cache's contents.
        self._lock = threading.Lock()

    def task(self, pipeline: str, work: CachedWork) -> FillTask:
        self._dumps.clear()
        others = [self._identity_of(cache.fill.work) for cache in all_caches(self._catalog)]
        return FillTask(pipeline, self._identity_of(work), others)

    def chunks(self, request: CacheRequest) -> Iterator[bytes]:
        same = (one for one in all_caches(self._catalog) if self._identity_of(one.fill.work).digest == request.digest)
        cache = max(same, key=lambda one: one.fill.contents.done)
        if request.kind == "pack":
            try:
                with cache.sound_pack(request.index).open("rb") as pack:
                    yield from iter(partial(pack.read, CHUNK_BYTES), b"")
            except OSError as error:
                raise PipelineError(f"cannot read the cache at {cache.fill.store.folder}: {error.strerror}") from None
        else:
            data = cache.fill.work.keys.tobytes() if request.kind == "keys" else self._dump(request.digest, cache)
            yield from (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))

    def _dump(self, name: str, cache: CacheReader) -> bytes:
        with self._lock:
            if name not in self._dumps:
                self._dumps[name] = cache.fill.contents.dump()
            return self._dumps[name]


class CrashTracker:
    """Finds an input that ends every process that touches it, and would otherwise be tried for ever.

    A process that ends takes the inputs of all its lanes with it. So each process works on one suspect at a time.
    """

    def __init__(self, work: CachedWork) -> None:
        self._work = work
        self._counts = Counter[int]()
        self._turns: dict[Hashable, threading.Lock] = {}
        self._lost: set[Hashable] = set()

    @contextmanager
    def counting(self, process: Hashable, inputs: Ids) -> Iterator[None]:
        """Surround the work on one pack. A new lane starts with a pack of one input, so the culprit ends up alone."""
        numbers = inputs.tolist()
        is_suspect = any(self._counts[number] >= _SUSPECT_LOSSES for number in numbers)
        with self._turns.setdefault(process, threading.Lock()) if is_suspect else nullcontext():
            if process in self._lost:
                raise LaneLostError
            try:
                yield
            except ActorLostError as fate:
                self._lost.add(process)
                self._counts.update(numbers)
                if not is_suspect or len(numbers) > 1:
                    raise LaneLostError from None
                raise PipelineError(
                    f"{self._counts[numbers[0]]} processes on Ray have ended while {self._work.what} was at work on "
                    f"{self._work.name(numbers[0])!r}, and the last {fate}. If they ran out of memory, lower --threads"
                ) from None
