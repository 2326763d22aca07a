"""Lists the files in an uncompressed tar, and the places where it is damaged.

`tarfile` parses the headers. Left to itself it takes a damaged header, or a cut between two members, for the end.
"""

import io
import tarfile
from collections.abc import Generator, Iterator
from typing import NamedTuple

from feedline_server.core.errors import Reason
from feedline_server.storage import Place
from feedline_server.storage.paths import open_raw, state_of

BLOCK = tarfile.BLOCKSIZE
_MAX_HEADER_BYTES = 1 << 20
# Beside its own errors, tarfile lets these out of damaged PAX and sparse headers.
_HEADER_ERRORS = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError)


class Damage(NamedTuple):
    """Among members, a place where some may have been lost."""

    reason: Reason
    cause: str


class _Headers(io.BufferedReader):
    """tarfile reads a long name or a PAX header whole, whatever size it claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError("the header is too large")
        return super().read(size)


def is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except _HEADER_ERRORS:
        return False
    return True


def list_members(path: Place) -> Iterator[tarfile.TarInfo | Damage]:
    """Reading goes on after a damaged header, and after an end marker, as `cat a.tar b.tar` leaves one."""
    size = state_of(path).size
    with _Headers(open_raw(path)) as file:
        offset = 0
        while offset < size:
            stop = yield from _run(file, offset, size)
            if stop is None:
                return
            offset = _after_zeros(file, stop)
            if offset >= size > stop:
                return
            file.seek(offset)
            whole = is_header(file.read(BLOCK))
            if whole and offset > stop:
                continue
            damaged, offset = offset, _next_header(file, offset + BLOCK)
            if offset >= size and (whole or damaged + BLOCK > size):
                yield Damage("truncated", f"offset {stop}: the tar is cut short")
            else:
                yield Damage("corrupt", f"offset {stop}: the tar has a damaged header")


def _run(file: _Headers, offset: int, size: int) -> Generator[tarfile.TarInfo | Damage, None, int | None]:
    """Yield the members that follow one another from `offset`. Returns where they stop, or None at a cut in one."""
    file.seek(offset)
    try:
        with tarfile.TarFile(fileobj=file, encoding="utf-8") as tar:
            while (member := tar.next()) and member.size >= 0 and tar.offset > offset:
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                yield member
                if tar.offset > size:
                    cause = f"offset {offset}: the tar is cut short in {member.name!r}"
                    yield Damage("truncated", cause)
                    return None
                offset = tar.offset
    except _HEADER_ERRORS:
        pass
    return offset


def _after_zeros(file: _Headers, offset: int) -> int:
    file.seek(offset)
    while (block := file.read(BLOCK)) and block.count(0) == len(block):
        offset += BLOCK
    return offset


def _next_header(file: _Headers, offset: int) -> int:
    file.seek(offset)
    while (block := file.read(BLOCK)) and not is_header(block):
        offset += BLOCK
    return offset
