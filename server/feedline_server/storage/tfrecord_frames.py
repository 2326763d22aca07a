"""The framing of a TFRecord record: its length, the length's checksum, the data, and the data's checksum."""

from collections.abc import Callable
from typing import Any

import google_crc32c

HEADER_BYTES, TRAILER_BYTES = 12, 4
crc32c: Callable[[Any], int] = google_crc32c.value
"""Computes the checksum of bytes, or of a contiguous array."""


def masked(crc: Any) -> Any:
    """Masks one checksum, or an array of them, as TFRecord stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def header_of(size: int) -> bytes:
    length = size.to_bytes(8, "little")
    return length + trailer_of(crc32c(length))


def trailer_of(crc: int) -> bytes:
    trailer: bytes = masked(crc).to_bytes(TRAILER_BYTES, "little")
    return trailer
