"""Packs an object's polygons or run lengths for the index, rotates them, and draws them into a mask.

Both forms are drawn as runs: the places, counted down each column in turn, where the object starts and stops.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Whole: TypeAlias = NDArray[np.int64]
_FINE = 5  # COCO's own tools trace outlines on a grid so many times as fine as the pixels.
_FARTHEST = 1 << 24
_RUN_LENGTHS = -1  # This stands in place of the number of polygons.
Box: TypeAlias = tuple[float, float, float, float]
"""A box's left, top, right and bottom."""
_ROUNDING = 1  # Coordinates that differ by this many pixels count as equal.


def pack(segmentation: object) -> bytes:
    """Packs a segmentation as int32 values, or as no bytes if there is nothing to draw.

    Run lengths become -1, the height, the width and the lengths. Polygons become their number, how many points each
    has, and the points on the fine grid. A ValueError says what is wrong with a segmentation.
    """
    if isinstance(segmentation, Mapping):
        parts: list[ArrayLike] = [[_RUN_LENGTHS], *_size_and_counts(segmentation)]
    elif polygons := polygons_of(segmentation):
        points = np.trunc(np.concatenate(polygons).clip(-_FARTHEST, _FARTHEST) * _FINE + 0.5)
        parts = [[len(polygons), *map(len, polygons)], points.ravel()]
    else:
        return b""
    return np.concatenate(parts).astype("<i4").tobytes()


def polygons_of(segmentation: Any) -> list[NDArray[np.float64]]:
    """Returns each polygon as an array of shape (points, 2). Those that enclose nothing are left out."""
    if not segmentation or isinstance(segmentation, Mapping):
        return []
    try:
        lists = segmentation if isinstance(segmentation[0], list) else [segmentation]
        polygons = [np.array(numbers, np.float64).reshape(-1, 2) for numbers in lists]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("its segmentation is neither polygons of x, y pairs nor run lengths") from None
    if not all(np.isfinite(polygon).all() for polygon in polygons):
        raise ValueError("its segmentation has a coordinate that is not a finite number")
    return [polygon for polygon in polygons if len(polygon) >= 3]


