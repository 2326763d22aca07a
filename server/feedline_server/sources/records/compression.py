"""Reads a shard from start to end, inflating it if need be, and gives all that lies before a cut or damage.

The standard library's file classes drop what they had inflated when they meet damage, and none of them reads zlib.
"""

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, Literal, TypeAlias

from feedline_server.core.errors import BadSampleError
from feedline_server.host.progress import Advance
from feedline_server.storage import Place

Compression = Literal["gzip", "zlib", "bzip2", "xz"]
_Inflater: TypeAlias = "zlib._Decompress | bz2.BZ2Decompressor | lzma.LZMADecompressor"

_BLOCK = 1 << 20
_PACKED_BLOCK = 1 << 16
_XZ_MEMORY = 1 << 30  # The strongest preset needs 65 MB.
_INFLATERS: dict[Compression, Callable[[], _Inflater]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "zlib": zlib.decompressobj,
    "bzip2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(memlimit=_XZ_MEMORY),
}


def compression_of(head: bytes) -> Compression | None:
    """What a file's first bytes suggest. A plain shard can begin with any of them, so rule that out first."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    if head.startswith(b"BZh"):
        return "bzip2"
    if head.startswith(b"\xfd7zXZ\0"):
        return "xz"
    if len(head) >= 2 and head[0] & 0x8F == 0x08 and not head[1] & 0x20 and int.from_bytes(head[:2]) % 31 == 0:
        return "zlib"
    return None


class Content:
    """The bytes that a shard holds, in blocks of up to 1 MiB."""

    def __init__(self, file: BinaryIO, compression: Compression | None, advance: Advance = lambda count: None) -> None:
        self._file, self._compression, self._advance = file, compression, advance
        self.fault: BadSampleError | None = None
        """Why the blocks ended early."""
        self.verified = 0
        """How many of the bytes have passed the compression's own checksum."""

    def __iter__(self) -> Iterator[bytes]:
        if self._compression is None:
            return iter(lambda: self._read(_BLOCK), b"")
        return self._inflate(_INFLATERS[self._compression])

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._advance(len(data))
        return data

    def _inflate(self, begin: Callable[[], _Inflater]) -> Iterator[bytes]:
        """Streams may follow one another, as after `cat a.gz b.gz`, with zeros between and after them."""
        size, inflater = 0, None
        while packed := self._read(_PACKED_BLOCK):
            while inflater is not None or (packed := packed.lstrip(b"\0")):
                inflater = inflater or begin()
                try:
                    for block in _drain(inflater, packed):
                        size += len(block)
                        yield block
                except (zlib.error, lzma.LZMAError, OSError):  # bz2 raises the last.
                    self.fault = BadSampleError("corrupt", f"the {self._compression} data is damaged")
                    return
                if not inflater.eof:
                    break
                packed, inflater, self.verified = inflater.unused_data, None, size
        if inflater is not None:
            self.fault = BadSampleError("truncated", f"the {self._compression} data is cut short")


def read_head(path: Place, compression: Compression | None, size: int) -> bytes:
    """The first `size` bytes of a shard's content, or as many as can be had."""
    head = b""
    with path.open("rb") as file:
        if compression is None:
            return file.read(size)
        for block in Content(file, compression):
            head += block
            if len(head) >= size:
                break
    return head[:size]


def _drain(inflater: _Inflater, packed: bytes) -> Iterator[bytes]:
    """All that `packed` adds to the content, a block at a time however well it was compressed."""
    if isinstance(inflater, bz2.BZ2Decompressor | lzma.LZMADecompressor):
        while not inflater.eof and (block := inflater.decompress(packed, _BLOCK)):
            yield block
            packed = b""
        return
    while not inflater.eof:
        before = inflater.copy()
        try:
            block = inflater.decompress(packed, _BLOCK)
        except zlib.error:
            # The failed call took its output with it. Byte by byte, the same error comes after that output.
            for at in range(len(packed)):
                yield before.decompress(packed[at : at + 1])
            raise
        if not block:
            return
        yield block
        packed = inflater.unconsumed_tail
