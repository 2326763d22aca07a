"""The stages that recolour, warp and convert decoded pixels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.allowance import reserve
from feedline_server.core.samples import Column, Slice
from feedline_server.kernels.interface import MAX_PIXELS
from feedline_server.kernels.operations import MATRIX, SIZE, Kind, Operations, Painter
from feedline_server.steps.stages.boxes import BoxMover, Matrices
from feedline_server.steps.stages.geometry import Draw, Pairs


class PixelTransform(Protocol):
    """What the pixel stage needs of a `PixelStep`."""

    warps: ClassVar[bool]

    def operations(self, sizes: Pairs, draw: Draw) -> Operations: ...


@dataclass(frozen=True)
class PixelStage:
    """Applies a run of pixel steps in place, with one call of the painter for each field of a slice.

    Each picture's operations come from its own size and the sample's draws.
    """

    painter: Painter
    transforms: Sequence[tuple[PixelTransform, str]]
    """The steps, each with the purpose that keys its draws."""
    images: Sequence[str]
    masks: Mapping[str, np.generic]
    """The masks, each with its fill value."""
    boxes: BoxMover
    resizes: bool
    """Whether the first operation is a warp to another size. The pictures then come out as a column of arrays."""

    def needs(self, wanted: set[str]) -> set[str]:
        return self.boxes.needs(wanted, self.images[0])

    def __call__(self, samples: Slice) -> None:
        warping = [(transform, purpose) for transform, purpose in self.transforms if transform.warps]
        if self.boxes and self.images[0] in samples.fields:
            self._move_boxes(samples, warping)
        for name in self.images:
            if name in samples.fields:
                pictures, operations, out = self._prepare(samples, name, self.transforms)
                frames = frames_of(pictures)
                for_frames = operations.repeat(len(frames) // max(len(pictures), 1), axis=0)
                self.painter.paint(frames, for_frames, frames_of(out))
        for name, fill in self.masks.items():
            if warping and name in samples.fields:
                self.painter.move(*self._prepare(samples, name, warping), fill)

    def _prepare(
        self, samples: Slice, name: str, transforms: Sequence[tuple[PixelTransform, str]]
    ) -> tuple[list[Column], Operations, list[Column]]:
        """Give the good rows' pictures, their operations, and the arrays for their results."""
        column = samples.fields[name]
        operations, sizes = self._plan(samples, name, transforms)
        for row in np.flatnonzero(sizes.prod(axis=1) > MAX_PIXELS).tolist():
            samples.mark_bad(row, "too_large", "the steps would enlarge it beyond the limit")
        rows = np.flatnonzero(samples.good()).tolist()
        pictures = [column[row] for row in rows]
        if not self.resizes:
            return pictures, operations[rows], pictures
        shapes = [with_size(picture.shape, sizes[row]) for row, picture in zip(rows, pictures, strict=True)]
        reserve(sum(math.prod(shape) * picture.itemsize for shape, picture in zip(shapes, pictures, strict=True)))
        resized = samples.fields[name] = np.empty(len(samples), object)
        for row, shape, picture in zip(rows, shapes, pictures, strict=True):
            resized[row] = np.empty(shape, picture.dtype)
        return pictures, operations[rows], [resized[row] for row in rows]

    def _plan(
        self, samples: Slice, name: str, transforms: Sequence[tuple[PixelTransform, str]]
    ) -> tuple[Operations, Pairs]:
        """Give the operations of every row, and the size that its picture has after them."""
        sizes, planned = sizes_of(samples, name), []
        for transform, purpose in transforms:
            planned.append(transform.operations(sizes, partial(samples.keys.uniform, purpose)))
            if self.resizes and len(planned) == 1:
                first = planned[0][:, 0]
                sizes = np.where(first[:, :1] == Kind.WARP, first[:, SIZE].astype(np.int64), sizes)
        return np.concatenate(planned, axis=1), sizes

    def _move_boxes(self, samples: Slice, warping: Sequence[tuple[PixelTransform, str]]) -> None:
        operations, sizes = self._plan(samples, self.images[0], warping)
        for turn in operations.swapaxes(0, 1):
            self.boxes.move(samples, forward_matrices(turn), sizes)


def sizes_of(samples: Slice, name: str) -> Pairs:
    """Give the height and width of each row's mask, image or clip. A bad row's size means nothing."""
    column = samples.fields[name]
    if column.dtype != object:
        return np.tile(_size_in(column.shape[1:]), (len(column), 1))
    return np.array([(1, 1) if row in samples.bad else _size_in(column[row].shape) for row in range(len(column))])


def with_size(shape: Sequence[Any], size: Iterable[Any]) -> tuple[Any, ...]:
    """Give the shape of a mask, an image or a clip another height and width."""
    return (*shape[:-3], *size, *shape[2:][-1:])


def frames_of(pictures: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    """List images as they are, and clips frame by frame."""
    return [frame for picture in pictures for frame in (picture if picture.ndim == 4 else [picture])]


def _size_in(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if len(shape) > 2 else shape


@dataclass(frozen=True)
class LevelTableStage:
    """Converts images through a table of their 256 levels, so that a run of conversions costs one pass."""

    painter: Painter
    tables: Mapping[str, NDArray[Any]]

    def __call__(self, samples: Slice) -> None:
        for name in self.tables.keys() & samples.fields.keys():
            images, table, rows = samples.fields[name], self.tables[name], np.flatnonzero(samples.good()).tolist()
            if images.dtype == object:
                reserve(sum(math.prod(images[row].shape[:-1]) for row in rows) * table[0].nbytes)
                out = samples.fields[name] = np.empty(len(samples), object)
                for row in rows:
                    out[row] = np.empty((*images[row].shape[:-1], table.shape[1]), table.dtype)
            else:
                out = samples.allocate(name, (*images.shape[1:-1], table.shape[1]), table.dtype)
            if images.dtype != object and images.size and images.flags.c_contiguous and out.flags.c_contiguous:
                self.painter.look_up([_as_one_image(images)], table, [_as_one_image(out)])
            else:
                self.painter.look_up(frames_of(images[row] for row in rows), table, frames_of(out[row] for row in rows))


def _as_one_image(column: Column) -> Column:
    """View all images of a column as one tall one. Bad rows hold any levels, which a table has too."""
    return column.reshape(-1, *column.shape[-2:])


def forward_matrices(operations: NDArray[np.float64]) -> Matrices:
    """Give the matrices by which one operation for each image moves points. Only warps move them."""
    xx, xy, x, yx, yy, y = np.where(operations[:, :1] == Kind.WARP, operations[:, MATRIX], [1, 0, 0, 0, 1, 0]).T
    inverse: Matrices = np.array([[yy, -xy, xy * y - yy * x], [-yx, xx, yx * x - xx * y]]) / (xx * yy - xy * yx)
    return np.moveaxis(inverse, 2, 0)
