"""A stream of batches behind Keras's `PyDataset`, which is the one input that takes `class_weight` on every backend.

Keras asks a `PyDataset` for its batches by index, in an order of its own. They are served in the stream's order
instead, so this follows Keras's calls: `on_epoch_begin` announces a pass, and `num_batches` is read before each and
never during one. An index that is asked for at any other time is looked up.

To build a model, Keras begins a pass without the `on_epoch_end` that comes before those of `fit` and `evaluate`, and
then reads `num_batches` in place of ending it. Such a pass is undone, since it may have taken all that was left of an
epoch.
"""

import operator
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from feedline._adapters.passes import Pass, Passes
from feedline._adapters.ranks import Ranks
from feedline._protocol.batch import Batch, flatten, map_nested
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.layout import Cursor
from feedline._protocol.padding import blank_of, padded
from feedline._protocol.schema import leaves, nest
from feedline._stream.client import Client


class Dataset(keras.utils.PyDataset):  # type: ignore[misc]
    """What `feedline.keras.dataset` returns."""

    def __init__(
        self,
        client: Client,
        name: str | None,
        fillers: str | None,
        class_weight: Mapping[int, float] | None,
        stream_arguments: Mapping[str, Any],
    ) -> None:
        super().__init__()
        distribution = keras.distribution.distribution()
        if fillers not in (None, "drop", "weigh"):
            raise InvalidRequestError(f'fillers must be "drop" or "weigh", not {fillers!r}')
        if fillers is None and distribution is not None:
            raise InvalidRequestError(
                "a distribution needs batches of one size, so fillers must stay in them, and Keras would count them in "
                'its `metrics`. Compile with `weighted_metrics` instead, and pass fillers="weigh"'
            )
        self._weighs_fillers = fillers == "weigh"
        ranks = _find_ranks(distribution)
        arguments = {"remainder": "pad" if self._weighs_fillers else "keep", **stream_arguments}
        self._passes = Passes(client, name, arguments, lambda: ranks, is_read_ahead=True)
        self.info = self._passes.info
        """The pipeline, with its `classes` and `num_samples`."""
        self._class_weight = class_weight and {int(label): weight for label, weight in class_weight.items()}
        self._check_pipeline()
        # Keras gives each shard every so many of the indices. Ours are shared out already.
        is_sharded = distribution is not None and distribution.auto_shard_dataset
        self._indices_per_batch: int = distribution.num_data_shards if is_sharded else 1

        self._lock = threading.RLock()  # TensorFlow reads in a thread of its own.
        self._pass: Pass[Batch] | None = None
        self._ids: list[NDArray[np.int64]] = []
        self._valid: list[NDArray[np.bool_]] = []
        self._is_announced = self._is_in_epoch = self._is_shuffled_by_keras = False
        self._is_followed = self._is_training = self._has_just_ended = False
        self._undo_to: Cursor | None = None
        self._stand_at(self._passes._cursor)

    @property
    def epoch(self) -> int:
        """The epoch that the dataset stands in. After a resume, that is the `initial_epoch` for `fit`."""
        return self._trained.epoch if self._is_followed else self._passes.epoch

    @property
    def ids(self) -> NDArray[np.int64]:
        """The sample in each row that Keras got in its latest pass, and so in each row that `predict` returned."""
        return np.concatenate([np.empty(0, np.int64), *self._ids])

    @property
    def valid(self) -> NDArray[np.bool_]:
        """False for those of these rows that are fillers, which `fillers="weigh"` leaves in."""
        return np.concatenate([np.empty(0, np.bool_), *self._valid])

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass give this epoch: all of it, or what a loaded state has left of it."""
        self._passes.set_epoch(epoch)
        self._stand_at(self._passes._start)

    def state_dict(self) -> dict[str, Any]:
        """Where training stands. Within an epoch, that takes the callback `feedline.keras.Progress`."""
        if self._is_followed:
            return self._passes._state_at(self._trained)
        if self._is_in_epoch or self._pass is not None:
            raise InvalidRequestError(
                "Keras reads ahead, so within an epoch the dataset cannot tell what has been trained on. Pass "
                "callbacks=[feedline.keras.Progress(dataset), ...] to fit()"
            )
        return self._passes.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which may have been saved with any batch size and world size."""
        self._passes.load_state_dict(state_dict)
        self._stand_at(self._passes._cursor)

    def __len__(self) -> int:
        return len(self._passes)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return Pass(self._passes, lambda batch: self._element(self._without_fillers(batch)))

    @property
    def num_batches(self) -> int:
        """Keras reads this once for its progress bar, and again for each pass. A resumed pass is shorter."""
        with self._lock:
            self._pass, self._has_just_ended = None, False
            if self._undo_to is not None and not self._is_announced:
                self._stand_at(self._undo_to)
            position = self._passes._start.position if self._is_announced else 0
            return self._passes._steps_from(position) * self._indices_per_batch

    def on_epoch_begin(self) -> None:
        with self._lock:
            self._is_announced = self._is_in_epoch = True
            self._undo_to = None if self._has_just_ended else self._passes._start

    def on_epoch_end(self) -> None:
        with self._lock:
            self._is_announced = self._is_in_epoch = False
            self._undo_to, self._has_just_ended = None, True

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        with self._lock:
            if self._pass is None and self._is_announced:
                self._pass = Pass(self._passes, lambda batch: batch)
                self._ids, self._valid, self._is_announced, self._is_shuffled_by_keras = [], [], False, False
            if (current := self._pass) is None:
                return self._look_up(operator.index(index))
            self._is_shuffled_by_keras |= index // self._indices_per_batch != current.taken
            batch = next(current)
            if current.ended:
                self._pass = None
            # Only `fit` shuffles. A step on no rows would turn the statistics of a batch normalization into NaN.
            if batch.valid.any() or not (self._is_training or self._is_shuffled_by_keras):
                batch = self._without_fillers(batch)
            self._ids.append(batch.ids)
            self._valid.append(batch.valid)
            return self._element(batch)

    def _stand_at(self, cursor: Cursor) -> None:
        """Training stands here, and the next pass starts here. Keras cannot take an empty one."""
        with self._lock:
            self._trained, self._undo_to = self._passes._after(cursor, 0), None
            self._passes._stand_at(self._trained)

    def _look_up(self, index: int) -> tuple[Any, ...]:
        if not -len(self) <= index < len(self) * self._indices_per_batch:
            raise IndexError(f"there is no batch {index} in an epoch of {len(self)}")
        batch = self._without_fillers(self._passes._look_at(index % len(self)))
        if index == 1 and keras.backend.backend() == "tensorflow":
            batch = self._longer_than_first(batch)
        return self._element(batch)

    def _longer_than_first(self, second: Batch) -> Batch:
        """On TensorFlow, Keras takes a size for fixed if it is the same in the first two batches."""
        specs = leaves(fields := (self.info.features, self.info.labels))
        if not any(None in spec.shape for spec in specs):
            return second
        first = self._passes._look_at(0)
        arrays = (
            padded(ours, ours.shape[1] + 1, blank_of(spec.dtype))
            if spec.shape[:1] == (None,) and ours.shape[1] == theirs.shape[1]
            else ours
            for spec, ours, theirs in zip(specs, flatten(tuple(second)), flatten(tuple(first)), strict=True)
        )
        features, labels = nest(fields, arrays)
        return replace(second, features=features, labels=labels)

    def _without_fillers(self, batch: Batch) -> Batch:
        if self._weighs_fillers or batch.valid.all():
            return batch
        rows = batch.features, batch.labels, batch.ids, batch.valid
        features, labels, ids, valid = map_nested(lambda array: array[batch.valid], rows)
        return replace(batch, features=features, labels=labels, ids=ids, valid=valid)

    def _element(self, batch: Batch) -> tuple[Any, ...]:
        features, labels = map_nested(for_keras, tuple(batch))
        if labels is None:
            return (features,)
        if not len(batch.valid) and keras.backend.backend() != "tensorflow":
            # Keras takes the mean of an empty vector of losses, which is NaN. These weights make it sum a matrix.
            return features, labels, map_nested(lambda label: np.zeros((0, 1, *[1] * (label.ndim - 2))), labels)
        if not self._weighs_fillers and not self._class_weight:
            return features, labels
        weights = batch.valid.astype(keras.config.floatx())
        if self._class_weight:
            weights *= [self._class_weight.get(label, 1.0) for label in _classes_of(labels).tolist()]
        # With as many dimensions as the labels, the weights also fit a loss for each pixel.
        return features, labels, map_nested(lambda label: weights.reshape(-1, *[1] * (label.ndim - 1)), labels)

    def _check_pipeline(self) -> None:
        info, backend = self.info, keras.backend.backend()
        if info.live:
            raise InvalidRequestError(
                f"{info.name!r} is a live dataset, whose length is not known; use feedline.tensorflow.dataset"
            )
        for spec in leaves(info.features, info.labels):
            if spec.is_text and backend != "tensorflow":
                raise InvalidRequestError(
                    f'the field "{spec.name}" is text, which Keras cannot take on {backend}. In the pipeline, leave '
                    "it out of the features or number it with the step categorical"
                )
        labels = leaves(info.labels)
        if self._class_weight and (labels != [info.labels] or len(labels[0].shape) > 1 or labels[0].is_text):
            raise InvalidRequestError("class_weight needs labels that are one class number or one-hot row a sample")


def for_keras(array: NDArray[Any]) -> Any:
    return keras.ops.convert_to_tensor(array, "string") if array.dtype == object else array


def _classes_of(labels: NDArray[Any]) -> NDArray[Any]:
    is_one_hot = labels.ndim > 1 and labels.shape[1] > 1
    return labels.argmax(1) if is_one_hot else labels.reshape(-1).round().astype(np.int64)


def _find_ranks(distribution: Any) -> Ranks:
    """Under `tf.distribute`, Keras shares a dataset out by itself, so there each worker reads all of it."""
    ranks = Ranks()
    if keras.backend.backend() == "torch":
        from feedline._adapters import torch_ranks as _torch_ranks

        ranks = _torch_ranks.find_ranks()
    elif keras.backend.backend() == "jax":
        from feedline._adapters import jax_ranks as _jax_ranks

        ranks = _jax_ranks.find_ranks(None)
    if distribution is None:
        return ranks
    return ranks._replace(rank=distribution.data_shard_id, world_size=distribution.num_data_shards)
