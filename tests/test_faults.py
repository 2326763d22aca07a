"""Storage and servers that fail."""

import errno
import signal
import sys
import threading
import time
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.engine import scheduler
from feedline_server.sources.folders import image_files
from tests.folders import file_of, hanging, intercept_reads
from tests.processes import eventually, free_port, metric, running, server_process

pytestmark = pytest.mark.usefixtures("both_transports")


def in_order(folder):
    return fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)], shuffle=False)


def test_a_file_that_hangs_stalls_only_the_batches_that_need_it(serve, folder):
    client = serve(in_order(folder), threads=1)
    with hanging(file_of(folder, 9)), feedline.connect(client.server.target, timeout=2) as impatient:
        stream = impatient.stream(batch_size=4, rank=0, world_size=2)
        assert next(stream).ids.tolist() == [0, 1, 2, 3]
        assert len(list(client.stream(batch_size=4, rank=1, world_size=2, epochs=5))) == 25
        with pytest.raises(feedline.StalledError, match=rf"{client.server.target}.*\"read\".*class0/0009\.png"):
            next(stream)
        state = stream.state_dict()
    assert next(client.stream(batch_size=4, state=state)).ids.tolist() == [8, 9, 10, 11]


def test_hung_reads_of_a_paused_trainer_do_not_use_up_the_memory_for_reading(serve, folder, monkeypatch):
    monkeypatch.setattr(scheduler, "READ_MEMORY", 1)  # One slice takes all of it.
    client = serve(in_order(folder), timeout=30)
    with hanging(file_of(folder, 39)), client.stream(batch_size=20) as paused:
        next(paused)
        assert client.peek().valid.all()


@pytest.mark.heavy
def test_a_trainer_that_was_suspended_does_not_blame_the_server(serve, folder):
    client = serve(in_order(folder))
    code = "import sys, feedline; print(len(feedline.connect(sys.argv[1], timeout=3).peek().ids))"
    with ExitStack() as stack:
        with hanging(file_of(folder, 0)):
            trainer = stack.enter_context(running([sys.executable, "-c", code, client.server.target]))
            eventually(lambda: metric(client.server, "queue_depth", queue="pending") > 0)
            trainer.send_signal(signal.SIGSTOP)
            time.sleep(3.5)
            client.server.stop()
        serve(in_order(folder), port=int(client.server.target.rpartition(":")[2]))
        trainer.send_signal(signal.SIGCONT)
        assert trainer.stdout.read() == "8\n"


def test_asking_again_and_again_for_a_hung_file_costs_few_threads(serve, folder, monkeypatch):
    client, attempts, release = serve(in_order(folder)), [], threading.Event()
    intercept_reads(monkeypatch, lambda *_: attempts.append(1) or (release.wait() and b""))
    with feedline.connect(client.server.target) as impatient:
        impatient._servers.timeout = 0.03
        for _ in range(60):
            with pytest.raises(feedline.FeedlineError):
                next(impatient.stream(batch_size=40))
    release.set()
    assert 0 < len(attempts) < 40


def test_slow_storage_is_progress_and_is_named_as_the_cause(serve, folder, monkeypatch):
    client, read = serve(in_order(folder), timeout=2), image_files._read
    intercept_reads(monkeypatch, lambda *arguments: time.sleep(0.2) or read(*arguments))
    stream = client.stream(batch_size=16, world_size=2, rank=0)
    assert [len(batch.ids) for batch in stream] == [16, 4]
    waits = stream.stats().wait_by_cause
    assert max(waits, key=waits.get) == "storage"


def test_a_passing_fault_is_retried(serve, folder, monkeypatch):
    client, read, faults = serve(in_order(folder)), image_files._read, [OSError(5, "Input/output error")] * 2

    def flaky(*arguments):
        if faults:
            raise faults.pop()
        return read(*arguments)

    intercept_reads(monkeypatch, flaky)
    assert client.peek().valid.all()
    assert not faults


