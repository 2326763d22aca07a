"""Feedline for Keras 3, on any backend.

train = feedline.keras.dataset(client, "train", batch_size=64)
model.fit(train, epochs=90, callbacks=[feedline.keras.BackupAndRestore(train, "backup", save_freq=500)])
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from feedline._adapters.keras_callbacks import BackupAndRestore, Progress
from feedline._adapters.keras_dataset import Dataset, for_keras
from feedline._adapters.passes import Pass
from feedline._protocol.batch import Batch, concatenate_padded, flatten, map_nested
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import leaves, nest
from feedline._stream.client import Client

__all__ = ["BackupAndRestore", "Dataset", "Predictions", "Progress", "dataset", "predict"]


def dataset(
    client: Client,
    name: str | None = None,
    *,
    fillers: Literal["drop", "weigh"] | None = None,
    class_weight: Mapping[int, float] | None = None,
    **stream_arguments: Any,
) -> Dataset:
    """Make a dataset for `fit`, `evaluate` and `predict`. Each pass over it gives one epoch.

    Args:
        client: What `feedline.connect` returned.
        name: The pipeline. May be left out if there is only one.
        fillers: "weigh" pads batches to one size and gives fillers a sample weight of 0, as `remainder="pad"` does.
            "drop" takes fillers out of their batches, whatever the `remainder`.
        class_weight: As for `fit`, which refuses its own `class_weight` when fillers have weights.
        **stream_arguments: As for `Client.stream`.
    """
    return Dataset(client, name, fillers, class_weight, stream_arguments)


class Predictions(NamedTuple):
    """The result of `predict`. Row `i` of the outputs and the labels belongs to sample `ids[i]`."""

    outputs: Any
    labels: Any
    ids: NDArray[np.int64]


def predict(model: "keras.Model", dataset: Dataset) -> Predictions:
    """Run the model on one epoch of this rank's samples, and return outputs, labels and ids without fillers."""
    if not isinstance(dataset, Dataset):
        raise InvalidRequestError(f"dataset must be what feedline.keras.dataset() returned, not {dataset!r}")
    if dataset._is_global:
        raise InvalidRequestError(
            "Keras cannot return predictions that are sharded over several processes. Use `evaluate` with "
            "`weighted_metrics`, or load the model in one process and predict there"
        )

    def predict_on(batch: Batch) -> tuple[Any, list[NDArray[Any]], NDArray[np.int64]]:
        outputs = model.predict_on_batch(map_nested(for_keras, batch.features))
        valid = batch.valid
        labels = [array[valid] for array in flatten(batch.labels)]
        return keras.tree.map_structure(lambda array: array[valid], outputs), labels, batch.ids[valid]

    outputs, labels, ids = zip(*Pass(dataset._passes, predict_on), strict=True)
    blanks = [spec.blank for spec in leaves(dataset.info.labels)]
    return Predictions(
        keras.tree.map_structure(lambda *arrays: concatenate_padded(arrays, 0), *outputs),
        nest(dataset.info.labels, map(concatenate_padded, zip(*labels, strict=True), blanks)),
        np.concatenate(ids),
    )
