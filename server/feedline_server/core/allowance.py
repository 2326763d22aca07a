"""Lets the code that works on a slice ask for memory before it allocates any.

A slice is first given memory by the mean size of its source's samples, since only the code that reads or decodes them
knows their true sizes. That code calls `reserve`. If there is no room, the slice's work ends before it has allocated,
and is begun again in smaller parts or once there is room.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")
_PART_BYTES = 64 << 20


class NoRoomError(BaseException):
    """A slice needs more memory than it can have at present.

    Like a cancellation, it is no `Exception`, so that no handler takes it for a bad sample.
    """

    def __init__(self, needed: int) -> None:
        super().__init__(f"{needed:,} bytes are needed")
        self.needed = needed


class Allowance:
    """The memory of one slice. `reserve` draws on it inside a `with` block, which one thread may enter at a time.

    When more than `granted` is needed, `extend` is asked for that total, and says whether the slice may have it.
    """

    def __init__(self, granted: int, extend: Callable[[int], bool] = lambda needed: False) -> None:
        self.granted, self.used, self._extend = granted, 0, extend

    def __enter__(self) -> None:
        self._token = _CURRENT.set(self)

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)

    def take(self, size: int) -> None:
        if (needed := self.used + size) > self.granted:
            if not self._extend(needed):
                raise NoRoomError(needed)
            self.granted = needed
        self.used = needed


_CURRENT = ContextVar[Allowance | None]("allowance", default=None)


def reserve(size: int) -> None:
    """Counts bytes that this thread is about to allocate for its slice, or raises `NoRoomError`.

    Call it once for a whole column or read, on the slice's own thread, and leave nothing half done if it raises. It
    does nothing outside an `Allowance`.
    """
    if (allowance := _CURRENT.get()) is not None:
        allowance.take(size)


def in_parts(ids: NDArray[np.int64], work: Callable[[NDArray[np.int64]], _T]) -> Iterator[_T]:
    """Yields the result of `work` for all the samples, or in order for parts of them if they turn out to be large.

    This is for work outside the scheduler. The parts depend only on the data.
    """
    try:
        with Allowance(_PART_BYTES, lambda needed: len(ids) <= 1):
            result = work(ids)
    except NoRoomError as error:
        count = min(-(-error.needed // _PART_BYTES), len(ids))
    else:
        yield result
        return
    for part in np.array_split(ids, count):
        yield from in_parts(part, work)
