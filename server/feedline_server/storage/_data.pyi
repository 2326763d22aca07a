"""The native data path. Its sources are in server/native/data. It does its work without the GIL."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]
_Numbers: TypeAlias = NDArray[np.int64]

class PackFiles:
    """The packs of one cache, numbered as they are added.

    `read` and `map` take each row's pack, the bytes of its `PLACE`, and where its bytes start in the buffer. They go
    through the rows in `order`, as the accesses of an `AccessRun`.
    """

    def __init__(self, most_mapped: int) -> None:
        """No pack is mapped while the process has `most_mapped` files mapped."""

    def __len__(self) -> int: ...
    def add(self, path: bytes) -> None: ...
    def unmap(self, pack: int) -> None: ...
    def read(
        self,
        order: _Numbers,
        packs: _Numbers,
        places: _Bytes,
        buffer: _Bytes,
        starts: _Numbers,
        cursor: _Numbers,
        with_body: bool,
        mapped: bool,
    ) -> int:
        """Reads and checks samples until one fails, and returns how many it has read."""

    def map(
        self, order: _Numbers, packs: _Numbers, places: _Bytes, buffer: _Bytes, starts: _Numbers, cursor: _Numbers
    ) -> MappedSamples | None:
        """Reads and checks the heads, and brings the bodies into memory. Returns None if any sample fails."""

class MappedSamples:
    def copy(self, offsets: _Numbers, sizes: _Numbers, buffer: _Bytes) -> bool:
        """Copies some bytes of each row's sample, one after another. Returns False if any are damaged."""

    def checked_bytes(self) -> object:
        """Returns a capsule for `_native.render_deferred`."""

def read_heads(
    buffer: _Bytes,
    starts: _Numbers,
    sizes: _Numbers,
    packs: _Numbers,
    lists: _Numbers,
    listed: _Numbers,
    forms: _Numbers,
    out: _Numbers,
) -> list[int]:
    """Does what `_read_heads` in cache/stored_samples.py does."""

def fill_rows(buffer: _Bytes, starts: _Numbers, sizes: _Numbers, out: NDArray[np.generic]) -> None:
    """Copies pieces of the buffer into the rows of `out`, and pads them with zeros."""

def join_ranges(buffer: _Bytes, starts: _Numbers, stops: _Numbers, out: _Bytes) -> None:
    """Copies ranges of the buffer to `out`, end to end."""

def fill_packed_rows(
    tokens: NDArray[np.uint16] | NDArray[np.uint32],
    has_loss: NDArray[np.bool_] | None,
    counts: _Numbers,
    sizes: _Numbers,
    width: int,
    pad_id: int,
    input_ids: _Numbers | None = None,
    labels: _Numbers | None = None,
    position_ids: _Numbers | None = None,
    segment_ids: _Numbers | None = None,
) -> None:
    """Does what `fill_packed_rows` in sources/packed.py does."""

class MappedFile:
    """A whole file, mapped read-only, for this module's functions to read. The descriptor may be closed at once."""

    def __init__(self, descriptor: int) -> None: ...
    @property
    def size(self) -> int: ...

def gather(
    file: MappedFile,
    checksums: MappedFile,
    first_checksum: int,
    seeds: NDArray[np.uint32],
    offsets: NDArray[np.int64],
    sizes: NDArray[np.int64] | int,
    out: NDArray[np.uint8],
) -> bool:
    """Copies ranges of a `CheckedFile` to `out`. Returns False if they are damaged, cut off or unreadable."""

def chunk_checksums(data: bytes, out: NDArray[np.uint32]) -> None:
    """Writes the CRC-32C of each 128 bytes."""

def snappy_restarts(stream: bytes) -> bytes:
    """Returns the rows of `columnar.snappy.restarts`, as `int64`. Raises a ValueError if the stream is cut off."""

# Reads each file `folder + name` whose size is positive, and follows the `cursor` of an `AccessRun`. It stops at the
# first file that cannot be read or has another size. Files that it has not read are None.
def read_files(
    folder: bytes, names: Sequence[bytes], sizes: NDArray[np.int64], cursor: NDArray[np.int64]
) -> list[bytes | None]: ...

# Copies between arrays that do not overlap, past the processor's caches.
def copy(to: NDArray[np.uint8], source: NDArray[np.uint8]) -> None: ...
