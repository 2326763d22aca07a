"""What every process of Feedline on a Ray node does: take the command's place, and pass its log on to the command."""

import logging
import os
import queue
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from feedline_server.host.tensorflow import hush_tensorflow, keep_off_gpus

SAME_PATHS = "Every node must see the pipeline file and the data as this command does, and at the same paths"


@dataclass(frozen=True)
class Origin:
    """What relative paths and a pipeline file may depend on."""

    path: str
    folder: str = field(default_factory=os.getcwd)
    arguments: list[str] = field(default_factory=lambda: list(sys.argv))

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Self:
        return cls(os.path.expanduser(path))

    def enter(self) -> str:
        """Gives the path, in the form that holds here."""
        sys.argv[:] = self.arguments
        with suppress(OSError):
            os.chdir(self.folder)
            return self.path
        return self.path if "://" in self.path else os.path.join(self.folder, self.path)


@dataclass(frozen=True)
class Logged:
    level: int
    text: str

    def log(self, where: str) -> None:
        logging.getLogger("feedline").log(self.level, "%s: %s", where, self.text)


class Guest(logging.Handler):
    """Ray cannot call a driver, so the command keeps asking for its messages."""

    def __init__(self, origin: Origin, device: str, level: int) -> None:
        super().__init__()
        self.path = origin.enter()
        self.outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        # Ray sets this to the CPUs reserved, and each of those has a thread or a worker already.
        os.environ.pop("OMP_NUM_THREADS", None)
        hush_tensorflow()
        if device == "cpu":
            keep_off_gpus()
        log = logging.getLogger("feedline")
        log.addHandler(self)
        log.setLevel(level)
        log.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        self.outbox.put(Logged(record.levelno, self.format(record)))

    def messages(self, seconds: float) -> list[object]:
        """Waits so long for the first."""
        messages: list[object] = []
        with suppress(queue.Empty):
            while True:
                messages.append(self.outbox.get(timeout=0 if messages else seconds))
        return messages
