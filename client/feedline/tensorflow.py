"""Feedline for TensorFlow: a pipeline as a `tf.data.Dataset`, for custom loops and `tf.distribute`.

for images, labels, weights in feedline.tensorflow.dataset(client, "train", batch_size=64, epochs=90):
    ...
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from feedline._adapters.passes import Pass, Passes
from feedline._adapters.ranks import ranks_in_tensorflow
from feedline._protocol.arguments import whole_number
from feedline._protocol.batch import Batch, map_nested
from feedline._protocol.errors import InvalidRequestError
from feedline._protocol.schema import FieldSpec
from feedline._stream.client import Client

__all__ = ["dataset"]


def dataset(
    client: Client, name: str | None = None, *, details: bool = False, **stream_arguments: Any
) -> "tf.data.Dataset":
    """Make a dataset of `(features, labels, weights)`. Each iterator gives one epoch, or with `epochs` all of them.

    `weights` is 1.0 for samples and 0.0 for fillers. The dataset also has `info`, `set_epoch(epoch)` and
    `state_dict(steps)`, the state after `steps` batches of the latest iterator. Datasets made from it lack these.

    Args:
        client: What `feedline.connect` returned.
        name: The pipeline. May be left out if there is only one.
        details: Puts a dict of `ids`, `valid` and `lengths` in the place of `weights`.
        **stream_arguments: As for `Client.stream`. `remainder="pad"` or `"drop"` makes the shapes static. Rank and
            world size come from `TF_CONFIG`.
    """
    elements = _ElementGenerator(client, name, details, stream_arguments)
    generated = partial(tf.data.Dataset.from_generator, output_signature=elements.signature())
    result = generated(elements.generate)
    if not elements.info.live:
        # This declares the cardinality as an upper bound. `assert_cardinality` would reject a shorter pass, such as a
        # resumed one. tf.data counts an endless repetition as infinite even if it is empty, so `take(n)` counts as n.
        result = result.concatenate(generated(tuple).repeat()).take(elements.cardinality())
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False  # The stream reads ahead by itself.
    result = result.with_options(options)
    result.set_epoch, result.state_dict, result.info = elements.set_epoch, elements.state_after, elements.info
    return result


class _ElementGenerator(Passes):
    """Generates the dataset's elements, and remembers enough of the latest pass to give the state at any step."""

    def __init__(self, client: Client, name: str | None, details: bool, arguments: dict[str, Any]) -> None:
        ranks = ranks_in_tensorflow()
        super().__init__(client, name, arguments, lambda: ranks, runs_on=True, is_read_ahead=True)
        self._details = details
        self._has_one_shape = self.remainder != "keep"
        self._began_at, self._generated = self._start, 0
        self._skipped: list[int] = []  # For each batch that was left out, the number of elements before it.

    def cardinality(self) -> int:
        if not self._runs_on:
            return len(self)
        if self._end_epoch is None:
            return -1  # `take(-1)` takes everything.
        epoch, position = self._start
        return max((self._end_epoch - epoch - 1) * self.steps_per_epoch + self._steps_from(position), 0)

    def signature(self) -> Any:
        rows = self.batch_size if self._has_one_shape and not self.info.live else None

        def spec_of(field: FieldSpec) -> Any:
            return tf.TensorSpec((rows, *field.shape), tf.string if field.is_text else field.dtype)

        per_row = partial(tf.TensorSpec, (rows,))
        third = per_row(tf.float32)
        if self._details:
            # Only a batch shows which fields have lengths, since a field with `pad_to` has a fixed shape.
            lengths = dict.fromkeys(self._look_at(0).lengths, per_row(tf.int64))
            third = {"ids": per_row(tf.int64), "valid": per_row(tf.bool), "lengths": lengths}
        return _element(map_nested(spec_of, self.info.features), map_nested(spec_of, self.info.labels), third)

    def generate(self) -> Iterator[Any]:
        """Keras counts rows of weight 0 in its `metrics`, so a batch that holds nothing but a filler is left out.

        Among several ranks such a batch stays, since a rank that skipped a step would leave the others waiting.
        """
        current, skipped = Pass(self, lambda batch: batch), list[int]()
        for batch in current:
            if self.world_size == 1 and not self._has_one_shape and not batch.valid.any():
                skipped.append(current.taken - len(skipped) - 1)
                continue
            self._began_at, self._generated, self._skipped = current.start, current.taken - len(skipped), skipped
            yield self._convert(batch)

    def state_after(self, steps: int) -> dict[str, Any]:
        if self.info.live:
            raise InvalidRequestError(f"{self.info.name!r} is a live dataset, so it cannot be resumed")
        if whole_number("steps", steps, 0, bits=62) > self._generated:
            raise InvalidRequestError(
                f"steps counts the batches taken from the latest iterator, which has given at most {self._generated}, "
                f"not {steps}. To count through several epochs, pass epochs=N or epochs=None in place of repeat()"
            )
        return self._state_at(self._after(self._began_at, int(steps) + bisect_left(self._skipped, steps)))

    def _convert(self, batch: Batch) -> Any:
        details = {"ids": batch.ids, "valid": batch.valid, "lengths": batch.lengths}
        return _element(batch.features, batch.labels, details if self._details else batch.valid.astype(np.float32))


def _element(features: Any, labels: Any, third: Any) -> tuple[Any, Any, Any]:
    return features, () if labels is None else labels, third
