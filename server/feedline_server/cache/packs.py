"""Writes and reads packs. A pack holds the samples of one or more inputs, appears whole, and never changes.

A pack is a TFRecord file. Each sample is two records, a head with its small values and a body with the others, so that
labels can be read without pixels. A sample with a large image may have a third record, its *checkpoints*: the checksum
of the body up to the end of every 4,096 bytes and of the last, as uint32. They let the rows of a crop be checked alone.

Four records follow the samples: the inputs, the samples' places, a description in JSON, and the offset of the first of
these four.
"""

import contextlib
import json
import os
import struct
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from feedline_server.cache.encoding import Form, SampleEncoder, bad_head
from feedline_server.core.errors import BadSampleError
from feedline_server.core.nesting import Array, Nesting, ObservedSchema
from feedline_server.host.locks import try_lock
from feedline_server.storage.tfrecord_frames import HEADER_BYTES, TRAILER_BYTES, crc32c, header_of, trailer_of

VERSION = 1
PACK, PART = ".pack", ".part"
PLACE = np.dtype([("offset", "<i8"), ("head", "<u4"), ("body", "<u4"), ("head_crc", "<u4"), ("body_crc", "<u4")])
"""Where a sample's records begin, and the size and checksum of each one's data."""
KEY = np.dtype([("name", "S8"), ("stamp", "S8")])
"""Identifies an input by two digests: of what it is, and of its state, such as its file's size and time."""
_INPUT = np.dtype([("key", KEY), ("samples", "<i8"), ("bad", "<i8")])
_PLACE = struct.Struct("<qIIII")
FRAME_BYTES = HEADER_BYTES + TRAILER_BYTES
_LAST_BYTES = FRAME_BYTES + 8
_CHECKPOINT_BYTES = 4096


class DamagedError(Exception):
    """A pack is missing, or fails a checksum."""

    def __str__(self) -> str:
        return "a file there fails its checksum"


@dataclass(frozen=True)
class Pack:
    """The tables at the end of a pack file, which say what it holds and where."""

    path: Path
    keys: NDArray[Any]
    counts: NDArray[np.int64]
    bad: NDArray[np.int64]
    """How many of each input's samples are bad."""
    places: NDArray[Any]
    forms: Sequence[Form]
    observed: ObservedSchema
    size: int
    samples_end: int
    dependencies: Mapping[str, str] | None
    """What the code depended on. It is None in packs of the first release, which kept no such record."""


