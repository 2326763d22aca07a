"""Whether a JPEG has lost data, found out without the native kernel. Decoders fill the gap with grey and go on."""

import re

from feedline_server.core.errors import BadSampleError
from feedline_server.kernels.jpeg_markers import START_OF_SCAN, read_frame, segments
from feedline_server.kernels.pillow_guard import opened

__all__ = ["check_whole"]

_RESTART = re.compile(rb"\xff([\xd0-\xd7])")
_SCAN_END = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")
_FILLER = bytes(range(0x55, 0xFF, 3))


def check_whole(data: bytes) -> None:
    """A decoder ignores bytes after a whole scan, and takes them for more of a short one. So add some, and compare."""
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
    """Filler after each restart interval, and one more interval of it."""
    parts = _RESTART.split(scan)
    intervals, markers = parts[::2], parts[1::2]
    if any(marker[0] & 7 != number & 7 for number, marker in enumerate(markers)):
        raise BadSampleError("truncated", "a piece of the JPEG is missing: its restart markers skip a number")
    padded = (part.rstrip(b"\xff") + _FILLER + bytes([0xFF, 0xD0 | i & 7]) for i, part in enumerate(intervals))
    return b"".join(padded) + _FILLER


def _coefficients_finished(header: bytes, progressive: bool) -> set[tuple[int, int]]:
    """The (component, coefficient) pairs whose last bit a scan brings."""
    if len(header) < 6:
        raise BadSampleError("corrupt", "the header of one of the JPEG's scans is damaged")
    first, last, bits = header[-3:] if progressive else (0, 63, 0)
    return set() if bits & 15 else {(component, k) for component in header[1:-3:2] for k in range(first, last + 1)}


def _decode(data: bytes) -> bytes:
    with opened(data, "JPEG") as file:
        return file.tobytes()
