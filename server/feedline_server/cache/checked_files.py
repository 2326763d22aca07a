"""Reads the files of a cache entry. Each read checks the bytes that it returns, since damage may come at any time.

A file consists of blocks, whose checksums are in the entry's manifest, and each block of chunks. A chunk's checksum is
its CRC-32C plus its number plus its block's checksum, so it fits no other place and no other file. The checksums of all
chunks lie in one file beside the others. They are derived from blocks that have been checked, and can be derived again.
"""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import google_crc32c
import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline_server.core.columns import spread_runs
from feedline_server.storage import native

BLOCK_BYTES = 4 << 20
CHUNK_BYTES = 128
CHECKSUM = np.dtype("<u4")
_CHUNKS_PER_BLOCK = BLOCK_BYTES // CHUNK_BYTES
Bytes: TypeAlias = NDArray[np.uint8]
_Numbers: TypeAlias = NDArray[np.int64]


class UnusableError(Exception):
    """An entry has to be built again, for the reason that the message gives."""


class EntryFile(ABC):
    """Bytes that are read by ranges. Many threads may read at once, and each gets a copy of its own."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def gather(self, offsets: _Numbers, sizes: _Numbers | int) -> Bytes:
        """Returns the bytes of some ranges, end to end. Raises `UnusableError` if they are damaged."""

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        stop = len(self) if stop is None else min(stop, len(self))
        return self.gather(np.array([start]), stop - start)

    def take(self, indexes: _Numbers, dtype: DTypeLike = np.int64) -> NDArray[Any]:
        """Returns some items of the array that the file holds."""
        size = np.dtype(dtype).itemsize
        return self.gather(indexes * size, size).view(dtype)

    def blocks(self, dtype: DTypeLike = np.uint8, items: int = 1 << 16) -> Iterator[NDArray[Any]]:
        """Yields the array that the file holds, in parts of so many items."""
        step = items * np.dtype(dtype).itemsize
        return (self.read(start, start + step).view(dtype) for start in range(0, len(self), step))


class MemoryFile(EntryFile):
    """Bytes that have never left this process, and so need no check."""

    def __init__(self, data: bytes) -> None:
        self._data = np.frombuffer(data, np.uint8)

    def __len__(self) -> int:
        return len(self._data)

    def gather(self, offsets: _Numbers, sizes: _Numbers | int) -> Bytes:
        if not isinstance(sizes, int):
            ranges = zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True)
            view = self._data.data
            return np.frombuffer(bytearray().join([view[start:stop] for start, stop in ranges]), np.uint8)
        if not len(offsets):
            return np.empty(0, np.uint8)
        windows = np.ndarray((len(self) - sizes + 1, sizes), np.uint8, self._data, strides=(1, 1))
        return windows[offsets].reshape(-1)


class OpenFile:
    """A file that stays readable after its removal. Only native code survives a mapped file that is cut short."""

    def __init__(self, descriptor: int) -> None:
        self.mapped = native.data.MappedFile(descriptor) if native.built else None
        if self.mapped is None:
            self._descriptor = os.dup(descriptor)
            weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(descriptor).st_size if self.mapped is None else self.mapped.size

    def read(self, start: int, stop: int) -> bytes:
        """Reads from a file that is not mapped. What cannot be read is missing from the result."""
        try:
            return os.pread(self._descriptor, stop - start, start)
        except OSError:
            return b""


class CheckedFile(EntryFile):
    """A file of the cache. Its chunks' checksums start at number `first` in `checksums`."""

    def __init__(self, name: str, file: OpenFile, of_blocks: Sequence[int], checksums: OpenFile, first: int) -> None:
        self._name, self._file, self._checksums, self._first = name, file, checksums, first
        self.block_checksums = np.array(of_blocks, np.uint32)

    def __len__(self) -> int:
        return self._file.size

    def gather(self, offsets: _Numbers, sizes: _Numbers | int) -> Bytes:
        file, checksums = self._file.mapped, self._checksums.mapped
        if file is None or checksums is None:
            return self._gather_unmapped(offsets, sizes)
        out = np.empty(len(offsets) * sizes if isinstance(sizes, int) else sizes.sum(), np.uint8)
        if not native.data.gather(file, checksums, self._first, self.block_checksums, offsets, sizes, out):
            raise damaged(self._name)
        return out

    def _gather_unmapped(self, offsets: _Numbers, sizes: _Numbers | int) -> Bytes:
        """Reads and checks the chunks that the ranges touch, and picks the ranges out of those."""
        if (offsets < 0).any() or (offsets + sizes > len(self)).any():
            raise IndexError("a range lies outside the file")
        firsts = offsets // CHUNK_BYTES
        counts = (offsets + sizes + CHUNK_BYTES - 1) // CHUNK_BYTES - firsts
        chunks = np.unique(spread_runs(firsts, counts))
        if not len(chunks):
            return np.empty(0, np.uint8)
        is_last = np.append(np.diff(chunks) > 1, True) | ((chunks + 1) % _CHUNKS_PER_BLOCK == 0)
        runs = [*zip(chunks[np.roll(is_last, 1)].tolist(), (chunks[is_last] + 1).tolist(), strict=True)]
        data = b"".join([self._file.read(a * CHUNK_BYTES, min(b * CHUNK_BYTES, len(self))) for a, b in runs])
        first, size = self._first, CHECKSUM.itemsize
        stored = b"".join([self._checksums.read((first + a) * size, (first + b) * size) for a, b in runs])
        is_whole = len(stored) == len(chunks) * size and count_chunks(len(data)) == len(chunks)
        if not is_whole or stored != _checksums(data, chunks, self.block_checksums[chunks // _CHUNKS_PER_BLOCK]):
            raise damaged(self._name)
        return MemoryFile(data).gather(chunks.searchsorted(firsts) * CHUNK_BYTES + offsets % CHUNK_BYTES, sizes)


def damaged(name: str) -> UnusableError:
    return UnusableError(f'its file "{name}" is damaged')


def count_chunks(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def checksums_of_block(block: bytes, number: int, checksum: int) -> bytes:
    """Returns the stored checksums of a block's chunks, given the block's number in its file and its own checksum."""
    return _checksums(block, number * _CHUNKS_PER_BLOCK + np.arange(count_chunks(len(block))), checksum)


def _checksums(data: bytes, chunks: _Numbers, seeds: NDArray[np.uint32] | int) -> bytes:
    crcs = np.empty(len(chunks), np.uint32)
    if native.built:
        native.data.chunk_checksums(data, crcs)
    else:
        crcs[:] = [google_crc32c.value(data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES)]
    return (chunks + seeds + crcs).astype(CHECKSUM).tobytes()
