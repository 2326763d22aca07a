"""Presents a stream as Keras's `PyDataset`, which is the one input that takes `class_weight` on every backend.

Keras asks a `PyDataset` for batches by index, in a shuffled order. This dataset ignores the index during a pass and
gives the stream's next batch. It recognizes a pass by Keras's calls: `on_epoch_begin` announces one, and `num_batches`
is read before each pass and never during one. Outside a pass, an index gives that batch of the coming epoch.

Keras also begins a pass just to build a model. The dataset recognizes that pass because no `on_epoch_end` comes before
or after it, and undoes it, since the pass may have taken all that was left of an epoch.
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
from feedline._adapters.ranks import Ranks, ranks_in_tensorflow, ranks_in_torch
from feedline._protocol.batch import Batch, flatten, map_nested, padded
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.layout import Cursor
from feedline._protocol.schema import FieldSpec, leaves, nest
from feedline._stream.client import Client


class Dataset(keras.utils.PyDataset):  # type: ignore[misc]
    """The `keras.utils.PyDataset` that `feedline.keras.dataset` returns."""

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
        # `_masked` tells the stream that this class keeps the rare unavoidable filler out of metrics.
        arguments = {"remainder": "pad" if fillers == "weigh" else "keep", "_masked": True, **stream_arguments}
        self._fillers = fillers or {"keep": "drop", "pad": "weigh"}.get(arguments["remainder"])
        if _needs_one_shape(distribution) and (self._fillers == "drop" or arguments["remainder"] == "keep"):
            raise InvalidRequestError(
                "this distribution needs batches of one shape, but the end of an epoch or a bad sample makes a batch "
                'shorter. Pass remainder="pad" and compile with `weighted_metrics`, since Keras counts fillers in its '
                '`metrics`; or, for training, pass remainder="drop" to leave out the last short batch'
            )
        ranks = _find_ranks(distribution, are_given=arguments.get("world_size") is not None)
        self._passes = Passes(client, name, arguments, lambda: ranks, is_read_ahead=True)
        self.info = self._passes.info
        """The pipeline, with its `classes` and `num_samples`."""
        self._class_weight = class_weight and {int(label): weight for label, weight in class_weight.items()}
        self._check_pipeline()
        self._is_global = keras.backend.backend() == "jax" and distribution and distribution.num_processes > 1
        if self._is_global:
            from feedline._adapters.jax_ranks import check_fixed_lengths

            check_fixed_lengths(self.info)
        # Keras deals the indices out among its shards, so the length is multiplied to give each shard all its batches.
        is_sharded = distribution is not None and distribution.auto_shard_dataset
        self._indices_per_batch: int = distribution.num_data_shards if is_sharded else 1

        self._lock = threading.RLock()  # TensorFlow reads in a thread of its own.
        self._pass: Pass[Batch] | None = None
        self._ids: list[NDArray[np.int64]] = []
        self._valid: list[NDArray[np.bool_]] = []
        self._is_announced = self._is_in_epoch = self._has_just_ended = self._is_shuffled_by_keras = False
        self._is_followed = self._is_training = False  # The callback `Progress` sets these two.
        self._undo_to: Cursor | None = None
        self._stand_at(self._passes._cursor)

    @property
    def epoch(self) -> int:
        """The epoch that the dataset stands in. After a resume, that is the `initial_epoch` for `fit`."""
        return self._trained.epoch if self._is_followed else self._passes.epoch

    @property
    def ids(self) -> NDArray[np.int64]:
        """The sample id of each row in Keras's latest pass, which are the rows that `model.predict` returned."""
        return np.concatenate([np.empty(0, np.int64), *self._ids])

    @property
    def valid(self) -> NDArray[np.bool_]:
        """Whether each row in Keras's latest pass was a sample and not a filler."""
        return np.concatenate([np.empty(0, np.bool_), *self._valid])

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass give this epoch: all of it, or what a loaded state has left of it."""
        self._passes.set_epoch(epoch)
        self._stand_at(self._passes._start)

    def state_dict(self) -> dict[str, Any]:
        """Return where training stands. Within an epoch, this needs the callback `feedline.keras.Progress`."""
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
            # Training keeps a lone filler, since a step on no rows turns a batch normalization's statistics into NaN.
            # Without a callback, training is known by its shuffled indices: only `fit` shuffles them.
            if batch.valid.any() or not (self._is_training or self._is_shuffled_by_keras):
                batch = self._without_fillers(batch)
            self._ids.append(batch.ids)
            self._valid.append(batch.valid)
            return self._element(batch)

    def _stand_at(self, cursor: Cursor) -> None:
        """Set where training stands and the next pass starts. Keras fails on an empty pass, so that is skipped."""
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
        """Pad the second batch, since Keras on TensorFlow fixes any size that the first two batches share."""
        specs = leaves(fields := (self.info.features, self.info.labels))
        if not any(None in spec.shape for spec in specs):
            return second
        first = self._passes._look_at(0)
        arrays = (
            _unlike(ours, theirs.shape, spec)
            for spec, ours, theirs in zip(specs, flatten(tuple(second)), flatten(tuple(first)), strict=True)
        )
        features, labels = nest(fields, arrays)
        return replace(second, features=features, labels=labels)

    def _without_fillers(self, batch: Batch) -> Batch:
        if self._fillers != "drop" or batch.valid.all():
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
        if self._fillers != "weigh" and not self._class_weight:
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
    """Turn an array of text into a tensor, since Keras does not take NumPy's object arrays."""
    return keras.ops.convert_to_tensor(array, "string") if array.dtype == object else array


def _classes_of(labels: NDArray[Any]) -> NDArray[Any]:
    is_one_hot = labels.ndim > 1 and labels.shape[1] > 1
    return labels.argmax(1) if is_one_hot else labels.reshape(-1).round().astype(np.int64)


def _unlike(array: NDArray[Any], shape: tuple[int, ...], spec: FieldSpec) -> NDArray[Any]:
    """Pad each axis whose size may vary, if the array has the same size there as `shape`."""
    for axis, size in enumerate(spec.shape, 1):
        if size is None and array.shape[axis] == shape[axis]:
            array = padded(array.swapaxes(1, axis), shape[axis] + 1, spec.blank).swapaxes(1, axis)
    return array


def _needs_one_shape(distribution: Any) -> bool:
    """Whether a batch becomes one sharded array. With `DataParallel` on PyTorch, each process keeps its own batch."""
    is_ddp = keras.backend.backend() == "torch" and isinstance(distribution, keras.distribution.DataParallel)
    return distribution is not None and not is_ddp


def _find_ranks(distribution: Any, *, are_given: bool) -> Ranks:
    ranks, backend = Ranks(), keras.backend.backend()
    if backend == "torch":
        ranks = ranks_in_torch()
    elif backend == "jax":
        from feedline._adapters.jax_ranks import find_ranks

        ranks = find_ranks(None)
    elif backend == "tensorflow" and not are_given and (ranks_in_tensorflow().world_size or 1) > 1:
        raise InvalidRequestError(
            "TF_CONFIG names several workers, and Keras's own loops do not run on those. Use "
            "feedline.tensorflow.dataset in a loop of your own. To read all samples in this process, pass rank=0, "
            "world_size=1"
        )
    if distribution is None:
        return ranks
    return ranks._replace(rank=distribution.data_shard_id, world_size=distribution.num_data_shards)
