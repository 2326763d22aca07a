"""Finds the frames of a FLAC file by their numbers. FFmpeg's parser takes longer for that than its decoder for them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline_server.core.errors import BadSampleError
from feedline_server.sources.media.decoding import as_bad_sample, make_strict
from feedline_server.sources.media.workers import tick

_INFO = slice(8, 42)  # STREAMINFO is the first block of metadata.
_SYNC = b"\xff\xf8"  # A frame of a fixed size begins so. Two bytes for its form follow, and then its number, as UTF-8.
_MOST_FRAMES = 0xD800  # Python spells no higher numbers as UTF-8 without a gap.


class FlacFile:
    """A file of one or two channels, whose frames are all there and in order. The decoder checks those that it gets."""

    def __init__(self, data: bytes, starts: list[int], block: int, rate: int, samples: int) -> None:
        import av

        self.rate, self.samples = rate, samples
        self._data, self._bounds, self._block = data, [*starts, len(data)], block
        self._decoder: Any = av.CodecContext.create("flac", "r")
        self._decoder.extradata = data[_INFO]
        make_strict(self._decoder)

    @classmethod
    def of(cls, data: bytes) -> "FlacFile | None":
        """Returns None for any other file, such as one that was cut or joined."""
        if data[:4] != b"fLaC" or len(data) < _INFO.stop:
            return None
        block, facts = int.from_bytes(data[10:12]), int.from_bytes(data[18:26])
        rate, channels, samples = facts >> 44, (facts >> 41 & 7) + 1, facts & ((1 << 36) - 1)
        if not (block and rate and channels <= 2 and 0 < (count := -(-samples // block)) <= _MOST_FRAMES):
            return None
        starts = _frame_starts(data, count)
        return cls(data, starts, block, rate, samples) if len(starts) == count else None

    def frames_from(self, position: int) -> tuple[int, Iterator[Any]]:
        """Returns the frames from the one that has this sample, and the number of samples before them."""
        first = position // self._block
        return first * self._block, self._decoded(first)

    def _decoded(self, first: int) -> Iterator[Any]:
        import av

        for number in range(first, len(self._bounds) - 1):
            tick()
            with as_bad_sample():
                frames = self._decoder.decode(av.Packet(self._data[self._bounds[number] : self._bounds[number + 1]]))
            wanted = min(self._block, self.samples - number * self._block)
            if [(frame.samples, frame.sample_rate) for frame in frames] != [(wanted, self.rate)]:
                raise BadSampleError("corrupt", f"its frame {number:,} is damaged")
            yield from frames


def _frame_starts(data: bytes, count: int) -> list[int]:
    """Returns where the frames begin, up to the first that is missing. Gives none if one is out of its place."""
    at, is_last = 4, False
    while not is_last and at < len(data):
        at, is_last = at + 4 + int.from_bytes(data[at + 1 : at + 4]), data[at] >= 0x80
    if data[at : at + 2] != _SYNC or at + 4 > len(data):
        return []
    values = np.frombuffer(data, np.uint8)
    places = np.flatnonzero(values[at:-4] == _SYNC[0]) + at
    # The low halves of the form's bytes give the rate and the bits of a sample, which all frames share.
    places = places[values[places + 1] == _SYNC[1]]
    places = places[((values[places + 2] ^ data[at + 2]) | (values[places + 3] ^ data[at + 3])) & 15 == 0]
    starts: list[int] = []
    for place in places.tolist():
        if len(starts) < count and data.startswith(chr(len(starts)).encode(), place + 4):
            starts.append(place)
        elif data[place + 2] == data[at + 2]:
            return []
    return starts
