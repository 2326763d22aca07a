"""The stored format of an index. Everything is stored row by row, so that a shuffled row costs few page faults.

- `records` has one record for each row, with its small numbers and where its other fields begin in `cells`.
- `arrays` has the row's large arrays of a fixed shape. They lie apart so that a scan of labels need not page them in.
- `cells` has one cell for each text and for each array whose length varies. `cell_ends` has their bounds, as in Arrow.
  Rows with equal text may share a cell.
- `bad_ids`, `causes` and `cause_ends` list the bad rows, whose records are zeros.
- `longest` has the greatest length of each field whose length varies, as JSON. An index may lack it.

A field that is mostly padding is stored as three others, as `packing` describes.

An extent is an offset and a size that stand for bytes which stay in the source file. In a field that has extents, each
cell is either `INLINE` followed by the bytes themselves, or an `EXTENT_CELL`. If the bytes are compressed in their
file, a packed `Fragment` follows that.
"""

import dataclasses
import math
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._protocol.schema import DTYPE_NAMES, DTYPES
from feedline_server.core.samples import Field, Schema

LAYOUT_VERSION = 1
"""All indexes are rebuilt when this changes."""
BLOCKS = ("records", "arrays")
PARTS = (*BLOCKS, "cells", "cell_ends", "bad_ids", "causes", "cause_ends", "longest")
REFERENCE = Field(np.dtype(np.int64), (2,))
"""What a record holds for a field in `cells`: the number of its first cell, and its length along the first axis."""
_LARGE_BYTES = 512
INLINE = b"\0"
EXTENT_CELL = struct.Struct("<xqq")
EXTENT_CELLS = np.dtype([("tag", "u1"), ("offset", "<i8"), ("size", "<i8")])


@dataclass(frozen=True)
class FieldSlot:
    """The place of one field within each row of `records` or `arrays`."""

    block: str
    offset: int
    stored: Field

    @property
    def end(self) -> int:
        return self.offset + fixed_bytes(self.stored)

    def repeated(self, count: int) -> "FieldSlot":
        return FieldSlot(self.block, self.offset, Field(self.stored.dtype, (count, *self.stored.shape)))

    def view(self, rows: np.ndarray[Any, Any], start: int = 0) -> np.ndarray[Any, Any]:
        """Returns this slot of each row in a matrix of bytes, whose first column is byte `start` of a row."""
        part = rows[:, self.offset - start : self.end - start]
        return part.view(self.stored.dtype).reshape(len(rows), *self.stored.shape)


@dataclass(frozen=True)
class IndexLayout:
    """The description of an index, which is saved beside its parts."""

    schema: Schema
    with_extents: list[str]
    extent_bytes: int
    """The bytes that the rows gain when they are read: extents, shared text and the padding of packed fields."""
    rows: Mapping[str, int]
    """The number of rows in each file, by name and in order."""
    packed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The fields that are packed, each with the bytes that stand for a missing value, in hex."""

    def to_plain(self) -> dict[str, Any]:
        fields = [
            [name, DTYPE_NAMES[field.dtype], field.shape, field.kind, field.missing, field.whole and field.whole.name]
            for name, field in self.schema.items()
        ]
        # An earlier version that shares the cache refuses a key that it does not know.
        return {key: value for key, value in vars(self).items() if key != "packed" or value} | {"schema": fields}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "IndexLayout":
        return cls(**{**plain, "schema": {name: _field(*parts) for name, *parts in plain["schema"]}})


def _field(dtype: str, shape: list[int | None], kind: Any, missing: bool | None = None, whole: str = "") -> Field:
    if missing is None:  # An index that does not say may have NaN or blank text.
        missing = DTYPES[dtype].kind in "fUS"
    return Field(DTYPES[dtype], tuple(shape), kind, missing=missing, whole=DTYPES.get(whole))


def packed_names(name: str) -> tuple[str, str]:
    """Returns the names of the stored fields that hold a packed field's runs and its length."""
    return f"{name}\0runs", f"{name}\0length"


def stored_schema(schema: Schema, packed: Collection[str]) -> Schema:
    """Returns the fields as they are stored."""
    stored, number = dict(schema), np.dtype(np.int64)
    for name in packed:
        runs, length = packed_names(name)
        stored |= {name: Field(schema[name].dtype, (None,)), runs: Field(number, (None, 2)), length: Field(number)}
    return stored


def in_cells(field: Field) -> bool:
    return field.dtype.kind in "US" or None in field.shape


def fixed_size(field: Field) -> int:
    """Returns how many values a sample has or, if its length varies, has for each unit of length."""
    return math.prod(size for size in field.shape if size is not None)


def fixed_bytes(field: Field) -> int:
    return fixed_size(field) * field.dtype.itemsize


def arrange(schema: Schema) -> tuple[dict[str, FieldSlot], dict[str, int]]:
    """Returns each field's slot, and the bytes in a row of each block. Wide types come first, which aligns them all."""
    stored = {name: REFERENCE if in_cells(field) else field for name, field in schema.items()}
    slots, widths, alignments = {}, dict.fromkeys(BLOCKS, 0), dict.fromkeys(BLOCKS, 1)
    for name, field in sorted(stored.items(), key=lambda item: -item[1].dtype.itemsize):
        block = "arrays" if fixed_bytes(field) > _LARGE_BYTES else "records"
        slots[name] = FieldSlot(block, widths[block], field)
        widths[block] = slots[name].end
        alignments[block] = max(alignments[block], field.dtype.itemsize)
    return slots, {block: width + -width % alignments[block] for block, width in widths.items()}


def sum_runs(values: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Sums consecutive runs of `values`, which have the given lengths."""
    return np.asarray(np.diff(np.append(0, values.cumsum())[lengths.cumsum()], prepend=0))
