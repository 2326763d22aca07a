"""Decodes the samples of a slice all at once, from the bytes that `encoding.py` describes."""

import math
import struct
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from feedline._protocol.schema import DTYPES
from feedline_server.cache.encoding import BAD, Form, decode_text
from feedline_server.cache.packs import FRAME_BYTES
from feedline_server.core.allowance import reserve
from feedline_server.core.columns import set_column
from feedline_server.core.errors import BadSampleError, Reason
from feedline_server.core.nesting import Array
from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.storage import native

_Bytes = NDArray[np.uint8]
_DTYPES = list(DTYPES.values())
_OFFSET, _SIZE, _DTYPE, _AXES, _SHAPE = range(5)  # The facts about a value, as in server/native/data/heads.h.


class _Layouts(NamedTuple):
    """The forms of a cache as arrays."""

    listed: Ids
    """The number of each form in each pack's list of forms."""
    forms: Ids
    """For each form and each of its fields: the numbers of the field and its dtype, its axes, and `in_body`."""
    fields: dict[str, int]
    dtypes: dict[str, set[np.dtype[Any]]]
    most_axes: int


class FormTable:
    """Numbers the forms of all packs of a cache, which each pack numbers for itself. One thread adds, and any reads."""

    def __init__(self) -> None:
        self.lists = np.zeros(0, np.int64)
        """Where each pack's list of forms begins in `listed`."""
        self._numbers: dict[Form, int] = {}
        self._starts: dict[tuple[Form, ...], int] = {}
        self._listed: list[int] = []
        self._layouts: _Layouts | None = None
        self._in_bodies: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, pack: int, forms: tuple[Form, ...]) -> None:
        if forms not in self._starts:
            self._starts[forms] = len(self._listed)
            self._listed += [self._numbers.setdefault(form, len(self._numbers)) for form in forms]
            self._in_bodies |= {name for form in forms for name, _, _, large in form if large}
        if pack >= len(self.lists):
            self.lists = np.pad(self.lists, (0, pack + 1))
        self.lists[pack] = self._starts[forms]

    def needs_bodies(self, names: Collection[str]) -> bool:
        return not self._in_bodies.isdisjoint(names)

    def layouts(self) -> _Layouts:
        if (layouts := self._layouts) is None or len(layouts.listed) < len(self._listed):
            listed, forms = np.array(self._listed[:], np.int64), [*self._numbers]
            fields = {name: number for form in forms[:1] for number, (name, *_) in enumerate(form)}
            table, dtypes = np.empty((len(forms), len(fields), 4), np.int64), {name: set[Any]() for name in fields}
            for number, form in enumerate(forms):
                for slot, (name, dtype, axes, large) in enumerate(form):
                    table[number, slot] = fields[name], [*DTYPES].index(dtype), axes, large
                    dtypes[name].add(DTYPES[dtype])
            layouts = self._layouts = _Layouts(listed, table, fields, dtypes, int(table[:, :, 2].max(initial=1)))
        return layouts


class StoredSamples:
    """The samples that begin at `starts` in a buffer. Rows that have a negative pack are absent."""

    def __init__(self, forms: FormTable, buffer: _Bytes, starts: Ids, head_sizes: NDArray[Any], packs: Ids) -> None:
        self._buffer, self._starts = buffer, starts
        self._layouts = layouts = forms.layouts()
        self._facts = np.zeros((len(layouts.fields), _SHAPE + layouts.most_axes, len(starts)), np.int64)
        read_heads = native.data.read_heads if native.built else _read_heads
        heads = buffer, starts, head_sizes.astype(np.int64), packs
        self.lacking = read_heads(*heads, forms.lists, layouts.listed, layouts.forms, self._facts)
        """The rows that have no values, since they are absent or bad."""
        self.errors: dict[int, BadSampleError] = {}
        """The errors of the samples that were stored as bad, by row."""
        for row in (row for row in self.lacking if packs[row] >= 0):
            text = buffer[starts[row] + 4 : starts[row] + head_sizes[row]].tobytes().decode()
            reason, _, cause = text.partition(" ")
            self.errors[row] = BadSampleError(cast(Reason, reason), cause)

    def values(self, name: str) -> "StoredValues":
        layouts, rows = self._layouts, len(self._starts)
        facts = self._facts[layouts.fields[name]] if layouts.fields else np.zeros((_SHAPE + 1, rows), np.int64)
        dtypes = layouts.dtypes.get(name, set())
        return StoredValues(self._buffer, self._starts + facts[_OFFSET], facts, self.lacking, dtypes)


