"""Draws a batch of images as one PNG. The client has no image library, and this little needs none."""

import math
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GAP = 4


def is_picture(array: NDArray[Any]) -> bool:
    return array.dtype == np.uint8 and array.ndim == 4 and array.shape[3] == 3


def contact_sheet(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The images in rows from left to right, on white."""
    count, height, width, _ = images.shape
    columns = min(math.ceil(math.sqrt(2 * count)), count)
    rows = math.ceil(count / columns)
    sheet = np.full((rows * (height + _GAP) + _GAP, columns * (width + _GAP) + _GAP, 3), 255, np.uint8)
    for index, image in enumerate(images):
        top, left = index // columns * (height + _GAP) + _GAP, index % columns * (width + _GAP) + _GAP
        sheet[top : top + height, left : left + width] = image
    return sheet


def png(pixels: NDArray[np.uint8]) -> bytes:
    height, width, _ = pixels.shape
    unfiltered_rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))
    chunks = [
        (b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)),  # 8-bit RGB
        (b"IDAT", zlib.compress(unfiltered_rows.tobytes())),
        (b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in chunks
    )
