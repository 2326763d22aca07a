"""Reuses the memory of large arrays once the trainer has let go of them.

The operating system zeroes fresh memory page by page, which costs as much as a copy of the batch.
"""

import contextlib
import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST_BYTES = 1 << 20
_LARGEST_HEAP_BYTES = 31 << 20
_SPARE_BYTES = 256 << 20


class Recycler:
    """Allocates arrays. It takes no lock, because memory comes back in any thread, even in the garbage collector."""

    def __init__(self) -> None:
        self._spare: deque[NDArray[np.uint8]] = deque()
        self._closed = False
        # Once glibc has freed a block of this size, it keeps smaller ones, such as gRPC's buffers, for reuse.
        np.empty(_LARGEST_HEAP_BYTES, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if not _SMALLEST_BYTES <= size <= _SPARE_BYTES:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # NumPy makes every view refer to the last array in a chain of arrays. The memoryview ends the chain at `lent`,
        # which therefore lives as long as anything can reach the memory.
        lent = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lent, _give_back, weakref.ref(self), memory).atexit = False
        return lent.view(dtype).reshape(shape)

    def close(self) -> None:
        self._closed = True
        self._spare.clear()

    def _take(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._spare)):
            try:
                memory = self._spare.pop()
            except IndexError:
                break
            if size <= len(memory) <= size + size // 4:
                return memory
            self._spare.appendleft(memory)
        return np.empty(size, np.uint8)

    def _keep(self, memory: NDArray[np.uint8]) -> None:
        self._spare.append(memory)
        with contextlib.suppress(IndexError):
            while sum(map(len, self._spare.copy())) > _SPARE_BYTES:
                self._spare.popleft()


def _give_back(owner: "weakref.ref[Recycler]", memory: NDArray[np.uint8]) -> None:
    if (recycler := owner()) is not None and not recycler._closed:
        recycler._keep(memory)
