"""Blocks of shared memory, which only this process can write to, and which know whether a trainer still has them.

A block is a memfd, so it has no name, needs no /dev/shm, and goes with the last process that has it.
"""

import contextlib
import fcntl
import functools
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._protocol.shared_memory import Mapping
from feedline_server.host.memory_files import create_memory_file

# Python lacks these if it was built for an old glibc, as conda's is.
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4
_F_SEAL_FUTURE_WRITE = 0x10  # Forbids all writes but those through mappings that exist already.


class Block:
    def __init__(self, size: int) -> None:
        self.size = size
        self.is_lent = False  # Whether a trainer had the block when that was last looked at.
        self._descriptor = create_memory_file("batch")
        self.close = weakref.finalize(self, os.close, self._descriptor)
        """Closes the descriptor, after which the block cannot be lent. Its arrays and loans stay as they are."""
        self.close.atexit = False
        os.posix_fallocate(self._descriptor, 0, size)  # A lack of memory is then an error here, and no SIGBUS later.
        self._mapping = Mapping(self._descriptor, 0, size, mmap.MAP_SHARED)
        seals = _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_FUTURE_WRITE | _F_SEAL_SEAL
        fcntl.fcntl(self._descriptor, _F_ADD_SEALS, seals)
        self._owner: weakref.ref[_ArrayOwner] | None = None

    @property
    def is_in_use(self) -> bool:
        """Whether this process has an array in the block, which a thread may still read or write."""
        return self._owner is not None and self._owner() is not None

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        owner = _ArrayOwner(self, self._mapping.address, shape, dtype)
        self._owner = weakref.ref(owner)
        return np.asarray(owner)

    def offset_of(self, array: NDArray[Any]) -> int:
        return int(array.ctypes.data) - self._mapping.address

    @contextlib.contextmanager
    def loan(self) -> Iterator[int]:
        """Open the block anew, and lock that open file. The lock lasts while any process has it open or mapped."""
        descriptor = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self.is_lent = True
            yield descriptor
        finally:
            os.close(descriptor)

    def has_come_back(self) -> bool:
        """Whether all of the block's loans have ended."""
        if self.is_lent:
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
                self.is_lent = False
        return not self.is_lent


class _ArrayOwner:
    """The owner of one array's memory, which every view of that array keeps alive."""

    def __init__(self, block: Block, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.block = block
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}


def block_of(array: NDArray[Any]) -> Block | None:
    """The block in which the array lies without gaps, if there is one."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.block if isinstance(base, _ArrayOwner) and array.flags.c_contiguous else None


@functools.cache
def loans_hold() -> bool:
    """Whether a mapping alone keeps a loan's lock, as in Linux. A sandbox that imitates Linux may differ."""
    block = Block(mmap.PAGESIZE)
    with block.loan() as descriptor:
        mapping = Mapping(descriptor, 0, block.size, mmap.MAP_PRIVATE)
    is_held = not block.has_come_back()
    del mapping
    return is_held
