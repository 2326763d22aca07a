"""Reads the listed files of videos and sounds, whole or in parts, from disks and buckets alike."""

import io
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from feedline_server.core.allowance import reserve
from feedline_server.core.errors import BadSampleError, StorageError
from feedline_server.sources.folders.listing import BROKEN_LINK
from feedline_server.sources.media.workers import in_storage
from feedline_server.storage import FileState, ObjectPath, ObjectReader, Piece, is_url
from feedline_server.storage.paths import open_raw
from feedline_server.storage.watch import Watch

_BLOCK_BYTES = 256 << 10  # Objects are fetched in whole blocks, so that a later clip finds them in the object cache.


class MediaFile(NamedTuple):
    """A file as it was listed. Any process can open it."""

    path: str
    """An absolute path or a URL."""
    state: FileState
    key: str
    """The file's name in messages."""

    def fault(self) -> BadSampleError | None:
        """Returns what the listing already shows to be wrong with the file."""
        if self.state.size == BROKEN_LINK:
            return BadSampleError("missing", "it is a link to a file that does not exist")
        return None if self.state.size else BadSampleError("empty", "the file is empty")

    def open(self) -> BinaryIO:
        if fault := self.fault():
            raise fault
        with in_storage():
            if is_url(self.path):
                return io.BufferedReader(_MarkedReads(open_raw(ObjectPath(self.path, self.state))))
            size = os.fstat((file := io.FileIO(self.path)).fileno()).st_size
        if size != self.state.size:
            file.close()
            raise StorageError(
                f"{self.key!r} has changed since the server listed it with {self.state.size:,} bytes; "
                "restart the server"
            )
        return io.BufferedReader(_MarkedReads(file))


class _MarkedReads(io.RawIOBase):
    """Lets the server tell a worker that waits for storage from one whose decoder hangs."""

    def __init__(self, file: io.RawIOBase) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int | None:
        with in_storage():
            return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


def read_spans(spans: Sequence[tuple[MediaFile, int, int]], objects: ObjectReader, watch: Watch) -> list[bytes]:
    """Returns the bytes of each file from a start to a stop. The requests to buckets all begin together."""
    blocks = [_blocks(*span) if is_url(span[0].path) else [] for span in spans]
    pieces = list(dict.fromkeys(piece for each in blocks for piece in each))
    reserve(sum(stop - start for _, start, stop in spans) + sum(piece.size for piece in pieces))
    fetched = dict(zip(pieces, objects.read(pieces, watch), strict=True))
    return [
        b"".join(memoryview(fetched[piece])[max(start - piece.offset, 0) : stop - piece.offset] for piece in own)
        if is_url(file.path)
        else watch(file.key, partial(_read, file, start, stop))
        for (file, start, stop), own in zip(spans, blocks, strict=True)
    ]


def _blocks(file: MediaFile, start: int, stop: int) -> list[Piece]:
    return [
        Piece(file.path, file.state, offset, min(_BLOCK_BYTES, file.state.size - offset), file.key)
        for offset in range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES)
    ]


def _read(file: MediaFile, start: int, stop: int) -> bytes:
    with file.open() as opened:
        opened.seek(start)
        return opened.read(stop - start)
