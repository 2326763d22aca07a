"""Collects the slices of a job in the arrays from which its batches are sent."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from feedline import FieldSpec, InvalidRequestError
from feedline._protocol.wire import Payload
from feedline_server.core.samples import Column, Ids, Slice
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.pipelines.tally import RowCounter, Tally
from feedline_server.sources.tokens import IGNORED
from feedline_server.steps.stages.decoding import sizes_differ

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Column | None]
"""Gives an unfilled column in memory from which it is sent without a copy, or None if it has no such memory."""
Reserve: TypeAlias = Callable[[int, int, int], None]
"""Is called before a batch grows, and raises if it may not. See `JobMemory.reserve`."""
_STR_HEADER = "".__sizeof__()
_TEXT_CELL = 40  # A text's place in a column, and in the lists from which it is packed.


class Assembly:
    """One column for each output field. Columns of a fixed shape exist from the start, so slices can write in place."""

    def __init__(
        self,
        pipeline: CompiledPipeline,
        rows: int,
        reserve: Reserve,
        allocate: Allocate | None,
        bucket: tuple[int, int] | None,
    ) -> None:
        self._outputs, self._reserve, self.bucket = pipeline.outputs_in(bucket), reserve, bucket
        self.ids = np.empty(rows, np.int64)
        self.valid = np.ones(rows, np.bool_)
        self._columns: dict[str, Column] = {}
        for spec in self._outputs:
            if None not in spec.shape:
                shape = (rows, *(size for size in spec.shape if size is not None))
                lent = None if allocate is None or spec.is_text else allocate(shape, spec.dtype)
                self._columns[spec.name] = pipeline.empty(spec, shape) if lent is None else lent
        self._fixed = dict(self._columns)
        self._lengths: dict[str, Ids] = {}
        self._size_from: dict[str, str] = {}  # For a picture of undeclared size, the sample that has set its size.
        self._sent_bytes = self.nbytes = sum(column.nbytes for column in self._columns.values())

    def destination(self, rows: Ids) -> dict[str, Column]:
        """The part of each fixed column that these rows can be written into, if the rows are adjacent."""
        place = _place(rows)
        return {name: column[place] for name, column in self._fixed.items()} if isinstance(place, slice) else {}

    def store(self, rows: Ids, samples: Slice) -> None:
        """Copy a slice into these rows, unless it was written in place."""
        place = _place(rows)
        self.ids[place] = samples.ids
        if len(samples.bad) == len(samples):
            return
        for spec in self._outputs:
            name, values = spec.name, samples.fields[spec.name]
            if name in samples.lengths:
                self._lengths.setdefault(name, np.zeros(len(self.ids), np.int64))[place] = samples.lengths[name]
            if spec.is_text:
                self._count_text(spec, values)
            if values.dtype == object and not spec.is_text:
                for row in np.flatnonzero(samples.good()).tolist():
                    self._column_for(spec, values[row], samples.ids[[row]], samples)[rows[row]] = values[row]
            elif name in self._fixed:
                if values.base is not self._columns[name]:
                    self._columns[name][place] = values
            elif name in samples.lengths:
                column, width = self._widened(spec, values, samples), values.shape[1]
                column[place, :width], column[place, width:] = values, spec.blank
            else:
                self._column_for(spec, values[0], samples.ids[samples.good()][:1], samples)[place] = values

    def take_loss_from_fillers(self) -> None:
        """Fill the fillers' rows of each field that is padded with -100, which losses pass over."""
        for spec in self._outputs:
            if spec.fill == IGNORED:
                self._columns[spec.name][~self.valid] = IGNORED

    def discard(self) -> None:
        self._columns.clear()
        self._fixed.clear()

    def batch(self, rows: slice | Ids) -> Payload:
        """The batch of these rows. Its arrays are views if the rows are a slice, and copies otherwise."""
        lengths = {name: column[rows] for name, column in self._lengths.items()}
        arrays = []
        for spec in self._outputs:
            array = self._columns[spec.name][rows]
            if spec.name in lengths and spec.name not in self._fixed:
                array = array[:, : lengths[spec.name].max()]  # A bad sample may have been longer than any that stayed.
            arrays.append(array)
        return Payload(self.ids[rows], self.valid[rows], arrays, lengths)

    @property
    def is_uniform(self) -> bool:
        """Whether a batch's arrays are as wide as the columns, whichever rows it has."""
        return self._lengths.keys() <= self._fixed.keys()

    def tally(self, counter: RowCounter, rows: int) -> Tally | None:
        """Count what the first rows hold."""
        lengths = {name: column[:rows] for name, column in self._lengths.items()}
        return counter.count(self.ids[:rows], self.valid[:rows], lengths)

    def batch_without_bad_rows(self, rows: slice) -> Payload:
        """A copy of the valid rows among these. If none is valid, a copy of the first row, which holds a filler."""
        valid = self.valid[rows]
        self._grow(0, 0, briefly=self.nbytes)
        payload = self.batch(rows.start + np.flatnonzero(valid if valid.any() else [True]))
        payload.rows_left_out = len(valid) - len(payload.ids)
        return payload

    def _grow(self, sent: int, held: int, *, briefly: int = 0) -> None:
        self._reserve(self._sent_bytes + sent, self.nbytes + held, briefly)
        self._sent_bytes, self.nbytes = self._sent_bytes + sent, self.nbytes + held

    def _count_text(self, spec: FieldSpec, values: Column) -> None:
        """Count the texts that the batch will refer to, and the copies that packing them will make."""
        texts = list(filter(None, values.ravel().tolist()))
        if spec.dtype.kind == "U":
            size = sum(map(str.__sizeof__, texts))
            self._grow(size - _STR_HEADER * len(texts), 3 * size)
        else:
            self._grow(size := sum(map(len, texts)), 2 * size)

    def _widened(self, spec: FieldSpec, values: Column, samples: Slice) -> Column:
        """The column of a field whose length varies, made at least as long as these values."""
        name, column, shape = spec.name, self._columns.get(spec.name), (len(self.ids), *values.shape[1:])
        if column is not None and column.shape[1] >= shape[1]:
            return column
        before = 0 if column is None else column.nbytes
        more = math.prod(shape) * values.itemsize - before
        try:
            self._grow(more, more * (_TEXT_CELL // values.itemsize if spec.is_text else 1), briefly=before)
        except InvalidRequestError as error:
            (key,) = samples.locate(samples.ids[[samples.lengths[name].argmax()]])
            raise InvalidRequestError(
                f"{name!r} has the length {shape[1]:,} in {key!r}, so {error}, or give the field a `pad_to`"
            ) from None
        wider = self._columns[name] = np.full(shape, spec.blank, values.dtype)
        if column is not None:
            wider[:, : column.shape[1]] = column
        return wider

    def _column_for(self, spec: FieldSpec, value: Column, owner: Ids, samples: Slice) -> Column:
        """The column of a field whose shape comes from its first sample. `value` is that of the sample `owner`."""
        name = spec.name
        if name not in self._columns:
            (key,) = samples.locate(owner)
            try:
                self._grow(size := len(self.ids) * value.nbytes, size)
            except InvalidRequestError as error:
                raise InvalidRequestError(
                    f"{name!r} has the shape {list(value.shape)} in {key!r}, so {error}"
                ) from None
            self._columns[name], self._size_from[name] = np.zeros((len(self.ids), *value.shape), value.dtype), key
        if value.shape != (shape := self._columns[name].shape[1:]):
            (key,) = samples.locate(owner)
            raise sizes_differ(name, self._size_from.get(name, key), shape, key, value.shape)
        return self._columns[name]


def _place(rows: Ids) -> Ids | slice:
    """Ascending rows as an index: a slice if they are adjacent, since that makes no copy."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
