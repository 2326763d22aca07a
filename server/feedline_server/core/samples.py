"""Schemas say which fields samples have, and slices carry the samples' values through a pipeline."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline import FieldSpec
from feedline_server.core.allowance import reserve
from feedline_server.core.deferred import DeferredPixels
from feedline_server.core.errors import BadSampleError, Reason
from feedline_server.core.keyed import RandomKeys

Ids: TypeAlias = NDArray[np.int64]
Column: TypeAlias = NDArray[Any]  # A column holds one field of several samples. Text is held in object arrays.


@dataclass(frozen=True)
class Field:
    """The type of one named value that every sample has."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] = ()
    """The shape in one sample. None stands for a size that varies."""
    kind: Literal["data", "image", "mask", "boxes", "sound"] = "data"
    """Geometric steps act on images, masks and boxes. An image or mask of dtype `bytes` is yet to be decoded. Only a
    reader has a "sound", whose column holds what is to be decoded. The waveform is plain data."""
    classes: tuple[str, ...] | None = None
    """The class names, if the values are class numbers."""
    longest: int = field(default=0, compare=False)
    """The greatest length in all the data, if the length varies. A slice is padded to its longest value."""
    objects: str = ""
    """A name that a source gives both to a field of boxes and to the fields that have one value for each box."""
    box_format: str = field(default="", compare=False)
    """How the boxes are written, as in `PipelineInfo.box_formats`."""
    missing: bool | None = field(default=None, compare=False, repr=False)
    """Whether a table's column may have missing values that `defaults:` does not fill. It is None outside tables."""
    whole: np.dtype[Any] | None = field(default=None, compare=False, repr=False)
    """The integer or boolean dtype of a column that is a float only because it has missing values."""
    fill: float = field(default=0, compare=False, repr=False)
    """What the field is padded with when it is served. Until the last stage, slices may be padded with zeros."""
    sample_rate: int | None = field(default=None, compare=False, repr=False)
    """The rate in Hz that a source states for a field of encoded sounds."""

    @property
    def padded_bytes(self) -> int:
        """Roughly the most memory that one sample's value takes in a slice."""
        shape = tuple(self.longest if size is None else size for size in self.shape)
        return FieldSpec("", self.dtype, shape).typical_bytes

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "US"

    @property
    def is_scalar(self) -> bool:
        """Whether each sample has one number or one text."""
        return self.kind == "data" and not self.shape

    @property
    def is_picture(self) -> bool:
        return self.kind in ("image", "mask")

    @property
    def varies(self) -> bool:
        """Whether the first size varies, so that the column is padded and comes with lengths."""
        return None in self.shape and not self.ragged

    @property
    def ragged(self) -> bool:
        """Whether the values differ in ways that padding does not even out. The column may then hold arrays."""
        return None in (self.shape if self.is_picture else self.shape[1:])

    @property
    def is_rgb(self) -> bool:
        """Whether the values could be the pixels of an image, or of a clip's frames."""
        return self.dtype == np.uint8 and self.shape[-1:] == (3,) and len(self.shape) in (3, 4)

    @property
    def is_mask(self) -> bool:
        return self.dtype.kind in "biu" and len(self.shape) == 2

    @property
    def is_boxes(self) -> bool:
        return self.dtype.kind in "iuf" and self.shape[1:] == (4,)

    def spec(self, name: str) -> FieldSpec:
        return FieldSpec(name, self.dtype, self.shape, self.fill)


Schema: TypeAlias = dict[str, Field]
ENCODED_IMAGE = Field(np.dtype(bytes), kind="image")


class SeekIndexes(NamedTuple):
    """The seek indexes of one field of a slice."""

    found: list[bytes | None]
    """Each row's index. It is empty if the file can have none, and None if that is not known yet."""
    keep: Callable[[list[bytes | None]], None] | None = None
    """If this is set, decoding makes the indexes that are not known, and calls it with those of all rows."""


