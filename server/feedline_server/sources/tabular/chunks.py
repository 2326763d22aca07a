"""What a format's parser takes and gives.

A parser yields chunks of rows as Arrow tables, file after file. It need not know the final types, which come from all
chunks together:

- A column may be `null` in one chunk, `int64` in the next and `float64` in a third. Nulls are missing values.
- Numbers, `bool`, `string`, `binary` and their large forms are allowed, alone or in lists. A `list` whose length never
  varies gives a fixed shape; one whose length does gives a padded field with lengths.
- Structs become one field for each member, as `a.b`. Dictionaries, times and decimals are converted.
- Bytes that had better stay in the source file are given as an `EXTENT`, which is read when its sample is.
- A bad row keeps its place, with nulls.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from feedline_server.core.errors import BadSampleError
from feedline_server.host.progress import Advance
from feedline_server.storage import Place, State

MAX_RECORD_BYTES = 256 << 20
MAX_COLUMNS = 100_000
MAX_NESTING = 32

EXTENT = pa.struct([("feedline.offset", pa.int64()), ("feedline.size", pa.int64())])
"""Stands for `binary`, in the chunk's own file. One column may be an extent in some chunks and `binary` in others."""

# Flags in an Arrow field's metadata, with any value.
IMAGE = b"feedline.image"
"""The bytes are encoded images, which pipelines decode without being told."""
SQUEEZE = b"feedline.squeeze"
"""The format has no scalars: if the innermost lists never hold more than one value, that level is dropped, and an
empty one is a missing value."""
VARYING = b"feedline.varying"
"""The outermost lists count as varying in length, even if all in this data have the same."""


@dataclass(frozen=True)
class DataFile:
    path: Place
    name: str
    """Relative to the source's root: for keys, messages and fingerprints."""
    size: int
    modified: int = 0
    """In nanoseconds; for an object, its version."""

    @property
    def state(self) -> State:
        return State(self.size, self.modified)


@dataclass(frozen=True)
class Chunk:
    file: DataFile
    rows: int
    table: pa.Table
    """Has `rows` rows, unless it has no columns. Some tens of MB at most, so that indexing needs little memory."""
    bad: dict[int, BadSampleError] = field(default_factory=dict)
    """By row within the chunk. The cause says where in the file, as `line 7: ...` or `offset 4096: ...`."""


@dataclass
class Scan:
    """What a parser may use while it runs."""

    advance: Advance
    """Takes bytes of the source files, which should add up to their sizes."""
    scratch: Path
    """An empty folder in the cache, removed afterwards."""
    notes: list[str] = field(default_factory=list)
    """For the start-up summary. They are kept with the index."""
    companions: set[DataFile] = field(default_factory=set)
    """Files that only add fields to the rows of other files."""
    corrected: set[str] = field(default_factory=set)
    """A fixed word for each rule that makes the samples differ from what version 1 of the index gave for the same
    bytes. They go into the fingerprints, so that a state or a cache of the other samples does not fit."""


Chunks = Iterator[Chunk]
