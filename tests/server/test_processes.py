"""A server of several processes, seen from outside."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import feedline
import feedline_server as fs
from feedline._transport import processes as _processes
from feedline.v1 import feedline_pb2 as pb
from feedline_server.host.children import ChildProcess
from feedline_server.host.limits import ProcessPlan
from tests.api.rpc.calls import ask
from tests.commands.test_commands import refusal_of_serve
from tests.processes import children_running, eventually, get, metric, server_process
from tests.requirements import program

PIPELINES = """
import os
import numpy as np
import feedline_server as fs

def stamp(record):
    return {**record, "pid": np.int64(os.getppid())}

with open(os.path.join(os.path.dirname(__file__), "count")) as file:
    rows = [{"x": number} for number in range(int(file.read()))]
pipelines = {"train": fs.Pipeline(fs.Rows(rows), [fs.NumpyMap(stamp)])}
"""
ROWS = 2048
TWO = ("--processes", 2, "--threads", 3)


def pipeline_file(folder, rows=ROWS):
    (folder / "count").write_text(str(rows))
    (path := folder / "pipelines.py").write_text(PIPELINES)
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """After its tests, it has to end cleanly on SIGTERM."""
    with server_process(pipeline_file(tmp_path_factory.mktemp("data")), *TWO, stderr=subprocess.PIPE) as process:
        yield process
        assert_all_end(process, signal.SIGTERM)


def assert_all_end(server, number):
    (secondary,) = secondaries(server)
    began = time.monotonic()
    os.kill(server.pid, number)
    assert server.wait(30) == (-number if number == signal.SIGKILL else 0)
    eventually(lambda: is_gone(secondary), 5)
    assert time.monotonic() - began < 14
    assert "Traceback" not in server.stderr.read()


def secondaries(server):
    return children_running("feedline_server.server.secondary", server.pid)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def makers(client, batch_size=8, rows=ROWS, **options):
    """Which process made each position of an epoch."""
    batches = list(client.stream(batch_size=batch_size, **options))
    assert sorted(np.concatenate([batch.features["x"] for batch in batches])) == list(range(rows))
    return np.concatenate([batch.features["pid"] for batch in batches])


def await_both(client):
    """All attempts ask for the same rows, which each process then makes only once."""

    def both_answer():
        time.sleep(0.05)  # A process may be starting, and needs the CPU.
        return len(set(makers(client, batch_size=32, seed=1000))) == 2

    eventually(both_answer, 60)


@pytest.mark.parametrize(("threads", "shares"), [(1, [1]), (4, [4]), (5, [3, 2]), (18, [4, 4, 4, 3, 3])])
def test_there_is_a_process_for_each_four_threads(threads, shares):
    count = ProcessPlan.of(threads, None).processes
    assert [ProcessPlan(threads, count, process).own_threads for process in range(count)] == shares


def test_what_cannot_be_divided_is_refused(folder):
    with pytest.raises(feedline.InvalidRequestError, match="a thread each"):
        fs.serve(folder, threads=2, processes=3)
    with pytest.raises(feedline.InvalidRequestError, match="not objects"):
        fs.serve({"train": fs.Pipeline(fs.ImageFolder(folder))}, threads=2, processes=2)


@pytest.mark.heavy
def test_one_trainer_uses_all_processes_and_another_asks_the_same_ones(server):
    assert "threads: 3 in 2 processes" in server.summary
    with feedline.connect(server.target) as one, feedline.connect(server.target) as other:
        await_both(one)
        await_both(other)
        before = metric(server, "processed_samples_total")
        first = makers(one, seed=1)
        assert np.unique(first, return_counts=True)[1].tolist() == [ROWS // 2] * 2
        assert np.array_equal(makers(other, seed=1), first)
        assert metric(server, "processed_samples_total") - before == ROWS


@pytest.mark.heavy
def test_the_series_are_those_of_the_whole_server(server):
    with feedline.connect(server.target) as client:
        await_both(client)
        names = ["samples_total", "batches_total", "batch_latency_seconds_count"]
        before = [metric(server, name) for name in names]
        makers(client, seed=2)
        assert [metric(server, name) - was for name, was in zip(names, before, strict=True)] == [ROWS, 256, 256]
        with client.stream(batch_size=8, epochs=None) as stream:
            assert len({next(stream).features["pid"][0] for _ in range(64)}) == 2
            eventually(lambda: metric(server, "active_trainers") == 1, 5)
        eventually(lambda: metric(server, "active_trainers") == 0, 5)
    assert metric(server, "warm") == 1
    text = get(f"{server.http_url}/metrics")[1]
    series = [(s.name, *s.labels.items()) for family in text_string_to_metric_families(text) for s in family.samples]
    assert len(set(series)) == len(series)
    assert "_created" not in text


@pytest.mark.heavy
def test_each_process_gives_the_status_of_the_whole_server(server):
    channels = {}

    def statuses():
        return [pb.Status.FromString(ask(channel, "GetStatus", b"")[2][0]) for channel in channels.values()]

    def trainers():
        return [[trainer.tag for trainer in status.pipelines[0].trainers] for status in statuses()]

    with ExitStack() as stack, feedline.connect(server.target) as client:
        while len(channels) < 2:
            channel = stack.enter_context(grpc.insecure_channel(server.target, [("grpc.use_local_subchannel_pool", 1)]))
            channels[pb.ListPipelinesResponse.FromString(ask(channel, "ListPipelines", b"")[2][0]).process] = channel
        await_both(client)
        with client.stream(batch_size=8, epochs=None, tag="on both") as stream:
            assert len({next(stream).features["pid"][0] for _ in range(64)}) == 2
            eventually(lambda: trainers() == [["on both"]] * 2)
        eventually(lambda: trainers() == [[], []])
        assert len({(status.id, status.threads, status.processes_serving) for status in statuses()}) == 1
        assert [(status.threads, status.processes_serving) for status in statuses()] == [(3, 2)] * 2


@pytest.mark.heavy
def test_promtool_accepts_the_merged_series(server):
    text = get(f"{server.http_url}/metrics")[1]
    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)


@pytest.mark.heavy
def test_a_client_that_finds_only_one_process_gets_everything(server, monkeypatch):
    monkeypatch.setattr(_processes, "_MOST_TRIES", 0)
    with feedline.connect(server.target) as client:
        assert len(set(makers(client, seed=3))) == 1


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.heavy
def test_another_server_cannot_join_the_port(server, folder, processes):
    flags = "--port", server.target.rpartition(":")[2], "--threads", 2, "--processes", processes
    assert "Address already in use" in refusal_of_serve(folder, *flags)


@pytest.mark.heavy
def test_a_secondary_that_dies_is_replaced_while_the_stream_goes_on(server):
    with feedline.connect(server.target) as client:
        await_both(client)
        stream = client.stream(batch_size=8, seed=4)
        ids = [next(stream).ids for _ in range(40)]
        before, (secondary,) = metric(server, "samples_total"), secondaries(server)
        secondary.kill()
        assert metric(server, "samples_total") >= before
        assert sorted(np.concatenate([*ids, *(batch.ids for batch in stream)])) == list(range(ROWS))
        await_both(client)
        assert set(makers(client, seed=5)) == {server.pid, secondaries(server)[0].pid}
        assert metric(server, "samples_total") >= before + ROWS


@pytest.mark.heavy
def test_a_frozen_secondary_does_not_hold_up_the_metrics_and_one_that_finds_other_data_does_not_serve_it(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("feedline_server.server.series._SCRAPE_SECONDS", 0.1)
    monkeypatch.setattr("feedline_server.user_code.workers.ChildProcess", ChildProcess)  # Its parent is the server.
    earlier = set(children_running("feedline_server.server.secondary"))
    with fs.serve(pipeline_file(tmp_path, 64), processes=2, threads=2) as server:
        before = metric(server, "samples_total")
        (secondary,) = set(children_running("feedline_server.server.secondary")) - earlier
        secondary.suspend()
        assert metric(server, "samples_total") >= before

        (tmp_path / "count").write_text("7")
        secondary.kill()
        eventually(lambda: "other samples or steps in 'train'" in caplog.text, 60)
        with feedline.connect(server.target) as client:
            assert set(makers(client, rows=64)) == {os.getpid()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.heavy
def test_secondaries_end_with_the_first_process(folder, number):
    with server_process(folder, *TWO, stderr=subprocess.PIPE) as server:
        assert_all_end(server, number)
