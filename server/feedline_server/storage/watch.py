"""How readers reach storage."""

import errno
import time
from collections import Counter
from collections.abc import Callable
from typing import Literal, Protocol, TypeVar

from feedline_server.core.errors import OutageError, StorageError

CacheName = Literal["objects", "samples", "jpeg_index"]
Outcome = Literal["hit", "miss"]
_T = TypeVar("_T")
_RETRY_PAUSES = (0.05, 0.2, 0.75)
_PASSING = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ENOMEM, errno.EMFILE, errno.ENOSPC)


class Watch(Protocol):
    """Every access to storage goes through one of these, which retries it and can say what it hangs on."""

    def __call__(self, key: str, access: Callable[[], _T]) -> _T: ...


class Tally:
    """A watch that is also one of these learns how the caches have served it. Those of scans and fills are not."""

    def __init__(self) -> None:
        self.lookups: Counter[tuple[CacheName, Outcome]] = Counter()


def note_lookups(watch: Watch, cache: CacheName, *, hits: int, among: int) -> None:
    if isinstance(watch, Tally):
        watch.lookups[cache, "hit"] += hits
        watch.lookups[cache, "miss"] += among - hits


def may_pass(error: BaseException) -> bool:
    """Whether it is a fault of the storage or the machine. Decoders have their own errors, with the same numbers."""
    passing = isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _PASSING
    return passing and type(error).__module__ == "builtins"


def retrying(key: str, access: Callable[[], _T], fault: type[Exception] = OSError) -> _T:
    """The plainest watch: it tries again after an I/O fault, a few times."""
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