@dataclass
class Slice:
    """A few samples that are read and processed together. Only one thread works on a slice at a time."""

    ids: Ids
    keys: RandomKeys
    fields: dict[str, Column] = field(default_factory=dict)
    lengths: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """The true lengths of the fields whose length varies. Their columns are padded with zeros or empty text."""
    bad: dict[int, BadSampleError] = field(default_factory=dict)
    """The errors of bad samples, by row. A bad row keeps its place in every column, with a meaningless value."""
    destination: dict[str, Column] = field(default_factory=dict)
    """The batch's own rows for some fields, so that a result can be written where it is going."""
    kept_by: str | None = None
    """The step that will cache the result, if there is one. No step before it may draw random numbers."""
    seek_indexes: dict[str, SeekIndexes] = field(default_factory=dict)
    """The seek indexes of some fields of JPEGs, which let the kernel decode only a part of each image."""
    locate: Callable[[Ids], list[str]] = lambda ids: [f"sample {number}" for number in ids]
    """Returns the keys of some samples, for messages."""
    fillers: list[int] = field(default_factory=list)
    """The rows that are fillers. It is set only where a whole batch goes through the batch steps."""
    deferrable: frozenset[str] = frozenset()
    """The images whose pixels a reader may leave in `deferred`, since nothing but the kernel will read them."""
    deferred: dict[str, DeferredPixels] = field(default_factory=dict)
    """The pixels of some images. Their columns only hold their place."""
    bucket: tuple[int, int] | None = None
    """The height and width that `aspect_buckets` gives the rows. It is set only where they are of one group."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def nbytes(self) -> int:
        """The size of the columns, and of the text and the arrays that they refer to."""
        held = (value for column in self.fields.values() if column.dtype == object for value in column.flat)
        sizes = (value.nbytes if hasattr(value, "nbytes") else len(value or "") for value in held)
        return sum(column.nbytes for column in self.fields.values()) + sum(sizes)

    def absorb(self, other: "Slice", names: Mapping[str, str]) -> None:
        """Takes over what was read for the same rows. `names` maps the other slice's field names to this one's."""
        self.fields.update((names[name], column) for name, column in other.fields.items())
        self.lengths.update((names[name], lengths) for name, lengths in other.lengths.items())
        self.seek_indexes.update((names[name], indexes) for name, indexes in other.seek_indexes.items())
        self.deferred.update((names[name], pixels) for name, pixels in other.deferred.items())
        self.bad = other.bad | self.bad

    def part(self, rows: range, names: Iterable[str]) -> "Slice":
        """Returns some rows of some fields, without a copy."""
        cut = slice(rows.start, rows.stop)
        fields = {name: self.fields[name][cut] for name in names}
        part = Slice(self.ids[cut], self.keys[cut], fields, locate=self.locate)
        part.lengths = {name: lengths[cut] for name, lengths in self.lengths.items() if name in part.fields}
        part.bad = {row - rows.start: error for row, error in self.bad.items() if row in rows}
        return part

    def mark_bad(self, row: int, reason: Reason, cause: str) -> None:
        """Marks a row as bad, unless it is already. It takes no caught error, whose traceback would keep the batch
        alive in a cycle."""
        self.bad.setdefault(row, BadSampleError(reason, cause))

    def good(self) -> NDArray[np.bool_]:
        good = np.ones(len(self), np.bool_)
        good[list(self.bad)] = False
        return good

    def present(self, name: str) -> NDArray[np.bool_]:
        """Returns a mask of a field's real values, which is False in bad rows and in padding."""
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
        """Gives the field `name` a new, unfilled column: the batch's own rows if they fit, or else one from `empty`."""
        column = self.destination.get(name)
        if column is not None and column.shape[1:] == shape and column.dtype == dtype:
            del self.destination[name]
        else:
            reserve(len(self) * math.prod(shape) * np.dtype(dtype).itemsize)
            column = empty((len(self), *shape)) if empty else np.empty((len(self), *shape), dtype)
        self.fields[name] = column
        return column