class PartFile:
    """A temporary file that becomes `path` when it is committed, and is removed otherwise.

    Nothing is flushed to the disk. A file that a power cut damages fails its checksum, and is computed again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        handle = None
        while handle is None:  # A sweep may mistake the new file for a killed writer's, and remove it.
            handle = try_lock(part := path.with_name(uuid.uuid4().hex + PART))
        self._part, self._file = part, open(handle, "wb", buffering=1 << 20)  # noqa: SIM115

    def write(self, *parts: bytes) -> None:
        self._file.writelines(parts)

    def commit(self) -> None:
        self._file.flush()
        self._part.rename(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._part.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Flushing the rest of the buffer may meet the same full disk.
            self._file.close()


class PackWriter(PartFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._encoder, self._observed = SampleEncoder(), ObservedSchema()
        self._places, self._inputs = bytearray(), bytearray()
        self._before_input = self._bad = 0
        self.samples = self.size = 0

    def add(self, nesting: Nesting, values: Mapping[str, Array]) -> None:
        """Appends a sample, or raises `MisfitError` if its fields do not match those of the earlier samples."""
        self._observed.add(nesting, values)
        head, body = self._encoder.encode(values)
        self._add(head, body, with_checkpoints=any(map(_is_large_image, values.values())))

    def add_bad(self, error: BadSampleError) -> None:
        self._add([bad_head(error)], [])
        self._bad += 1

    def end_input(self, key: bytes) -> None:
        """Assigns the samples that were added since the last call to the input with this `KEY`."""
        self._inputs += key + struct.pack("<qq", self.samples - self._before_input, self._bad)
        self._before_input, self._bad = self.samples, 0

    def commit(self, dependencies: Mapping[str, str] | None = None) -> None:
        start = self.size
        about = {"version": VERSION, "forms": [*self._encoder.forms], "signature": self._observed.to_plain()}
        about["dependencies"] = dependencies
        for data in (self._inputs, self._places, json.dumps(about).encode(), struct.pack("<q", start)):
            self._record([bytes(data)])
        super().commit()

    def _add(self, head: Sequence[bytes], body: Sequence[bytes], *, with_checkpoints: bool = False) -> None:
        offset, (head_size, head_crc) = self.size, self._record(head)
        checkpoints = _checkpoints(b"".join(body)) if with_checkpoints else []
        body_size, body_crc = self._record(body, checkpoints[-1] if checkpoints else None)
        if checkpoints:
            self._record([struct.pack(f"<{len(checkpoints)}I", *checkpoints)])
        self._places += _PLACE.pack(offset, head_size, body_size, head_crc, body_crc)
        self.samples += 1

    def _record(self, parts: Sequence[bytes], crc: int | None = None) -> tuple[int, int]:
        size, crc = sum(map(len, parts)), reduce(google_crc32c.extend, parts, 0) if crc is None else crc
        self.write(header_of(size), *parts, trailer_of(crc))
        self.size += size + FRAME_BYTES
        return size, crc


def _is_large_image(value: Array) -> bool:
    return value.dtype == np.uint8 and value.shape[2:] == (3,) and value.nbytes > 4 * _CHECKPOINT_BYTES


def _checkpoints(body: bytes) -> list[int]:
    blocks = (body[at : at + _CHECKPOINT_BYTES] for at in range(0, len(body), _CHECKPOINT_BYTES))
    return list(accumulate(blocks, google_crc32c.extend, initial=0))[1:]


def load_pack(path: Path) -> Pack:
    """Reads a pack's tables. Raises `FileNotFoundError` if the file is missing, and `DamagedError` if it is damaged."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        (last,) = _records(os.pread(file.fileno(), _LAST_BYTES, max(size - _LAST_BYTES, 0)), 1)
        (start,) = struct.unpack("<q", last)
        if not 0 <= start < size:
            raise DamagedError
        file.seek(start)
        inputs, places, about, _ = _records(file.readall(), 4)
    plain, table = json.loads(about), np.frombuffer(inputs, _INPUT)
    if plain["version"] != VERSION:
        raise DamagedError
    forms = [tuple(map(tuple, form)) for form in plain["forms"]]
    observed = ObservedSchema.from_plain(plain["signature"])
    inputs_and_places = table["key"].copy(), table["samples"], table["bad"], np.frombuffer(places, PLACE)
    return Pack(path, *inputs_and_places, forms, observed, size, start, plain.get("dependencies"))


def spans_of(places: NDArray[Any], with_body: bool) -> NDArray[np.int64]:
    """Returns how many bytes to read for the sample at each `PLACE`, from the start of its head's data."""
    heads = places["head"].astype(np.int64)
    return heads + FRAME_BYTES + places["body"] if with_body else heads


def read_sample(path: str, place: Sequence[int], with_body: bool, into: NDArray[np.uint8]) -> bool:
    """Reads the bytes of `spans_of`. Returns False if they fail their checksums, or if the pack is missing."""
    offset, head_size, _, head_crc, body_crc = place
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        size = os.preadv(file.fileno(), [into.data], offset + HEADER_BYTES)
        head, body = into[:head_size], into[head_size + FRAME_BYTES :]
        return size == len(into) and crc32c(head) == head_crc and (not with_body or crc32c(body) == body_crc)
    return False


def sound_pack(path: Path, advance: Callable[[int], None] = lambda size: None) -> Pack | None:
    """Checks every byte of a pack, its frames included. Returns None if the pack is missing or damaged."""
    with contextlib.suppress(DamagedError, FileNotFoundError), path.open("rb", buffering=1 << 20) as file:
        pack = load_pack(path)
        bounds = pairwise([*pack.places["offset"].tolist(), pack.samples_end])
        for (start, end), size in zip(bounds, spans_of(pack.places, with_body=True).tolist(), strict=True):
            _records(file.read(end - start), 3 if end - start > size + FRAME_BYTES else 2)
            advance(end - start)
        return pack
    return None


def _records(data: bytes, count: int) -> list[bytes]:
    """Splits `data` into exactly `count` verified records."""
    records, at = [], 0
    for _ in range(count):
        size, start = int.from_bytes(data[at : at + 8], "little"), at + HEADER_BYTES
        header, record = data[at:start], data[start : start + size]
        at = start + size + TRAILER_BYTES
        if header != header_of(size) or data[start + size : at] != trailer_of(crc32c(record)):
            raise DamagedError
        records.append(record)
    if at != len(data):
        raise DamagedError
    return records
