"""Reads from the metadata of an Arrow file where its compressed buffers begin, which Arrow does not show.

Such a buffer begins with the size that it expands to. The metadata are FlatBuffers, as in Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, Self

import pyarrow as pa

# These are the places of fields in Footer, Message, DictionaryBatch and RecordBatch.
_DICTIONARIES, _BATCHES = 2, 3
_KIND, _HEADER, _BODY_BYTES = 1, 2, 3
_ID, _DATA, _IS_DELTA = 0, 1, 2
_BUFFERS, _COMPRESSION = 2, 3
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_CONTINUATION = b"\xff\xff\xff\xff"
_TRAILER_BYTES = 10  # The footer's size, and the file's mark.
_MOST_METADATA_BYTES = 256 << 20


class Message(NamedTuple):
    end: int
    is_batch: bool = False
    buffers: tuple[int, ...] = ()
    """The offsets in the file of its compressed buffers."""
    dictionary: int | None = None
    """The id of the dictionary that it gives or adds to."""
    is_delta: bool = False


class _Table:
    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = self._follow(pointer)
        self._fields = self._start - self._at("<i", self._start)

    def number(self, field: int, form: str) -> int:
        return self._at(form, place) if (place := self._place(field)) else 0

    def table(self, field: int) -> Self | None:
        return type(self)(self._data, place) if (place := self._place(field)) else None

    def structs(self, field: int, form: str) -> Iterator[tuple[Any, ...]]:
        if not (place := self._place(field)):
            return iter(())
        start = self._follow(place) + 4
        return struct.iter_unpack(form, self._data[start : start + self._at("<I", start - 4) * struct.calcsize(form)])

    def _place(self, field: int) -> int:
        entry = 4 + 2 * field
        offset = self._at("<H", self._fields + entry) if entry < self._at("<H", self._fields) else 0
        return offset and self._start + offset

    def _follow(self, pointer: int) -> int:
        return pointer + self._at("<I", pointer)

    def _at(self, form: str, place: int) -> int:
        return int(struct.unpack_from(form, self._data, place)[0])


def listed_messages(stream: BinaryIO, size: int) -> tuple[list[int], list[int]]:
    """Returns the offsets of the dictionaries and of the batches that a file's footer lists. Arrow has checked it."""
    stream.seek(size - _TRAILER_BYTES)
    footer_bytes = int.from_bytes(stream.read(4), "little")
    stream.seek(size - _TRAILER_BYTES - footer_bytes)
    footer = _Table(stream.read(footer_bytes))
    dictionaries, batches = ([at for (at,) in footer.structs(field, "<q16x")] for field in (_DICTIONARIES, _BATCHES))
    return dictionaries, batches


def message_at(stream: BinaryIO, offset: int) -> Message | None:
    """Returns None at the end of a stream, or where it is cut off, which Arrow reports."""
    stream.seek(max(offset, 0))
    if (prefix := stream.read(4)) == _CONTINUATION:
        prefix = stream.read(4)
    size = int.from_bytes(prefix, "little")
    if not 0 < size <= _MOST_METADATA_BYTES or len(data := stream.read(size)) < size:
        return None
    try:
        return _message(_Table(data), stream.tell())
    except struct.error:
        raise pa.ArrowInvalid(f"the message at byte {offset:,} is damaged") from None


def _message(message: _Table, body: int) -> Message:
    kind, header = message.number(_KIND, "<B"), message.table(_HEADER)
    found = Message(body + max(message.number(_BODY_BYTES, "<q"), 0), kind == _RECORD_BATCH)
    if header is not None and kind == _DICTIONARY_BATCH:
        found = found._replace(dictionary=header.number(_ID, "<q"), is_delta=bool(header.number(_IS_DELTA, "<B")))
        header = header.table(_DATA)
    if header is None or kind not in (_DICTIONARY_BATCH, _RECORD_BATCH) or header.table(_COMPRESSION) is None:
        return found
    return found._replace(buffers=tuple(body + at for at, size in header.structs(_BUFFERS, "<qq") if size))
