"""Reads boxes, and moves them with their image.

A field of the kind "boxes" is float32 of (n, 4): left, top, right and bottom, in pixels of the sample's first image.
Coordinates run along the pixels' edges, so the whole image is (0, 0, width, height).
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline._protocol.batch import padded
from feedline._protocol.schema import BoxFormat, to_corners
from feedline_server.core.columns import lengths_of
from feedline_server.core.samples import Slice
from feedline_server.kernels.interface import FLIP, KEPT, RESIZED, WINDOW

Matrices: TypeAlias = NDArray[np.float64]
"""An array of (rows, 2, 3). Each matrix takes (x, y, 1) in a row's image to (x, y) in the result."""
Frame: TypeAlias = tuple[Matrices, ArrayLike]
"""Matrices that move points, and the (height, width) that the result is clipped to."""

_CORNERS = [[0, 1], [2, 1], [0, 3], [2, 3]]
_ROUNDING = 1e-3  # In float32, a box of one pixel may measure a little less.
_MOST_NORMALIZED = 2  # A box may reach somewhat beyond its image.


@dataclass(frozen=True)
class BoxField:
    """One field of boxes, with the rules for dropping a box."""

    name: str
    per_box: tuple[str, ...] = ()
    """The fields that have one value for each of its boxes."""
    min_size: float = 1
    min_visible: float = 0
    normalized: bool = False
    """Whether the boxes are still fractions of the image's sides, which only the decoding stage knows."""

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
class BoxMover:
    """Moves all of a sample's fields of boxes, of which there may be none.

    A step that moves pixels gets one from `PipelineBuilder.box_mover`. Its stage then calls `needs` and `move`.
    """

    fields: Sequence[BoxField] = ()

    def __bool__(self) -> bool:
        return bool(self.fields)

    @property
    def names(self) -> set[str]:
        """The fields that `move` changes."""
        return {name for field in self.fields for name in (field.name, *field.per_box)}

    def needs(self, wanted: set[str], image: str) -> set[str]:
        """Add what the wanted fields depend on: values for each box need their boxes, and boxes need their image."""
        needed = {field.name for field in self.fields if not wanted.isdisjoint((field.name, *field.per_box))}
        return wanted | needed | {image} if needed else wanted

    def move(self, samples: Slice, matrices: Matrices, sizes: ArrayLike) -> None:
        """Put each box round its four moved corners, clip it, and drop it with its values if it is left too small.

        There is a matrix for every row of the slice, and those of bad rows are ignored. `sizes` is the result's
        (height, width), for each row or for all. Fields that the slice lacks are skipped. No column is changed in
        place.
        """
        for field in self.fields:
            if field.name in samples.fields:
                field.move(samples, [(matrices, sizes)])

    def follow(self, samples: Slice, rows: list[int], sizes: NDArray[np.int64], passes: NDArray[np.int64]) -> None:
        """Move the boxes as the kernel's passes move the images of the good `rows`, which have these sizes."""
        all_sizes = np.ones((len(samples), 2), np.int64)
        all_passes = np.zeros((len(samples), *passes.shape[1:]), np.int64)
        all_sizes[rows], all_passes[rows] = sizes, passes
        for field in self.fields:
            if field.name in samples.fields:
                field.move(samples, _frames(all_sizes, all_passes, field.normalized))


def _frames(sizes: NDArray[np.int64], passes: NDArray[np.int64], normalized: bool) -> list[Frame]:
    """Make a frame for each crop of the passes, since what one crop removes stays removed when the next one pads."""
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
    """Make matrices from scales and shifts, which are both (vertical, horizontal)."""
    matrices = np.zeros((len(scale), 2, 3))
    matrices[:, [1, 0], [1, 0]], matrices[:, :, 2] = scale, shift[:, ::-1]
    return matrices