@pytest.fixture
def faults(monkeypatch):
    """Each read takes one errno from this list and fails with it. The server does not try again by itself."""
    read, numbers = image_files._read, []

    def flaky(*arguments):
        if numbers:
            raise OSError(numbers.pop(), "as planned")
        return read(*arguments)

    intercept_reads(monkeypatch, flaky)
    monkeypatch.setattr("feedline_server.storage.watch._RETRY_PAUSES", ())
    return numbers


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ETIMEDOUT])
def test_a_stream_outlasts_an_outage_of_the_storage(serve, folder, faults, number):
    client = serve(in_order(folder), jpeg_index=False)
    faults += [number] * 12
    assert np.concatenate([batch.ids for batch in client.stream(batch_size=4)]).tolist() == list(range(40))
    assert not faults


def test_an_outage_that_lasts_names_the_file_and_denied_access_is_not_waited_for(serve, folder, faults):
    stream = serve(in_order(folder), timeout=2, jpeg_index=False).stream(batch_size=40)
    faults += [errno.EIO] * 10_000
    with pytest.raises(feedline.UnavailableError, match=r"class\d/\d+\.png.*as planned\. That has lasted for 2 s"):
        next(stream)
    faults[:] = [errno.EACCES] * 10_000
    with pytest.raises(feedline.UnavailableError, match=r"as planned$"):
        next(stream)
    faults.clear()
    assert next(stream).valid.all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda path: path.unlink(), "vanished"), (lambda path: path.write_bytes(b"x"), "has changed")],
)
def test_a_file_that_goes_or_changes_is_an_error_and_the_stream_can_go_on(serve, folder, change, cause):
    stream, path = serve(in_order(folder)).stream(batch_size=4), file_of(folder, 1)
    content = path.read_bytes()
    change(path)
    with pytest.raises(feedline.UnavailableError, match=rf"class0/0001\.png.*{cause}"):
        next(stream)
    path.write_bytes(content)
    assert np.concatenate([batch.ids for batch in stream]).tolist() == list(range(40))


def test_a_fault_in_the_server_reaches_the_trainer_and_the_server_goes_on(client, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(fs.RandomFlip, "apply", lambda *_: 1 / 0)
        with pytest.raises(feedline.FeedlineError, match="internal error, ZeroDivisionError"):
            client.peek()
    assert "Traceback" in caplog.text
    assert client.peek().valid.all()


@pytest.mark.heavy
def test_a_frozen_server_is_named_and_a_killed_one_is_waited_for(folder):
    port = free_port()
    with server_process(folder, "--port", port) as server, feedline.connect(server.target) as client:
        expected = [batch.features.tobytes() for batch in client.stream(batch_size=20, epochs=8)]
        stream = client.stream(batch_size=20, epochs=8)
        received = [batch.features.tobytes() for batch in islice(stream, 3)]

        with feedline.connect(server.target, timeout=2) as impatient:
            stalled = impatient.stream(batch_size=4)
            server.send_signal(signal.SIGSTOP)
            with pytest.raises(feedline.StalledError, match=f'{server.target}.*"network"'):
                next(stalled)
            server.kill()
            server.wait()
            with pytest.raises(feedline.UnavailableError, match=server.target):
                next(stalled)

        with server_process(folder, "--port", port):
            received += [batch.features.tobytes() for batch in stream]
    assert received == expected


def test_a_server_that_comes_back_with_other_steps_is_refused(serve, folder):
    client = serve(in_order(folder), port=(port := free_port()))
    stream = client.stream(batch_size=4)
    client.server.stop()
    serve(folder, port=port)
    with pytest.raises(feedline.StateMismatchError, match=r"state=stream\.state_dict"):
        next(stream)


def test_a_stopped_server_leaves_no_thread(folder):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("feedline-")}

    before = threads()
    with fs.serve(folder) as server, feedline.connect(server.target) as client:
        next(client.stream(batch_size=4))
    eventually(lambda: {thread.name for thread in threads() - before} <= {"feedline-loop"})
