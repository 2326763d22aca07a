"""Tunes glibc's allocator for a process that allocates and frees megabytes all the time."""

import ctypes
import mmap
import platform
import time
from pathlib import Path

from feedline_server.host.machine import words_in

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_LOOK_SECONDS = 0.1
_GROWTH_BYTES = 16 << 20


def keep_freed_memory() -> None:
    """Make the whole process keep freed memory for reuse.

    By default glibc gives each large buffer back to the kernel, and the next one is faulted in page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)  # With less, the heaps of other threads are unmapped whenever they are empty.
        mallopt(_M_ARENA_MAX, 1)  # With more arenas, each thread would keep freed memory of its own.


class MemoryTrimmer:
    """Gives freed memory back when the process comes near its limit. Until then, keeping it is cheaper."""

    def __init__(self, limit: int) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._near = limit * 7 // 8
        self._least = 0  # The least resident size since the last trim. Trimming cannot go below it.
        self._look_at = 0.0

    def look(self) -> None:
        if self._trim is not None and (now := time.monotonic()) > self._look_at:
            self._look_at = now + _LOOK_SECONDS
            self._least = min(self._least, resident := _resident())
            if resident > max(self._near, self._least + _GROWTH_BYTES):
                self._trim(0)
                self._least = _resident()


def _resident() -> int:
    pages = words_in(Path("/proc/self/statm"))
    return int(pages[1]) * mmap.PAGESIZE if pages else 0
