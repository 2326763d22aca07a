"""Takes a value out of the compressed bytes around it."""

import struct
from typing import NamedTuple

import pyarrow as pa

CODECS = ("snappy", "zstd", "gzip", "brotli")
"""Indexes hold places in this list."""
_PACKED = struct.Struct("<BIIIII")
_LONG_LITERAL = struct.Struct("<BI")  # Snappy's tag for a literal with a length of four bytes, and that length less 1.


class Fragment(NamedTuple):
    """A range of a file that can be decompressed by itself: a whole page, or part of a Snappy stream."""

    codec: int
    stored: int
    """The bytes that it takes in the file."""
    expanded: int
    """The bytes that it gives, with the `tail`."""
    skip: int
    """Where the value begins among those."""
    head: int = 0
    """A part of a Snappy stream begins within a literal, of which so many bytes are left."""
    tail: int = 0
    """It may also end within a literal, of which so many bytes are not read."""

    def pack(self) -> bytes:
        return _PACKED.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> "Fragment":
        return cls(*_PACKED.unpack(packed))

    @property
    def working_bytes(self) -> int:
        return self.stored + self.tail + self.expanded

    def value(self, data: bytes, size: int) -> bytes:
        """Returns the value, given the stored bytes. It is empty if those are damaged."""
        if self.head:
            data = b"".join([_varint(self.expanded), _LONG_LITERAL.pack(0xFC, self.head - 1), data, bytes(self.tail)])
        try:
            expanded: bytes = pa.decompress(data, self.expanded, CODECS[self.codec], asbytes=True)
        except (pa.ArrowInvalid, OSError):
            return b""
        return expanded[self.skip : self.skip + size]


def _varint(number: int) -> bytes:
    *first, last = (number >> shift & 0x7F for shift in range(0, number.bit_length(), 7))
    return bytes([*(digit | 0x80 for digit in first), last])
