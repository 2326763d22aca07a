"""Reads the parts of an index. Each read is checked, and raises `UnusableError` if it meets damage."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline_server.cache.checked_files import Bytes, EntryFile
from feedline_server.core.allowance import reserve
from feedline_server.core.columns import spread_runs
from feedline_server.core.errors import BadSampleError, Reason
from feedline_server.core.samples import Column, Ids
from feedline_server.sources.tabular.layout import (
    FieldSlot,
    IndexLayout,
    arrange,
    fixed_size,
    in_cells,
    packed_names,
    stored_schema,
)

_GAP_BYTES = 256  # Copying this much that nobody wants costs less than a second gather.
_SCANNED_BYTES = 8 << 20
_TEXT_BYTES = 96  # Each text takes this much beside its characters, as an object and in arrays of offsets.


class StoredIndex:
    """The parts of an index, with their layout."""

    def __init__(self, layout: IndexLayout, parts: Mapping[str, EntryFile]) -> None:
        self.layout, self.schema, self._parts = layout, stored_schema(layout.schema, layout.packed), parts
        self.rows = sum(layout.rows.values())
        slots, self._widths = arrange(self.schema)
        self.stored_bytes = self.rows * sum(self._widths.values()) + len(parts["cells"])
        self.in_cells = {name for name, field in self.schema.items() if in_cells(field)}
        self._spans = lru_cache(16)(partial(_spans, slots))
        self._bad_ids = parts["bad_ids"].read().view(np.int64)

    def slots(self, ids: Ids, fields: Collection[str]) -> dict[str, Column]:
        """Returns what some rows hold for some fields: values, or references to cells. They are strided views."""
        found: dict[str, Column] = {}
        for span in self._spans(frozenset(fields)):
            rows = span.gather(self._parts[span.block], self._widths[span.block], ids)
            for slot, names in span.groups:
                found.update(zip(names, slot.view(rows, span.start).swapaxes(0, 1), strict=True))
        return found

    def lengths(self, ids: Ids, name: str) -> Ids:
        """Returns the lengths of a field whose length varies, without touching its cells."""
        if name in self.layout.packed:
            _, length = packed_names(name)
            return self.slots(ids, [length])[length]
        return self.slots(ids, [name])[name][:, 1]

    def text(self, name: str, references: Column) -> tuple[pa.Array, NDArray[np.int64]]:
        """Returns the cells that a text field's references stand for, and how many cells each row has."""
        firsts, lengths = references.T
        counts = lengths * fixed_size(self.schema[name])
        reserve(int(counts.sum()) * _TEXT_BYTES)
        # Text is held twice: as it is read, and as Python's objects.
        return _as_arrow(*self._cells("cell_ends", "cells", spread_runs(firsts, counts), copies=2)), counts

    def numbers(self, name: str, references: Column) -> Column:
        """Returns the numbers that a field's references stand for, end to end. A bad row's reference has length 0."""
        firsts, lengths = references.T
        return self._cells("cell_ends", "cells", firsts[lengths > 0])[0].view(self.schema[name].dtype)

    def bad(self, ids: Ids) -> Iterator[tuple[int, BadSampleError]]:
        """Yields the place of each bad row among `ids`, and its error."""
        if not len(self._bad_ids):
            return
        places = self._bad_ids.searchsorted(ids).clip(max=len(self._bad_ids) - 1)
        if len(rows := np.flatnonzero(self._bad_ids[places] == ids)):
            texts = _as_arrow(*self._cells("cause_ends", "causes", places[rows])).to_pylist()
            for row, text in zip(rows.tolist(), texts, strict=True):
                reason, _, cause = text.decode().partition(" ")
                yield row, BadSampleError(cast(Reason, reason), cause)

    def longest(self) -> dict[str, int]:
        """Returns the greatest length of each field whose length varies. An index that does not say is read through."""
        if "longest" in self._parts:
            return dict(json.loads(self._parts["longest"].read().tobytes()))
        found = {name: 0 for name, field in self.schema.items() if field.varies}
        step = max(1, _SCANNED_BYTES // max(self._widths["records"], 64))
        for start in range(0, self.rows if found else 0, step):
            for name, references in self.slots(np.arange(start, min(start + step, self.rows)), found).items():
                found[name] = max(found[name], int(references[:, 1].max()))
        return found

    def _cells(self, ends: str, data: str, numbers: Ids, copies: int = 1) -> tuple[Bytes, NDArray[np.int64]]:
        """Returns some cells' bytes end to end, and their sizes."""
        starts, stops = self._parts[ends].gather(numbers * 8, 16).view(np.int64).reshape(-1, 2).T
        reserve(copies * int((sizes := stops - starts).sum()))
        return self._parts[data].gather(np.ascontiguousarray(starts), sizes), sizes


def _as_arrow(data: Bytes, sizes: NDArray[np.int64]) -> pa.Array:
    ends = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=ends[1:])
    return pa.Array.from_buffers(pa.large_binary(), len(sizes), [None, pa.py_buffer(ends), pa.py_buffer(data)])


@dataclass
class _RowSpan:
    """A range of bytes in each row of a block, which one gather fetches."""

    block: str
    start: int
    end: int
    groups: list[tuple[FieldSlot, list[str]]]
    """Adjacent fields of one type, each group as one slot with a leading axis. Iterating over that gives views cheaply.
    """

    def gather(self, block: EntryFile, row_bytes: int, ids: Ids) -> Bytes:
        width = self.end - self.start
        if width and 8 * width >= 7 * row_bytes:  # Whole rows that follow each other are copied as one range.
            return block.gather(ids * row_bytes, row_bytes).reshape(len(ids), row_bytes)[:, self.start : self.end]
        return block.gather(ids * row_bytes + self.start, width).reshape(len(ids), width)


def _spans(slots: Mapping[str, FieldSlot], fields: frozenset[str]) -> list[_RowSpan]:
    groups: list[tuple[FieldSlot, list[str]]] = []
    last = None
    for name in sorted(fields, key=lambda name: (slots[name].block, slots[name].offset, slots[name].end)):
        slot = slots[name]
        if last is None or (last.block, last.end, last.stored) != (slot.block, slot.offset, slot.stored):
            groups.append((slot, []))
        groups[-1][1].append(name)
        last = slot
    spans: list[_RowSpan] = []
    for first, names in groups:
        slot = first.repeated(len(names))
        if not spans or spans[-1].block != slot.block or slot.offset - spans[-1].end > _GAP_BYTES:
            spans.append(_RowSpan(slot.block, slot.offset, slot.end, []))
        span = spans[-1]
        span.groups.append((slot, names))
        # The end is rounded up so that every gathered row is aligned. The block's rows are padded enough for that.
        span.end = slot.end + (span.start - slot.end) % span.groups[0][0].stored.dtype.itemsize
    return spans
