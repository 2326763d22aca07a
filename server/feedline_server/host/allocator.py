"""Tunes glibc's allocator for a process that allocates and frees megabytes all the time."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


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


def give_back_freed_memory() -> None:
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
