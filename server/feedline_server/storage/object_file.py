"""Presents an object in a bucket as a seekable file, for parsers."""

import io
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from feedline_server.storage.pieces import FileState
from feedline_server.storage.requests import remembered, start_request

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

    from feedline_server.storage.file_system import ObjectFileSystem

_FIRST_BYTES = 16 << 10  # Often only the start is wanted, to tell the format.
_BLOCK_BYTES = 2 << 20
_MOST_AHEAD = 8
_MOST_BLOCKS = 24


class ObjectFile(io.RawIOBase):
    """Fetches an object in blocks, and reads further ahead for as long as it is read from front to back."""

    def __init__(self, system: "ObjectFileSystem", url: str, state: FileState) -> None:
        self._url, self._state, self._system = url, state, system
        self._position = 0
        self._blocks: dict[int, Future[bytes]] = {}  # The least recently used block comes first.
        self._number, self._block, self._ahead = -1, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._state.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._state.size:
            return 0
        number = (self._position + _BLOCK_BYTES - _FIRST_BYTES) // _BLOCK_BYTES
        if number != self._number:
            self._go_to(number)
        target, start = memoryview(buffer).cast("B"), self._position - _start_of(number)
        part = self._block[start : start + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        while self._blocks:
            self._blocks.popitem()[1].cancel()
        super().close()

    def _go_to(self, number: int) -> None:
        is_next = number > 1 and 0 < number - self._number <= max(self._ahead, 1)
        self._ahead = min(2 * self._ahead + 1, _MOST_AHEAD) if is_next else 0
        for wanted in range(number, number + self._ahead + 1):
            if wanted and _start_of(wanted) < self._state.size:
                known = self._blocks.pop(wanted, None)
                self._blocks[wanted] = known or start_request(partial(self._fetch, wanted))
        while len(self._blocks) > _MOST_BLOCKS:
            self._blocks.pop(next(iter(self._blocks))).cancel()
        if number:
            block = self._blocks[number].result()
        else:
            block = remembered((self._url, self._state), partial(self._fetch, 0), len)
        self._number, self._block = number, memoryview(block)

    def _fetch(self, number: int) -> bytes:
        end = min(_start_of(number + 1), self._state.size)
        return self._system.read_range(self._url, _start_of(number), end, self._state, self._url)


def _start_of(block: int) -> int:
    return max(_FIRST_BYTES + (block - 1) * _BLOCK_BYTES, 0)
