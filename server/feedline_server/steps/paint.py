"""The stage for a run of steps that work on pixels: one call of the painter for each field of a slice, in place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.samples import Column, Slice
from feedline_server.kernels import MAX_PIXELS
from feedline_server.kernels.operations import SIZE, Kind, Operations, Painter
from feedline_server.steps.affine import forwards
from feedline_server.steps.boxes import Boxes
from feedline_server.steps.geometry import Draw, Pairs


class Stroke(Protocol):
    """What a step that works on pixels does."""

    warps: ClassVar[bool]
    """Whether it may move pixels, and so masks and boxes."""

    def operations(self, sizes: Pairs, draw: Draw) -> Operations: ...


@dataclass(frozen=True)
class Paint:
    """Each picture's operations come from its own size and the sample's one set of draws."""

    painter: Painter
    strokes: Sequence[tuple[Stroke, str]]
    """Each with the purpose that keys its draws."""
    images: Sequence[str]
    masks: Mapping[str, np.generic]
    """Each with its fill."""
    boxes: Boxes
    resizes: bool
    """Whether the first operation is a warp to another size. The pictures then come out as a column of arrays."""

    def needs(self, wanted: set[str]) -> set[str]:
        return self.boxes.needs(wanted, self.images[0])

    def __call__(self, samples: Slice) -> None:
        warping = [(stroke, purpose) for stroke, purpose in self.strokes if stroke.warps]
        if self.boxes and self.images[0] in samples.fields:
            self._move_boxes(samples, warping)
        for name in self.images:
            if name in samples.fields:
                pictures, operations, out = self._prepare(samples, name, self.strokes)
                frames = frames_of(pictures)
                for_frames = operations.repeat(len(frames) // max(len(pictures), 1), axis=0)
                self.painter.paint(frames, for_frames, frames_of(out))
        for name, fill in self.masks.items():
            if warping and name in samples.fields:
                self.painter.move(*self._prepare(samples, name, warping), fill)

    def _prepare(
        self, samples: Slice, name: str, strokes: Sequence[tuple[Stroke, str]]
    ) -> tuple[list[Column], Operations, list[Column]]:
        """For the good rows: their pictures, their operations, and where the results go."""
        column = samples.fields[name]
        operations, sizes = self._plan(samples, name, strokes)
        for row in np.flatnonzero(sizes.prod(axis=1) > MAX_PIXELS).tolist():
            samples.mark_bad(row, "too_large", "the steps would enlarge it beyond the limit")
        rows = np.flatnonzero(samples.good()).tolist()
        pictures = [column[row] for row in rows]
        if not self.resizes:
            return pictures, operations[rows], pictures
        resized = samples.fields[name] = np.empty(len(samples), object)
        for row, picture in zip(rows, pictures, strict=True):
            resized[row] = np.empty(with_size(picture.shape, sizes[row]), picture.dtype)
        return pictures, operations[rows], [resized[row] for row in rows]

    def _plan(self, samples: Slice, name: str, strokes: Sequence[tuple[Stroke, str]]) -> tuple[Operations, Pairs]:
        """For every row, with the size that it comes to."""
        sizes, planned = sizes_of(samples, name), []
        for stroke, purpose in strokes:
            planned.append(stroke.operations(sizes, partial(samples.keys.uniform, purpose)))
            if self.resizes and len(planned) == 1:
                first = planned[0][:, 0]
                sizes = np.where(first[:, :1] == Kind.WARP, first[:, SIZE].astype(np.int64), sizes)
        return np.concatenate(planned, axis=1), sizes

    def _move_boxes(self, samples: Slice, warping: Sequence[tuple[Stroke, str]]) -> None:
        operations, sizes = self._plan(samples, self.images[0], warping)
        for turn in operations.swapaxes(0, 1):
            self.boxes.move(samples, forwards(turn), sizes)


def sizes_of(samples: Slice, name: str) -> Pairs:
    """Of each row's mask, image or clip. A bad row has any size."""
    column = samples.fields[name]
    if column.dtype != object:
        return np.tile(_size_in(column.shape[1:]), (len(column), 1))
    return np.array([(1, 1) if row in samples.bad else _size_in(column[row].shape) for row in range(len(column))])


def with_size(shape: Sequence[Any], size: Iterable[Any]) -> tuple[Any, ...]:
    """The shape of a mask, an image or a clip, with another height and width."""
    return (*shape[:-3], *size, *shape[2:][-1:])


def frames_of(pictures: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    """Images as they are, and clips frame by frame."""
    return [frame for picture in pictures for frame in (picture if picture.ndim == 4 else [picture])]


def _size_in(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if len(shape) > 2 else shape
