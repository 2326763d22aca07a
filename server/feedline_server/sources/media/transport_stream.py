"""Tells MPEG transport streams that were joined from those that have lost packets. FFmpeg calls both corrupt."""

import numpy as np

_PACKET, _SYNC = 188, 0x47
_PROGRAM_TABLE = 0


def is_joined(path: str, stream_id: int) -> bool:
    """Whether the count of a stream's packets breaks, and only where a new file begins: after a table of programs,
    with a key frame that is counted as 0."""
    data = np.memmap(path, np.uint8, "r")
    lead = 0 if data[0] == _SYNC else 4  # Camcorders put a time before each packet.
    size = lead + _PACKET
    packets = data[: len(data) // size * size].reshape(-1, size)
    sync, high, low, flags, extra_size, extra_flags = np.array(packets[:, lead : lead + 6]).T
    if len(data) % size or (sync != _SYNC).any():
        return False
    ids, counts = (high & 0x1F).astype(np.int32) << 8 | low, flags & 0xF
    own, tables = np.flatnonzero((ids == stream_id) & (flags & 0x10 != 0)), np.flatnonzero(ids == _PROGRAM_TABLE)
    breaks = np.flatnonzero(np.diff(counts[own]) & 0xF != 1)
    before, after = own[breaks], own[breaks + 1]
    has_table = tables.searchsorted(before) < tables.searchsorted(after)
    is_key = (flags & 0x20 != 0) & (extra_size > 0) & (extra_flags & 0x40 != 0)
    return bool(len(breaks) and (has_table & is_key[after] & (counts[after] == 0)).all())
