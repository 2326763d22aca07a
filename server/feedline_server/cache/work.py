"""Defines the work that fills a cache: numbered inputs, each of which produces some samples.

A *lane* is one of the workers that compute inputs in parallel: a thread, a child process or another machine.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.cache.dependencies import DependencyLog
from feedline_server.cache.packs import KEY
from feedline_server.core.errors import Reason
from feedline_server.core.samples import Ids


def keys_of(inputs: Iterable[tuple[bytes, bytes]]) -> NDArray[Any]:
    """Returns a `KEY` for each pair of an input's name and stamp."""
    keys = bytearray()
    for part in chain.from_iterable(inputs):
        keys += hashlib.blake2b(part, digest_size=8).digest()
    return np.frombuffer(keys, KEY)


class InputFailedError(Exception):
    """One input could not be computed. It becomes one bad sample, and is tried again at the next start."""

    def __init__(self, cause: str, details: str = "", reason: Reason = "failed") -> None:
        super().__init__(cause)
        self.cause = cause
        self.details = details
        self.reason = reason


class StoppedError(Exception):
    """Work was abandoned because the server is stopping."""

    def __str__(self) -> str:
        return "the server is stopping"


class LaneLostError(Exception):
    """A lane's machine or process is gone. No input is at fault, so another lane takes over its inputs."""


OnSamples: TypeAlias = Callable[[int, int], None]
"""Reports the samples and the bytes of the pack being written, and raises `StoppedError` if the work is to stop."""
Compute: TypeAlias = Callable[[Ids, Path, OnSamples], None]
"""Computes some inputs, which are in ascending order, and commits them with a `PackWriter` at the path. Only the first
input may fail, so the pack may end before a later one that does."""
Lane: TypeAlias = Callable[[Callable[[], bool]], AbstractContextManager[Compute]]
"""Opens a lane, as `CachedWork.lane` does."""
Lanes: TypeAlias = Callable[[], Mapping[Hashable, Lane]]
"""Returns the lanes that exist at the moment, each under a name that it keeps."""


class CachedWork(ABC):
    """Something to compute once and cache, such as a generator, a dataset, a filter or the steps before `Cache`."""

    what: str
    """The work's name in messages. It stays the same when the work's code is edited."""
    recipe: Mapping[str, str]
    """Digests of everything but the inputs that decides the samples, each under a name that users understand."""
    keys: NDArray[Any]
    """A `KEY` for each input."""
    dependencies = DependencyLog()
    """Records what else the code depends on, such as side files, in each pack."""
    unit: str = "inputs"
    lanes: int = 1
    """The number of threads that may compute at once."""
    claimed_together: int = 1
    """The length of the runs of inputs that processes claim when they share a cache."""
    packed_together: int = 1
    """The most inputs in one pack. Slow inputs get smaller packs, so that a kill loses little."""
    max_failed_fraction: float = 0.05
    weights: NDArray[np.int64] | None = None
    """The expected cost of each input, if costs differ."""
    often_quick: bool = False
    """Whether a starting server should wait a moment for this work, so as to know its samples from the start."""
    open_ended: bool = False
    """Whether the work finds its end while it runs. It then lists more inputs than it will need."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Returns an input's name for messages."""

    @abstractmethod
    def lane(self, stopped: Callable[[], bool]) -> AbstractContextManager[Compute]:
        """Opens a lane for one thread. The lane may get no input, so anything costly should start at its first call."""

    def ends_with(self, index: int, samples: int) -> bool:
        """Tells whether open-ended work ends with this input, given how many samples it has produced."""
        return False

    def samples_in(self, inputs: int, stored: int) -> int:
        """Returns about how many of the user's samples are done, given the numbers of inputs and of stored samples."""
        return stored

    def progress(self, inputs: int, samples: int) -> tuple[int, int | None]:
        """Returns how many of `unit` are done, and their total if it is known."""
        return inputs, len(self.keys)
