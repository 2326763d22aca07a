"""What a cache of samples is filled with: numbered inputs, each of which comes to some samples."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.cache.dependencies import DependencyLog
from feedline_server.core.errors import Reason
from feedline_server.core.samples import Ids

KEY = np.dtype([("name", "S8"), ("stamp", "S8")])
"""An input's digests: of what it is, and of its state, such as its file's size and time."""


def keys_of(inputs: Iterable[tuple[bytes, bytes]]) -> NDArray[Any]:
    """From each input's name and stamp."""
    parts = (hashlib.blake2b(part, digest_size=8).digest() for pair in inputs for part in pair)
    keys = bytearray()
    for part in parts:
        keys += part
    return np.frombuffer(keys, KEY)


class InputFailedError(Exception):
    """One input could not be computed. It becomes one bad sample, and is tried again at the next start."""

    def __init__(self, cause: str, details: str = "", reason: Reason = "failed") -> None:
        super().__init__(cause)
        self.cause = cause
        self.details = details
        self.reason = reason


class StoppedError(Exception):
    def __str__(self) -> str:
        return "the server is stopping"


class LaneLostError(Exception):
    """A lane's machine or process is gone. No input is at fault, so another lane takes those that it had."""


class OnSamples(Protocol):
    def __call__(self, samples: int, stored_bytes: int) -> None:
        """Says that work advances, and what the inputs in hand have come to so far. Raises if it is to stop."""


class Compute(Protocol):
    def __call__(self, inputs: Ids, pack: Path, report: OnSamples) -> None:
        """Write these inputs, which are in ascending order, with a `PackWriter` at `pack`, and commit it."""


Lane: TypeAlias = Callable[[Callable[[], bool]], AbstractContextManager[Compute]]
"""Like `CachedWork.lane`."""
Lanes: TypeAlias = Callable[[], Mapping[Hashable, Lane]]
"""Gives the lanes that there are now, each under a name that it keeps."""


class CachedWork(ABC):
    what: str
    """For people, and the same for work that has only been edited."""
    recipe: Mapping[str, str]
    """All that decides the samples besides their inputs: digests, each under the name that people know it by."""
    keys: NDArray[Any]
    """A `KEY` for each input."""
    ledger = DependencyLog()
    """What else its code depends on, such as side files. Each pack has a record of that."""
    unit: str = "inputs"
    lanes: int = 1
    """How many threads may compute at once."""
    claimed_together: int = 1
    """Processes that share a cache divide the inputs between them in runs of so many."""
    packed_together: int = 1
    """The most inputs in one pack. Slow ones get fewer, so that a kill loses little."""
    max_failed_fraction: float = 0.05
    weights: NDArray[np.int64] | None = None
    """What each input is expected to cost, if they differ."""
    often_quick: bool = False
    """Whether a starting server should give it a moment, so as to know its samples from the first."""
    open_ended: bool = False
    """Whether it finds its end on the way. Its inputs are then only pieces, and there are more than enough."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Of an input, for people."""

    @abstractmethod
    def lane(self, stopped: Callable[[], bool]) -> AbstractContextManager[Compute]:
        """For one thread. It may never be called, so what is costly to start should start at the first call."""

    def ends_with(self, index: int, samples: int) -> bool:
        """For open-ended work: whether the inputs after this one are void."""
        return False

    def progress(self, inputs: int, samples: int) -> tuple[int, int | None]:
        """How many of `unit` are done, and out of how many."""
        return inputs, len(self.keys)


Work = CachedWork  # SHIM


Report = OnSamples  # SHIM