def draw(objects: Iterable[tuple[bytes, int]], height: int, width: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns a mask of zeros with each packed object drawn in its value. Later objects cover earlier ones."""
    mask = np.zeros(width * height, dtype)
    for packed, value in objects:
        for runs in _runs(np.frombuffer(packed, "<i4").astype(np.int64), height, width) if packed else ():
            if len(runs):
                inside = np.repeat(np.arange(len(runs) - 1) % 2 == 0, np.diff(runs))
                np.copyto(mask[runs[0] : runs[-1]], value, casting="unsafe", where=inside)
    return mask.reshape(width, height).T


def _runs(numbers: _Whole, height: int, width: int) -> list[_Whole]:
    if numbers[0] == _RUN_LENGTHS:
        if numbers[1:3].tolist() != [height, width]:
            raise ValueError(f"a segmentation is {numbers[1]} × {numbers[2]}, and its image {height} × {width}")
        return [numbers[3:].cumsum()]
    counts, points = numbers[1 : 1 + numbers[0]], numbers[1 + numbers[0] :].reshape(-1, 2)
    return [_crossings(polygon, height, width) for polygon in np.split(points, counts.cumsum()[:-1])]


def _crossings(points: _Whole, height: int, width: int) -> _Whole:
    """Returns where a polygon's edges cross the middle of each column.

    The rounding is that of COCO's own tools, which step along an edge's longer axis from its lower end. Masks thus have
    the pixels that models are scored against.
    """
    ends = np.stack([points, np.roll(points, -1, axis=0)], axis=1)
    spans = np.abs(ends[:, 1] - ends[:, 0])
    steep = spans[:, 1] > spans[:, 0]
    backwards = np.where(steep, ends[:, 0, 1] > ends[:, 1, 1], ends[:, 0, 0] > ends[:, 1, 0])
    ends[backwards] = ends[backwards, ::-1]

    # The middle of column c lies between 5c + 2 and 5c + 3 on the fine grid.
    first = ((ends[:, :, 0].min(axis=1) + 2) // _FINE).clip(0, width)
    counts = ((ends[:, :, 0].max(axis=1) + 2) // _FINE).clip(0, width) - first
    edges = np.repeat(np.arange(len(ends)), counts)
    columns = np.arange(len(edges)) + (first - counts.cumsum() + counts)[edges]
    x, y, end_x, end_y = ends.reshape(-1, 4)[edges].T
    left, steep = _FINE * columns + 2, steep[edges]
    slope = np.where(steep, end_x - x, end_y - y) / np.where(steep, end_y - y, end_x - x)

    # Of the two steps on either side of the middle, the upper one counts.
    upper_if_flat = np.floor(y + slope * (left - x + (slope < 0)) + 0.5)
    nearest = np.rint((left + 0.5 - x) / np.where(steep, slope, 1))
    has_crossed = (np.floor(x + slope * nearest + 0.5) > left) == (slope > 0)
    upper = np.where(steep, y + nearest - has_crossed, upper_if_flat).astype(np.int64)
    return np.sort(columns * height + ((upper + 2) // _FINE).clip(0, height))


def _size_and_counts(encoding: Mapping[str, Any]) -> tuple[_Whole, _Whole]:
    try:
        size, counts = np.array(encoding["size"], np.int64).reshape(2), encoding["counts"]
        counts = _uncompressed(counts) if isinstance(counts, str) else np.array(counts, np.int64).reshape(-1)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError("its segmentation's size or counts cannot be read") from None
    area = int(size[0]) * int(size[1])
    if not 0 < area < 2**31 or (counts < 0).any() or sum(counts.tolist()) != area:
        raise ValueError(f"its segmentation's counts do not add up to {size[0]} × {size[1]}")
    return size, counts


def _uncompressed(text: str) -> _Whole:
    """Decodes COCO's compressed run lengths.

    Each character, less 48, has five bits of a signed number, the lowest first, and a sixth bit if more follow. From
    the fourth number on, each is the difference from the one two places before.
    """
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero((codes & 32) == 0)
    digits = np.diff(lasts, prepend=-1)
    if not len(lasts) or lasts[-1] != len(codes) - 1 or digits.max() > 7 or codes.min() < 0 or codes.max() > 63:
        raise ValueError
    firsts = lasts + 1 - digits
    shifts = 5 * (np.arange(len(codes)) - np.repeat(firsts, digits))
    counts: _Whole = np.add.reduceat((codes & 31) << shifts, firsts) - (((codes[lasts] & 16) >> 4) << (5 * digits))
    for start in (1, 2):
        counts[start::2] = counts[start::2].cumsum()
    return counts


def rotate(box: Box, segmentation: object, degrees: float) -> tuple[Box, object]:
    """Returns the upright box round one that is turned clockwise about its centre, and the matching segmentation.

    CVAT exports a rotated box as it was before its rotation. An object with an outline of its own, such as an ellipse,
    is exported with a box that fits it already.
    """
    if segmentation and isinstance(segmentation, Mapping):
        return box, segmentation
    corners = np.array(box)[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    centre, cos, sin = corners.mean(axis=0), np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turned = ((corners - centre) @ [[cos, sin], [-sin, cos]] + centre).round(9)
    if polygons := polygons_of(segmentation):
        points = np.concatenate(polygons)
        near_corner = np.abs(points[:, None] - corners).max(axis=2) <= _ROUNDING
        if near_corner.any(axis=0).all() and near_corner.any(axis=1).all():
            segmentation = [turned.ravel().tolist()]  # The polygon only repeats the box.
        elif np.abs(np.concatenate([points.min(axis=0), points.max(axis=0)]) - box).max() <= _ROUNDING:
            return box, segmentation
    (left, top), (right, bottom) = turned.min(axis=0).tolist(), turned.max(axis=0).tolist()
    return (left, top, right, bottom), segmentation
