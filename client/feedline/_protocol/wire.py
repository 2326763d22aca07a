"""Encodes batches as the protocol's chunks, and decodes them.

Chunks are taken and given as serialized bytes. Going through protobuf would copy every payload twice more, so the
`data` field is framed here.
"""

import io
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from feedline._protocol.batch import BadSample
from feedline._protocol.errors import FeedlineError, InvalidRequestError
from feedline._protocol.recycling import Recycler
from feedline._protocol.schema import (
    DTYPE_NAMES,
    DTYPES,
    FieldSpec,
    Structure,
    leaves,
    structure_from_message,
    structure_to_message,
)
from feedline.v1 import feedline_pb2 as pb

CHUNK_BYTES = 2 << 20  # Smaller messages cost more in Python and in waking threads, and larger ones in cache misses.
MAX_BATCH_BYTES = 2 << 30
MAX_UPLOAD_BYTES = 256 << 20  # The size of a LoadBatchRequest.
MAX_KEYS_PER_CALL = 10_000
_UNLOCKED_BYTES = 256 << 10  # A shorter copy takes less time than getting the GIL back may.
_MAX_HEADERS = 1 << 16  # The most batches that may start in one chunk.
_MAX_DIMENSIONS = 32  # The limit of NumPy 1.
_HEADER_TAG = pb.Chunk.HEADERS_FIELD_NUMBER << 3 | 2
_DATA_TAG = pb.Chunk.DATA_FIELD_NUMBER << 3 | 2
_INT64 = np.dtype("<i8")
_Empty: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
Borrow: TypeAlias = Callable[[pb.Loan, int], NDArray[np.uint8]]
"""Maps so many bytes of a loan of shared memory."""


@dataclass
class Payload:
    """A batch in its flat form, with one array for each leaf of the features and labels.

    A server may also make a *run* of several batches one payload, which the decoder cuts up again. Python's cost is
    for each payload, and in shared memory that would be most of what a quick batch costs.
    """

    ids: NDArray[np.int64]
    valid: NDArray[np.bool_]
    arrays: list[NDArray[Any]]
    lengths: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    errors: list[BadSample] = field(default_factory=list)
    structure: tuple[Structure, Structure] | None = None  # Features and labels, if the batch declares its own.
    storage_seconds: float = 0.0
    decode_seconds: float = 0.0
    network_seconds: float = 0.0
    nbytes: int = 0  # The size of `arrays` on the wire. Encoding and decoding both set it.
    rows_left_out: int = 0  # By how many rows bad samples have shortened the batch.
    loans: dict[int, pb.Loan] = field(default_factory=dict)  # By their index, the arrays that go in shared memory.
    batches: int = 1

    @property
    def rows_asked(self) -> int:
        """The rows that the batch would have if none of its samples were bad."""
        return len(self.ids) + self.rows_left_out


def encode(payloads: Sequence[Payload], specs: Sequence[FieldSpec]) -> Iterator[tuple[bytes, bool]]:
    """Yield each serialized chunk of some batches, and whether it is the last.

    A message costs far more than the bytes of a small batch do, so small batches share chunks.
    """
    headers, contents = zip(*(_flatten(payload, specs) for payload in payloads), strict=True)
    parts = [part for content in contents for part in content]
    opening, left = pb.Chunk(headers=headers).SerializeToString(), sum(map(len, parts))
    for pieces, size in _cut(parts):
        left -= size
        # Protobuf messages merge when they are joined, so the headers can share the first chunk.
        yield _joined([memoryview(opening + _data_prefix(size)), *pieces]), left == 0
        opening = b""


