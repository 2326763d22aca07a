"""Reads the values that an index leaves in their source files."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.allowance import reserve
from feedline_server.core.errors import StorageError
from feedline_server.sources.tabular.chunks import DataFile
from feedline_server.sources.tabular.fragments import Fragment
from feedline_server.sources.tabular.layout import EXTENT_CELL, INLINE
from feedline_server.storage import ObjectPath, ObjectReader, Piece
from feedline_server.storage.watch import Watch


def piece_of(cell: bytes, file: DataFile) -> Piece:
    offset, size, fragment = _parse(cell)
    return Piece(str(file.path), file.state, offset, fragment.stored if fragment else size, file.name)


def read_extents(
    cells: NDArray[np.object_], files: Sequence[DataFile], objects: ObjectReader, watch: Watch, copies: int
) -> list[int]:
    """Replaces each cell of a field with extents by the bytes that it stands for, and reserves `copies` of them.

    Returns the places of those that are too damaged to decompress, which are left empty.
    """
    extents = {place: _parse(cell) for place, cell in enumerate(cells) if not cell.startswith(INLINE)}
    fragments = {place: fragment for place, (_, _, fragment) in extents.items() if fragment}
    reserve(
        copies * sum(size for _, size, _ in extents.values())
        + sum(fragment.stored for fragment in fragments.values())
        + max((fragment.working_bytes for fragment in fragments.values()), default=0)
    )
    local: dict[DataFile, dict[int, tuple[int, int]]] = defaultdict(dict)
    remote: dict[int, Piece] = {}
    for place, file in enumerate(files):
        if place not in extents:
            cells[place] = cells[place][1:]
        elif isinstance(file.path, ObjectPath):
            remote[place] = piece_of(cells[place], file)
        else:
            offset, size, fragment = extents[place]
            local[file][place] = offset, fragment.stored if fragment else size
    for file, ranges in local.items():
        for place, data in zip(ranges, watch(file.name, partial(_read_local, file, [*ranges.values()])), strict=True):
            cells[place] = data
    for place, data in zip(remote, objects.read(list(remote.values()), watch), strict=True):
        cells[place] = data
    for place, fragment in fragments.items():
        cells[place] = fragment.value(cells[place], extents[place][1])
    return [place for place in fragments if not cells[place]]


def _parse(cell: bytes) -> tuple[int, int, Fragment | None]:
    offset, size = EXTENT_CELL.unpack_from(cell)
    return offset, size, Fragment.unpack(cell[EXTENT_CELL.size :]) if len(cell) > EXTENT_CELL.size else None


def _read_local(file: DataFile, extents: list[tuple[int, int]]) -> list[bytes]:
    handle = os.open(str(file.path), os.O_RDONLY)
    try:
        found = []
        for offset, size in extents:
            data = os.pread(handle, size, offset)
            while len(data) < size and (more := os.pread(handle, size - len(data), offset + len(data))):
                data += more
            found.append(data)
        # The state is taken last, so that a change during the reads is seen too.
        status = os.fstat(handle)
    finally:
        os.close(handle)
    if (status.st_size, status.st_mtime_ns) != (file.size, file.modified):
        raise StorageError(f"{file.name!r} has changed since the server indexed it; restart the server")
    return found
