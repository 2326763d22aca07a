"""Boxes, and how they follow their image.

A field of the kind "boxes" is float32 of (n, 4): left, top, right and bottom, in pixels of the sample's first image.
Coordinates run along the pixels' edges, so the whole image is (0, 0, width, height).

A step that moves pixels outside the fused stage moves the boxes like this:

    draft.render()
    boxes = draft.boxes(drawn=True)          # while it is added
    boxes.needs(wanted, image)               # in its stage's `needs`
    boxes.move(samples, matrices, sizes)     # in its stage
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_server.core.columns import lengths_of
from feedline_server.core.samples import Slice
from feedline_server.kernels import FLIP, KEPT, RESIZED, WINDOW

Matrices: TypeAlias = NDArray[np.float64]
"""(rows, 2, 3). Each takes (x, y, 1) in a row's image to (x, y) in what becomes of it."""
Frame: TypeAlias = tuple[Matrices, ArrayLike]
"""Where things go, and the (height, width) that they are then cut to."""

_CORNERS = [[0, 1], [2, 1], [0, 3], [2, 3]]
_ROUNDING = 1e-3  # In float32, a box of one pixel may measure a little less.


@dataclass(frozen=True)
class BoxField:
    name: str
    per_box: tuple[str, ...] = ()
    """The fields that have one value for each of its boxes."""
    min_size: float = 1
    min_visible: float = 0
    normalized: bool = False
    """Whether it is still in fractions of its image's sides. The fused stage is the first to know those."""

    def move(self, samples: Slice, frames: Sequence[Frame]) -> None:
        counts = lengths_of(samples, self.name)
        others = [name for name in self.per_box if name in samples.fields]
        for name in others:
            for row in np.flatnonzero((lengths := lengths_of(samples, name)) != counts).tolist():
                cause = f'"{self.name}" has the length {counts[row]}, and "{name}" the length {lengths[row]}'
                samples.mark_bad(row, "corrupt", cause)

        column = samples.fields[self.name]
        rows, places = np.nonzero(samples.good()[:, None] & (np.arange(column.shape[1]) < counts[:, None]))
        boxes, visible = column[rows, places].astype(np.float64), np.ones(len(rows))
        with np.errstate(all="ignore"):  # A box without an area comes to NaN, and so is dropped.
            for matrices, sizes in frames:
                whole = _envelopes(boxes, matrices[rows])
                boxes = whole.clip(0, np.broadcast_to(sizes, (len(samples), 2))[rows][:, [1, 0, 1, 0]])
                visible *= _sides(boxes).prod(axis=1) / _sides(whole).prod(axis=1)
        stays = (visible > 0) & (visible >= self.min_visible - 1e-9)
        stays &= _sides(boxes).min(axis=1) >= self.min_size - _ROUNDING

        rows, places = rows[stays], places[stays]
        _gather(samples, self.name, rows, boxes[stays].astype(np.float32), 0)
        for name in others:
            values = samples.fields[name][rows, places]
            blank = type(values.flat[0])() if values.dtype == object and values.size else 0
            _gather(samples, name, rows, values, blank)


@dataclass(frozen=True)
class Boxes:
    """All of a draft's box fields. There may be none."""

    fields: Sequence[BoxField] = ()

    def __bool__(self) -> bool:
        return bool(self.fields)

    @property
    def names(self) -> set[str]:
        """The fields that `move` changes."""
        return {name for field in self.fields for name in (field.name, *field.per_box)}

    def needs(self, wanted: set[str], image: str) -> set[str]:
        """Which boxes stay depends on their image's size, and the fields that go with them depend on that."""
        needed = {field.name for field in self.fields if not wanted.isdisjoint((field.name, *field.per_box))}
        return wanted | needed | {image} if needed else wanted

    def move(self, samples: Slice, matrices: Matrices, sizes: ArrayLike) -> None:
        """Put each box round its four corners as its row's matrix moves them, and clip it to the image that comes
        out. Those that are left too small are dropped, with their values in the other fields.

        There is a matrix for every row of the slice; those of bad rows are ignored. `sizes` is (height, width), for
        each row or for all. Fields that the slice lacks are passed over, and no column is changed in place.
        """
        for field in self.fields:
            if field.name in samples.fields:
                field.move(samples, [(matrices, sizes)])

    def follow(self, samples: Slice, sizes: NDArray[np.int64], passes: NDArray[np.int64]) -> None:
        """As `move`, by what a kernel's passes do to images of these sizes."""
        for field in self.fields:
            if field.name in samples.fields:
                field.move(samples, _frames(sizes, passes, field.normalized))


def _frames(sizes: NDArray[np.int64], passes: NDArray[np.int64], normalized: bool) -> list[Frame]:
    """There is one for each cut, since what one has cut off stays off when the next one pads."""
    ones = np.ones(sizes.shape)
    frames: list[Frame] = [(_along_axes(sizes if normalized else ones, 0 * ones), sizes)]
    for numbers in passes.swapaxes(0, 1):
        window, kept, flipped = numbers[:, WINDOW], numbers[:, KEPT], numbers[:, FLIP]
        sign = 1 - 2 * flipped
        scale = sign * numbers[:, RESIZED] / np.maximum(window[:, 2:], 1)
        frames.append((_along_axes(ones, -window[:, :2]), window[:, 2:]))
        frames.append((_along_axes(scale, flipped * kept[:, 2:] - sign * kept[:, :2]), kept[:, 2:]))
    return frames


def _along_axes(scale: NDArray[np.number], shift: NDArray[np.number]) -> Matrices:
    """Both are (vertical, horizontal)."""
    matrices = np.zeros((len(scale), 2, 3))
    matrices[:, [1, 0], [1, 0]], matrices[:, :, 2] = scale, shift[:, ::-1]
    return matrices


def _envelopes(boxes: NDArray[np.float64], matrices: Matrices) -> NDArray[np.float64]:
    # Spelt out, since a matrix product may round a box differently among more or fewer others.
    x, y = np.moveaxis(boxes[:, _CORNERS, None], 2, 0)
    corners = x * matrices[:, None, :, 0] + y * matrices[:, None, :, 1] + matrices[:, None, :, 2]
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def _sides(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return boxes[:, 2:] - boxes[:, :2]


def _gather(samples: Slice, name: str, rows: NDArray[np.intp], values: NDArray[np.generic], blank: object) -> None:
    """Make a padded column of values that stand one after another, each with its row."""
    lengths = samples.lengths[name] = np.bincount(rows, minlength=len(samples))
    column = samples.fields[name] = np.full((len(samples), lengths.max(), *values.shape[1:]), blank, values.dtype)
    column[np.arange(column.shape[1]) < lengths[:, None]] = values
