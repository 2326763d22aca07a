"""Finds room for work that is larger than its whole budget, such as decoding a huge picture or starting a large worker.

Such work runs on the memory that the other budgets are not using at the moment, so that memory is measured first.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from feedline import InvalidRequestError
from feedline_server.core.errors import OutageError
from feedline_server.host.allocator import give_back_freed_memory
from feedline_server.host.ceiling import NEAR, held_bytes

_WAIT_SECONDS, _LOOK_SECONDS = 10.0, 0.1
_MOST_OWN_BYTES = 512 << 20  # What a process holds beyond this before any work is the user's, and does not count.

# The claims of the whole process count together, since a reload has two sets of pipelines open for a while.
_lock = threading.Lock()
_waiting: list[int] = []
_granted: list[int] = []


class TooLargeError(InvalidRequestError):
    """One sample needs more memory than an idle process has. Whoever knows the sample's key should name it."""

    def __init__(self, needed: int, room: int, sample: str = "a sample") -> None:
        super().__init__(
            f"{sample} would take up to {needed >> 20:,} MiB to process, and the server has room for {room >> 20:,} "
            "MiB; raise its --memory"
        )
        self.needed, self.room = needed, room

    def of(self, key: str) -> "TooLargeError":
        return TooLargeError(self.needed, self.room, f"the sample {key!r}")


class SpareMemory:
    """Lends what a process leaves unused of its share of --memory. Make it while the process is idle."""

    def __init__(self, limit: int, workers: Callable[[], int], end_idle_worker: Callable[[], bool]) -> None:
        """`workers` gives the bytes that the workers hold, and `end_idle_worker` says whether there was one."""
        self._workers, self._end_idle_worker, idle = workers, end_idle_worker, held_bytes()
        self._room = int(limit * NEAR) - min(idle, _MOST_OWN_BYTES)
        self._near = idle + self._room

    @contextmanager
    def claim(self, size: int) -> Iterator[None]:
        """Waits until there is room. The other budgets grant less meanwhile."""
        if size > self._room:
            raise TooLargeError(size, self._room)
        with _counted(_waiting, size):
            deadline = time.monotonic() + _WAIT_SECONDS
            while not self._take(size):
                if time.monotonic() > deadline:
                    raise OutageError(
                        f"a sample needs up to {size >> 20:,} MiB, which other work has not left free for "
                        f"{_WAIT_SECONDS:g} s; if that goes on, raise the server's --memory"
                    )
                self._end_idle_worker()
                time.sleep(_LOOK_SECONDS)
        try:
            yield
        finally:
            _granted.remove(size)

    @contextmanager
    def starting_worker(self, size: int) -> Iterator[None]:
        """Lets other claims end before a worker starts, and keeps new ones out of the room that it will grow into.

        The size is only a guess, and a claim may be waiting for the worker, so it starts in any case.
        """
        deadline = time.monotonic() + _WAIT_SECONDS
        with _counted(_waiting, size):
            while not self._has_room(0) and _granted and time.monotonic() < deadline:
                time.sleep(_LOOK_SECONDS)
        with _counted(_granted, size):
            yield

    def _take(self, size: int) -> bool:
        with _lock:
            if has_room := self._has_room(size):
                _granted.append(size)
        return has_room

    def _has_room(self, more: int) -> bool:
        most_held = self._near - more - self._workers() - sum(_granted)
        if held_bytes() > most_held:
            give_back_freed_memory()
        return held_bytes() <= most_held


def claimed_bytes() -> int:
    """Returns the bytes of the claims that wait or have been granted."""
    return sum(_waiting) + sum(_granted)


@contextmanager
def _counted(sizes: list[int], size: int) -> Iterator[None]:
    sizes.append(size)
    try:
        yield
    finally:
        sizes.remove(size)
