"""Where each field lies in an index. Everything is stored row by row, so a shuffled row costs few page faults.

- `records` has one record for each row: its small numbers, and where its other fields begin in `cells`.
- `arrays` has the row's large arrays of a fixed shape. They lie apart so that a scan of labels need not page them in.
- `cells` has one cell for each text and for each array whose length varies. `cell_ends` has their bounds, as in Arrow.
- `bad_ids`, `causes` and `cause_ends` list the bad rows. Their records are zeros.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._protocol.schema import DTYPE_NAMES, DTYPES
from feedline_server.core.samples import Field, Schema

LAYOUT_VERSION = 1
"""All indexes are rebuilt when this changes."""
BLOCKS = ("records", "arrays")
PARTS = (*BLOCKS, "cells", "cell_ends", "bad_ids", "causes", "cause_ends")
REFERENCE = Field(np.dtype(np.int64), (2,))
"""In a record, for a field that lies in cells: the number of its first cell, and its length along the first axis."""
_LARGE_BYTES = 512


@dataclass(frozen=True)
class Slot:
    block: str
    offset: int
    stored: Field

    @property
    def end(self) -> int:
        return self.offset + fixed_bytes(self.stored)

    def repeated(self, count: int) -> "Slot":
        return Slot(self.block, self.offset, Field(self.stored.dtype, (count, *self.stored.shape)))

    def view(self, rows: np.ndarray[Any, Any], start: int = 0) -> np.ndarray[Any, Any]:
        """This slot of each row in a matrix of bytes, whose first column is byte `start` of the block's rows."""
        part = rows[:, self.offset - start : self.end - start]
        return part.view(self.stored.dtype).reshape(len(rows), *self.stored.shape)


@dataclass(frozen=True)
class Layout:
    schema: Schema
    with_extents: list[str]
    extent_bytes: int
    rows: Mapping[str, int]
    """By file name, in order."""

    def to_plain(self) -> dict[str, Any]:
        fields = [
            [name, DTYPE_NAMES[field.dtype], field.shape, field.kind, field.missing, field.whole and field.whole.name]
            for name, field in self.schema.items()
        ]
        return {**vars(self), "schema": fields}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Layout":
        return cls(**{**plain, "schema": {name: _field(*parts) for name, *parts in plain["schema"]}})


def _field(dtype: str, shape: list[int | None], kind: Any, missing: bool | None = None, whole: str = "") -> Field:
    if missing is None:  # An index that does not say may have NaN or blank text.
        missing = DTYPES[dtype].kind in "fUS"
    return Field(DTYPES[dtype], tuple(shape), kind, missing=missing, whole=DTYPES.get(whole))


def in_cells(field: Field) -> bool:
    return field.dtype.kind in "US" or None in field.shape


def fixed_size(field: Field) -> int:
    """How many values a sample has; or, if its length varies, has for each unit of length."""
    return math.prod(size for size in field.shape if size is not None)


def fixed_bytes(field: Field) -> int:
    return fixed_size(field) * field.dtype.itemsize


def arrange(schema: Schema) -> tuple[dict[str, Slot], dict[str, int]]:
    """Each field's slot, and the bytes in a row of each block. Wide types come first, which aligns all."""
    stored = {name: REFERENCE if in_cells(field) else field for name, field in schema.items()}
    slots, widths, alignments = {}, dict.fromkeys(BLOCKS, 0), dict.fromkeys(BLOCKS, 1)
    for name, field in sorted(stored.items(), key=lambda item: -item[1].dtype.itemsize):
        block = "arrays" if fixed_bytes(field) > _LARGE_BYTES else "records"
        slots[name] = Slot(block, widths[block], field)
        widths[block] = slots[name].end
        alignments[block] = max(alignments[block], field.dtype.itemsize)
    return slots, {block: width + -width % alignments[block] for block, width in widths.items()}
