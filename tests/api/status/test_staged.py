"""The verdict on real servers and trainers. What is slow sleeps, some hundred times longer than anything else works."""

import threading
import time
from contextlib import ExitStack, closing

import pytest

import feedline
import feedline_server as fs
from benchmarks.relay import Relay
from feedline._display import verdict
from feedline_server.sources.folders import image_files
from tests.api.status.watching import has_reported, status_once, top, training
from tests.folders import file_of, hanging, intercept_reads, numbered_folder

SLOW = 0.04  # Seconds for a sample.
NETWORK_RATE = 64 * 64 * 3 / SLOW


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    """A server and the stream of its running trainer, by what is slow. They mostly sleep, so all run at once."""
    root, read, disk = tmp_path_factory.mktemp("staged"), image_files._read, threading.Lock()
    photos, on_slow_disk = numbered_folder(root / "photos", 40), numbered_folder(root / "slow-disk", 40)

    def read_slowly(path, size):
        if b"slow-disk" in path:
            with disk:
                time.sleep(SLOW)
        return read(path, size)

    with ExitStack() as stack:

        def serve(folder, *steps):
            pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.Resize((64, 64)), *steps])
            return stack.enter_context(fs.serve({"train": pipeline}, threads=1))

        def train(name, step_seconds, target=None):
            client = stack.enter_context(feedline.connect(target or servers[name].target))
            return servers[name], stack.enter_context(training(client, step_seconds))

        servers = {
            "storage": serve(on_slow_disk),
            "decode": serve(photos, fs.NumpyMap(lambda record: time.sleep(SLOW) or record)),
            "network": serve(photos),
            "nothing": serve(photos),
        }
        intercept_reads(stack.enter_context(pytest.MonkeyPatch.context()), read_slowly)
        relay = stack.enter_context(closing(Relay(servers["network"].target, bytes_per_second=NETWORK_RATE)))
        yield {
            "storage": train("storage", 0.01),
            "decode": train("decode", 0.04),
            "network": train("network", 0.04, relay.address),
            "nothing": train("nothing", 0.7),
        }


def judged(staged, bottleneck):
    """The page's verdict, once it has been seen that `feedline top` and the trainer itself agree."""
    server, stream = staged[bottleneck]
    on_page = status_once(server, has_reported(2.5))["verdict"]
    found = [on_page["bottleneck"], top(server.target)["verdict"]["bottleneck"], stream.stats().bottleneck]
    assert found == [bottleneck] * 3
    assert on_page["headline"] == f"Trainers wait {on_page['wait_fraction']:.0%} of the time."
    return on_page


@pytest.mark.heavy
def test_slow_storage(staged):
    assert judged(staged, "storage")["advice"].startswith("Storage is the limit")


@pytest.mark.heavy
def test_slow_decode(staged):
    found = judged(staged, "decode")
    assert found["advice"].startswith("Decode is the limit: add ")
    assert 2 <= found["cores_to_add"] <= 5  # A step takes a quarter of a batch's time on the one thread, so 3.


@pytest.mark.heavy
def test_a_slow_network(staged):
    """The batches are so small that all of them fit into the sockets' buffers, where the server cannot see them."""
    found = judged(staged, "network")
    assert found["advice"].startswith("The network is the limit")
    assert "Gbit/s" in found["advice"]
    # A step takes a quarter of a batch's time, or longer on a busy machine.
    assert 2 <= found["gbit_per_second_needed"] / (NETWORK_RATE * 8e-9) <= 4.1


def test_a_slow_trainer(staged):
    """On a busy machine, the waits for the first batches take some seconds to stop counting."""
    server, stream = staged["nothing"]
    status_once(
        server, lambda pipeline: pipeline["verdict"].get("bottleneck") == stream.stats().bottleneck == "nothing"
    )
    assert judged(staged, "nothing")["state"] == "fed"


@pytest.mark.usefixtures("quick_clocks")
def test_a_file_that_hangs_is_named(client, folder, monkeypatch):
    monkeypatch.setattr(verdict, "STALLED_SECONDS", 0.2)
    with hanging(file_of(folder, 6)), client.stream(batch_size=4, shuffle=False) as stream:
        next(stream)
        status_once(client.server, lambda pipeline: "at 'class0/0006.png'" in pipeline["verdict"]["headline"])
    status_once(client.server, lambda pipeline: pipeline["verdict"]["state"] == "idle")
