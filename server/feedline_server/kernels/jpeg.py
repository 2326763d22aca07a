"""Reads a JPEG's markers, and checks without the native kernel whether it has lost data.

The markers are read for every sample, and Pillow would take many times as long. The check is needed since decoders fill
a gap with grey and go on. A progressive JPEG that never brings every coefficient to full precision counts as truncated.
A cut in an arithmetic-coded JPEG that still has its end marker leaves no trace.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.exif import read_orientation
from feedline_server.kernels.pillow_guard import opened

START_OF_SCAN = 0xDA
_END_OF_IMAGE = 0xD9
_APP1 = 0xE1
_START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_DCT_FRAMES = frozenset({0xC0, 0xC1, 0xC2, 0xC9, 0xCA})  # The others are lossless or hierarchical.
_WITHOUT_LENGTH = frozenset({0x00, 0x01, *range(0xD0, 0xD9)})
_FRAME_HEADER = struct.Struct(">BHHB")
_RESTART = re.compile(rb"\xff([\xd0-\xd7])")
_SCAN_END = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")
_FILLER = bytes(range(0x55, 0xFF, 3))


class JpegFrame(NamedTuple):
    kind: int  # The frame's marker.
    height: int  # The size is the stored one, before the orientation is applied.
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
    """Yields each marker with the start and end of its content, skipping stray bytes and compressed data.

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


def read_frame(data: bytes) -> JpegFrame:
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
    return JpegFrame(kind, height, width, components, orientation or 1, data[start] if start < end else 0, end)


def check_whole(data: bytes) -> None:
    """Raises `BadSampleError` if a scan is missing or short.

    A decoder ignores bytes after a whole scan, but takes them for the rest of a short one. So the file is decoded with
    and without added bytes, and the results are compared.
    """
    frame = read_frame(data)
    scans = [(start, end) for marker, start, end in segments(data) if marker == START_OF_SCAN]
    finished: set[tuple[int, int]] = set()
    pieces, taken = [], 0
    for start, end in scans:
        finished |= _coefficients_finished(data[start:end], frame.progressive)
        stop = match.start() if (match := _SCAN_END.search(data, end)) else len(data)
        pieces += [data[taken:end], _with_filler(data[end:stop])]
        taken = stop
    if len(finished) < frame.components * 64:
        raise BadSampleError("truncated", "the JPEG lacks some of its scans")
    # An arithmetic coder may leave out the zeros at its end, so filler can change a whole file too.
    if not frame.arithmetic and _decode(data) != _decode(b"".join([*pieces, data[taken:]])):
        raise BadSampleError("truncated", "the JPEG's data ends before its picture does")


def _with_filler(scan: bytes) -> bytes:
    """Adds filler bytes after each restart interval of a scan, and one more interval of them at its end."""
    parts = _RESTART.split(scan)
    intervals, markers = parts[::2], parts[1::2]
    if any(marker[0] & 7 != number & 7 for number, marker in enumerate(markers)):
        raise BadSampleError("truncated", "a piece of the JPEG is missing: its restart markers skip a number")
    padded = (part.rstrip(b"\xff") + _FILLER + bytes([0xFF, 0xD0 | i & 7]) for i, part in enumerate(intervals))
    return b"".join(padded) + _FILLER


def _coefficients_finished(header: bytes, progressive: bool) -> set[tuple[int, int]]:
    """Returns the (component, coefficient) pairs whose last bit a scan holds."""
    if len(header) < 6:
        raise BadSampleError("corrupt", "the header of one of the JPEG's scans is damaged")
    first, last, bits = header[-3:] if progressive else (0, 63, 0)
    return set() if bits & 15 else {(component, k) for component in header[1:-3:2] for k in range(first, last + 1)}


def _decode(data: bytes) -> bytes:
    with opened(data, "JPEG") as file:
        return file.tobytes()