def _read_heads(
    buffer: _Bytes, starts: Ids, sizes: Ids, packs: Ids, lists: Ids, listed: Ids, forms: Ids, out: Ids
) -> list[int]:
    """Writes the facts about each value into `out[field, :, row]`, and returns the rows that are absent or bad."""
    lacking = []
    for row, (start, size, pack) in enumerate(zip(starts.tolist(), sizes.tolist(), packs.tolist(), strict=True)):
        if pack < 0 or (number := struct.unpack_from("<I", buffer.data, start)[0]) == BAD:
            lacking.append(row)
            continue
        form = forms[listed[lists[pack] + number]].tolist()
        words = struct.unpack_from(f"<4x{sum(1 + axes for _, _, axes, _ in form)}I", buffer.data, start)
        at, offsets = 0, [4 + 4 * len(words), size + FRAME_BYTES]
        for field, dtype, axes, large in form:
            out[field, : _SHAPE + axes, row] = offsets[large], words[at], dtype, axes, *words[at + 1 : at + 1 + axes]
            offsets[large] += words[at]
            at += 1 + axes
    return lacking


@dataclass(slots=True)
class StoredValues:
    """One field's value in each row. The rows that are `lacking` have no bytes."""

    buffer: _Bytes
    starts: Ids
    """Where each value begins in the buffer, if it has been read."""
    facts: Ids
    lacking: list[int]
    dtypes: Collection[np.dtype[Any]]
    """The dtypes that the field has anywhere in the cache."""

    @property
    def offsets(self) -> Ids:
        """Where each value begins among its sample's bytes."""
        return self.facts[_OFFSET, :]

    @property
    def sizes(self) -> Ids:
        return self.facts[_SIZE, :]

    @property
    def shapes(self) -> Ids:
        return self.facts[_SHAPE:].T

    def moved(self, buffer: _Bytes, starts: Ids) -> Self:
        return replace(self, buffer=buffer, starts=starts)

    def all_are(self, dtype: np.dtype[Any]) -> bool:
        """Tells whether every value that has any bytes has this dtype."""
        return self.dtypes == {dtype} or not self.sizes[self.facts[_DTYPE] != _DTYPES.index(dtype)].any()

    def raw(self, skipped: int = 0) -> list[bytes]:
        """Returns the bytes of each value but for its first few."""
        data, ends = self.buffer.data, self.starts + self.sizes
        return [data[a:b].tobytes() for a, b in zip((self.starts + skipped).tolist(), ends.tolist(), strict=True)]

    def store(self, samples: Slice, name: str, field: Field) -> None:
        """Makes the values a column of `samples`. Pictures become read-only views, as only the kernel reads them."""
        samples.lengths.pop(name, None)
        if field.is_text:
            reserve(int(self.sizes.sum()))
        if field.is_text and not field.shape:
            texts = self.raw(skipped=4)
            samples.allocate(name, (), object)[:] = [t.decode() for t in texts] if field.dtype.kind == "U" else texts
            return
        if field.is_text or field.ragged or field.is_picture or not (native.built and self.all_are(field.dtype)):
            set_column(samples, name, field, self._arrays(), as_views=not field.is_text)
            return
        shape = tuple(size for size in field.shape if size is not None)
        if field.varies:
            lengths = samples.lengths[name] = self.facts[_SHAPE].copy()
            shape = int(lengths.max(initial=0)), *shape
            reserve(len(samples) * math.prod(shape) * field.dtype.itemsize)
            column = samples.fields[name] = np.empty((len(samples), *shape), field.dtype)
        else:
            column = samples.allocate(name, shape, field.dtype)
        native.data.fill_rows(self.buffer, self.starts, self.sizes, column)

    def _arrays(self) -> list[Array | None]:
        data, lacking = self.buffer.data.toreadonly(), set(self.lacking)
        arrays: list[Array | None] = []
        for start, (_, size, number, axes, *shape) in zip(self.starts.tolist(), self.facts.T.tolist(), strict=True):
            if len(arrays) in lacking:
                arrays.append(None)
            elif (dtype := _DTYPES[number]).itemsize:
                arrays.append(np.ndarray(shape[:axes], dtype, data, start))
            else:
                arrays.append(decode_text(data[start : start + size].tobytes(), shape[:axes], dtype.kind == "U"))
        return arrays
