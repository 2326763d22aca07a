"""Recognizes an image file's format by its first bytes, and checks the framing of PNG, GIF and WebP files.

Pillow cannot do either job. It has no word for a file that is not an image, such as a Git LFS pointer, and it stops at
the first frame's last pixel, so it misses damage after that.
"""

import re
import struct
import zlib
from collections.abc import Iterator

from feedline_server.core import git_lfs
from feedline_server.core.errors import BadSampleError

_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# For each pass of an interlaced PNG: top, left, and the steps down and across.
_ADAM7 = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))

# The keys are Pillow's names. Pillow may open no other format, since some plugins run outside programs.
_SUPPORTED = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1....(?:....){0,3}avi[fs])",
    "HEIC": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "JPEG2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "PPM": rb"P[1-6]\s+(?:#|\d+\s+\d)",
}
_UNSUPPORTED = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "Photoshop": rb"8BPS\0",
    "OpenEXR": rb"v/1\x01",
}
_MISTAKEN_FOR_IMAGES = {
    "an SVG drawing": rb"(?i)(?:\xef\xbb\xbf)?\s*(?:<[?!].*)?<svg",
    "HTML, as a failed download leaves": rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head|body)",
    "XML": rb"\s*<\?xml",
    "JSON": rb'\s*\{\s*"',
    "a PDF document": rb"%PDF",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "a ZIP archive": rb"PK\x03\x04",
    "gzip data": rb"\x1f\x8b",
    "a macOS resource fork": rb"\0\x05\x16\x07",
    "zeros, as an interrupted copy leaves": rb"\0{32}",
}


def _match(signatures: dict[str, bytes], start: bytes) -> str | None:
    return next((name for name, signature in signatures.items() if re.match(signature, start, re.DOTALL)), None)


def looks_like_image(first_bytes: bytes) -> bool:
    """Tells whether a file's first 32 bytes are an image's. An unsupported format counts, so that it gets reported."""
    return bool(_match(_SUPPORTED, first_bytes) or _match(_UNSUPPORTED, first_bytes))


def identify(data: bytes) -> str:
    """Returns Pillow's name for a file's format, or raises a `BadSampleError` that says what the file is instead."""
    if not data:
        raise BadSampleError("empty", "the file is empty")
    start = data[:512]
    if name := _match(_SUPPORTED, start):
        return name
    if name := _match(_UNSUPPORTED, start):
        raise BadSampleError("unsupported", f"{name} images are not supported; convert it to JPEG or PNG")
    if git_lfs.is_pointer(start):
        raise BadSampleError("unsupported", git_lfs.IS_A_POINTER)
    if guess := _match(_MISTAKEN_FOR_IMAGES, start):
        raise BadSampleError("unsupported", f"not an image: it looks like {guess}")
    raise BadSampleError("unsupported", f"not an image in a known format: it starts with {start[:12]!r}")


def check_complete(data: bytes, format: str) -> None:
    """Raises `BadSampleError` if the file ends before its own framing says that it does."""
    if format == "PNG":
        for _ in _png_chunks(data):
            pass
    elif format == "GIF":
        _walk_gif(data)
    elif format == "WEBP" and len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise BadSampleError("truncated", "the WebP is cut short")


def png_chunk(data: bytes, name: bytes) -> bytes:
    """Returns the content of the first chunk of that name, or no bytes."""
    return next((data[start:end] for found, start, end in _png_chunks(data) if found == name), b"")


def check_png_sums(data: bytes) -> None:
    view = memoryview(data)
    for name, start, end in _png_chunks(data):
        if name == b"IDAT" and zlib.crc32(view[start - 4 : end]) != int.from_bytes(view[end : end + 4], "big"):
            raise BadSampleError("corrupt", "the PNG's pixel data fails its checksum")


def check_png_length(data: bytes) -> None:
    """Inflates a PNG's pixel data to check its length. If the data ends cleanly but early, Pillow leaves black rows."""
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
