"""Reads single samples from packs, and without a copy where the system allows that to be done safely."""

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from feedline_server.cache.contents import Contents
from feedline_server.cache.packs import DamagedError, checked, span_of
from feedline_server.core.errors import BadSampleError
from feedline_server.core.nesting import Array

_MOST_MAPS = 16_384  # Linux allows a process about 65,000.
_MADV_POPULATE_READ = 22  # Since Linux 5.14.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Mappings:
    """A page fault would wait for the disk with the GIL held, and would end the process if the disk failed or the file
    had been cut. So pages are brought in beforehand, by a call that has neither fault. That leaves a file which is cut
    in the moment between that call and the resize: Feedline itself only ever renames and deletes packs."""

    def __init__(self) -> None:
        self._usable = sys.platform == "linux"
        self._map = lru_cache(_MOST_MAPS)(_map)

    def view(self, pack: int, path: str, size: int, offset: int) -> Array | None:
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


class SampleReader:
    """For one thread. It keeps the last pack open, since samples in their order mostly lie in one."""

    def __init__(self, contents: Contents, names: Collection[str], mappings: Mappings | None = None) -> None:
        self._packs, self._names, self._mappings = contents.packs, names, mappings
        self._with_body = not contents.in_bodies.isdisjoint(names)
        self._open: tuple[int, int] | None = None  # A pack's number, and its file.

    def read(self, number: int, place: Sequence[int]) -> dict[str, Array] | BadSampleError | None:
        """None if the pack is damaged or gone."""
        pack, span = self._packs[number], span_of(place, self._with_body)
        try:
            if self._mappings is None or (data := self._mappings.view(number, pack.path, *span)) is None:
                if self._open is None or self._open[0] != number:
                    self.close()
                    self._open = number, os.open(pack.path, os.O_RDONLY)
                data = np.frombuffer(os.pread(self._open[1], *span), np.uint8)
            return pack.decoder.decode(*checked(data, place, self._with_body), self._names)
        except (DamagedError, FileNotFoundError):
            return None

    def close(self) -> None:
        if self._open is not None:
            os.close(self._open[1])
            self._open = None


def _map(pack: int, path: str) -> tuple[Array, int]:
    with pa.memory_map(path) as file:  # Unlike Python's own, this keeps no file descriptor.
        buffer = file.read_buffer()
    return np.frombuffer(buffer, np.uint8), buffer.address
