"""The command's side of one `Filler`: asks it for packs, and lends it what it wants."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from feedline import FeedlineError
from feedline_server.cache.packs import PartFile
from feedline_server.cache.work import LaneLostError, Report, StoppedError
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Ids
from feedline_server.ray.actors import Actor, LostError
from feedline_server.ray.filler import Filler
from feedline_server.ray.guest import Logged
from feedline_server.ray.lending import CHUNK_BYTES, Lender, Task, Want

_SILENT_SECONDS = 300.0  # Users' native code may hold the GIL for long.
_STOP_SECONDS = 5.0
_log = logging.getLogger("feedline")


class Member:
    """`chunks` has a place for each chunk that may be in Ray's object store, over all members."""

    def __init__(
        self, actor: Actor[Filler], make: Callable[[], Filler], lender: Lender, chunks: threading.Semaphore
    ) -> None:
        self.actor = actor
        self.stopping = threading.Event()
        self.ended = Future[None]()
        """With an exception if the warm cannot go on."""
        self._lender, self._all_chunks, self._own_chunk = lender, chunks, threading.Lock()
        self._started = False
        self._progress: dict[int, tuple[int, int, int]] = {}
        threading.Thread(target=self._run, args=(make,), name="feedline-ray", daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return self._started and not self.stopping.is_set() and not self.actor.has_ended

    def compute(
        self, task: Task, lane: int, inputs: Ids, pack: Path, report: Report, stopped: Callable[[], bool]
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
            size = self.actor.ask(Filler.compute, task, lane, inputs).result(waiting=waiting)
            with PartFile(pack) as file:
                for offset in range(0, size, CHUNK_BYTES):
                    with self._turn():
                        waiting()
                        file.write(self.actor.ask(Filler.take, lane, offset).result(waiting=waiting))
                file.commit()
        except (FeedlineError, StoppedError) as error:
            if self.stopping.is_set():  # `ended` has the cause.
                raise LaneLostError from None
            raise (
                error if isinstance(error, StoppedError) else PipelineError(f"on {self.actor.where}: {error}")
            ) from None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A node that hangs holds only one of the places."""
        with self._own_chunk, self._all_chunks:
            yield

    def _run(self, make: Callable[[], Filler]) -> None:
        failure: Exception | None = None
        try:
            self.actor.start(make, self._or_stop)
            self._started = True
            while not self.stopping.is_set():
                messages, self._progress = self.actor.ask(Filler.news).result(_SILENT_SECONDS)
                self._answer(messages)
        except (LostError, StoppedError) as fate:
            if not self.stopping.is_set():
                _log.warning("The process on %s %s. Its inputs in flight are done again.", self.actor.where, fate)
        except Exception as error:
            failure = error
        self.stopping.set()
        with suppress(Exception):
            if self._started:
                last = self.actor.ask(Filler.stop).result(_STOP_SECONDS)
                self._answer(message for message in last if isinstance(message, Logged))
        self.actor.end()
        self.ended.set_exception(failure) if failure else self.ended.set_result(None)

    def _answer(self, messages: Iterable[object]) -> None:
        for message in messages:
            match message:
                case Logged():
                    message.log(f"On {self.actor.where}")
                case (int(ticket), Want() as want):
                    for chunk in chain(self._lender.chunks(want), [b""]):
                        with self._turn():
                            self._or_stop()
                            self.actor.ask(Filler.deliver, ticket, chunk).result(_SILENT_SECONDS, self._or_stop)

    def _or_stop(self) -> None:
        if self.stopping.is_set():
            raise StoppedError
