"""Reads from packs without a copy, where the system allows that to be done safely."""

import ctypes
import errno
import mmap
import os
import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from feedline_server.nesting import Array

_MOST_MAPS = 16_384  # Linux allows a process about 65,000.
_MADV_POPULATE_READ = 22  # Since Linux 5.14.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Mappings:
    """A page fault would wait for the disk with the GIL held, and would end the process if the disk failed or the file
    had been cut. So pages are brought in beforehand, by a call that has neither fault."""

    def __init__(self) -> None:
        self._usable = sys.platform == "linux"
        self._map = lru_cache(_MOST_MAPS)(_map)

    def view(self, pack: int, path: Path, size: int, offset: int) -> Array | None:
        """None if these bytes have to be read in the ordinary way. `pack` tells files apart that had one path."""
        if not self._usable:
            return None
        data, address = self._map(pack, path)
        if offset + size > len(data):
            return None
        if _madvise(address + offset - (rest := offset % mmap.PAGESIZE), size + rest, _MADV_POPULATE_READ):
            self._usable = ctypes.get_errno() != errno.EINVAL
            return None
        return data[offset : offset + size]


def _map(pack: int, path: Path) -> tuple[Array, int]:
    with pa.memory_map(os.fspath(path)) as file:  # Unlike Python's own, this keeps no file descriptor.
        buffer = file.read_buffer()
    return np.frombuffer(buffer, np.uint8), buffer.address
