"""Samples on their way through a pipeline: what their fields are, and the slices that they travel in."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline import FieldSpec
from feedline_server.core.errors import BadSampleError, Reason
from feedline_server.core.keyed import Keys

Ids: TypeAlias = NDArray[np.int64]
Column: TypeAlias = NDArray[Any]  # One field of several samples, rows first. Text is held in object arrays.


@dataclass(frozen=True)
class Field:
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] = ()
    """Of one sample. None is a size that varies."""
    kind: Literal["data", "image", "mask", "boxes"] = "data"
    """Geometric steps act on all but data. Images and masks whose dtype is still `bytes` are yet to be decoded."""
    classes: tuple[str, ...] | None = None
    """The names of its values, if they are class numbers."""
    longest: int = field(default=0, compare=False)
    """The greatest length in all the data, if it varies. One such value pads its whole slice."""
    objects: str = ""
    """A source gives the same name here to a field of boxes and to those that have one value for each of its boxes."""
    box_format: str = field(default="", compare=False)
    """As in `PipelineInfo.box_formats`."""
    missing: bool | None = field(default=None, compare=False, repr=False)
    """Whether a table may have missing values here that `defaults:` does not settle. None outside tables."""
    whole: np.dtype[Any] | None = field(default=None, compare=False, repr=False)
    """The dtype that it would have, if only its missing values make it a float."""

    @property
    def padded_bytes(self) -> int:
        """About what one sample takes in a slice, at worst."""
        return FieldSpec(
            "", self.dtype, tuple(self.longest if size is None else size for size in self.shape)
        ).typical_bytes

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "US"

    @property
    def is_picture(self) -> bool:
        return self.kind in ("image", "mask")

    @property
    def varies(self) -> bool:
        """Whether it is padded, and has lengths."""
        return None in self.shape and not self.ragged

    @property
    def ragged(self) -> bool:
        """Whether its values differ in ways that padding does not even out. Its column may then hold arrays."""
        return None in (self.shape if self.is_picture else self.shape[1:])

    @property
    def is_rgb(self) -> bool:
        """Whether it could be the pixels of an image, or of a clip's frames."""
        return self.dtype == np.uint8 and self.shape[-1:] == (3,) and len(self.shape) in (3, 4)

    @property
    def is_mask(self) -> bool:
        return self.dtype.kind in "biu" and len(self.shape) == 2

    @property
    def is_boxes(self) -> bool:
        return self.dtype.kind in "iuf" and self.shape[1:] == (4,)

    def spec(self, name: str) -> FieldSpec:
        return FieldSpec(name, self.dtype, self.shape)


Schema: TypeAlias = dict[str, Field]
ENCODED_IMAGE = Field(np.dtype(bytes), kind="image")


@dataclass
class Slice:
    """A few samples that are read and processed together. Only one thread works on a slice at a time."""

    ids: Ids
    keys: Keys
    fields: dict[str, Column] = field(default_factory=dict)
    lengths: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """The true lengths of the fields whose length varies. Their columns are padded with zeros or empty text."""
    bad: dict[int, BadSampleError] = field(default_factory=dict)
    """By row. A bad row keeps its place in every column, with a value that means nothing."""
    destination: dict[str, Column] = field(default_factory=dict)
    """The batch's own rows for some fields, so that a result can be written where it is going."""
    kept_by: str | None = None
    """The step that will store the result, if one will. Nothing before it may draw."""
    seek_indexes: dict[str, list[bytes | None]] = field(default_factory=dict)
    """For some fields of JPEGs, what lets the kernel decode just a part of each."""
    locate: Callable[[Ids], list[str]] = lambda ids: [f"sample {number}" for number in ids]
    """Says where samples come from, for messages."""
    fillers: list[int] = field(default_factory=list)
    """In a whole batch on its way through the batch steps, the rows that are not valid."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def nbytes(self) -> int:
        """Of its columns, and of the text and the arrays that they refer to."""
        held = (value for column in self.fields.values() if column.dtype == object for value in column.flat)
        sizes = (value.nbytes if isinstance(value, np.ndarray) else len(value or "") for value in held)
        return sum(column.nbytes for column in self.fields.values()) + sum(sizes)

    def absorb(self, other: "Slice", names: Mapping[str, str]) -> None:
        """Take over what was read for the same rows. `names` gives each of the other's fields its name here."""
        self.fields.update((names[name], column) for name, column in other.fields.items())
        self.lengths.update((names[name], lengths) for name, lengths in other.lengths.items())
        self.seek_indexes.update((names[name], indexes) for name, indexes in other.seek_indexes.items())
        self.bad = other.bad | self.bad

    def part(self, rows: range, names: Iterable[str]) -> "Slice":
        """Some rows of some fields, without a copy."""
        cut = slice(rows.start, rows.stop)
        part = Slice(
            self.ids[cut], self.keys[cut], {name: self.fields[name][cut] for name in names}, locate=self.locate
        )
        part.lengths = {name: lengths[cut] for name, lengths in self.lengths.items() if name in part.fields}
        part.bad = {row - rows.start: error for row, error in self.bad.items() if row in rows}
        return part

    def mark_bad(self, row: int, reason: Reason, cause: str) -> None:
        """The first cause stands. Never store a caught error: its traceback would hold the batch in a cycle."""
        self.bad.setdefault(row, BadSampleError(reason, cause))

    def good(self) -> NDArray[np.bool_]:
        good = np.ones(len(self), np.bool_)
        good[list(self.bad)] = False
        return good

    def present(self, name: str) -> NDArray[np.bool_]:
        """Where a field has real values, by row and, if its length varies, by place: not in bad rows or in padding."""
        if name not in self.lengths:
            return self.good()
        return self.good()[:, None] & (np.arange(self.fields[name].shape[1]) < self.lengths[name][:, None])

    def allocate(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        empty: Callable[[tuple[int, ...]], Column] | None = None,
    ) -> Column:
        """Give the field `name` a new, unfilled column: the batch's own rows if they fit, or else one from `empty`."""
        column = self.destination.get(name)
        if column is not None and column.shape[1:] == shape and column.dtype == dtype:
            del self.destination[name]
        else:
            column = empty((len(self), *shape)) if empty else np.empty((len(self), *shape), dtype)
        self.fields[name] = column
        return column
