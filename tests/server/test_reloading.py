"""Reloading a running server, and draining one that stops."""

import gc
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import feedline
import feedline_server as fs
from feedline.v1 import feedline_pb2 as pb
from feedline_server.pipelines.catalog import Catalog
from tests.api.rpc.calls import ask, outcome, start
from tests.folders import file_of, hanging, save
from tests.processes import children_running, eventually, get, metric, server_process

HELD = """
import os, time
import feedline_server as fs

def held(record, rng):
    while os.path.exists(os.path.join(os.path.dirname(__file__), "hold")):
        time.sleep(0.01)
    return {**record, "pid": os.getppid(), "version": VERSION}

VERSION = 1
pipelines = {"train": fs.Pipeline(fs.Rows([{"x": number} for number in range(64)]), [fs.NumpyMap(held)])}
"""
TWO_STEPS = pb.ReadBatchesRequest(batch_size=4, steps=2)


@pytest.fixture(autouse=True)
def _quick_collections():
    """A reload collects garbage, which would take long over all that earlier tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def write(path, folder, **sizes):
    lines = (
        f"  {name}: {{source: {{type: image_folder, path: {folder}}}, steps: [center_crop: {size}]}}\n"
        for name, size in sizes.items()
    )
    path.write_text("pipelines:\n" + "".join(lines))
    return path


@pytest.mark.filterwarnings("ignore:leaving out the server")
def test_unchanged_streams_go_on_and_changed_ones_stop(serve, folder, tmp_path):
    client = serve(write(file := tmp_path / "pipelines.yaml", folder, same=8, changed=8, removed=8))
    streams = {name: client.stream(name, batch_size=1, epochs=5) for name in client.pipelines()}
    expected = [batch.features.tobytes() for batch in client.stream("same", batch_size=1, epochs=5)]
    received = {name: [next(stream).features.tobytes()] for name, stream in streams.items()}

    write(file, folder, same=8, changed=4, added=2)
    client.server.reload()
    assert [*received["same"], *(batch.features.tobytes() for batch in streams["same"])] == expected
    for name in ("changed", "removed"):
        with pytest.raises(feedline.StateMismatchError):
            received[name].extend(batch.features.tobytes() for batch in streams[name])
        assert received[name] == expected[: len(received[name])]
    resumed = client.stream("changed", batch_size=1, epochs=5, state=streams["changed"].state_dict())
    assert next(resumed).features.shape == (1, 4, 4, 3)
    assert client.peek("added").features.shape == (8, 2, 2, 3)
    assert list(client.pipelines()) == ["same", "changed", "added"]
    assert metric(client.server, "samples_total", pipeline="same") == 400
    assert metric(client.server, "warm") == 3
    assert "added: 40 samples" in get(client.server.http_url)[1]


def test_a_broken_file_leaves_the_old_pipelines_serving(serve, folder, tmp_path, caplog):
    client = serve(write(file := tmp_path / "pipelines.yaml", folder, train=8))
    for damage in (lambda: file.write_text("pipelines: ["), lambda: write(file, "absent", train=4), file.unlink):
        damage()
        with pytest.raises(fs.PipelineError) as caught:
            client.server.reload()
        assert str(caught.value) in caplog.text
        assert client.peek().features.shape == (8, 8, 8, 3)
        assert metric(client.server, "last_reload_successful") == 0
    write(file, folder, train=4)
    client.server.reload()
    assert client.peek().features.shape == (8, 4, 4, 3)
    assert [metric(client.server, "reloads_total", result=result) for result in ("failed", "succeeded")] == [3, 1]
    assert metric(client.server, "last_reload_successful") == 1


def test_shared_rows_do_not_outlive_their_files(serve, tmp_path):
    for value in (10, 20):  # Of one name and size, so the fingerprints are equal.
        save(tmp_path / str(value) / "class" / "a.bmp", np.full((8, 8, 3), value, np.uint8))
    client = serve(write(file := tmp_path / "pipelines.yaml", "'10'", train=8))
    assert client.peek().features.max() == 10
    write(file, "'20'", train=8)
    client.server.reload()
    assert client.peek().features.max() == 20


def test_a_python_file_reloads_with_the_modules_beside_it(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    text = HELD.replace("VERSION = 1", "from reloaded_settings import VERSION")
    (file := tmp_path / "pipelines.py").write_text(text)
    (settings := tmp_path / "reloaded_settings.py").write_text("VERSION = 1")
    client = serve(file)
    settings.write_text("VERSION = 22")
    file.write_text(text + "1 / 0")
    with pytest.raises(fs.PipelineError, match="ZeroDivisionError"):
        client.server.reload()
    assert sys.modules["reloaded_settings"].VERSION == client.peek().features["version"][0] == 1
    file.write_text(text)
    client.server.reload()
    assert client.peek().features["version"][0] == 22
    del sys.modules["reloaded_settings"]


WITH_ARRAY = """
import numpy as np
import feedline_server as fs
from arrays_seen import arrays