def _envelopes(boxes: NDArray[np.float64], matrices: Matrices) -> NDArray[np.float64]:
    # The products are spelt out, since a matrix product may round a box differently among more or fewer others.
    x, y = np.moveaxis(boxes[:, _CORNERS, None], 2, 0)
    corners = x * matrices[:, None, :, 0] + y * matrices[:, None, :, 1] + matrices[:, None, :, 2]
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def _sides(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return boxes[:, 2:] - boxes[:, :2]


def _gather(samples: Slice, name: str, rows: NDArray[np.intp], values: NDArray[np.generic], blank: object) -> None:
    """Make a padded column from a flat array of values and the row of each."""
    lengths = samples.lengths[name] = np.bincount(rows, minlength=len(samples))
    column = samples.fields[name] = np.full((len(samples), lengths.max(), *values.shape[1:]), blank, values.dtype)
    column[np.arange(column.shape[1]) < lengths[:, None]] = values


@dataclass(frozen=True)
class ReadBoxesStage:
    """Makes the field `name` float32 corners of (n, 4), from whichever format the boxes are stored in.

    Normalized boxes stay so, and missing boxes stay NaN. The decoding stage scales the former and drops the latter.
    """

    name: str
    columns: Sequence[str]
    """The field that holds the numbers, or four fields that each hold one number of each box."""
    format: BoxFormat
    normalized: bool
    scalars: Collection[str]
    """The fields whose one value belongs to a sample's one box. They become lists too."""

    def needs(self, wanted: set[str]) -> set[str]:
        return wanted - {self.name} | set(self.columns) if self.name in wanted else wanted

    def __call__(self, samples: Slice) -> None:
        for name in samples.fields.keys() & self.scalars:
            samples.fields[name], samples.lengths[name] = samples.fields[name][:, None], np.ones(len(samples), np.int64)
        if not samples.fields.keys() >= set(self.columns):
            return
        stored, counts = self._join(samples) if len(self.columns) > 1 else self._reshape(samples)
        for name in self.columns:
            del samples.fields[name]
            samples.lengths.pop(name, None)
        with np.errstate(all="ignore"):
            boxes = to_corners(stored, self.format).astype(np.float32)
        samples.fields[self.name], samples.lengths[self.name] = boxes, counts

        present = samples.present(self.name) & ~np.isnan(stored).all(axis=2)
        faults = {
            "is not four finite numbers": ~np.isfinite(boxes).all(axis=2),
            f"ends before it starts. Is its format not {self.format}?": (boxes[..., 2:] < boxes[..., :2]).any(axis=2),
            "is not normalized": (boxes > _MOST_NORMALIZED).any(axis=2) & self.normalized,
        }
        for fault, found in faults.items():
            for row, place in np.argwhere(found & present).tolist():
                numbers = ", ".join(f"{number:g}" for number in stored[row, place])
                samples.mark_bad(row, "corrupt", f'"{self.name}": the box [{numbers}] {fault}')

    def _reshape(self, samples: Slice) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        column, lengths = samples.fields[self.columns[0]].astype(np.float64), lengths_of(samples, self.columns[0])
        if column.ndim == 3:
            return column, lengths
        for row in np.flatnonzero(lengths % 4).tolist():
            samples.mark_bad(row, "corrupt", f'"{self.name}" has {lengths[row]} numbers, and each box takes four')
        most = column.shape[1] // 4
        return column[:, : 4 * most].reshape(len(column), most, 4), lengths // 4

    def _join(self, samples: Slice) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        for name in self.columns:
            if samples.fields[name].ndim == 1:  # Each sample has one box.
                samples.fields[name] = samples.fields[name][:, None]
        columns = [samples.fields[name] for name in self.columns]
        lengths = np.array([lengths_of(samples, name) for name in self.columns])
        for row in np.flatnonzero((lengths != lengths[0]).any(axis=0)).tolist():
            cause = f'the columns of "{self.name}" have the lengths {lengths[:, row].tolist()}'
            samples.mark_bad(row, "corrupt", cause)
        most = max(column.shape[1] for column in columns)
        return np.stack([padded(column, most, 0) for column in columns], axis=2, dtype=np.float64), lengths[0]
