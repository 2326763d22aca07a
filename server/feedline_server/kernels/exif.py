"""Reads and applies the EXIF orientation, which is the one EXIF tag that changes pixels."""

import struct

import numpy as np

from feedline_server.kernels.interface import Pixels

MIRRORED_AXES = np.array([(each in (3, 4, 7, 8), each in (2, 3, 6, 7)) for each in range(9)])
"""For each orientation, whether the upright picture's rows and its columns run against the stored ones. From
orientation 5 on, rows and columns have also changed places."""

_ORIENTATION = 0x0112
_ENTRY_SIZE = 12
_WHOLE_NUMBER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}


def read_orientation(exif: bytes) -> int:
    """Returns the orientation in an EXIF block, 1 to 8. As in viewers, a missing or invalid one counts as 1."""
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
    turned = stored.swapaxes(0, 1) if orientation >= 5 else stored
    return np.ascontiguousarray(np.flip(turned, tuple(np.flatnonzero(MIRRORED_AXES[orientation]))))
