"""The framing of PNG, GIF and WebP files. Pillow stops at the first frame's last pixel, and so misses damage."""

import struct
import zlib
from collections.abc import Iterator

from feedline_server.core.errors import BadSampleError

__all__ = ["check_complete", "check_png_length", "check_png_sums", "png_chunk"]

_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# For each pass of an interlaced PNG: top, left, and the steps down and across.
_ADAM7 = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))


def check_complete(data: bytes, format: str) -> None:
    """Raise `BadSampleError` if the file ends before its own framing says that it does."""
    if format == "PNG":
        for _ in _png_chunks(data):
            pass
    elif format == "GIF":
        _walk_gif(data)
    elif format == "WEBP" and len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise BadSampleError("truncated", "the WebP is cut short")


def png_chunk(data: bytes, name: bytes) -> bytes:
    """The content of the first chunk of that name, or nothing."""
    return next((data[start:end] for found, start, end in _png_chunks(data) if found == name), b"")


def check_png_sums(data: bytes) -> None:
    view = memoryview(data)
    for name, start, end in _png_chunks(data):
        if name == b"IDAT" and zlib.crc32(view[start - 4 : end]) != int.from_bytes(view[end : end + 4], "big"):
            raise BadSampleError("corrupt", "the PNG's pixel data fails its checksum")


def check_png_length(data: bytes) -> None:
    """Inflate the pixel data only to count it. Where it ends in good order but too soon, Pillow leaves black rows."""
    width, height, depth, colour_type, interlaced = struct.unpack(">IIBBxxB", png_chunk(data, b"IHDR")[:13])
    missing = 0
    for top, left, down, across in _ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if bits := len(range(left, width, across)) * depth * _PNG_CHANNELS[colour_type]:
            missing += len(range(top, height, down)) * (1 + (bits + 7) // 8)
    inflater = zlib.decompressobj()
    for name, start, end in _png_chunks(data):
        if name == b"IDAT" and missing > 0:
            missing -= len(inflater.decompress(data[start:end], missing))
    if missing > 0:
        raise BadSampleError("truncated", "the PNG's data ends before its picture does")


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    at = 8
    while at + 12 <= len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        if name == b"IEND":
            return
        yield name, at + 8, at + 8 + size
        at += 12 + size
    raise BadSampleError("truncated", "the PNG is cut short")


def _walk_gif(data: bytes) -> None:
    def palette_size(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    try:
        at = 13 + palette_size(data[10])
        # Some encoders leave the trailer out, so the file may end after any whole block.
        while at != len(data) and data[at] in b"!,":
            at += 2 if data[at] == ord("!") else 11 + palette_size(data[at + 9])
            while size := data[at]:
                at += 1 + size
            at += 1
    except IndexError:
        raise BadSampleError("truncated", "the GIF is cut short") from None
