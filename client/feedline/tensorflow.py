"""A pipeline as a `tf.data.Dataset`, for custom loops and `tf.distribute`.

for images, labels, weights in feedline.tensorflow.dataset(client, "train", batch_size=64, epochs=90):
    ...
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from feedline._adapters.passes import Pass, Passes
from feedline._adapters.ranks import Ranks
from feedline._protocol.arguments import whole_number
from feedline._protocol.batch import Batch, map_nested
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import FieldSpec
from feedline._stream.client import Client

__all__ = ["dataset"]


def dataset(
    client: Client, name: str | None = None, *, details: bool = False, **stream_arguments: Any
) -> "tf.data.Dataset":
    """A dataset of `(features, labels, weights)`: one epoch for each iterator, or with `epochs` all of them in one.

    `weights` is 1.0 for valid rows and 0.0 for fillers. The dataset also has `set_epoch(epoch)`, `info`, and
    `state_dict(steps)`, which gives the state after so many batches of the latest iterator, however far that has read
    ahead. Datasets that are made from it do not have them.

    Args:
        client: What `feedline.connect` returned.
        name: The pipeline. May be left out if there is only one.
        details: Puts a dict of `ids`, `valid` and `lengths` in the place of `weights`.
        **stream_arguments: As for `Client.stream`. `remainder` is "pad" by default, which makes the shapes static.
            Rank and world size come from `TF_CONFIG`.
    """
    elements = _Elements(client, name, details, {"remainder": "pad", **stream_arguments})
    generated = partial(tf.data.Dataset.from_generator, output_signature=elements.signature())
    result = generated(elements.generate)
    if not elements.info.live:
        # A resumed pass is shorter than the cardinality, which `assert_cardinality` would not allow. tf.data takes
        # an endless repetition for infinite even if it is empty, and so knows the cardinality of what is taken.
        result = result.concatenate(generated(tuple).repeat()).take(elements.cardinality())
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False  # The stream reads ahead by itself.
    result = result.with_options(options)
    result.set_epoch, result.state_dict, result.info = elements.set_epoch, elements.state_after, elements.info
    return result


def _find_ranks() -> Ranks:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    cluster = resolver.cluster_spec().as_dict()
    trainers = [(kind, number) for kind in ("chief", "worker") for number in range(len(cluster.get(kind, ())))]
    task = resolver.task_type, resolver.task_id
    return Ranks(trainers.index(task), len(trainers)) if task in trainers and "ps" not in cluster else Ranks()


class _Elements(Passes):
    def __init__(self, client: Client, name: str | None, details: bool, arguments: dict[str, Any]) -> None:
        ranks = _find_ranks()
        super().__init__(client, name, arguments, lambda: ranks, runs_on=True, is_read_ahead=True)
        self._details = details
        self._began_at, self._generated = self._start, 0

    def cardinality(self) -> int:
        if not self._runs_on:
            return len(self)
        if self._end_epoch is None:
            return -1  # As `take` spells it.
        epoch, position = self._start
        return max((self._end_epoch - epoch - 1) * self.steps_per_epoch + self._steps_from(position), 0)

    def signature(self) -> Any:
        is_static = self._arguments["remainder"] != "keep" and not self.info.live
        rows = self.batch_size if is_static else None

        def spec_of(field: FieldSpec) -> Any:
            return tf.TensorSpec((rows, *field.shape), tf.string if field.is_text else field.dtype)

        per_row = partial(tf.TensorSpec, (rows,))
        third = per_row(tf.float32)
        if self._details:
            # A field that is padded to a fixed length cannot be told from its shape.
            lengths = dict.fromkeys(self._look_at(0).lengths, per_row(tf.int64))
            third = {"ids": per_row(tf.int64), "valid": per_row(tf.bool), "lengths": lengths}
        return _element(map_nested(spec_of, self.info.features), map_nested(spec_of, self.info.labels), third)

    def generate(self) -> Iterator[Any]:
        current = Pass(self, self._convert)
        for element in current:
            self._began_at, self._generated = current.start, current.taken
            yield element

    def state_after(self, steps: int) -> dict[str, Any]:
        if self.info.live:
            raise InvalidRequestError(f"{self.info.name!r} is a live dataset, so it cannot be resumed")
        if whole_number("steps", steps, 0, bits=62) > self._generated:
            raise InvalidRequestError(
                f"steps counts the batches taken from the latest iterator, which has given at most {self._generated}, "
                f"not {steps}. To count through several epochs, pass epochs=N or epochs=None in place of repeat()"
            )
        return self._state_at(self._after(self._began_at, int(steps)))

    def _convert(self, batch: Batch) -> Any:
        details = {"ids": batch.ids, "valid": batch.valid, "lengths": batch.lengths}
        return _element(batch.features, batch.labels, details if self._details else batch.valid.astype(np.float32))


def _element(features: Any, labels: Any, third: Any) -> tuple[Any, Any, Any]:
    return features, () if labels is None else labels, third
