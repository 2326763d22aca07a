"""What each of two workers of `tf.distribute` checks. Run by test_frameworks.py."""

import json
import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import feedline
from tests.adapters.expected import batch_ids, joined

target, *workers, rank = sys.argv[1:]
os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": int(rank)}})
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    error = keras.metrics.MeanAbsoluteError()


@tf.function(reduce_retracing=True)
def step(features, labels, weights):
    strategy.run(error.update_state, (labels, features, weights))
    return strategy.gather(features, axis=0)


def global_batches(distributed):
    """The ids in each step of both workers together. The metric must be exact, with no filler to mask."""
    error.reset_state()
    ids = [step(*element).numpy()[:, 0].tolist() for element in distributed]
    assert float(error.result()) == pytest.approx(np.mean([number - number % 3 for number in range(23)]))
    return ids


with feedline.connect(target) as client:
    rows = feedline.tensorflow.dataset(client, "rows", batch_size=4)
    by_worker = strategy.distribute_datasets_from_function(lambda context: rows)
    assert global_batches(by_worker) + global_batches(by_worker) == batch_ids(client, batch_size=8, epochs=2)
    # The last step would have one sample for two workers, so the last two steps share theirs out.
    uneven = feedline.tensorflow.dataset(client, "rows", batch_size=11)
    by_worker = strategy.distribute_datasets_from_function(lambda context: uneven)
    assert list(map(len, global_batches(by_worker))) == [12, 11]
    # This method cuts each worker's batches in two, so an epoch takes twice the steps.
    assert sorted(joined(global_batches(strategy.experimental_distribute_dataset(rows)))) == list(range(23))
    with pytest.raises(feedline.InvalidRequestError, match="loop of your own"):
        feedline.keras.dataset(client, "rows", batch_size=4)
    assert len(feedline.keras.dataset(client, "rows", batch_size=4, rank=0, world_size=1)) == 6
    print("All checks passed")
