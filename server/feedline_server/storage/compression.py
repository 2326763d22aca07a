"""Reads a compressed shard from start to end, and keeps everything that lies before a cut or damage.

The standard library's decompressors do the work. Its file classes are not used, because they drop what they had
inflated when they meet damage, and none of them reads zlib.
"""

import bz2
import contextlib
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, Literal, TypeAlias

from feedline_server.core.errors import BadSampleError
from feedline_server.storage.paths import Place

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

Compression = Literal["gzip", "zlib", "bzip2", "xz", "zstd"]
_Inflater: TypeAlias = "zlib._Decompress | bz2.BZ2Decompressor | lzma.LZMADecompressor | zstd.ZstdDecompressor"
ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
"""Large corpora are often compressed with `zstd --long=31`, whose window the library refuses by default."""

_BLOCK = 1 << 20
_PACKED_BLOCK = 1 << 16
_MOST_GROWTH, _ALWAYS_INFLATED = 4, 1 << 20  # Memory for an object is reserved by its stored size.
_XZ_MEMORY = 1 << 30  # The strongest preset needs 65 MB.
# For each compression, the library's decompressor, and how many bytes it must see to accept or reject a header.
_INFLATERS: dict[Compression, tuple[Callable[[], _Inflater], int]] = {
    "gzip": (lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), 4),
    "bzip2": (bz2.BZ2Decompressor, 4),
    "xz": (lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY), 12),
    "zstd": (lambda: zstd.ZstdDecompressor(options=ZSTD_OPTIONS), 8),
    "zlib": (zlib.decompressobj, 6),
}
_INFLATE_ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError, OSError)  # bz2 raises the last.


def compression_of(head: bytes) -> Compression | None:
    """Returns the compression whose library accepts the start of a file. A plain shard may pass by chance."""
    for compression, (inflater, size) in _INFLATERS.items():
        if len(head) >= size:
            with contextlib.suppress(*_INFLATE_ERRORS):
                inflater().decompress(head[:size])
                return compression
    return None


def as_uploaded(stored: bytes) -> bytes | BadSampleError:
    """Returns the content of an object that may be stored with `Content-Encoding: gzip`, as `gsutil cp -Z` does."""
    if not stored.startswith(b"\x1f\x8b\x08"):
        return stored
    inflater, limit = _INFLATERS["gzip"][0](), max(_MOST_GROWTH * len(stored), _ALWAYS_INFLATED)
    try:
        content = inflater.decompress(stored, limit + 1)
    except zlib.error:
        return BadSampleError("corrupt", "its gzip encoding is damaged")
    if len(content) > limit:
        return BadSampleError("too_large", f"its gzip encoding holds over {limit:,} bytes; store it without one")
    return content if inflater.eof else BadSampleError("truncated", "its gzip encoding is cut short")


class ShardContent:
    """Yields the uncompressed bytes of a shard, in blocks of up to 1 MiB."""

    def __init__(
        self, file: BinaryIO, compression: Compression | None, advance: Callable[[int], None] = lambda count: None
    ) -> None:
        self._file, self._compression, self._advance = file, compression, advance
        self.fault: BadSampleError | None = None
        """The reason why the blocks ended early, if they did."""
        self.verified = 0
        """The number of bytes that have passed the compression's own checksum."""

    def __iter__(self) -> Iterator[bytes]:
        if self._compression is None:
            return iter(lambda: self._read(_BLOCK), b"")
        return self._inflate(_INFLATERS[self._compression][0])

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._advance(len(data))
        return data

    def _inflate(self, begin: Callable[[], _Inflater]) -> Iterator[bytes]:
        """Inflates streams that follow one another, as after `cat a.gz b.gz`, and skips zeros between them."""
        size, inflater = 0, None
        while packed := self._read(_PACKED_BLOCK):
            while inflater is not None or (packed := packed.lstrip(b"\0")):
                inflater = inflater or begin()
                try:
                    for block in _drain(inflater, packed):
                        size += len(block)
                        yield block
                except _INFLATE_ERRORS:
                    self.fault = BadSampleError("corrupt", f"the {self._compression} data is damaged")
                    return
                if not inflater.eof:
                    break
                packed, inflater, self.verified = inflater.unused_data, None, size
        if inflater is not None:
            self.fault = BadSampleError("truncated", f"the {self._compression} data is cut short")


def read_head(path: Place, compression: Compression | None, size: int) -> bytes:
    """Returns the first `size` uncompressed bytes of a shard, or as many as can be read."""
    head = b""
    with path.open("rb") as file:
        if compression is None:
            return file.read(size)
        for block in ShardContent(file, compression):
            head += block
            if len(head) >= size:
                break
    return head[:size]


def _drain(inflater: _Inflater, packed: bytes) -> Iterator[bytes]:
    """Yields all that `packed` adds to the content, in bounded blocks however well it was compressed."""
    if isinstance(inflater, bz2.BZ2Decompressor | lzma.LZMADecompressor | zstd.ZstdDecompressor):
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
