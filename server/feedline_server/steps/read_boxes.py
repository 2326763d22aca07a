"""The stage that reads boxes, in whichever format they are stored."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline._protocol.box_formats import BoxFormat, to_corners
from feedline._protocol.padding import padded
from feedline_server.core.columns import lengths_of
from feedline_server.core.samples import Slice

_Numbers: TypeAlias = NDArray[np.float64]
_MOST_NORMALIZED = 2  # A box may reach somewhat beyond its image.


@dataclass(frozen=True)
class ReadBoxes:
    """The stage that makes the field `name` float32 corners of (n, 4). Only the image's size could turn `normalized`
    ones into pixels, so that is left to the fused stage. A missing box stays NaN, and is dropped there."""

    name: str
    columns: Sequence[str]
    """The field that holds the numbers, or four that hold one of each box."""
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
        stored, counts = self._gather(samples) if len(self.columns) > 1 else self._reshape(samples)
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

    def _reshape(self, samples: Slice) -> tuple[_Numbers, NDArray[np.int64]]:
        column, lengths = samples.fields[self.columns[0]].astype(np.float64), lengths_of(samples, self.columns[0])
        if column.ndim == 3:
            return column, lengths
        for row in np.flatnonzero(lengths % 4).tolist():
            samples.mark_bad(row, "corrupt", f'"{self.name}" has {lengths[row]} numbers, and each box takes four')
        most = column.shape[1] // 4
        return column[:, : 4 * most].reshape(len(column), most, 4), lengths // 4

    def _gather(self, samples: Slice) -> tuple[_Numbers, NDArray[np.int64]]:
        columns = [samples.fields[name] for name in self.columns]
        columns = [column[:, None] if column.ndim == 1 else column for column in columns]
        lengths = np.array(
            [
                samples.lengths.get(name, np.full(len(column), column.shape[1]))
                for name, column in zip(self.columns, columns, strict=True)
            ]
        )
        for row in np.flatnonzero((lengths != lengths[0]).any(axis=0)).tolist():
            samples.mark_bad(
                row, "corrupt", f'the columns of "{self.name}" have the lengths {lengths[:, row].tolist()}'
            )
        most = max(column.shape[1] for column in columns)
        return np.stack([padded(column, most, 0) for column in columns], axis=2, dtype=np.float64), lengths[0]
