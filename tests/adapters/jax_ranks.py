"""What each of two processes of JAX checks, with two devices each. Run by test_frameworks.py."""

import sys

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline
from tests.adapters.expected import batch_ids, ids_of

target, coordinator, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    coordinator, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
)
mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("processes", "devices"))


def global_ids(client, axes, batch_size):
    sharding = NamedSharding(mesh, PartitionSpec(axes))
    batches = feedline.jax.batches(client, "rows", batch_size=batch_size, sharding=sharding)
    gathered = [process_allgather((batch.features, batch.valid), tiled=True) for batch in batches]
    return [features[valid, 0].tolist() for features, valid in gathered]


with feedline.connect(target) as client:
    assert ids_of(feedline.jax.batches(client, "rows", batch_size=4)) == batch_ids(client, rank=rank, world_size=2)
    assert global_ids(client, ("processes", "devices"), 4) == batch_ids(client, batch_size=8)
    # Here both processes hold all rows, as when a model is split over them.
    assert global_ids(client, "devices", 4) == batch_ids(client, batch_size=4)
    with pytest.raises(feedline.StateMismatchError, match="disagree on the seed"):
        feedline.jax.batches(client, "rows", batch_size=4, seed=rank)
    with pytest.raises(feedline.InvalidRequestError, match="pad_to"):
        feedline.jax.batches(client, "boxes", batch_size=4, sharding=NamedSharding(mesh, PartitionSpec("processes")))
    assert not {"keras", "tensorflow", "torch"} & set(sys.modules)
    print("All checks passed")
