"""Finds the part of a Snappy stream that some of its bytes need.

A stream is a series of literals, which are plain bytes, and of copies of earlier output. Decompression can restart at
any byte of a literal that no later copy reaches back over. Compressors work in blocks of 64 KiB, so there is always
such a byte nearby, and in JPEGs and other compressed data nearly every byte is one.
"""

import numpy as np
from numpy.typing import NDArray

from feedline_server.sources.tabular.fragments import CODECS, Fragment
from feedline_server.storage import native

_SPACING = 256  # A short literal this close to the one before is not listed, which keeps the list small.


class SnappyStream:
    """A stream that has been decompressed once, and so is known to be sound."""

    def __init__(self, stream: bytes) -> None:
        self._literals = restarts(stream)
        self._starts, self._ends = (np.ascontiguousarray(self._literals[:, column]) for column in (0, 1))

    def locate(self, start: int, size: int) -> tuple[int, Fragment | None]:
        """Returns the offset in the stream to read from, and the fragment there, or None if the bytes lie as such."""
        end = start + size
        first, first_end, first_at, latest = self._literals[self._starts.searchsorted(start, "right") - 1].tolist()
        if end <= first_end:
            return first_at + start - first, None
        last, last_end, last_at, _ = self._literals[self._ends.searchsorted(end)].tolist()
        begin, stop = min(start, latest), max(end, last)
        offset = first_at + begin - first
        stored, expanded = last_at + stop - last - offset, last_end - begin
        return offset, Fragment(
            CODECS.index("snappy"), stored, expanded, start - begin, head=first_end - begin, tail=last_end - stop
        )


def restarts(stream: bytes) -> NDArray[np.int64]:
    """Lists literals in which decompression can restart, and then an empty one at the stream's end.

    A row has a literal's start and end in the output, its offset in the stream, and the last place to restart at.
    """
    if native.built:
        return np.frombuffer(native.data.snappy_restarts(stream), np.int64).reshape(-1, 4)
    found: list[list[int]] = []
    at, made = 1 + next(place for place, byte in enumerate(stream) if byte < 0x80), 0
    while at < len(stream):
        kind, rest = stream[at] & 3, stream[at] >> 2
        width = (max(rest - 59, 0), 1, 2, 4)[kind]
        number = int.from_bytes(stream[at + 1 : at + 1 + width], "little")
        at += 1 + width
        if kind:
            length, distance = ((rest & 7) + 4, rest >> 3 << 8 | number) if kind == 1 else (rest + 1, number)
            source = made - distance
            while found[-1][0] > source:
                found.pop()
            found[-1][3] = min(found[-1][3], source)
        else:
            length = (number if width else rest) + 1
            if not found or length >= _SPACING or made - found[-1][0] >= _SPACING:
                found.append([made, made + length, at, made + length - 1])
            at += length
        made += length
    return np.array([*found, [made, made, at, made]], np.int64)
