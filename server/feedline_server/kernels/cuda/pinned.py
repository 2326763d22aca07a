"""Pinned memory for batches, into which a GPU copies pixels without the CPU."""

import math
import threading
import weakref
from collections import deque

import numpy as np

from feedline_server.host.devices.cuda import PinnedBlock
from feedline_server.host.devices.device import Gpu
from feedline_server.kernels.interface import Pixels

_LEAST_BYTES = 1 << 20  # A smaller array is quickly copied to ordinary memory.
_SPARE_BYTES = 128 << 20


class _Loan:
    """The owner of one array's memory, which every view of that array keeps alive."""

    def __init__(self, block: PinnedBlock, shape: tuple[int, ...]) -> None:
        self.__array_interface__ = block.__array_interface__ | {"shape": shape}


class PinnedPool:
    """Reuses a block of pinned memory once nothing refers to its array, since pinning takes longer than decoding.

    The pool grows only to the most that has been in use at once, and `_SPARE_BYTES` more.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._idle: list[PinnedBlock] = []
        self._returned: deque[PinnedBlock] = deque()  # The collector may add to this while the lock is held.
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...]) -> Pixels:
        if (size := math.prod(shape)) < _LEAST_BYTES:
            return np.empty(shape, np.uint8)
        step = 1 << (size.bit_length() - 4)  # Similar sizes share blocks, and waste an eighth at most.
        block = self._take(-(-size // step) * step)
        loan = _Loan(block, shape)
        weakref.finalize(loan, self._returned.append, block).atexit = False
        return np.asarray(loan)

    def _take(self, size: int) -> PinnedBlock:
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            for block in reversed(self._idle):
                if block.size == size:
                    self._idle.remove(block)
                    return block
            while sum(block.size for block in self._idle) > _SPARE_BYTES:
                del self._idle[0]
        return PinnedBlock(self._gpu, size)