def _flatten(payload: Payload, specs: Sequence[FieldSpec]) -> tuple[pb.BatchHeader, list[memoryview]]:
    header = pb.BatchHeader(
        rows=len(payload.ids),
        rows_left_out=payload.rows_left_out,
        errors=[pb.BadSample(**vars(error)) for error in payload.errors],
        timing=pb.Timing(
            storage_seconds=payload.storage_seconds,
            decode_seconds=payload.decode_seconds,
            network_seconds=payload.network_seconds,
        ),
    )
    if payload.structure is not None:
        features, labels = map(structure_to_message, payload.structure)
        header.MergeFrom(pb.BatchHeader(features=features, labels=labels))
    parts = [_bytes_of(payload.ids), _bytes_of(payload.valid)]
    payload.nbytes = lent_bytes = 0
    for index, (spec, array) in enumerate(zip(specs, payload.arrays, strict=True)):
        if (loan := payload.loans.get(index)) is None:
            parts.append(_pack_text(array, spec) if spec.is_text else _bytes_of(array))
            size = len(parts[-1])
        else:
            lent_bytes += (size := array.nbytes)
        header.arrays.add(name=spec.name, dtype=DTYPE_NAMES[spec.dtype], shape=array.shape, byte_size=size, loan=loan)
        payload.nbytes += size
    for name, lengths in payload.lengths.items():
        parts.append(_bytes_of(lengths))
        header.lengths.add(name=name, dtype="int64", shape=lengths.shape, byte_size=lengths.nbytes)
    if sum(map(len, parts)) + lent_bytes > MAX_BATCH_BYTES:
        raise InvalidRequestError(f"a batch came to more than {MAX_BATCH_BYTES >> 30} GiB, the limit; lower batch_size")
    return header, parts