table = np.zeros(4)
arrays[id(table)] = table
rows = fs.Rows([{"x": 1}])
pipelines = {"train": fs.Pipeline(rows, [fs.NumpyMap(lambda record: {"x": table[record["x"]]})])}
"""


@pytest.fixture
def arrays(monkeypatch):
    """The arrays of `WITH_ARRAY` that are alive, while Python starts no collection by itself."""
    monkeypatch.setitem(sys.modules, "arrays_seen", seen := SimpleNamespace(arrays=weakref.WeakValueDictionary()))
    gc.collect()
    gc.disable()
    yield seen.arrays
    gc.enable()


def test_what_a_reload_replaces_is_let_go(serve, tmp_path, arrays):
    def catalogs():
        return sum(type(each) is Catalog for each in gc.get_objects())

    (file := tmp_path / "pipelines.py").write_text(WITH_ARRAY)
    client = serve(file)
    before = catalogs()
    for _ in range(3):
        client.peek()
        client.server.reload()
    eventually(lambda: len(arrays) == 1)
    eventually(lambda: catalogs() <= before)


def test_a_maps_large_array_stays_out_of_the_function_that_tf_data_never_frees(serve):
    import tensorflow as tf
    from tensorflow.python.eager.context import context

    table, words = np.random.default_rng(0).random((100, 1000)), [b"%d" % number for number in range(20_000)]
    step = fs.Map(lambda record: {"row": tf.gather(table, record["x"]), "word": tf.gather(words, record["x"])})
    before = context().list_function_names()
    features = serve(fs.Pipeline(fs.Rows([{"x": 7}]), [step])).peek().features
    assert (features["row"].tolist(), features["word"].tolist()) == ([table[7].tolist()], [b"7"])
    (mapped,) = (name for name in context().list_function_names() - before if "batchable" in name)
    assert context().get_function_def(mapped).ByteSize() < 20_000


def test_failed_reloads_do_not_pile_up(serve, tmp_path, arrays):
    (file := tmp_path / "pipelines.py").write_text(WITH_ARRAY)
    server = serve(file).server
    file.write_text(WITH_ARRAY + "1 / 0")
    for _ in range(4):
        with suppress(fs.PipelineError):
            server.reload()
    assert len(arrays) == 2  # The one that serves, and that of the last attempt.


def test_a_call_in_flight_ends_on_its_own_pipelines(serve, tmp_path):
    (file := tmp_path / "pipelines.py").write_text(HELD)
    client, request = serve(file, shared_cache=0), pb.ReadBatchesRequest(batch_size=1, steps=40)
    with grpc.insecure_channel(client.server.target) as channel:

        def data(call):
            return b"".join(pb.Chunk.FromString(chunk).data for chunk in outcome(call)[2])

        expected = data(start(channel, "ReadBatches", request))
        (tmp_path / "hold").touch()
        call = start(channel, "ReadBatches", request)
        eventually(lambda: metric(client.server, "queue_depth", queue="pending") == 40)
        file.write_text(HELD.replace("VERSION = 1", "VERSION = 22").replace('"hold"', '"other"'))
        client.server.reload()
        (tmp_path / "hold").unlink()
        assert data(call) == expected != data(start(channel, "ReadBatches", request))


def test_stopping_waits_for_calls_in_flight_and_refuses_new_ones(serve, tmp_path):
    (file := tmp_path / "pipelines.py").write_text(HELD)
    server = serve(file, drain_seconds=120).server
    with grpc.insecure_channel(server.target) as channel, ThreadPoolExecutor() as pool:
        (tmp_path / "hold").touch()
        try:
            call = start(channel, "ReadBatches", TWO_STEPS)
            eventually(lambda: metric(server, "queue_depth", queue="pending") == 2)
            stopping = pool.submit(server.stop)
            eventually(lambda: ask(channel, "ListPipelines", b"")[:2] == ("UNAVAILABLE", "the server is shutting down"))
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.NOT_SERVING
            assert [get(server.http_url + route)[0] for route in ("/readyz", "/healthz")] == [503, 200]
        finally:
            (tmp_path / "hold").unlink()
        status, _, chunks = outcome(call)
        assert (status, sum(len(pb.Chunk.FromString(chunk).headers) for chunk in chunks)) == ("OK", 2)
        stopping.result(60)
    with pytest.raises(feedline.InvalidRequestError, match="stopped"):
        server.reload()


def test_a_call_that_hangs_is_cut_off_after_the_time_for_draining(serve, folder, caplog):
    server = serve(folder, drain_seconds=0.1).server
    with grpc.insecure_channel(server.target) as channel, hanging(file_of(folder, 0)):
        call = start(channel, "ReadBatches", pb.ReadBatchesRequest(batch_size=40))
        eventually(lambda: metric(server, "queue_depth", queue="pending") == 1)
        server.stop()
        assert outcome(call)[0] in ("UNAVAILABLE", "CANCELLED")
    assert "Cutting off 1 call" in caplog.text


@pytest.mark.heavy
def test_signals_and_new_tokens_reach_all_processes(tmp_path):
    (file := tmp_path / "pipelines.py").write_text(HELD)
    (tokens := tmp_path / "tokens").write_text(old := "old-0123456789abcdef")
    flags = "--processes", 2, "--threads", 2, "--token-file", tokens, "--shared-cache", 0
    with server_process(file, *flags, stderr=subprocess.PIPE) as server:
        channels = {}

        def made(channel, token=old):
            """The process and the version, which are a batch's last two fields."""
            chunks = ask(channel, "ReadBatches", pb.ReadBatchesRequest(batch_size=1), token=token)[2]
            return chunks and np.frombuffer(pb.Chunk.FromString(chunks[-1]).data[-16:], np.int64).tolist()

        def versions():
            return {min(made(channel)) for channel in channels.values()}

        def reloaded(text, result):
            before = metric(server, "reloads_total", result=result)
            file.write_text(text)
            server.send_signal(signal.SIGHUP)
            eventually(lambda: metric(server, "reloads_total", result=result) > before, 60)

        while len(channels) < 2:
            channel = grpc.insecure_channel(server.target, [("grpc.use_local_subchannel_pool", 1)])
            if channels.setdefault(max(made(channel)), channel) is not channel:
                channel.close()
        assert set(channels) == {server.pid, children_running("feedline_server.server.secondary", server.pid)[0].pid}

        second = HELD.replace("VERSION = 1", "VERSION = 2")
        reloaded(f"{second}\nassert os.getpid() == {server.pid}", "failed")
        assert versions() == {1}
        reloaded(second, "succeeded")
        assert versions() == {2}

        tokens.write_text(new := "new-0123456789abcdef")
        eventually(lambda: all(made(channel, new) and not made(channel) for channel in channels.values()))

        (tmp_path / "hold").touch()
        calls = [start(channel, "ReadBatches", TWO_STEPS, token=new) for channel in channels.values()]
        eventually(lambda: metric(server, "queue_depth", queue="pending") == 4)
        server.terminate()
        for channel in channels.values():
            eventually(lambda channel=channel: ask(channel, "ListPipelines", b"", token=new)[0] == "UNAVAILABLE")
        (tmp_path / "hold").unlink()
        assert [outcome(call)[0] for call in calls] == ["OK", "OK"]
        for channel in channels.values():
            channel.close()
        errors = server.communicate(timeout=60)[1]
    assert server.returncode == 0
    assert "Process 2 of 2 could not reload" in errors
    assert not any(word in errors for word in ("Traceback", "0123456789"))
