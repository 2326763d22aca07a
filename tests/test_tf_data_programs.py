"""Common tf.data programs, served unchanged by two processes, have every guarantee and give tf.data's own samples."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import feedline
from tests.processes import server_process
from tests.tf_programs import BATCH, COUNT, PROGRAMS, tf, write_data
from tests.user_code.keyed import distance

pytestmark = pytest.mark.heavy
NEEDS_TFDS = pytest.mark.skipif(
    "catalog" not in PROGRAMS and "CI" not in os.environ, reason="needs tensorflow-datasets"
)
CATALOG = pytest.param("catalog", marks=NEEDS_TFDS)
NAMES = [*(name for name in PROGRAMS if name != "catalog"), CATALOG]
each_program = pytest.mark.parametrize("name", NAMES)
STEPS = -(-COUNT // BATCH)
EPOCHS = 12


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_data(root := tmp_path_factory.mktemp("programs"))
    (root / "served.py").write_text(f"from tests.tf_programs import pipelines_in\npipelines = pipelines_in('{root}')\n")
    return root


@pytest.fixture(scope="module")
def servers(root):
    """Two processes that share nothing but the data."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])

    def start(number):
        environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": str(number)}
        flags = "--cache-dir", root / f"cache{number}"
        return stack.enter_context(server_process(root / "served.py", *flags, env=environment))

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(start, (1, 2)))


@pytest.fixture(scope="module")
def client(servers):
    with feedline.connect(servers[0].target) as client:
        yield client


def arrays(batch):
    """Returns the arrays of a batch from Feedline or from tf.data, with text as bytes."""
    encode = np.vectorize(lambda text: text.encode() if isinstance(text, str) else text, [object])
    return [encode(each) if each.dtype == object else each for each in tf.nest.flatten(tuple(batch))]


def joined(batches):
    return [np.concatenate(parts) for parts in zip(*map(arrays, batches), strict=True)]


def ranks(client, name, world_size, **options):
    return [client.stream(name, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def ids_in(batches):
    return [number for batch in batches for number in batch.ids.tolist()]


def by_id(batches):
    order = np.argsort(ids_in(batches))
    return [column[order] for column in joined(batches)]


@each_program
def test_without_draws_the_batches_are_those_of_tf_data(client, root, name):
    served, direct = client.stream(f"{name}_plain"), PROGRAMS[name](root, False).as_numpy_iterator()
    for ours, theirs in zip(served, direct, strict=True):
        for our_array, their_array in zip(arrays(ours), arrays(theirs), strict=True):
            np.testing.assert_array_equal(our_array, their_array, strict=True)


@each_program
def test_ranks_get_each_sample_exactly_once(client, name):
    steps = list(zip(*ranks(client, name, 3, epochs=1), strict=True))
    batches = [batch for step in steps for batch in step]
    assert ids_in(batches) != sorted(ids_in(batches)) == list(range(COUNT))
    labels, plain = joined(batches)[-1], joined(client.stream(f"{name}_plain"))[-1]
    # A mask's sum does not depend on its flip.
    assert sorted(labels.reshape(COUNT, -1).sum(1)) == sorted(plain.reshape(COUNT, -1).sum(1))


@each_program
def test_two_servers_give_equal_bytes(client, servers, name):
    with feedline.connect(servers[1].target) as other:
        list(other.stream(name, epochs=1, seed=9))  # What a server has run before must not matter.
        first, second = (list(each.stream(name, epochs=2, seed=3)) for each in (client, other))
    assert ids_in(first) == ids_in(second)
    np.testing.assert_equal(joined(first), joined(second))


@each_program
def test_a_run_resumes_at_another_world_size(client, name):
    streams = ranks(client, name, 2, epochs=1)
    batches = [batch for stream in streams for batch in islice(stream, 2)]
    state = streams[0].state_dict()
    for stream in streams:
        stream.close()
    batches += [batch for stream in ranks(client, name, 3, epochs=1, state=state) for batch in stream]
    assert sorted(ids_in(batches)) == list(range(COUNT))
    # Keras's layers draw for a whole batch here, so their draws depend on how the samples are batched.
    fields = slice(-1, None) if name == "keras_folder" else slice(None)
    np.testing.assert_equal(by_id(batches)[fields], by_id(list(client.stream(name, epochs=1)))[fields])


@pytest.mark.parametrize("name", ["imagenet", "labelled_paths", "keras_folder", "segmentation", CATALOG])
def test_crops_and_flips_have_the_distribution_of_tf_data(client, root, name):
    def measures(images):
        """The signed width, the height, and the place of what each image shows of its picture."""
        red, green = images[:, 8, :, 0].astype(float), images[:, :, 8, 1].astype(float)
        return red[:, -1] - red[:, 0], green[:, -1] - green[:, 0], red.mean(1), green.mean(1)

    direct = PROGRAMS[name](root, True).repeat().unbatch().batch(EPOCHS * COUNT).as_numpy_iterator()
    ours, theirs = measures(joined(client.stream(name, epochs=EPOCHS))[0]), measures(next(direct)[0])
    assert max(distance(our.round(2), their.round(2)) for our, their in zip(ours, theirs, strict=True)) < 2.7
    if name != "labelled_paths":
        assert 0.4 < np.mean(ours[0] < 0) < 0.6


def test_an_image_and_its_mask_are_flipped_together(client):
    images, masks = joined(client.stream("segmentation", epochs=2))
    np.testing.assert_equal(images[..., :1] // 80, masks)
    assert len(np.unique(masks, axis=0)) == 2


def test_streams_go_on_when_a_server_is_killed(client, servers):
    """This comes last, since it ends the second server."""
    with feedline.connect([server.target for server in servers]) as fleet:
        streams = {name: fleet.stream(name, epochs=4, seed=5) for name in PROGRAMS}
        begun = {name: list(islice(stream, 3)) for name, stream in streams.items()}
        servers[1].kill()
        for name, stream in streams.items():
            batches = [*begun[name], *stream]
            assert len(batches) == 4 * STEPS
            np.testing.assert_equal(joined(batches), joined(client.stream(name, epochs=4, seed=5)))
