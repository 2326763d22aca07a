"""The one EXIF tag that changes pixels."""

import struct

import numpy as np

from feedline_server.kernels.interface import Pixels

__all__ = ["read_orientation", "set_upright"]

_ORIENTATION = 0x0112
_ENTRY_SIZE = 12
_WHOLE_NUMBER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}


def read_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block, 1 to 8. As in viewers, one that is absent, invalid or unreadable is 1."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = {b"II": "<", b"MM": ">"}.get(tiff[:2])
    if order is None:
        return 1
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + count * _ENTRY_SIZE, _ENTRY_SIZE):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION and kind in _WHOLE_NUMBER_TYPES:
                value: int = struct.unpack_from(order + _WHOLE_NUMBER_TYPES[kind], tiff, entry + 8)[0]
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def set_upright(stored: Pixels, orientation: int) -> Pixels:
    if orientation in (3, 4, 6, 7):
        stored = stored[::-1]
    if orientation in (2, 3, 7, 8):
        stored = stored[:, ::-1]
    return np.ascontiguousarray(stored.swapaxes(0, 1) if orientation >= 5 else stored)
