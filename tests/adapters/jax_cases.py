"""`feedline.jax` in one process with four devices. Run by test_frameworks.py."""

from itertools import islice

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import feedline
import feedline_server as fs
from feedline.jax import batches
from tests.adapters.expected import batch_ids, ids_of, joined
from tests.adapters.manual import run_section

jax.config.update("jax_num_cpu_devices", 4)
MESH = jax.make_mesh((2, 2), ("data", "model"))
BY_ROWS = NamedSharding(MESH, PartitionSpec("data"))


@pytest.mark.parametrize("sharding", [None, NamedSharding(MESH, PartitionSpec())], ids=["default", "replicated"])
def test_ten_samples_in_batches_of_eight_are_ten_rows(serve, sharding):
    client = serve(fs.Pipeline(fs.Rows([{"x": number, "label": 0} for number in range(10)]), features="x"))
    rows = [features.tolist() for features, _ in batches(client, batch_size=8, sharding=sharding)]
    assert (list(map(len, rows)), sorted(joined(rows))) == ([8, 2], list(range(10)))


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_a_bad_sample_makes_its_batch_shorter_unless_one_shape_is_asked_for(client):
    assert [len(labels) for _, labels in batches(client, "damaged", batch_size=8)] == [7, 8, 7]
    padded = batches(client, "damaged", batch_size=8, sharding=BY_ROWS, remainder="pad")
    assert [(len(batch.labels), int(batch.valid.sum())) for batch in padded] == [(8, 7), (8, 8), (8, 7)]


@pytest.mark.parametrize("name", ["train", "normalized", "views", "mixed", "masks", "boxes"])
def test_batches_are_the_streams_on_the_devices(client, name):
    served = client.stream(name, batch_size=4, remainder="pad")
    for ours, theirs in zip(
        batches(client, name, batch_size=4, sharding=BY_ROWS, remainder="pad"), served, strict=True
    ):
        arrays = [jax.tree.leaves((*batch, batch.ids, batch.valid, batch.lengths)) for batch in (ours, theirs)]
        for array, expected in zip(*arrays, strict=True):
            assert (array.sharding, len(array.addressable_shards[0].data)) == (BY_ROWS, 2)
            assert np.array_equal(array, expected)


def test_a_spec_for_images_also_fits_their_labels(client):
    sharding = NamedSharding(MESH, PartitionSpec("data", "model", None, None))
    images, labels = next(iter(batches(client, "train", batch_size=4, sharding=sharding, remainder="drop")))
    assert (images.addressable_shards[0].data.shape, labels.sharding) == ((2, 4, 8, 3), BY_ROWS)


def test_a_device_does_for_a_sharding_and_text_stays_on_the_host(client):
    device = jax.devices()[3]
    assert next(iter(batches(client, "rows", batch_size=4, sharding=device))).features.devices() == {device}
    with jax.enable_x64(True):
        features, labels = next(iter(batches(client, "text", batch_size=3)))
        assert (features["word"].tolist(), features["big"].tolist(), labels) == (["a", "bé", "c"], [2**40] * 3, None)


@pytest.mark.parametrize("prefetch", [0, 3])
def test_batches_are_sent_ahead_and_the_state_leaves_them_out(client, prefetch):
    loader = batches(client, "rows", batch_size=4, epochs=2, prefetch=prefetch)
    next(iter(loader))
    before = ids_of(islice(loader, 5))
    assert (len(loader), loader.stats().batches) == (12, 5 + prefetch)
    after = ids_of(batches(client, "rows", batch_size=4, epochs=2, state=loader.state_dict()))
    assert before + after == batch_ids(client, epochs=2)


def test_each_pass_gives_an_epoch(client):
    loader = batches(client, "rows", batch_size=4)
    assert ids_of(loader) + ids_of(loader) == batch_ids(client, epochs=2)


def test_arrays_that_are_kept_are_not_overwritten(client):
    kept = [images for images, _ in batches(client, "large", batch_size=2, epochs=2)]
    served = client.stream("large", batch_size=2, epochs=2)
    assert all(np.array_equal(images, batch.features) for images, batch in zip(kept, served, strict=True))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("rows", {"batch_size": 3, "sharding": BY_ROWS, "remainder": "pad"}, "a multiple of 2"),
        ("rows", {"batch_size": 4, "sharding": BY_ROWS}, 'needs batches of one shape.*remainder="pad"'),
        ("rows", {"batch_size": 4, "sharding": BY_ROWS, "remainder": "keep"}, "needs batches of one shape"),
        ("validation", {"batch_size": 1, "rank": 0, "world_size": 2}, 'remainder="pad"'),
        ("rows", {"batch_size": 4, "sharding": MESH}, "must be a NamedSharding"),
        ("text", {"batch_size": 4}, "does not fit int32"),
    ],
)
def test_a_mistake_is_explained(client, name, arguments, message):
    with pytest.raises(feedline.InvalidRequestError, match=message):
        list(batches(client, name, **arguments))


def test_the_guides_loops_run(client):
    steps = []
    given = {"page": "guides/keras-tensorflow-jax", "client": client, "train_step": lambda *batch: steps.append(batch)}
    checkpoint = run_section("JAX", checkpoint={}, **given)["checkpoint"]
    assert ([len(labels) for _, labels in steps], checkpoint["data"]["epoch"]) == ([23] * 3, 3)
    steps.clear()
    run_section("Shard batches over devices", feedline=feedline, **given)
    assert [(len(valid), int(valid.sum())) for _, _, valid in steps] == [(64, 23)]
