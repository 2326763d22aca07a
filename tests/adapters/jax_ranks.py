"""What each of two processes of JAX checks, with two devices each. Run by test_frameworks.py."""

import os
import sys

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline
from tests.adapters.expected import batch_ids, ids_of, order

target, coordinator, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    coordinator, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
)
mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("processes", "devices"))


def global_ids(client, axes, batch_size):
    sharding = NamedSharding(mesh, PartitionSpec(axes))
    batches = feedline.jax.batches(client, "rows", batch_size=batch_size, sharding=sharding, remainder="pad")
    gathered = [process_allgather((batch.features, batch.valid), tiled=True) for batch in batches]
    return [features[valid, 0].tolist() for features, valid in gathered]


def check_keras_distribution(client):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    from tests.adapters.keras_cases import new_recorder, trained_on

    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    with pytest.raises(feedline.InvalidRequestError, match="needs batches of one shape"):
        feedline.keras.dataset(client, "rows", batch_size=4)
    with pytest.raises(feedline.InvalidRequestError, match="pad_to"):
        feedline.keras.dataset(client, "boxes", batch_size=4, remainder="pad")

    model = new_recorder(weighted_metrics=["mae"])
    train, validation = (feedline.keras.dataset(client, "rows", batch_size=4, remainder="pad") for _ in range(2))
    history = model.fit(train, epochs=2, validation_data=validation, verbose=0).history
    exact = np.mean([number - number % 3 for number in range(23)])
    assert history["mae"] + history["val_mae"] == pytest.approx([exact] * 4)
    # Each epoch has 24 rows, the last of which is the filler.
    assert np.reshape(trained_on(model), (2, 24))[:, :23].ravel().tolist() == order(client, epochs=2)
    with pytest.raises(feedline.InvalidRequestError, match="sharded over several processes"):
        feedline.keras.predict(model, validation)


with feedline.connect(target) as client:
    assert ids_of(feedline.jax.batches(client, "rows", batch_size=4)) == batch_ids(client, rank=rank, world_size=2)
    assert global_ids(client, ("processes", "devices"), 4) == batch_ids(client, batch_size=8)
    # Here both processes hold all rows, as when a model is split over them.
    assert global_ids(client, "devices", 4) == batch_ids(client, batch_size=4)
    with pytest.raises(feedline.StateMismatchError, match="disagree on the seed"):
        feedline.jax.batches(client, "rows", batch_size=4, seed=rank)
    by_process = NamedSharding(mesh, PartitionSpec("processes"))
    with pytest.raises(feedline.InvalidRequestError, match="needs batches of one shape"):
        feedline.jax.batches(client, "rows", batch_size=4, sharding=by_process)
    with pytest.raises(feedline.InvalidRequestError, match="pad_to"):
        feedline.jax.batches(client, "boxes", batch_size=4, sharding=by_process, remainder="pad")
    buckets = feedline.jax.batches(client, "buckets", batch_size=3, sharding=by_process, remainder="pad")
    steps = [process_allgather((batch.features, batch.ids, batch.valid), tiled=True) for batch in buckets]
    assert {features.shape for features, _, _ in steps} == {(6, 4, 8, 3), (6, 8, 4, 3)}
    assert sorted(np.concatenate([ids[valid] for _, ids, valid in steps])) == [*range(32)]
    assert not {"keras", "tensorflow", "torch"} & set(sys.modules)
    check_keras_distribution(client)
    print("All checks passed")
