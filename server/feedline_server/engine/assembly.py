"""A batch's arrays while its slices arrive."""

from collections.abc import Sequence

import numpy as np

from feedline import BadDataError, FieldSpec
from feedline_server.samples import Column, Ids, Slice


class Assembly:
    def __init__(self, outputs: Sequence[FieldSpec], rows: int) -> None:
        self._outputs = outputs
        self.ids = np.empty(rows, np.int64)
        self._columns = {
            spec.name: np.empty((rows, *shape), object if spec.is_text else spec.dtype)
            for spec in outputs
            if len(shape := [size for size in spec.shape if size is not None]) == len(spec.shape)
        }

    def destination(self, rows: Ids) -> dict[str, Column]:
        """The batch's own memory for these rows, if they are adjacent."""
        if rows[-1] - rows[0] != len(rows) - 1:
            return {}
        return {name: column[rows[0] : rows[-1] + 1] for name, column in self._columns.items()}

    def store(self, rows: Ids, samples: Slice) -> None:
        self.ids[rows] = samples.ids
        if len(samples.bad) == len(samples):
            return
        for spec in self._outputs:
            values = samples.fields[spec.name]
            if spec.name not in self._columns:
                self._columns[spec.name] = np.empty((len(self.ids), *values.shape[1:]), values.dtype)
            column = self._columns[spec.name]
            if values.shape[1:] != column.shape[1:]:
                raise BadDataError(
                    f"{spec.name!r} has the shapes {column.shape[1:]} and {values.shape[1:]} in one batch. "
                    "Add a step that evens them, such as `resize: {size: 224}`"
                )
            if values.base is not column:
                column[rows] = values

    def arrays(self) -> list[Column]:
        return [self._columns[spec.name] for spec in self._outputs]
