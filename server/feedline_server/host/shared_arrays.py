"""Passes large arrays between processes in shared memory. The memory has no name, so a kill leaves nothing behind."""

import io
import math
import mmap
import os
import pickle
import resource
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_server.host.memory_files import create_memory_file

LEAST_SHARED_BYTES = 16 << 10  # A smaller array is cheaper to send within a message.
_CAPACITY = 512 << 20  # Only the pages that are touched take memory. What does not fit goes within the message.
_KEPT_BYTES = 64 << 20  # So much stays in memory between messages, since each fresh page costs a fault.
_ALIGNMENT = 64
_WORD_BYTES = 64


class Packed(NamedTuple):
    """Says where a pickle's parts begin and end in shared memory: its large arrays, and its outline unless that is
    small enough to go along."""

    outline: bytes | None
    spans: Sequence[tuple[int, int]]

    def unpack(self, memory: mmap.mmap) -> Any:
        """The large arrays of the result are views of `memory`."""
        view = memoryview(memory)
        parts = [view[start:end] for start, end in self.spans]
        return pickle.loads(self.outline or parts.pop(), buffers=parts)


class MemoryFile:
    """A file without a name, which is closed once nothing refers to it."""

    def __init__(self, handle: int | None = None) -> None:
        self.handle = create_memory_file("worker") if handle is None else handle
        weakref.finalize(self, os.close, self.handle)

    @property
    def held_bytes(self) -> int:
        return os.fstat(self.handle).st_blocks * 512

    def write(self, outline: bytes, buffers: Iterable[pickle.PickleBuffer]) -> Packed:
        """Store a pickle with its buffers, for any number of processes to map."""
        spans, end = [], _ALIGNMENT
        with io.BufferedWriter(io.FileIO(self.handle, "w", closefd=False)) as file:
            for buffer in [*buffers, pickle.PickleBuffer(outline)]:
                start = file.seek(_aligned(end))
                spans.append((start, end := start + file.write(buffer.raw())))
        return Packed(None, spans)

    def copy_on_write(self) -> mmap.mmap:
        return mmap.mmap(self.handle, 0, access=mmap.ACCESS_COPY)


class SharedArrays:
    """The memory through which two processes exchange one request and its reply at a time."""

    def __init__(self, handle: int | None = None) -> None:
        self.file = MemoryFile(handle)
        if handle is None:
            limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
            os.ftruncate(self.file.handle, _CAPACITY if limit == resource.RLIM_INFINITY else min(limit, _CAPACITY))
        self._memory = mmap.mmap(self.file.handle, 0)
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self._address = _address_of(self._bytes)
        self._used = _WORD_BYTES
        self.words = memoryview(self._memory)[:_WORD_BYTES].cast("q")
        """A few numbers that both processes may read and write at any time."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Allocate an array. A large one is made in the shared memory, so `pack` need not copy it."""
        size = math.prod(shape) * dtype.itemsize
        if size < LEAST_SHARED_BYTES or dtype.hasobject or (room := self._take(size)) is None:
            return np.empty(shape, dtype)
        return room.view(dtype).reshape(shape)

    def keep(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return a copy of an array, in memory from `empty`."""
        if array.nbytes < LEAST_SHARED_BYTES:
            return array.copy()
        kept = self.empty(array.shape, array.dtype)
        kept[...] = array
        return kept

    def pack(self, message: object) -> Packed:
        spans = []

        def stays_within(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < LEAST_SHARED_BYTES:
                return True
            data = np.frombuffer(raw, np.uint8)
            if not 0 <= (start := _address_of(data) - self._address) < len(self._bytes):
                if (room := self._take(len(data))) is None:
                    return True
                room[...], start = data, self._used - len(data)
            spans.append((start, start + len(data)))
            return False

        outline = pickle.dumps(message, 5, buffer_callback=stays_within)
        # A message that fits the socket's buffer cannot block its sender, whatever state the other process is in.
        return Packed(outline if stays_within(pickle.PickleBuffer(outline)) else None, spans)

    def unpack(self, packed: Packed) -> Any:
        """The large arrays of the result are valid until the next request."""
        self._used = max([self._used, *(end for _, end in packed.spans)])
        return packed.unpack(self._memory)

    def rewind(self) -> None:
        """Make all the memory free for the next request."""
        self._used = _WORD_BYTES

    def trim(self) -> None:
        """Give back the memory that an unusually large exchange has touched."""
        if self._used > _KEPT_BYTES and hasattr(mmap, "MADV_REMOVE"):
            self._memory.madvise(mmap.MADV_REMOVE, _KEPT_BYTES)

    def _take(self, size: int) -> NDArray[np.uint8] | None:
        if (start := _aligned(self._used)) + size > len(self._bytes):
            return None
        self._used = start + size
        return self._bytes[start : self._used]


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])
