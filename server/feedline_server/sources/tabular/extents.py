"""Bytes that stay in their source file. In a field with any, each cell begins with a byte that says what it is."""

import os
import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.core.errors import StorageError
from feedline_server.sources.tabular.casting import as_bytes
from feedline_server.sources.tabular.chunks import EXTENT, DataFile
from feedline_server.sources.tabular.leaves import Leaves
from feedline_server.storage import ObjectPath, ObjectReader, Piece
from feedline_server.storage.watch import Watch

INLINE = b"\0"
_CELL = struct.Struct("<xqq")
_CELLS = np.dtype([("tag", "u1"), ("offset", "<i8"), ("size", "<i8")])


def tag(leaves: Leaves, dtype: np.dtype[Any]) -> pa.Array:
    """The cells of a field that has extents, in this chunk or in another. Nulls stay null."""
    values, binary = leaves.values, pa.large_binary()
    if values.type != EXTENT:
        return pc.binary_join_element_wise(pa.scalar(INLINE, binary), as_bytes(leaves, dtype), pa.scalar(b"", binary))
    cells = np.ones(len(values), _CELLS)
    cells["offset"], cells["size"] = (member.fill_null(0).to_numpy() for member in values.flatten())
    packed = pa.Array.from_buffers(pa.binary(_CELLS.itemsize), len(cells), [None, pa.py_buffer(cells.tobytes())])
    return pc.if_else(values.is_valid(), packed.cast(binary), pa.scalar(None, binary))


def sizes_by_row(leaves: Leaves) -> NDArray[np.int64]:
    """How many bytes each row's extents stand for."""
    sizes: NDArray[np.int64] = leaves.values.flatten()[1].fill_null(0).to_numpy()
    for level in reversed(leaves.levels):
        sizes = sum_runs(sizes, np.maximum(level.lengths(), 0))
    return sizes


def sum_runs(values: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(np.diff(np.append(0, values.cumsum())[lengths.cumsum()], prepend=0))


def piece_of(cell: bytes, file: DataFile) -> Piece:
    offset, size = _CELL.unpack(cell)
    return Piece(str(file.path), file.state, offset, size, file.name)


def resolve(cells: NDArray[np.object_], files: Sequence[DataFile], objects: ObjectReader, watch: Watch) -> None:
    """Replace each cell by the bytes that it stands for."""
    local: dict[DataFile, list[int]] = defaultdict(list)
    remote: dict[int, Piece] = {}
    for index, (cell, file) in enumerate(zip(cells, files, strict=True)):
        if cell.startswith(INLINE):
            cells[index] = cell[1:]
        elif isinstance(file.path, ObjectPath):
            remote[index] = piece_of(cell, file)
        else:
            local[file].append(index)
    for file, indices in local.items():
        read = partial(_read, file, [_CELL.unpack(cells[index]) for index in indices])
        for index, data in zip(indices, watch(file.name, read), strict=True):
            cells[index] = data
    for index, data in zip(remote, objects.read(list(remote.values()), watch), strict=True):
        cells[index] = data


def _read(file: DataFile, extents: list[tuple[int, int]]) -> list[bytes]:
    handle = os.open(str(file.path), os.O_RDONLY)
    try:
        found = []
        for offset, size in extents:
            data = os.pread(handle, size, offset)
            while len(data) < size and (more := os.pread(handle, size - len(data), offset + len(data))):
                data += more
            found.append(data)
        # Last, so that a change during the reads is seen too.
        status = os.fstat(handle)
    finally:
        os.close(handle)
    if (status.st_size, status.st_mtime_ns) != (file.size, file.modified):
        raise StorageError(f"{file.name!r} has changed since the server indexed it; restart the server")
    return found
