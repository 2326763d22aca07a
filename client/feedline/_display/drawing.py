"""Draws masks, boxes and sheets of pictures with NumPy alone, since the client depends on no image library."""

import colorsys
import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[np.uint8]
_GAP = 4
_UNLABELLED = (0, 255, -1)  # A mask's background, and the usual marks for pixels to ignore.
_TINT = 0.4


def as_pixels(images: NDArray[Any]) -> Pixels:
    """Convert a batch of images, with channels last, to 8-bit RGB.

    Normalized values are stretched channel by channel, which roughly undoes a mean and a standard deviation.
    """
    if images.dtype != np.uint8:
        values = np.nan_to_num(images.astype(np.float32), posinf=0, neginf=0)
        if values.min() >= 0 and values.max() <= 255:
            low, high = 0.0, 1.0 if values.max() <= 1 else 255.0
        else:  # Percentiles are used, since the extreme values may be the noise of random erasing.
            some = values.reshape(-1, values.shape[-1])[:: values.size // 300_000 + 1]
            low, high = np.percentile(some, [0.5, 99.5], axis=0)
        images = ((values - low) / np.maximum(high - low, 1e-6) * 255).round().clip(0, 255).astype(np.uint8)
    return np.broadcast_to(images, (*images.shape[:-1], 3))


def colour_of(number: int) -> tuple[int, ...]:
    """The RGB colour of a class. Hues advance by the golden angle, so that neighbouring classes differ clearly."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.08 + number * 0.381966) % 1, 0.85, 1))


def draw_mask(canvas: Pixels, mask: NDArray[Any]) -> list[int]:
    """Tint and outline each class, and return the classes' numbers. 255 is a class only in a mask of 0 and 255."""
    values, places = np.unique(mask.astype(np.int64), return_inverse=True)
    numbers, places = values.tolist(), places.reshape(mask.shape)
    unlabelled = (0,) if numbers in ([0, 255], [255]) else _UNLABELLED
    colours = np.array([colour_of(number) for number in numbers], np.float32)[places]
    edges = np.zeros(mask.shape, np.bool_)
    across, down = mask[:, 1:] != mask[:, :-1], mask[1:] != mask[:-1]
    for part, differs in ((edges[:, 1:], across), (edges[:, :-1], across), (edges[1:], down), (edges[:-1], down)):
        part |= differs
    strength = (~np.isin(values, unlabelled)[places] * np.where(edges, 1.0, _TINT))[..., None]
    canvas[:] = (canvas * (1 - strength) + colours * strength).round()
    return [number for number in numbers if number not in unlabelled]


def draw_boxes(canvas: Pixels, boxes: NDArray[np.float64], numbers: Sequence[int]) -> None:
    """Outline each box on its inside, in its class's colour. A box is left, top, right and bottom, in pixels."""
    height, width, _ = canvas.shape
    line = max(round(max(height, width) / 128), 1)
    corners = np.nan_to_num(boxes).clip(0, [width, height, width, height]).round().astype(int)
    for (left, top, right, bottom), number in zip(corners.tolist(), numbers, strict=True):
        box = canvas[top:bottom, left:right]
        box[:line] = box[-line:] = box[:, :line] = box[:, -line:] = colour_of(number)


def contact_sheet(pictures: Sequence[Pixels], together: int = 1) -> Pixels:
    """Lay pictures out in rows on white. Each group of `together` pictures stays in one row."""
    height, width = (max(picture.shape[axis] for picture in pictures) + _GAP for axis in (0, 1))
    columns = min(math.ceil(math.sqrt(2 * len(pictures)) / together) * together, len(pictures))
    sheet = np.full((math.ceil(len(pictures) / columns) * height + _GAP, columns * width + _GAP, 3), 255, np.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // columns * height + _GAP, index % columns * width + _GAP
        sheet[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return sheet


def png(pixels: Pixels) -> bytes:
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
