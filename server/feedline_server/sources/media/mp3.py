"""Where the recordings in an MP3 file begin and end.

The format is only a row of frames, so people join files by appending them, and taggers put what they like between and
after them. FFmpeg takes all of that for damaged sound, and then leaves the encoder's padding in.
"""

import re
from collections.abc import Iterator

from feedline_server.core.errors import BadSampleError

_RATES = (44100, 48000, 32000)
# The bit rates are in kbit/s, by whether the frame is MPEG-1 and then by layer.
_LOW = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_BIT_RATES = {
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW,
    (False, 3): _LOW,
}
_FRAME_OR_ID3 = re.compile(rb"\xff[\xe2-\xff][\x10-\xeb]|ID3[\x02-\x04]\0.([\0-\x7f]{4})", re.S)
_TAG = re.compile(rb"ID3[\x02-\x04]\0|\ATAG|APETAGEX|LYRICSBEGIN")
# This matches the silent frame that most encoders put first, and its numbers of frames and bytes if it has both.
_HEADING = re.compile(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0(?:[\x03\x07\x0b\x0f](.{4})(.{4}))?|\xff.{35}VBRI", re.S)
_CONVINCING_FRAMES = 3


def recordings_in(data: bytes) -> Iterator[slice]:
    """Yields where the frames of each file lie that was joined into this one. Raises if some frames are lost."""
    if (start := _next_frames(data, 0)) is None:
        yield slice(0, len(data))
    while start is not None:
        heading = _HEADING.match(data, start)
        frames, size = (int.from_bytes(heading[1] or b""), int.from_bytes(heading[2] or b"")) if heading else (0, 0)
        end, count = start + _frame_size(data, start), 1
        while end - start != size and (length := _frame_size(data, end)) and not _HEADING.match(data, end):
            end, count = end + length, count + 1
        # Some encoders count the tag before the first frame, or that frame itself, and some do not.
        if end > len(data) or (count < frames and end - start < size):
            raise BadSampleError("truncated", f"it is cut short or damaged after {min(end, len(data)):,} bytes")
        following = _next_frames(data, end)
        if following is not None and not (size or _HEADING.match(data, following) or _is_joint(data[end:following])):
            raise BadSampleError("corrupt", f"it is damaged from byte {end:,} to byte {following:,}")
        if count > bool(heading):
            yield slice(start, end)
        start = following


def _is_joint(between: bytes) -> bool:
    return not between or bool(_TAG.search(between))


def _next_frames(data: bytes, at: int) -> int | None:
    """Returns where the next few consecutive frames begin. A single one may be chance, as in a cover picture."""
    while found := _FRAME_OR_ID3.search(data, at):
        if found[1]:
            at = found.end() + sum(byte << 7 * (3 - place) for place, byte in enumerate(found[1]))
            continue
        end, count = found.start(), 0
        while count < _CONVINCING_FRAMES and (length := _frame_size(data, end)):
            end, count = end + length, count + 1
        if count == _CONVINCING_FRAMES or end == len(data):
            return found.start()
        at = found.start() + 1
    return None


def _frame_size(data: bytes, at: int) -> int:
    """Returns the size of the frame that begins at this offset, or 0 if none does."""
    header = int.from_bytes(data[at : at + 4])
    version, layer, bit_rate, rate = header >> 19 & 3, 4 - (header >> 17 & 3), header >> 12 & 15, header >> 10 & 3
    if header >> 21 != 0x7FF or version == 1 or layer == 4 or bit_rate in (0, 15) or rate == 3:
        return 0
    samples = {1: 384, 2: 1152, 3: 1152 if version == 3 else 576}[layer]
    hertz, slot = _RATES[rate] >> (2, 0, 1, 0)[version], 4 if layer == 1 else 1
    slots = samples * _BIT_RATES[version == 3, layer][bit_rate - 1] * 125 // (hertz * slot)
    return (slots + (header >> 9 & 1)) * slot
