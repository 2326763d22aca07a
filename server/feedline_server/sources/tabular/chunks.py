"""The interface between the parser of a format and the index.

A parser yields chunks of rows as Arrow tables, file after file. It need not know the final types, which come from all
chunks together:

- A column may be `null` in one chunk, `int64` in the next and `float64` in a third. Nulls are missing values.
- Numbers, `bool`, `string`, `binary` and their large forms are allowed, alone or in lists. A `list` whose length never
  varies gives a fixed shape. One whose length varies gives a padded field with lengths.
- Structs become one field for each member, as `a.b`. Dictionaries, times and decimals are converted.
- Large bytes can stay in the source file as a `leaves.EXTENT`, which is read when its sample is.
- A bad row keeps its place, with nulls.
"""

import errno
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ByteSize

from feedline_server.core.errors import BadSampleError, PipelineError, few
from feedline_server.storage import FileState, Place

if TYPE_CHECKING:
    import pyarrow as pa

MAX_RECORD_BYTES = 256 << 20
MAX_RECORD_SIZE = ByteSize(MAX_RECORD_BYTES).human_readable(separator=" ")
MAX_COLUMNS = 100_000
MAX_NESTING = 32
CHUNK_BYTES = 32 << 20
# A row has a place for every field, so keys that are really data, such as ids, would make the index quadratic.
MAX_EMPTY_PLACES = 100_000_000
MAX_PLACES_PER_VALUE = 1000
WRITE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
"""These errors come from the cache, and not from the file that is being parsed."""
# Flags in an Arrow field's metadata, with any value.
IMAGE = b"feedline.image"
"""Marks bytes as encoded images, which pipelines decode without being told."""
SQUEEZE = b"feedline.squeeze"
"""Marks a format without scalars. If the innermost lists never hold more than one value, that level is dropped, and an
empty list is a missing value."""
VARYING = b"feedline.varying"
"""Marks the outermost lists as varying in length, even if they all have the same length in this data."""
NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "D": 86_400 * 10**9}
NOT_A_TIME = -(2**63)  # NumPy uses the same number.


@dataclass(frozen=True)
class DataFile:
    """One file of a source, as it was when it was listed."""

    path: Place
    name: str
    """The path from the source's root, which keys, messages and fingerprints use."""
    size: int
    modified: int = 0
    """The modification time in nanoseconds, or an object's version."""

    @property
    def state(self) -> FileState:
        return FileState(self.size, self.modified)


@dataclass(frozen=True)
class TableChunk:
    """Consecutive rows of one file, as a parser yields them."""

    file: DataFile
    rows: int
    table: "pa.Table"
    """The rows, unless they have no columns. A table takes some tens of MB at most, so indexing needs little memory."""
    bad: dict[int, BadSampleError] = field(default_factory=dict)
    """The bad rows, by their number in the chunk. A cause begins with the place, as `line 7:` or `offset 4096:`."""


@dataclass
class TableScan:
    """What a parser reports to, and may use, while it reads the files."""

    advance: Callable[[int], None]
    """Reports progress in bytes of the source files, which should add up to their sizes."""
    scratch: Path
    """An empty folder in the cache, which is removed afterwards."""
    notes: list[str] = field(default_factory=list)
    """Lines for the start-up summary, which are kept with the index."""
    companions: set[DataFile] = field(default_factory=set)
    """Files that only add fields to the rows of other files."""
    corrected: set[str] = field(default_factory=set)
    """A fixed word for each rule that makes the samples differ from what release 0.1.0 gave for the same bytes. The
    words go into the fingerprints, so that a state or cache of those other samples does not fit."""
    room: int | None = None
    """The bytes that --memory leaves for a page or a batch that has to be read whole."""
    _files_by_note: dict[str, dict[str, None]] = field(default_factory=dict)

    def note(self, text: str, file: DataFile) -> None:
        """Notes something about one file. The summary says it once, however many files it holds for."""
        self._files_by_note.setdefault(text, {})[file.name] = None

    def warn(self, text: str, file: DataFile) -> None:
        """Makes a note, and logs it at once, since the user may rather act on it than wait for the index."""
        if text not in self._files_by_note:
            logging.getLogger("feedline").warning("%s: %s.", file.name, text)
        self.note(text, file)

    def has_room(self, size: int) -> bool:
        return self.room is None or size <= self.room

    def require_room(self, size: int, file: DataFile, cause: str, remedy: str) -> None:
        """Refuses a file of which so many bytes would have to be in memory at once, before they are allocated."""
        if not self.has_room(size):
            raise PipelineError(
                f"{file.name}: {cause}. Indexing that takes up to {size >> 20:,} MiB, and --memory has room for "
                f"{(self.room or 0) >> 20:,}. Raise it, or {remedy}"
            )

    def summary(self) -> list[str]:
        return [f"{few(files, shown=1)}: {text}" for text, files in self._files_by_note.items()] + self.notes


Chunks = Iterator[TableChunk]
