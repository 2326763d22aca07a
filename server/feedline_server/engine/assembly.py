"""Collects the slices of a job in the arrays from which its batches are sent."""

import numpy as np

from feedline import FieldSpec, InvalidRequestError
from feedline._protocol.batch import blank_of, padded
from feedline._protocol.wire import MAX_BATCH_BYTES, Payload
from feedline_server.core.samples import Column, Ids, Slice
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.steps.stages.decoding import sizes_differ


class Assembly:
    """One column for each output field. Columns of a fixed shape exist from the start, so slices can write in place."""

    def __init__(self, pipeline: CompiledPipeline, rows: int) -> None:
        self._outputs = pipeline.outputs
        self.ids = np.empty(rows, np.int64)
        self.valid = np.ones(rows, np.bool_)
        self._columns = {
            spec.name: pipeline.empty(spec, (rows, *shape))
            for spec in self._outputs
            if len(shape := [size for size in spec.shape if size is not None]) == len(spec.shape)
        }
        self._fixed = dict(self._columns)
        self._lengths: dict[str, Ids] = {}
        self._size_from: dict[str, str] = {}  # For a picture of undeclared size, the sample that has set its size.

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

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
            if values.dtype == object and not spec.is_text:
                values = _stacked(name, samples)
            if name not in self._fixed:
                values = self._make_room(spec, values, samples)
            if values.base is not self._columns[name]:
                self._columns[name][place] = values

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

    def batch_without_bad_rows(self, rows: slice) -> Payload:
        """A copy of the valid rows among these. If none is valid, a copy of the first row, which holds a filler."""
        valid = self.valid[rows]
        payload = self.batch(rows.start + np.flatnonzero(valid if valid.any() else [True]))
        payload.rows_left_out = len(valid) - len(payload.ids)
        return payload

    def _make_room(self, spec: FieldSpec, values: Column, samples: Slice) -> Column:
        """Make or widen the column of a field whose shape comes from its samples, and return values that fit it."""
        name = spec.name
        if name in samples.lengths:
            column = self._columns.get(name, np.empty((len(self.ids), 0, *values.shape[2:]), values.dtype))
            longest = max(column.shape[1], values.shape[1])
            if longest and len(self.ids) * values[0].nbytes > MAX_BATCH_BYTES:
                (key,) = samples.locate(samples.ids[[samples.lengths[name].argmax()]])
                raise InvalidRequestError(
                    f"{name!r} has the length {longest:,} in {key!r}, so the padded batch would exceed "
                    f"{MAX_BATCH_BYTES >> 30} GiB; lower batch_size, or give the field a `pad_to`"
                )
            self._columns[name] = padded(column, longest, blank_of(spec.dtype))
            return padded(values, longest, blank_of(spec.dtype))
        (key,) = samples.locate(samples.ids[samples.good()][:1])
        if name not in self._columns:
            self._columns[name], self._size_from[name] = np.empty((len(self.ids), *values.shape[1:]), values.dtype), key
        if values.shape[1:] != self._columns[name].shape[1:]:
            raise sizes_differ(name, self._size_from[name], self._columns[name].shape[1:], key, values.shape[1:])
        return values


def _stacked(name: str, samples: Slice) -> Column:
    """Stack a column of separate arrays, which must all have one shape."""
    column, (first, *others) = samples.fields[name], np.flatnonzero(samples.good()).tolist()
    for row in others:
        if column[row].shape != column[first].shape:
            one, other = samples.locate(samples.ids[[first, row]])
            raise sizes_differ(name, one, column[first].shape, other, column[row].shape)
    return np.stack([column[first if row in samples.bad else row] for row in range(len(samples))])


def _place(rows: Ids) -> Ids | slice:
    """Ascending rows as an index: a slice if they are adjacent, since that makes no copy."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
