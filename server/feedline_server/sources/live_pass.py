"""One pass over a live dataset, as batches."""

import logging
from collections.abc import Generator
from typing import Any

import numpy as np

from feedline import BadDataError, InvalidRequestError
from feedline._protocol.layout import Layout
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import Array, MisfitError
from feedline_server.core.samples import Slice
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.sources.live_dataset import LiveReader, padded_rows
from feedline_server.user_code.tf_elements import flattened, iterate
from feedline_server.user_code.tf_errors import short_summary
from feedline_server.user_code.tf_values import array_of, served_dtype

_log = logging.getLogger("feedline")


class LivePass:
    """One thread iterates. Ids count the rows from 0."""

    def __init__(self, reader: LiveReader, layout: Layout) -> None:
        self._reader, self._layout = reader, layout
        self._elements: Any = None  # A variable, since the elements are batched before Python sees them.

    @property
    def work_done(self) -> int:
        """How many elements the dataset has given. For any thread."""
        return 0 if self._elements is None else int(self._elements.numpy())

    def batches(self) -> Generator[Slice, None, None]:
        reader, layout, rows = self._reader, self._layout, 0
        try:
            for columns, shapes in iterate(self._dataset()):
                samples = self._slice(rows, {name: array_of(column) for name, column in columns.items()}, shapes)
                rows += len(samples)
                if len(samples):
                    yield samples
        except PipelineError as error:
            raise BadDataError(str(error)) from None
        except import_tensorflow().errors.OpError as error:
            _log.error("%s failed for rank %d, after %d rows.", reader.what, layout.rank, rows, exc_info=error)
            raise BadDataError(f"{reader.what} failed after {rows:,} rows: {short_summary(error)}") from None
        if not rows and self.work_done and not reader.batched:
            raise InvalidRequestError(
                f'with remainder="drop" an epoch has no steps: one takes {layout.batch_size} samples, and '
                f'{reader.what} gave {self.work_done}; lower batch_size, or use remainder="keep" or "pad"'
            )
        if not rows:
            raise BadDataError(f"{reader.what} gave no samples for rank {layout.rank} of {layout.world_size}")

    def _dataset(self) -> Any:
        tf, reader, layout = import_tensorflow(), self._reader, self._layout
        with tf.device("/CPU:0"):
            self._elements = tf.Variable(0, dtype=tf.int64, trainable=False)
            nesting, dataset = flattened(
                reader.what, reader.dataset(layout.rank, layout.world_size), padded_rows, self._finish
            )
            if nesting != reader.nesting:
                raise PipelineError(f"the elements of {reader.what} are nested differently for rank {layout.rank}")
            if reader.batched:
                return dataset
            varies = any(None in field.shape for field in reader.schema.values())
            batch = dataset.padded_batch if varies else dataset.batch
            return batch(layout.batch_size, drop_remainder=layout.remainder == "drop")

    def _finish(self, fields: dict[str, tuple[Any, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        """An element's values, and the true shapes of those that are padded."""
        tf, reader = import_tensorflow(), self._reader
        self._elements.assign_add(1, read_value=False)
        columns, shapes = {}, {}
        for name, (value, lengths) in fields.items():
            field = reader.schema.get(name)
            shape = field and (None,) * reader.batched + field.shape
            if not field or served_dtype(value.dtype) != field.dtype or not value.shape.is_compatible_with(shape):
                raise MisfitError(f'"{name}" is not for rank {self._layout.rank} what it is for rank 0 of 1')
            columns[name] = tf.ensure_shape(value, shape)
            if lengths is not None:
                shapes[name] = lengths[:, None]
            elif None in field.shape and not reader.batched:
                shapes[name] = tf.shape(value, tf.int64)
        return columns, shapes

    def _slice(self, start: int, columns: dict[str, Array], shapes: dict[str, Any]) -> Slice:
        reader, (first, *others) = self._reader, columns
        for name in others:
            if len(columns[name]) != len(columns[first]):
                raise BadDataError(
                    f'a batch of {reader.what} has {len(columns[first])} rows of "{first}" and {len(columns[name])} of '
                    f'"{name}". If its elements are single samples, give it batched=False'
                )
        samples = reader.slice(np.arange(start, start + len(columns[first])))
        samples.fields = columns
        for name, tensor in shapes.items():
            sizes = array_of(tensor)
            if len(np.unique(sizes[sizes[:, 0] > 0, 1:], axis=0)) > 1:
                raise BadDataError(
                    f'the values of "{name}" from {reader.what} differ beyond their first axis, so they cannot form a '
                    "batch. Resize them in the dataset, or batch it there with padded_batch"
                )
            if reader.schema[name].shape[0] is None:
                samples.lengths[name] = sizes[:, 0]
        return samples
