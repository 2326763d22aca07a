"""What warming and serving on Ray share: a process on a node, and the command's link to it."""

import logging
import os
import queue
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from feedline_server.cache.work import StoppedError
from feedline_server.host.tensorflow import set_up_tensorflow
from feedline_server.ray.cluster import Actor

SAME_PATHS = "Every node must see the pipeline file and the data as this command does, and at the same paths"
_P = TypeVar("_P", bound="NodeProcess")


@dataclass(frozen=True)
class Invocation:
    """How the command was run. Relative paths and a pipeline file may depend on it, so nodes take it over."""

    path: str
    folder: str = field(default_factory=os.getcwd)
    arguments: list[str] = field(default_factory=lambda: list(sys.argv))

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Self:
        return cls(os.path.expanduser(path))

    def enter(self) -> str:
        """Take over the command's arguments and folder, and return the path in a form that is valid on this node."""
        sys.argv[:] = self.arguments
        with suppress(OSError):
            os.chdir(self.folder)
            return self.path
        return self.path if "://" in self.path else os.path.join(self.folder, self.path)


@dataclass(frozen=True)
class LogMessage:
    level: int
    text: str

    def log(self, where: str) -> None:
        logging.getLogger("feedline").log(self.level, "%s: %s", where, self.text)


class NodeProcess(logging.Handler):
    """The object in an actor. Ray cannot call the command, so it keeps its log and requests until the command asks."""

    def __init__(self, invocation: Invocation, device: str, level: int) -> None:
        super().__init__()
        self.path = invocation.enter()
        self.outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        # Ray sets this to the CPUs reserved, but each of them already has a thread or a worker of Feedline's.
        os.environ.pop("OMP_NUM_THREADS", None)
        set_up_tensorflow(device)
        log = logging.getLogger("feedline")
        log.addHandler(self)
        log.setLevel(level)
        log.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        self.outbox.put(LogMessage(record.levelno, self.format(record)))

    def messages(self, seconds: float) -> list[object]:
        """Take all messages, after waiting up to `seconds` for the first."""
        messages: list[object] = []
        with suppress(queue.Empty):
            while True:
                messages.append(self.outbox.get(timeout=0 if messages else seconds))
        return messages


class NodeLink(ABC, Generic[_P]):
    """The command's side of a process on a node. A thread does all the talking, so a frozen node holds up no other."""

    def __init__(self, actor: Actor[_P], make: Callable[[], _P]) -> None:
        self.actor = actor
        self.stopping = threading.Event()
        self.ended = Future[None]()
        """Done once the actor has ended, with any exception that `talk` has raised."""
        threading.Thread(target=self._run, args=(make,), name="feedline-ray", daemon=True).start()

    @abstractmethod
    def talk(self, make: Callable[[], _P]) -> None:
        """Start the actor with `make`, and work with it until `stopping` is set."""

    def check_stopping(self) -> None:
        if self.stopping.is_set():
            raise StoppedError

    def _run(self, make: Callable[[], _P]) -> None:
        try:
            with closing(self.actor):
                self.talk(make)
        except Exception as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
