"""A JPEG's size and kind, from its markers. This runs for every sample, and Pillow takes many times as long."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.exif import read_orientation

__all__ = ["START_OF_SCAN", "Frame", "read_frame", "segments"]

START_OF_SCAN = 0xDA
_END_OF_IMAGE = 0xD9
_APP1 = 0xE1
_START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_DCT_FRAMES = frozenset({0xC0, 0xC1, 0xC2, 0xC9, 0xCA})  # The others are lossless or hierarchical.
_WITHOUT_LENGTH = frozenset({0x00, 0x01, *range(0xD0, 0xD9)})
_FRAME_HEADER = struct.Struct(">BHHB")


class Frame(NamedTuple):
    kind: int  # The frame's marker.
    height: int  # As stored.
    width: int
    components: int
    orientation: int
    first_scan_components: int
    scan_start: int

    @property
    def plain(self) -> bool:
        return self.kind in _DCT_FRAMES and self.components in (1, 3)

    @property
    def progressive(self) -> bool:
        return self.kind & 3 == 2

    @property
    def arithmetic(self) -> bool:
        return self.kind > 0xC8

    @property
    def multi_scan(self) -> bool:
        return self.progressive or self.first_scan_components < self.components


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker, with the start and end of its content. Stray bytes and compressed data between them are passed over.

    It stops at the end marker, and raises `BadSampleError` if the file ends first.
    """
    at, size = 2, len(data)
    while 0 <= (at := data.find(0xFF, at)) < size - 1:
        marker = data[at + 1]
        if marker == 0xFF or marker in _WITHOUT_LENGTH:
            at += 1
        elif marker == _END_OF_IMAGE:
            return
        elif at + 4 <= size and (end := at + 2 + max(data[at + 2] << 8 | data[at + 3], 2)) <= size:
            yield marker, at + 4, end
            at = end
        else:
            break
    raise BadSampleError("truncated", "the JPEG is cut short")


def read_frame(data: bytes) -> Frame:
    kind = orientation = precision = height = width = components = 0
    for marker, start, end in segments(data):
        if marker == START_OF_SCAN:
            break
        if marker in _START_OF_FRAME and not kind and end - start >= _FRAME_HEADER.size:
            kind = marker
            precision, height, width, components = _FRAME_HEADER.unpack_from(data, start)
        elif marker == _APP1 and not orientation and data.startswith(b"Exif\0\0", start):
            orientation = read_orientation(data[start:end])
    else:
        raise BadSampleError("truncated", "the JPEG ends before its picture starts")
    if not height or not width:
        raise BadSampleError("corrupt", "the JPEG's header gives no size")
    if precision != 8:
        raise BadSampleError("unsupported", f"{precision}-bit JPEGs are not supported")
    return Frame(kind, height, width, components, orientation or 1, data[start] if start < end else 0, end)
