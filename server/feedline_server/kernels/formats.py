"""What a file is, by its first bytes. Its name is never asked."""

import re

from feedline_server.core.errors import BadSampleError

__all__ = ["identify", "looks_like_image"]


def _signatures(patterns: dict[str, bytes]) -> dict[str, re.Pattern[bytes]]:
    return {name: re.compile(pattern, re.DOTALL) for name, pattern in patterns.items()}


# By Pillow's names. Pillow is let at no other format: some of its plugins run outside programs.
_SUPPORTED = _signatures(
    {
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
)
_UNSUPPORTED = _signatures(
    {
        "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
        "Photoshop": rb"8BPS\0",
        "OpenEXR": rb"v/1\x01",
    }
)
_MISTAKEN_FOR_IMAGES = _signatures(
    {
        "a Git LFS pointer; fetch the image with `git lfs pull`": rb"version https://git-lfs",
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
)


def _match(signatures: dict[str, re.Pattern[bytes]], start: bytes) -> str | None:
    return next((name for name, signature in signatures.items() if signature.match(start)), None)


def looks_like_image(first_bytes: bytes) -> bool:
    """Whether a file's first 32 bytes are an image's. One in an unsupported format counts, so that it is reported."""
    return bool(_match(_SUPPORTED, first_bytes) or _match(_UNSUPPORTED, first_bytes))


def identify(data: bytes) -> str:
    """Pillow's name for the file's format. Raises `BadSampleError`, saying what the file is instead."""
    if not data:
        raise BadSampleError("empty", "the file is empty")
    start = data[:512]
    if name := _match(_SUPPORTED, start):
        return name
    if name := _match(_UNSUPPORTED, start):
        raise BadSampleError("unsupported", f"{name} images are not supported; convert it to JPEG or PNG")
    if guess := _match(_MISTAKEN_FOR_IMAGES, start):
        raise BadSampleError("unsupported", f"not an image: it looks like {guess}")
    raise BadSampleError("unsupported", f"not an image in a known format: it starts with {start[:12]!r}")
