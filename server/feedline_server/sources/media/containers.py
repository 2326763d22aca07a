"""Checks media containers where FFmpeg's verdict is wrong. It takes most truncated files for shorter recordings."""

from typing import BinaryIO, Literal

import numpy as np

_UNKNOWN_SIZE = 0x7F000000  # Programs that write to a pipe put this much or more in place of a size.
_LONGEST_OGG_PAGE = 65307
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_DATA_BOXES = (b"moov", b"mdat", b"moof")
_PACKET, _SYNC = 188, 0x47
_PACKETS_AT_ONCE = 1 << 14
_PROGRAM_TABLE = 0


def declared_size(file: BinaryIO, size: int) -> int:
    """Returns how many bytes the file should have at least, or 0 if its format does not say."""
    start = file.read(12)
    if start[4:8] in _FIRST_BOXES:
        return _of_boxes(file, size)
    if start[:4] == b"RIFF" and start[8:] == b"WAVE":
        return _of_chunk(file, b"data", "little")
    if start[:4] == b"FORM":
        return _of_chunk(file, b"SSND", "big")
    if start[:4] == b"RIFF":
        return length + 8 if (length := int.from_bytes(start[4:8], "little")) < _UNKNOWN_SIZE else 0
    if start[:4] == b"\x1a\x45\xdf\xa3":
        return _of_matroska(file)
    if start[:4] == b"OggS":
        return _of_ogg(file, size)
    return 0


def _at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _of_boxes(file: BinaryIO, size: int) -> int:
    offset = 0
    while len(header := _at(file, offset, 16)) >= 8:
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:
            break
        offset += length
        if offset > size:
            return offset if header[4:8] in _DATA_BOXES else 0  # Phones append things that are no boxes.
    return 0


def _of_chunk(file: BinaryIO, name: bytes, order: Literal["little", "big"]) -> int:
    offset = 12
    while len(header := _at(file, offset, 8)) == 8 and any(header):
        length = int.from_bytes(header[4:], order)
        if header[:4] == name:
            return offset + 8 + length if length < _UNKNOWN_SIZE else 0
        offset += 8 + length + length % 2
    return 0


def _of_matroska(file: BinaryIO) -> int:
    """Returns the end of the segment, which is the file's second element."""
    offset = 0
    for _ in range(2):
        number = _at(file, offset + 4, 8)
        width = 9 - int.from_bytes(number[:1]).bit_length()
        all_ones = (1 << 7 * width) - 1
        if width > 8 or (length := int.from_bytes(number[:width]) & all_ones) == all_ones:
            return 0
        offset += 4 + width + length
    return offset


def _of_ogg(file: BinaryIO, size: int) -> int:
    """Returns the end of the last page."""
    tail = _at(file, start := max(size - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE)
    if (page := tail.rfind(b"OggS\0")) < 0:
        return 0
    segments = int.from_bytes(tail[page + 26 : page + 27])
    return start + page + 27 + segments + sum(tail[page + 27 : page + 27 + segments])


def is_joined(file: BinaryIO, stream_id: int) -> bool:
    """Tells MPEG transport streams that were appended to each other from a stream that has lost packets.

    FFmpeg calls both corrupt. In joined streams the packet counter breaks only where a new file begins: after a table
    of programs, with a key frame that is counted as 0.
    """
    lead = 0 if _at(file, 0, 1) == bytes([_SYNC]) else 4  # Camcorders put a time before each packet.
    size, headers = lead + _PACKET, bytearray()
    file.seek(0)
    while block := file.read(size * _PACKETS_AT_ONCE):
        if len(block) % size:
            return False
        headers += np.frombuffer(block, np.uint8).reshape(-1, size)[:, lead : lead + 6].tobytes()
    sync, high, low, flags, extra_size, extra_flags = np.frombuffer(headers, np.uint8).reshape(-1, 6).T
    if (sync != _SYNC).any():
        return False
    ids, counts = (high & 0x1F).astype(np.int32) << 8 | low, flags & 0xF
    own, tables = np.flatnonzero((ids == stream_id) & (flags & 0x10 != 0)), np.flatnonzero(ids == _PROGRAM_TABLE)
    breaks = np.flatnonzero(np.diff(counts[own]) & 0xF != 1)
    before, after = own[breaks], own[breaks + 1]
    has_table = tables.searchsorted(before) < tables.searchsorted(after)
    is_key = (flags & 0x20 != 0) & (extra_size > 0) & (extra_flags & 0x40 != 0)
    return bool(len(breaks) and (has_table & is_key[after] & (counts[after] == 0)).all())
