"""The command's side of one process of a replica."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from feedline_server.cache.work import StoppedError
from feedline_server.ray.actors import Actor
from feedline_server.ray.guest import Logged
from feedline_server.ray.replica import Replica, Serving

_NEWS_SECONDS = 0.2
_SILENT_SECONDS = 60.0


class Life:
    """A thread does all the talking, so a replica that is frozen holds up nothing else."""

    def __init__(self, name: str, actor: Actor[Replica], make: Callable[[], Replica], stop_seconds: float) -> None:
        self._name, self._actor, self._stop_seconds = name, actor, stop_seconds
        self.began = time.monotonic()
        self.serving: Serving | None = None
        self.outdated, self.stopping = threading.Event(), threading.Event()
        self.ended = Future[None]()
        threading.Thread(target=self._run, args=(make,), name="feedline-ray", daemon=True).start()

    def _run(self, make: Callable[[], Replica]) -> None:
        actor, failure = self._actor, None
        try:
            actor.start(make, self._or_stop)
            self.serving = actor.ask(Replica.serve).result(waiting=self._listen)
            with suppress(StoppedError):
                while True:
                    self._listen(_NEWS_SECONDS)
                    if self.outdated.is_set():
                        self.outdated.clear()
                        actor.ask(Replica.reload).result(waiting=self._listen)
            self._log(actor.ask(Replica.stop).result(self._stop_seconds))
        except Exception as error:
            failure = error
        actor.end()
        self.ended.set_exception(failure) if failure else self.ended.set_result(None)

    def _listen(self, seconds: float = 0.0) -> None:
        self._or_stop()
        self._log(self._actor.ask(Replica.messages, seconds).result(_SILENT_SECONDS))

    def _log(self, messages: list[object]) -> None:
        for message in messages:
            if isinstance(message, Logged):
                message.log(self._name)

    def _or_stop(self) -> None:
        if self.stopping.is_set():
            raise StoppedError