class ChunkDecoder:
    """Puts the chunks of one call together again, and checks them against the declared fields before it allocates.

    The call has asked for `rows` rows. With a `batch_size`, each batch must account for that many, or for all the rest.
    A call that can `borrow` also takes runs of batches.
    """

    def __init__(
        self,
        specs: Sequence[FieldSpec],
        recycler: Recycler | None = None,
        rows: float = math.inf,
        batch_size: int | None = None,
        borrow: Borrow | None = None,
    ) -> None:
        self._specs = specs
        self._empty_array: _Empty = np.empty if recycler is None else recycler.empty
        self._borrow = borrow
        self._rows_left, self._batch_size = rows, batch_size
        self._begun: list[tuple[Payload, pb.BatchHeader, Sequence[FieldSpec]]] = []
        self._unfilled: deque[memoryview] = deque()
        self._started = 0.0

    def feed(self, chunk: bytes) -> list[Payload] | pb.Progress:
        """Take one serialized chunk. Return the batches that it completes, or the progress that it reports."""
        rest, data = _split(chunk)
        if rest:
            try:
                message = pb.Chunk.FromString(rest)
            except DecodeError as error:
                raise _malformed(str(error)) from None
            if message.HasField("progress"):
                return message.progress
            if message.headers:
                self._begin(message.headers)
            data = data or memoryview(message.data)
        self._fill(data)
        if self._unfilled:
            return []
        begun, self._begun = self._begun, []
        return [batch for each in begun for batch in self._batches_in(self._finish(*each))]

    def _begin(self, headers: Sequence[pb.BatchHeader]) -> None:
        if self._begun:
            raise _malformed("a batch began before the last one had ended")
        if len(headers) > _MAX_HEADERS:
            raise _malformed(f"{len(headers):,} batches began at once")
        sizes = (9 * h.rows + sum(array.byte_size for array in [*h.arrays, *h.lengths]) for h in headers)
        if sum(sizes) > MAX_BATCH_BYTES:
            raise _malformed(f"it is larger than the limit of {MAX_BATCH_BYTES >> 30} GiB")
        for header in headers:
            due = min(self._rows_left, self._batch_size or math.inf)
            rows = header.rows + header.rows_left_out
            if self._borrow and self._batch_size and rows > due and not header.errors:
                due = min(self._rows_left, -(-rows // self._batch_size) * self._batch_size)
            if rows > due or (self._batch_size and rows < due):
                raise _malformed(f"it has {rows:,} rows where {due:,} were asked for")
            if header.rows_left_out > len(header.errors) or (header.rows_left_out and not header.rows):
                raise _malformed(f"it lacks {header.rows_left_out:,} of its {rows:,} rows")
            self._rows_left -= rows
        self._started = time.monotonic()
        for header in headers:
            self._begun.append((payload := self._empty(header), header, self._specs))
            sent = (array for index, array in enumerate(payload.arrays) if index not in payload.loans)
            arrays = [payload.ids, payload.valid, *sent, *payload.lengths.values()]
            self._unfilled.extend(_bytes_of(array) for array in arrays if array.size)

    def _empty(self, header: pb.BatchHeader) -> Payload:
        structure = None
        if header.HasField("features"):
            structure = structure_from_message(header.features), structure_from_message(header.labels)
            self._specs = leaves(structure)
        if len(header.arrays) != len(self._specs):
            raise _malformed(f"{len(header.arrays)} arrays came for {len(self._specs)} fields")
        rows = header.rows
        if header.lengths and len({array.name for array in header.lengths}) < len(header.lengths):
            raise _malformed("a field's lengths came twice")
        if any(bad.row >= rows + header.rows_left_out for bad in header.errors):
            raise _malformed(f"a bad sample lies outside its {rows} rows")
        return Payload(
            ids=np.empty(rows, np.int64),
            valid=np.empty(rows, np.bool_),
            arrays=[
                _allocate(array, spec, rows, self._empty_array, self._borrow)
                for array, spec in zip(header.arrays, self._specs, strict=True)
            ],
            lengths={array.name: _allocate(array, FieldSpec(array.name, _INT64, ()), rows) for array in header.lengths},
            errors=[BadSample(bad.row, bad.id, bad.key, bad.reason, bad.cause) for bad in header.errors],
            rows_left_out=header.rows_left_out,
            structure=structure,
            storage_seconds=header.timing.storage_seconds,
            decode_seconds=header.timing.decode_seconds,
            network_seconds=header.timing.network_seconds,
            nbytes=sum(array.byte_size for array in header.arrays),
            loans={index: array.loan for index, array in enumerate(header.arrays) if array.HasField("loan")},
        )

    def _fill(self, data: memoryview) -> None:
        while data:
            if not self._unfilled:
                raise _malformed("it has more data than its header says")
            target = self._unfilled.popleft()
            data = data[(size := _copy(data, target)) :]
            if size < len(target):
                self._unfilled.appendleft(target[size:])

    def _finish(self, payload: Payload, header: pb.BatchHeader, specs: Sequence[FieldSpec]) -> Payload:
        for index, spec in enumerate(specs):
            if spec.is_text:
                payload.arrays[index] = _unpack_text(payload.arrays[index], spec, tuple(header.arrays[index].shape))
        payload.network_seconds += time.monotonic() - self._started
        return payload

    def _batches_in(self, payload: Payload) -> list[Payload]:
        """Cut a run into batches. Only a loan that may be kept is shared, so one batch holds no other memory."""
        rows, loans = len(payload.ids), payload.loans
        if rows <= (size := self._batch_size or rows):
            for index in (index for index, loan in loans.items() if loan.short_term):
                payload.arrays[index] = self._copied(payload.arrays[index])
            return [payload]

        def cut(array: NDArray[Any], *, is_kept: bool = False) -> list[NDArray[Any]]:
            parts = [array[start : start + size] for start in range(0, rows, size)]
            return parts if is_kept else list(map(self._copied, parts))

        kept = {index for index, loan in loans.items() if not loan.short_term}
        arrays = [cut(array, is_kept=index in kept) for index, array in enumerate(payload.arrays)]
        lengths = {name: cut(column) for name, column in payload.lengths.items()}
        return [
            Payload(
                ids,
                valid,
                [parts[number] for parts in arrays],
                {name: parts[number] for name, parts in lengths.items()},
                structure=payload.structure,
                storage_seconds=payload.storage_seconds,
                decode_seconds=payload.decode_seconds,
                network_seconds=payload.network_seconds,
                nbytes=payload.nbytes * (number * size + len(ids)) // rows - payload.nbytes * number * size // rows,
                loans=loans,
            )
            for number, (ids, valid) in enumerate(zip(cut(payload.ids), cut(payload.valid), strict=True))
        ]

    def _copied(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.nbytes < _UNLOCKED_BYTES or array.dtype.hasobject:
            return array.copy()
        np.copyto(copy := self._empty_array(array.shape, array.dtype), array)
        return copy


def _allocate(
    array: pb.Array, spec: FieldSpec, rows: int, empty: _Empty = np.empty, borrow: Borrow | None = None
) -> NDArray[Any]:
    shape, declared = tuple(array.shape), (rows, *spec.shape)
    fits = len(shape) == len(declared) and all(want in (None, size) for size, want in zip(shape, declared, strict=True))
    if not fits or DTYPES.get(array.dtype) != spec.dtype:
        raise _malformed(f"{spec.name!r} came as {array.dtype}{list(shape)}, not as {rows} rows of {spec}")
    count = math.prod(shape)
    # An array with a side of 0 takes no bytes, whatever its other sides claim.
    if len(shape) > _MAX_DIMENSIONS or (not count and math.prod(filter(None, shape)) > MAX_BATCH_BYTES):
        raise _malformed(f"{spec.name!r} has the shape {list(shape)}")
    if (is_lent := array.HasField("loan")) and (borrow is None or spec.is_text or not count):
        raise _malformed(f"{spec.name!r} came in shared memory, which was not asked for")
    if spec.is_text and array.byte_size >= count * _INT64.itemsize:
        return np.empty(array.byte_size, np.uint8)
    if not spec.is_text and array.byte_size == count * spec.dtype.itemsize:
        if is_lent and borrow is not None:
            return borrow(array.loan, array.byte_size).view(spec.dtype).reshape(shape)
        return empty(shape, spec.dtype)
    raise _malformed(f"{spec.name!r} has {array.byte_size} bytes for the shape {list(shape)}")


def _pack_text(array: NDArray[Any], spec: FieldSpec) -> memoryview:
    items = array.ravel().tolist()
    if spec.dtype.kind == "U":
        items = list(map(str.encode, items))
    sizes = np.fromiter(map(len, items), _INT64, len(items))
    return memoryview(b"".join([sizes.tobytes(), *items]))


def _unpack_text(packed: NDArray[np.uint8], spec: FieldSpec, shape: tuple[int, ...]) -> NDArray[Any]:
    count = math.prod(shape)
    sizes, text = packed[: count * 8].view(_INT64), packed[count * 8 :].tobytes()
    bounds = [0, *np.cumsum(sizes).tolist()]
    if bounds[-1] != len(text) or ((sizes < 0) | (sizes > len(text))).any():
        raise _malformed(f"the lengths in {spec.name!r} do not add up")
    items = [text[start:end] for start, end in pairwise(bounds)]
    array = np.empty(count, object)
    try:
        array[:] = list(map(bytes.decode, items)) if spec.dtype.kind == "U" else items
    except UnicodeDecodeError:
        raise _malformed(f"{spec.name!r} is not UTF-8") from None
    return array.reshape(shape)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _cut(parts: list[memoryview]) -> Iterator[tuple[list[memoryview], int]]:
    """Regroup buffers into runs of CHUNK_BYTES, without copying them."""
    pieces: list[memoryview] = []
    size = 0
    for part in parts:
        while part:
            pieces.append(part[: CHUNK_BYTES - size])
            part = part[len(pieces[-1]) :]
            size += len(pieces[-1])
            if size == CHUNK_BYTES:
                yield pieces, size
                pieces, size = [], 0
    if pieces:
        yield pieces, size


def _copy(source: memoryview, target: memoryview) -> int:
    """Copy as many bytes as fit, and return their number. NumPy makes the large copies, since it releases the GIL."""
    if (size := min(len(source), len(target))) < _UNLOCKED_BYTES:
        target[:size] = source[:size]
    else:
        np.copyto(np.frombuffer(target, np.uint8, size), np.frombuffer(source, np.uint8, size))
    return size


def _joined(pieces: list[memoryview]) -> bytes:
    """Like `bytes.join`, which would hold the GIL. gRPC takes only `bytes`, and a reader can fill those in place."""
    if max(map(len, pieces)) < _UNLOCKED_BYTES:
        return b"".join(pieces)
    return io.BufferedReader(_PieceReader(pieces), buffer_size=1).read(sum(map(len, pieces)))


class _PieceReader(io.RawIOBase):
    def __init__(self, pieces: list[memoryview]) -> None:
        self._pieces = deque(pieces)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        piece = self._pieces.popleft()
        if (size := _copy(piece, target)) < len(piece):
            self._pieces.appendleft(piece[size:])
        return size


def _data_prefix(size: int) -> bytes:
    prefix = bytearray([_DATA_TAG])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def _split(chunk: bytes) -> tuple[bytes, memoryview]:
    """Split a chunk into its other fields and a view of its `data`. A chunk not laid out by `encode` stays whole."""
    start = 0
    while start < len(chunk) and chunk[start] in (_HEADER_TAG, _DATA_TAG):
        size, content = 0, start + 1
        for shift, byte in enumerate(chunk[content : content + 5]):
            size, content = size | (byte & 0x7F) << 7 * shift, content + 1
            if byte < 0x80:
                break
        else:
            break
        if chunk[start] == _DATA_TAG and size and content + size == len(chunk):
            return chunk[:start], memoryview(chunk)[content:]
        start = content + size
    return chunk, memoryview(b"")


def _malformed(why: str) -> FeedlineError:
    return FeedlineError(f"the server sent a malformed batch: {why}")
