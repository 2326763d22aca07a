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
    """By default each file and chunk goes back to the kernel when freed, and the next is faulted in page by page.

    This affects the whole process, so `feedline serve` does it and an embedded server does not.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)  # As large as the heaps of other threads, or those are unmapped when empty.
        mallopt(_M_ARENA_MAX, 1)  # Or each thread would keep freed memory of its own.


class Trimmer:
    """Gives freed memory back when the process comes near its limit. Until then it is cheaper to keep."""

    def __init__(self, limit: int) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._near = limit * 7 // 8
        self._least = 0  # Since the last trim. So much is in use, and trimming again would gain nothing.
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
