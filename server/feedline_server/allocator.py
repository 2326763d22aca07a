"""Tunes glibc's allocator for a process that allocates and frees megabytes all the time."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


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
