"""What trainers do to a loader."""

import gc
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import feedline
import feedline_server as fs
from feedline_server.engine import scheduler
from tests.folders import file_of, numbers_in
from tests.processes import eventually, metric, run_python, running, server_process


def enlarged(folder, size):
    return fs.Pipeline(fs.ImageFolder(folder), [fs.Resize(size)])


def test_a_batch_of_100_mb_works_with_default_settings(serve, folder):
    batch = next(serve(enlarged(folder, 920)).stream(batch_size=40))
    assert batch.features.nbytes > 100e6
    assert np.array_equal(numbers_in(batch.features[:, -1:, -1:]), batch.ids)


def test_a_paused_trainer_holds_nothing_on_the_server_and_its_timeout_does_not_run(serve, folder):
    client = serve(enlarged(folder, 8), timeout=2)
    stream = client.stream(batch_size=10, epochs=30)
    next(stream)
    eventually(lambda: metric(client.server, "queue_depth") == 0)
    time.sleep(2.2)
    assert 1 < metric(client.server, "batches_total") < 30
    assert len(list(stream)) == 119


def test_a_slow_trainer_waits_for_nothing(client):
    stream = client.stream(batch_size=10)
    for _ in stream:
        time.sleep(0.3)
    stats = stream.stats()
    assert (stats.bottleneck, stats.batches, stats.samples) == ("nothing", 4, 40)
    assert stats.samples_per_second == pytest.approx(40 / stats.seconds)


BREAKS = """
import gc, sys, threading, psutil, feedline, feedline._transport.pool
feedline._transport.pool._NOTICE_SECONDS = 60  # On a busy machine, the news of a stream's end would be given up.
client, process = feedline.connect(sys.argv[1]), psutil.Process()
def breaks(count):
    for _ in range(count):
        for batch in client.stream(batch_size=2, epochs=None):
            break
    return process.memory_info().rss
gc.disable()
before = breaks(100)
after = breaks(1000)
for thread in threading.enumerate():
    if thread.name == "feedline-transfer":
        thread.join(30)  # A thread may still be on its way out.
print(sum(thread.name == "feedline-transfer" for thread in threading.enumerate()), after - before, flush=True)
sys.stdin.read()
"""


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_breaking_out_of_the_loop_leaves_nothing_behind(folder):
    with (
        server_process(folder) as server,
        running([sys.executable, "-c", BREAKS, server.target], stdin=-1) as trainer,
    ):
        threads, growth = map(int, trainer.stdout.readline().split())
        assert threads == 0
        assert growth < 60e6
        eventually(lambda: metric(server, "queue_depth") == metric(server, "active_trainers") == 0)


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_neither_breaks_nor_bad_samples_leave_batches_to_the_garbage_collector(serve, folder):
    file_of(folder, 3).write_bytes(b"")
    client = serve(enlarged(folder, 256), shared_cache=0)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            list(islice(client.stream(batch_size=40, epochs=None), 2))
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 40 * 256 * 256 * 3)  # Client and server together.
    finally:
        tracemalloc.stop()
        gc.enable()


FORKS = """
import multiprocessing, sys, feedline
def work(action):
    try:
        print(len(action().ids), flush=True)
    except feedline.InvalidRequestError as error:
        print("refused" if "forked" in str(error) else error, flush=True)
def in_child(action):
    child = multiprocessing.get_context("fork").Process(target=work, args=(action,))
    child.start()
    child.join()
in_child(lambda: feedline.connect(sys.argv[1]).peek())
with feedline.connect(sys.argv[1]) as client:
    stream = client.stream(batch_size=4, epochs=20)
    ids = list(next(stream).ids)
    for action in (lambda: next(stream), client.peek, lambda: feedline.connect(sys.argv[1]).peek()):
        in_child(action)
    ids += [number for batch in stream for number in batch.ids]
print(sorted(ids) == sorted(list(range(40)) * 20))
"""


def test_a_fork_after_connecting_is_refused_in_the_child_and_harmless_to_the_parent(client):
    assert run_python(FORKS, client.server.target, timeout=100).split() == ["8", *["refused"] * 3, "True"]


@pytest.mark.heavy
def test_more_trainers_than_threads_all_progress_and_health_answers(serve, folder):
    client, stop = serve(enlarged(folder, 8), threads=1), threading.Event()
    received = [0] * 48

    def train(number):
        for _ in client.stream(batch_size=20, epochs=None, seed=number):
            received[number] += 1
            if stop.is_set():
                return

    with ThreadPoolExecutor(len(received)) as pool, grpc.insecure_channel(client.server.target) as channel:
        trainers = [pool.submit(train, number) for number in range(len(received))]
        try:
            eventually(lambda: min(received) >= 3, 120)
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        finally:
            stop.set()
    assert answer.status == answer.SERVING
    assert [trainer.result() for trainer in trainers] == [None] * len(received)


FREEZES = """
import sys, zlib, feedline
for batch in feedline.connect(sys.argv[1]).stream(batch_size=40, epochs=12):
    print(zlib.crc32(batch.features), flush=True)
"""


@pytest.mark.heavy
def test_a_frozen_trainer_gives_up_its_memory_and_loses_nothing(serve, folder, monkeypatch):
    monkeypatch.setattr(scheduler, "BATCH_MEMORY", 1 << 20)  # One batch takes all of it.
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "grpc")  # A batch in shared memory never waits to be sent.
    client = serve(enlarged(folder, 512))
    with running([sys.executable, "-c", FREEZES, client.server.target]) as trainer:
        first = trainer.stdout.readline()
        trainer.send_signal(signal.SIGSTOP)
        eventually(lambda: metric(client.server, "queue_depth", queue="ready") > 0)
        with feedline.connect(client.server.target, timeout=30) as other:
            assert len(list(other.stream(batch_size=40, epochs=2))) == 2
        trainer.send_signal(signal.SIGCONT)
        assert first + trainer.stdout.read() == run_python(FREEZES, client.server.target)
