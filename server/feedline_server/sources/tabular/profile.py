"""Gathers what all chunks together show about one field: its types, nesting, range and missing values."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import BYTES, STR
from feedline_server.sources.tabular.chunks import NANOSECONDS
from feedline_server.sources.tabular.digits import PrecisionCheck
from feedline_server.sources.tabular.leaves import EXTENT, NULL, Leaves


@dataclass
class ListLengths:
    """The extremes of the lengths of the lists at one depth, and the number of empty lists."""

    shortest: int
    longest: int
    empty: int = 0


@dataclass
class FieldProfile:
    """What the chunks so far have shown about one field."""

    name: str
    rows: int = 0
    values: int = 0
    items: int = 0
    """The sum of the outermost lists' lengths."""
    levels: list[ListLengths] = field(default_factory=list)
    nulls: Counter[int] = field(default_factory=Counter)
    """The number of nulls at each depth of nesting."""
    dtypes: dict[np.dtype[Any], str] = field(default_factory=dict)
    """The types of the values, each with the first file that has it."""
    declared: np.dtype[Any] | None = None
    """The type of a chunk with no values, which counts only if no chunk has any."""
    flags: frozenset[bytes] = frozenset()
    time: tuple[str, str] | None = None
    extents: bool = False
    negative: bool = False
    beyond_int64: bool = False
    nans: int = 0
    blanks: bool = False
    """Whether some text is empty, or spaces alone."""
    farthest: int = 0
    """The greatest distance of a time from 0, in nanoseconds."""
    digits: PrecisionCheck = field(init=False)
    """The precision that the numbers need. It is only gathered for formats that store no types."""
    _values_depth: tuple[int, str] | None = None
    _deepest_file: str = ""
    _meanings: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.digits = PrecisionCheck(self.name)

    def add(self, leaves: Leaves, rows: int, file: str, typed: bool) -> None:
        self.rows += rows
        self.values += len(leaves.values)
        if leaves.levels:
            self.items += leaves.levels[1].lists if len(leaves.levels) > 1 else len(leaves.values)
        self.flags |= leaves.flags
        self._add_levels(leaves, file)
        values, depth = leaves.values, len(leaves.levels)
        self.nulls[depth] += values.null_count
        if len(values) == values.null_count:
            if self.declared is None and not pa.types.is_null(values.type):
                self.declared = _dtype(values.type)
            if not self.dtypes:
                self.time = self.time or leaves.time
        else:
            self._add_time(leaves.time, file)
            self._add_values(leaves, file, typed)
            if self._values_depth is None or depth < self._values_depth[0]:
                self._values_depth = depth, file
        if self._values_depth and self._values_depth[0] != len(self.levels):
            raise PipelineError(
                f'the field "{self.name}" holds {_nesting(self._values_depth[0])} in {self._values_depth[1]} but '
                f"{_nesting(len(self.levels))} in {self._deepest_file}. Give it the same nesting in every row"
            )

    def _add_levels(self, leaves: Leaves, file: str) -> None:
        for depth, (lists, length) in enumerate(leaves.levels):
            if isinstance(length, int):
                seen = ListLengths(length, length, 0 if length else lists)
            else:
                known = length[length != NULL]
                self.nulls[depth] += lists - len(known)
                seen = ListLengths(int(known.min()), int(known.max()), int((known == 0).sum()))
            if depth == len(self.levels):
                self.levels.append(seen)
                self._deepest_file = file
            else:
                level = self.levels[depth]
                level.shortest, level.longest = min(level.shortest, seen.shortest), max(level.longest, seen.longest)
                level.empty += seen.empty

    def _add_time(self, time: tuple[str, str] | None, file: str) -> None:
        self._meanings.setdefault(time[0] if time else "plain values", file)
        if len(self._meanings) > 1:
            both = " but ".join(f"{meaning} in {file}" for meaning, file in self._meanings.items())
            raise PipelineError(f'the field "{self.name}" holds {both}. Give it the same type in every file')
        if not self.dtypes or (time and self.time and NANOSECONDS[time[1]] < NANOSECONDS[self.time[1]]):
            self.time = time

    def _add_values(self, leaves: Leaves, file: str, typed: bool) -> None:
        dtype = _dtype(leaves.values.type)
        self.dtypes.setdefault(dtype, file)
        if leaves.values.type == EXTENT:
            self.extents = True
            self.blanks = self.blanks or pc.min(leaves.values.flatten()[1]).as_py() == 0
        elif dtype in (STR, BYTES):
            self.blanks = self.blanks or _has_blanks(leaves.values)
        elif dtype.kind != "b":
            numbers = leaves.numbers()
            if dtype.kind == "f":
                self.nans += int(np.isnan(numbers).sum())
            if dtype.kind != "f" or not typed:
                low, high = np.fmin.reduce(numbers).item(), np.fmax.reduce(numbers).item()
                self.negative |= low < 0
                self.beyond_int64 |= high >= 2**63
                if leaves.time:
                    self.farthest = max(self.farthest, max(-low, high) * NANOSECONDS[leaves.time[1]])
            if not typed:
                self.digits.add(numbers)


def _has_blanks(text: pa.Array) -> bool:
    if pc.min(pc.binary_length(text)).as_py() == 0:
        return True
    return bool(text.type == pa.large_string() and pc.utf8_is_space(text).true_count)


@cache
def _dtype(kind: pa.DataType) -> np.dtype[Any]:
    if kind == pa.large_string():
        return STR
    if kind in (pa.large_binary(), EXTENT):
        return BYTES
    dtype: np.dtype[Any] = pa.nulls(0, kind).to_numpy(zero_copy_only=False).dtype
    return dtype


def _nesting(depth: int) -> str:
    return "lists" + " of lists" * (depth - 1) if depth else "single values"
