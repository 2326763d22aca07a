"""The index of one video: where its packets lie, which frame each gives, and where decoding may begin.

With it, a clip is a range of bytes and a bare decoder, so no container has to be opened or trusted to seek.
"""

import json
import zlib
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.samples import Ids

# A demuxer of these finds its way into any range of bytes that follows the file's header.
_ENTERED_ANYWHERE = ("mpegts", "mpeg", "ogg", "asf")


class VideoStream(NamedTuple):
    """What is needed to decode a stream's packets and to show its frames."""

    codec: str
    extradata: str
    """In hexadecimal."""
    attributes: dict[str, Any]
    options: dict[str, str]
    may_skip: bool
    """Whether the decoder can be trusted to pass over frames that no other refers to."""
    demuxer: str
    """The container's format, or nothing if each packet lies in the file in one piece."""
    height: int
    width: int
    """The first frame's size as it is stored, which all frames are given."""
    orientation: int
    """As EXIF numbers it."""
    chroma_site: tuple[int, int]
    """How many half pixels a chroma sample lies below and to the right of the first pixel that it covers."""

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)


class Stretch(NamedTuple):
    """The packets from `entry` up to `end`, which have to be decoded in one go to get some ascending frames."""

    entry: int
    end: int
    frames: list[int]


@dataclass(frozen=True)
class VideoIndex:
    """Packets are numbered in the order of decoding, and frames in the order in which they are shown."""

    stream: VideoStream
    offsets: Ids
    """Where each packet lies. If a demuxer is needed, it lies somewhere after that."""
    sizes: Ids
    checksums: Ids
    """By these a demuxer's packets are recognized. They are 0 where none is needed."""
    keys: Ids
    """For each packet that is shown before the last key frame that precedes it, that key's packet. Otherwise -1."""
    packets: Ids
    """Each frame's packet. Other packets give no frame, as those that an edit list hides."""
    times: Ids
    """Each frame's time in microseconds, from the first."""
    entries: Ids
    """The packets at which decoding may begin."""
    entry_frames: Ids
    """The frame from which on each entry gives the same as decoding from the start."""

    def pack(self) -> bytes:
        """Takes three to five bytes for each frame, since the differences between most numbers repeat."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        columns["offsets"] = self.offsets - (0 if self.stream.demuxer else self.sizes.cumsum() - self.sizes)
        values = [np.diff(column, prepend=0) if name in _ASCENDING else column for name, column in columns.items()]
        head = json.dumps([self.stream, [*map(len, values)]]).encode()
        planes = np.concatenate(values).astype("<i8").view(np.uint8).reshape(-1, 8).T
        return zlib.compress(head + b"\n" + planes.tobytes())

    @staticmethod
    @lru_cache(8)
    def unpack(data: bytes) -> "VideoIndex":
        head, _, planes = zlib.decompress(data).partition(b"\n")
        plain, lengths = json.loads(head)
        numbers = np.frombuffer(planes, np.uint8).reshape(8, -1).T.copy().view("<i8").ravel()
        values = zip(fields(VideoIndex)[1:], np.split(numbers, np.cumsum(lengths[:-1])), strict=True)
        columns = {field.name: column.cumsum() if field.name in _ASCENDING else column for field, column in values}
        if not (stream := VideoStream(*plain)).demuxer:
            columns["offsets"] += columns["sizes"].cumsum() - columns["sizes"]
        return VideoIndex(stream, **columns)

    @cached_property
    def frames(self) -> Ids:
        """Each packet's frame, or -1."""
        frames = np.full(len(self.sizes), -1)
        frames[self.packets] = np.arange(len(self.packets))
        return frames

    @cached_property
    def is_entry(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.sizes)), self.entries)

    def stretches(self, frames: Ids) -> list[Stretch]:
        """Plans the decoding of some frames. Between two stretches, it jumps to a key frame."""
        wanted = np.unique(frames)
        entries = self.entries[self.entry_frames.searchsorted(wanted, "right") - 1]
        ends = self.packets[wanted] + 1
        # A packet without a frame may hold the second field of the one before.
        ends += (ends < len(self.sizes)) & (self.frames.take(ends, mode="clip") < 0)
        found: list[Stretch] = []
        for frame, entry, end in zip(wanted.tolist(), entries.tolist(), ends.tolist(), strict=True):
            if found and entry < found[-1].end:
                found[-1] = Stretch(found[-1].entry, max(found[-1].end, end), [*found[-1].frames, frame])
            else:
                found.append(Stretch(entry, end, [frame]))
        return found

    def spans(self, first: int, end: int, file_size: int) -> list[tuple[int, int]]:
        """Returns the start and the stop of the ranges of bytes that, joined, hold some packets."""
        offsets = self.offsets
        if not self.stream.demuxer:
            return [(int(offsets[first:end].min()), int((offsets[first:end] + self.sizes[first:end]).max()))]
        if self.stream.demuxer not in _ENTERED_ANYWHERE:
            return [(0, file_size)]
        # A parser needs to see the end of the packet before, and the start of the next.
        after = int(offsets.searchsorted(offsets[min(end, len(offsets) - 1)], "right")) + 1
        stop = int(offsets[after]) if after < len(offsets) else file_size
        return [(0, int(offsets[0])), (int(offsets[max(first - 1, 0)]), stop)]


_ASCENDING = ("offsets", "packets", "times", "entries", "entry_frames")
