"""Byte ranges of files, and how they are grouped so that one request fetches several."""

from collections.abc import Iterable
from typing import NamedTuple

_GAP_BYTES = 64 << 10  # Fetching this much that nobody wants costs less than another request.
_RUN_BYTES = 8 << 20  # A longer run arrives sooner as several.


class FileState(NamedTuple):
    """The size and version of a file, which change when the file does."""

    size: int
    version: int
    """A file's modification time in nanoseconds, or 63 bits of a digest of an object's ETag; 0 if it has none."""


class Piece(NamedTuple):
    """A range of bytes in a file."""

    path: str
    state: FileState
    """The state of the whole file when it was listed."""
    offset: int
    size: int
    key: str
    """The file's name in messages."""

    @property
    def end(self) -> int:
        return self.offset + self.size


def runs(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """Groups pieces into runs of neighbours in one file, each in order and without repeats. Neighbours may overlap."""
    found: list[list[Piece]] = []
    for piece in sorted(set(pieces)):
        run = found[-1] if found else None
        if (
            run
            and run[0][:2] == piece[:2]
            and piece.offset - _GAP_BYTES <= run[-1].end <= piece.end
            and piece.end - run[0].offset <= _RUN_BYTES
        ):
            run.append(piece)
        else:
            found.append([piece])
    return found
