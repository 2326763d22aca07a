"""Measures the whole numbers in a record before it is parsed, since each may grow from one byte to eight."""

from collections.abc import Iterator

import numpy as np

_SIZED = 2  # The wire type of messages, bytes and packed numbers.
_WINDOW_BYTES = 4 << 20
# The field numbers that lead to the packed values of an Int64List, in the context and in the feature lists.
_PATHS = ((1, 1, 2, 3, 1), (2, 1, 2, 1, 3, 1))


def int64_bytes(record: bytes) -> int:
    """Returns the bytes that the packed whole numbers of an Example take as int64. Faults are left to the parser."""
    count = 0
    for packed in (packed for path in _PATHS for packed in _at(memoryview(record), path)):
        for start in range(0, len(packed), _WINDOW_BYTES):
            count += int(np.count_nonzero(np.frombuffer(packed[start : start + _WINDOW_BYTES], np.uint8) < 0x80))
    return 8 * count


def _at(message: memoryview, path: tuple[int, ...]) -> Iterator[memoryview]:
    if not path:
        yield message
        return
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 != _SIZED:
            return
        size, at = _varint(message, at)
        if tag >> 3 == path[0]:
            yield from _at(message[at : at + size], path[1:])
        at += size


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return 0, len(data)
