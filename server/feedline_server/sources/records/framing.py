"""Splits a TFRecord file into records, and finds the next record after damage."""

import struct
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.errors import BadSampleError, Reason
from feedline_server.sources.tabular.chunks import MAX_RECORD_BYTES, MAX_RECORD_SIZE
from feedline_server.storage.compression import ShardContent
from feedline_server.storage.tfrecord_frames import HEADER_BYTES, crc32c, masked

Record: TypeAlias = tuple[int, bytes | BadSampleError]
"""The offset of a record's header in the uncompressed file, and its data or its fault."""

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_SEARCH_BYTES = 1 << 14

# A CRC is affine, so that of a length below 4 GiB is the XOR of one term for each of its four bytes.
_CRC_OF_ZERO = crc32c(bytes(8))
_CRC_TERMS = np.array(
    [[crc32c((byte << shift).to_bytes(8, "little")) ^ _CRC_OF_ZERO for byte in range(256)] for shift in (0, 8, 16, 24)],
    np.uint32,
)


def bad_record(reason: Reason, offset: int, cause: str) -> BadSampleError:
    return BadSampleError(reason, f"offset {offset}: {cause}")


def begins_with_header(data: bytes) -> bool:
    return data[8:HEADER_BYTES] == _CHECKSUM.pack(masked(crc32c(data[:8])))


def find_header(data: bytes) -> int | None:
    """Returns the offset of the first length that is followed by its right checksum, or None."""
    if len(data) < HEADER_BYTES:
        return None
    words: NDArray[np.uint32] = np.ndarray(len(data) - 3, "<u4", data, strides=1)
    places = np.flatnonzero(words[4:-4] == 0)
    crcs = np.full(len(places), _CRC_OF_ZERO, np.uint32)
    for byte, terms in enumerate(_CRC_TERMS):
        crcs ^= terms[np.frombuffer(data, np.uint8)[places + byte]]
    found = places[masked(crcs) == words[places + 8]]
    return int(found[0]) if len(found) else None


class RecordReader:
    """Yields the records of one file. Each damaged stretch is one bad record, and reading goes on after it."""

    def __init__(self, content: ShardContent) -> None:
        self._content = content
        self._blocks = iter(content)
        self._buffer = b""
        self._start = 0  # The buffer's offset in the file.
        self._at = 0  # In the buffer; beyond its end after a skip.

    def __iter__(self) -> Iterator[Record]:
        while self._have(HEADER_BYTES):
            offset = self._start + self._at
            size, checksum = _HEADER.unpack_from(self._buffer, self._at)
            if masked(crc32c(self._buffer[self._at : self._at + 8])) != checksum:
                found = self._seek_header()
                after = f"the next record is at offset {self._start + self._at}" if found else "no record follows"
                yield offset, bad_record("corrupt", offset, f"the record's length fails its checksum, and {after}")
                if not found:
                    return
            elif size > MAX_RECORD_BYTES:
                cause = f"the record has {size:,} bytes, and the limit is {MAX_RECORD_SIZE}"
                yield offset, bad_record("too_large", offset, cause)
                self._at += HEADER_BYTES + size + _CHECKSUM.size
            elif self._have(HEADER_BYTES + size + _CHECKSUM.size):
                end = self._at + HEADER_BYTES + size
                data = self._buffer[end - size : end]
                self._at = end + _CHECKSUM.size
                if masked(crc32c(data)) == _CHECKSUM.unpack_from(self._buffer, end)[0]:
                    yield offset, data
                else:
                    yield offset, bad_record("corrupt", offset, "the record's data fails its checksum")
            else:
                break
        offset = self._start + self._at
        if fault := self._content.fault:
            yield offset, bad_record(fault.reason, offset, f"{fault.cause}, so any records from here on are lost")
        elif self._at < len(self._buffer):
            yield offset, bad_record("truncated", offset, "the file ends in the middle of a record")

    def _have(self, size: int) -> bool:
        """Buffers the next `size` bytes, and returns whether the file has so many."""
        if self._at + size <= len(self._buffer):
            return True
        while self._at > len(self._buffer):
            self._start, self._at = self._start + len(self._buffer), self._at - len(self._buffer)
            if (block := next(self._blocks, None)) is None:
                self._buffer, self._at = b"", 0
                return False
            self._buffer = block
        parts = [self._buffer[self._at :]]
        held = len(parts[0])
        while held < size and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            held += len(block)
        self._buffer, self._start, self._at = b"".join(parts), self._start + self._at, 0
        return held >= size

    def _seek_header(self) -> bool:
        self._at += 1
        while self._have(HEADER_BYTES):
            window = self._buffer[self._at : self._at + _SEARCH_BYTES]
            if (found := find_header(window)) is not None:
                self._at += found
                return True
            self._at += len(window) - HEADER_BYTES + 1
        return False
