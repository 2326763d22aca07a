"""The source that runs a user's tf.data dataset anew for each stream, and serves it as it is."""

import logging
import threading
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import KW_ONLY, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pydantic

from feedline import BadDataError, InvalidRequestError
from feedline._protocol.layout import Layout
from feedline_server.core.definition import Function, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.nesting import Array, MisfitError, names_in
from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.host.deadlines import Patience
from feedline_server.host.tensorflow import import_tensorflow, is_dataset
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader
from feedline_server.storage.watch import Watch
from feedline_server.user_code.identity import name_of
from feedline_server.user_code.in_threads import within_deadline
from feedline_server.user_code.tf_datasets import flattened, is_batched, iterate, make_dataset
from feedline_server.user_code.tf_graphs import Graph
from feedline_server.user_code.tf_values import Shape, array_of, dense, served_dtype, short_summary, static_shape

MAX_PASSES = 128
_log = logging.getLogger("feedline")


@definition
class LiveDataset(Source):
    """Serves any `tf.data.Dataset` that `function(rank, world_size)` returns, even a random, batched or endless one.

    The function must give each rank its own share of the data. A stream of it stays on one server, and is neither
    reproducible nor resumable.

    Attributes:
        function: Returns the dataset of one rank.
        batched: Whether the elements are batches. By default this is read from the dataset's graph.
    """

    function: Function
    _: KW_ONLY
    batched: bool | None = None

    @pydantic.field_validator("function", mode="before")
    @classmethod
    def _refuse_dataset(cls, function: object) -> object:
        if is_dataset(function):
            raise PipelineError(
                "LiveDataset takes a function, so that each rank gets its own share: `lambda rank, world_size: "
                'dataset.shard(world_size, rank)`. For every guarantee, serve the dataset itself: {"train": dataset}'
            )
        return function

    def open(self, context: Context) -> "LiveReader":
        if self.prefix:
            raise PipelineError("a LiveDataset is served as it is, so it takes no prefix")
        timeout, what = context.shared.isolation.timeout, f"LiveDataset({name_of(self.function)})"
        reader = within_deadline(what, partial(LiveReader, what, self.function, self.batched, timeout), timeout)
        if classes := self.classes if self.classes_from is None else context.classes_of(self.classes_from):
            reader.name_classes(classes)
        return reader


class LiveReader(Reader):
    """Describes a live dataset. Its samples have no ids, so they are read by a `LivePass` and not by `read`."""

    live = True

    def __init__(
        self, what: str, function: Callable[[int, int], Any], batched: bool | None, timeout: float | None
    ) -> None:
        self.what, self.patience = what, Patience(timeout)
        # Datasets are kept, since a seeded shuffle and `cache()` only work when one dataset is iterated again.
        self.dataset: Callable[[int, int], Any] = lru_cache(MAX_PASSES)(partial(make_dataset, what, function))
        self.vacancies = threading.BoundedSemaphore(MAX_PASSES)
        """Limits the number of open passes, each of which holds a thread and an iterator."""
        dataset = self.dataset(0, 1)
        self.nesting, flat = flattened(what, dataset, partial(padded_rows, allowed=batched is not False), _values)
        shapes = self._shapes(flat)
        self.batched = self._looks_batched(dataset, shapes) if batched is None else batched
        if not self.batched:
            flattened(what, dataset, dense)  # Only batches may be ragged.
        elif single := [name for name, shape in shapes.items() if not shape]:
            raise PipelineError(f'{what} is said to be batched, but its field "{single[0]}" has no axis for the rows')
        self.schema = {
            name: Field(served_dtype(flat.element_spec[name].dtype), shapes[name][self.batched :])
            for name in names_in(self.nesting)
        }
        self.fingerprint, self.sample_bytes = {}, max(sum(f.spec("").typical_bytes for f in self.schema.values()), 1)
        how = "its own batches are sent, whatever the batch_size" if self.batched else "the server batches it"
        self.notes = [f"{how}; it is only read when a trainer asks, so its samples are not counted or checked"]

    def __len__(self) -> int:
        return 0

    def keys(self, ids: Ids) -> list[str]:
        return [f"row {number}" for number in ids.tolist()]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        raise PipelineError(f"{self.what} has no numbered samples, so nothing can be built on it. Use TFDataset")

    def name_classes(self, classes: Sequence[str]) -> None:
        labels = names_in(self.nesting.get("labels") or self.nesting.get("label") or ())
        if not labels or self.schema[labels[0]].dtype.kind not in "iu":
            raise PipelineError(f"classes: the labels of {self.what} are not whole numbers")
        self.schema[labels[0]] = replace(self.schema[labels[0]], classes=tuple(classes))

    def _shapes(self, flat: Any) -> dict[str, Shape]:
        """Returns each field's shape. An undeclared rank, as after `tf.py_function`, is taken from the first
        element."""
        shapes = {name: static_shape(spec) for name, spec in flat.element_spec.items()}
        first = None
        if None in shapes.values():
            try:
                first = next(iterate(flat), None)
            except import_tensorflow().errors.OpError as error:
                raise PipelineError(f"{self.what} failed at its first element: {short_summary(error)}") from None
            if first is None:
                raise PipelineError(f"{self.what} has no elements, and does not declare their shapes")
        return {
            name: (None,) * first[name].ndim if first and shape is None else shape or ()
            for name, shape in shapes.items()
        }

    def _looks_batched(self, dataset: Any, shapes: dict[str, Shape]) -> bool:
        if not all(shapes.values()) or len({shape[0] for shape in shapes.values()} - {None}) > 1:
            return False
        if (graph := Graph.of_dataset(dataset)) is None:
            raise PipelineError(
                f"the graph of {self.what} cannot be examined, so give it batched=True or batched=False"
            )
        return is_batched(graph)


def padded_rows(value: Any, allowed: bool = True) -> tuple[Any, Any]:
    """Returns a dense tensor, and the length of each row if `value` was a batch of ragged rows."""
    if allowed and isinstance(value, import_tensorflow().RaggedTensor) and value.ragged_rank == 1:
        return dense(value.to_tensor()), value.row_lengths()
    return dense(value), None


def _values(fields: dict[str, tuple[Any, Any]]) -> dict[str, Any]:
    return {name: value for name, (value, _) in fields.items()}


class LivePass:
    """One pass over a live dataset, for one rank. A single thread iterates it, and ids count the rows from 0."""

    def __init__(self, reader: LiveReader, layout: Layout) -> None:
        self._reader, self._layout = reader, layout
        # A `tf.Variable` counts the elements, since tf.data batches them before Python sees them.
        self._elements: Any = None

    @property
    def work_done(self) -> int:
        """The number of elements that the dataset has given so far. Any thread may read it."""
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
        """Returns an element's values, and the true shapes of the values that will be padded."""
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
