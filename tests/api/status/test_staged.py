"""The verdict on real servers and trainers. What is slow sleeps, some hundred times longer than anything else works."""

import threading
import time
from contextlib import closing

import pytest

import feedline
import feedline_server as fs
from benchmarks.relay import Relay
from feedline._display import verdict
from feedline_server.sources.folders import image_files
from tests.api.status.watching import has_reported, status_once, top, training
from tests.folders import file_of, hanging

SLOW = 0.04  # Seconds for a sample.


@pytest.fixture
def stage(serve, folder):
    def start(*steps):
        return serve(fs.Pipeline(fs.ImageFolder(folder), [fs.Resize((64, 64)), *steps]), threads=1)

    return start


def judged(server, client, step_seconds, bottleneck):
    """The page's verdict, once it has been seen that `feedline top` and the trainer itself agree."""
    with training(client, step_seconds) as stream:
        on_page = status_once(server, has_reported(2.5))["verdict"]
        found = [on_page["bottleneck"], top(server.target)["verdict"]["bottleneck"], stream.stats().bottleneck]
    assert found == [bottleneck] * 3
    assert on_page["headline"] == f"Trainers wait {on_page['wait_fraction']:.0%} of the time."
    return on_page


def test_slow_storage(stage, monkeypatch):
    client, read, disk = stage(), image_files._read, threading.Lock()

    def slowly(*arguments):
        with disk:
            time.sleep(SLOW)
        return read(*arguments)

    monkeypatch.setattr(image_files, "_read", slowly)
    assert judged(client.server, client, 0.01, "storage")["advice"].startswith("Storage is the limit")


def test_slow_decode(stage):
    client = stage(fs.NumpyMap(lambda record: time.sleep(SLOW) or record))
    found = judged(client.server, client, 0.04, "decode")
    assert found["advice"].startswith("Decode is the limit: add ")
    assert 2 <= found["cores_to_add"] <= 5  # A step takes a quarter of a batch's time on the one thread, so 3.


def test_a_slow_network(stage):
    """The batches are so small that all of them fit into the sockets' buffers, where the server cannot see them."""
    server, rate = stage().server, 64 * 64 * 3 / SLOW
    with closing(Relay(server.target, bytes_per_second=rate)) as relay, feedline.connect(relay.address) as client:
        found = judged(server, client, 0.04, "network")
    assert found["advice"].startswith("The network is the limit")
    assert "Gbit/s" in found["advice"]
    # A step takes a quarter of a batch's time, or longer on a busy machine.
    assert 2 <= found["gbit_per_second_needed"] / (rate * 8e-9) <= 4.1


def test_a_slow_trainer(stage):
    client = stage()
    assert judged(client.server, client, 0.7, "nothing")["state"] == "fed"


def test_a_file_that_hangs_is_named(stage, folder, monkeypatch):
    monkeypatch.setattr(verdict, "STALLED_SECONDS", 0.5)
    client = stage()
    with hanging(file_of(folder, 6)), client.stream(batch_size=4, shuffle=False) as stream:
        next(stream)
        status_once(client.server, lambda pipeline: "at 'class0/0006.png'" in pipeline["verdict"]["headline"])
    status_once(client.server, lambda pipeline: pipeline["verdict"]["state"] == "idle")
