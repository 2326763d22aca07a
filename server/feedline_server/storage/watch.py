"""The one policy for retrying storage, and the hook through which the engine watches each access."""

import errno
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Literal, Protocol, TypeVar

import numpy as np

from feedline_server.core.errors import OutageError, StorageError

CacheName = Literal["objects", "samples", "jpeg_index"]
Outcome = Literal["hit", "miss"]
_T = TypeVar("_T")
_RETRY_PAUSES = (0.05, 0.2, 0.75)
_PASSING = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ENOMEM, errno.EMFILE, errno.ENOSPC)


class Watch(Protocol):
    """Runs one access to storage for a reader. It retries the access, and can report the `key` of one that hangs."""

    def __call__(self, key: str, access: Callable[[], _T]) -> _T: ...


class AccessRun:
    """Numbered accesses that native code makes one after another, without the GIL and without retries.

    Before each access the code writes its number into `cursor[0]`, and it stops early once `cursor[1]` is set. The
    caller makes those that were left undone, or have failed, through the `Watch`.
    """

    def __init__(self, count: int, key_of: Callable[[int], str]) -> None:
        self.count, self.key_of = count, key_of
        self.cursor = np.zeros(2, np.int64)

    @property
    def position(self) -> int:
        """The number of the access that is under way."""
        return int(self.cursor[0])

    def stop(self) -> None:
        self.cursor[1] = 1


class RunFollower(ABC):
    """A base for watches that also see the progress of an `AccessRun`."""

    @abstractmethod
    def follow(self, run: AccessRun, access: Callable[[], _T]) -> _T: ...


def follow(watch: Watch, run: AccessRun, access: Callable[[], _T]) -> _T:
    """Calls `access`, which makes the accesses of `run`, where the watch can see how far it has come."""
    return watch.follow(run, access) if isinstance(watch, RunFollower) else access()


class CacheLookups:
    """A base for watches that also count the hits and misses of caches."""

    def __init__(self) -> None:
        self.lookups: Counter[tuple[CacheName, Outcome]] = Counter()


def note_lookups(watch: Watch, cache: CacheName, *, hits: int, among: int) -> None:
    if isinstance(watch, CacheLookups):
        watch.lookups[cache, "hit"] += hits
        watch.lookups[cache, "miss"] += among - hits


def may_pass(error: BaseException) -> bool:
    """Returns whether an error is a temporary fault of the storage or the machine.

    Decoders raise errors of their own classes with the same numbers, so only built-in classes count.
    """
    passing = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _PASSING
    return passing and type(error).__module__ == "builtins"


def retrying(key: str, access: Callable[[], _T], fault: type[Exception] = OSError) -> _T:
    """Runs `access`, and repeats it after growing pauses while it raises `fault`. This is the plainest `Watch`.

    It then raises a StorageError. That is no OSError, so an enclosing watch does not repeat the attempts.
    """
    for pause in _RETRY_PAUSES:
        try:
            return access()
        except fault:
            time.sleep(pause)
    try:
        return access()
    except fault as error:
        vanished = isinstance(error, FileNotFoundError)
        cause = "it has vanished since the server listed it" if vanished else getattr(error, "strerror", None)
        kind = OutageError if may_pass(error) else StorageError
        raise kind(f"cannot read {key!r}, after {len(_RETRY_PAUSES) + 1} attempts: {cause or error}") from None
