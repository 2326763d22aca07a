"""A node's side of a warm: computes packs into a folder of its own, from where the command takes them."""

import itertools
import logging
import queue
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from feedline import FeedlineError
from feedline_server.cache.packs import PartFile
from feedline_server.cache.work import Compute, StoppedError, Work
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Ids
from feedline_server.pipelines.opening import Settings, catalog_of
from feedline_server.ray.guest import SAME_PATHS, Guest, Origin
from feedline_server.ray.lending import CHUNK_BYTES, Task, Want
from feedline_server.ray.mirror import Mirror
from feedline_server.ray.scratch import scratch_folder

_NEWS_SECONDS = 0.2
_STOP_SECONDS = 2.0


class Filler(Guest):
    """Each lane has one call at a time."""

    def __init__(self, origin: Origin, settings: Settings) -> None:
        # The command has said what there is to say about opening the pipelines.
        super().__init__(origin, settings.device, logging.ERROR)
        self._settings = settings
        self._parts, self._lanes = ExitStack(), ExitStack()
        self._opening, self._stopped = threading.Lock(), threading.Event()
        self._mirror: Mirror | None = None
        self._current: tuple[str, Work] | None = None
        self._computes: dict[int, Compute] = {}
        self._progress: dict[int, tuple[int, int, int]] = {}  # Of the busy lanes: a count of reports, and the last.
        self._tickets, self._reports = itertools.count(), itertools.count(1)
        self._deliveries: dict[int, queue.Queue[bytes]] = {}

    def compute(self, task: Task, lane: int, inputs: Ids) -> int:
        """Gives the size of the pack."""

        def report(samples: int, stored_bytes: int) -> None:
            if self._stopped.is_set():
                raise StoppedError
            self._progress[lane] = next(self._reports), samples, stored_bytes

        try:
            report(0, 0)
            with _own_disk():
                self._compute_of(task, lane)(inputs, pack := self._pack_of(lane), report)
                return pack.stat().st_size
        finally:
            self._progress.pop(lane, None)

    def take(self, lane: int, offset: int) -> bytes:
        """A chunk of the lane's pack, which is removed with its last."""
        with _own_disk(), self._pack_of(lane).open("rb") as pack:
            pack.seek(offset)
            chunk = pack.read(CHUNK_BYTES)
            if not pack.read(1):
                self._pack_of(lane).unlink()
            return chunk

    def news(self) -> tuple[list[object], dict[int, tuple[int, int, int]]]:
        """Each message is `Logged`, or a ticket with a `Want`."""
        return self.messages(_NEWS_SECONDS), self._progress.copy()

    def deliver(self, ticket: int, chunk: bytes) -> None:
        """An empty one is the last."""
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

    def _compute_of(self, task: Task, lane: int) -> Compute:
        with self._opening:
            if self._stopped.is_set():
                raise StoppedError
            if self._current is None or self._current[0] != task.mark.digest:
                self._lanes.close()
                self._computes.clear()
                self._current = task.mark.digest, self._work_of(task)
            if lane not in self._computes:
                self._computes[lane] = self._lanes.enter_context(self._current[1].lane(self._stopped.is_set))
            return self._computes[lane]

    def _work_of(self, task: Task) -> Work:
        try:
            if self._mirror is None:
                self._folder = self._parts.enter_context(scratch_folder())
                catalog = catalog_of(self.path, replace(self._settings, cache_dir=self._folder))
                self._mirror = Mirror(self._parts.enter_context(catalog), self._fetch, self._settings.cores)
            return self._mirror.work_of(task)
        except FeedlineError as error:
            cause = str(error).removeprefix(f"{task.pipeline}: ").rstrip(".")
            raise PipelineError(f"{cause}. {SAME_PATHS}") from None

    def _pack_of(self, lane: int) -> Path:
        return self._folder / f"lane-{lane}"

    def _fetch(self, want: Want, path: Path) -> None:
        ticket, delivery = next(self._tickets), queue.Queue[bytes](1)
        self._deliveries[ticket] = delivery
        try:
            with _own_disk(), PartFile(path) as file:
                self.outbox.put((ticket, want))
                while not self._stopped.is_set():
                    with suppress(queue.Empty):
                        if not (chunk := delivery.get(timeout=_NEWS_SECONDS)):
                            return file.commit()
                        file.write(chunk)
                raise StoppedError
        finally:
            del self._deliveries[ticket]


@contextmanager
def _own_disk() -> Iterator[None]:
    """Or the command would take the fault for one of its cache."""
    try:
        yield
    except OSError as error:
        raise PipelineError(
            f"cannot write to {tempfile.gettempdir()}: {error.strerror or error}. Free some space there, or start Ray "
            "with another TMPDIR"
        ) from None
