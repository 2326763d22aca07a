"""One stream from several servers."""

import random
import signal
import socket
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, closing, suppress
from itertools import islice

import pytest

import feedline
import feedline_server as fs
from benchmarks.relay import Relay
from feedline._transport import pool as _pool
from feedline._transport import route as _route
from feedline._transport import transfer as _transfer
from tests.folders import file_of, hanging, numbered_folder
from tests.processes import eventually, free_port, metric, server_process
from tests.requirements import ROOT, program, require

pytestmark = pytest.mark.usefixtures("both_transports")

NAME = "fleet.invalid"


def cropped(folder, size=8, *steps):
    return fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop(size), *steps])


def contents(batches):
    return [(batch.ids.tolist(), batch.features.tobytes()) for batch in batches]


def sent(client):
    return metric(client.server, "batches_total")


@pytest.fixture
def name(monkeypatch):
    """The addresses that NAME stands for."""
    with socket.socket() as probe:
        require(probe.connect_ex(("127.0.0.2", free_port())) == 111, "needs more loopback addresses than one")
    addresses, real = [], socket.getaddrinfo

    def answer(host, *arguments, **options):
        if host == NAME and not addresses:
            raise socket.gaierror
        return [each for ip in (addresses if host == NAME else [host]) for each in real(ip, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", answer)
    monkeypatch.setattr(_pool, "LOOK_UP_SECONDS", 0.05)
    return addresses


def test_a_name_is_all_its_addresses_as_they_come_and_go(serve, folder, name):
    port, hosts = free_port(), ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
    first, second, third = (serve(cropped(folder), host=host, port=port) for host in hosts)
    name[:] = hosts[:2]
    received = []
    with feedline.connect(f"{NAME}:{port}") as client:
        stream = client.stream(batch_size=20, epochs=None)

        def read():
            received.extend(contents(islice(stream, 8)))
            return True

        assert (read(), sent(first) > 0, sent(second) > 0, sent(third)) == (True, True, True, 0)
        name[:] = hosts[1:]
        eventually(lambda: read() and sent(third))
        eventually(lambda: sent(first) == (read() and read() and sent(first)))
        name.clear()  # As when the look-up fails.
        time.sleep(0.1)
        assert read()
    assert received == contents(islice(first.stream(batch_size=20, epochs=None), len(received)))


def test_a_certificate_is_checked_against_the_name_and_not_the_address(folder, name, tmp_path):
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-subj", "/CN=x"]
    request += ["-addext", f"subjectAltName=DNS:{NAME}"]
    subprocess.run([program("openssl"), *request, "-out", cert, "-keyout", key], check=True, capture_output=True)
    name[:] = "127.0.0.2", "127.0.0.3"
    with fs.serve(folder, host=name[1], port=port, tls_cert=cert, tls_key=key):
        with feedline.connect(f"{NAME}:{port}", ca=cert) as client:
            assert client.peek().valid.all()
        with pytest.raises(feedline.UnavailableError):
            feedline.connect(f"{name[1]}:{port}", ca=cert, timeout=0.2)


def test_trainers_that_list_the_servers_differently_still_share_work(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline._transport.pool._SLACK_SECONDS", 60)
    monkeypatch.setattr(_transfer, "LATE_SECONDS", 60)
    monkeypatch.setattr(_transfer, "SILENT_SECONDS", 60)
    servers = [serve(cropped(numbered_folder(tmp_path / name, 40))).server for name in "ab"]
    for order in (servers, servers[::-1]):
        with feedline.connect([server.target for server in order]) as client:
            assert len(list(client.stream(batch_size=20, epochs=6))) == 12
    assert [metric(server, "processed_samples_total") for server in servers] == [120, 120]


def test_a_server_that_is_stuck_is_overtaken_and_then_passed_over(serve, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(_transfer, "LATE_SECONDS", 0.2)
    monkeypatch.setattr("feedline._transport.server._FORGET_SECONDS", 600)
    quick, slow = serve(cropped(folder)), serve(cropped(copy := numbered_folder(tmp_path / "copy", 40)))
    with hanging(file_of(copy, 0)), feedline.connect([slow.server.target, quick.server.target]) as client:
        received = contents(client.stream(batch_size=40, epochs=16))
        assert {client._servers.pick(place, 40, ()).address for place in range(4)} == {quick.server.target}
    assert received == contents(quick.stream(batch_size=40, epochs=16))


def test_a_server_that_cannot_read_a_file_leaves_it_to_another(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline_server.storage.watch._RETRY_PAUSES", [0])
    folders = [numbered_folder(tmp_path / name, 40) for name in "ab"]
    one, other = (serve(cropped(folder), shared_cache=0) for folder in folders)
    expected = contents(one.stream(batch_size=40, epochs=4))
    file_of(folders[0], 3).unlink()
    with feedline.connect([one.server.target, other.server.target]) as client:
        assert contents(client.stream(batch_size=40, epochs=4)) == expected
        file_of(folders[1], 3).unlink()
        with pytest.raises(feedline.UnavailableError, match="vanished"):
            client.peek()


def read_until_unavailable(client, stream):
    """On a busy machine, the short timeout may end a wait before the servers have answered."""
    with pytest.MonkeyPatch.context() as patch:
        for timeout in (0.1, 0.5, 2, 10):
            patch.setattr(client._servers, "timeout", timeout)
            with suppress(feedline.StalledError):
                list(stream)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("count", r"the number of samples \(39, not 40\)"),
        ("name", "the samples' names"),
        ("size", r"the output \(uint8\[9, 9, 3\]"),
        ("step", "its steps"),
        ("kernel", r"the image kernel \(reference 1, not native 1\)"),
    ],
)
def test_the_warning_says_what_differs_and_the_error_how_to_resume(serve, folder, tmp_path, change, words):
    copy = numbered_folder(tmp_path / "copy", 40)
    if change in ("count", "name"):
        (last := file_of(copy, 39)).rename(tmp_path / "gone" if change == "count" else last.with_name("z.png"))
    pipeline = cropped(copy, 9 if change == "size" else 8, *[fs.RandomFlip()] * (change == "step"))
    ours, theirs = serve(cropped(folder)), serve(pipeline, kernel="reference" if change == "kernel" else None)
    require("native" in ours.server.summary or change != "kernel", "needs the native kernel")
    with feedline.connect([ours.server.target, theirs.server.target]) as client:
        stream = client.stream(batch_size=40, epochs=None)
        with pytest.warns(RuntimeWarning, match=f"leaving out the server {theirs.server.target}: .*{words}"):
            list(islice(stream, 4))
        ours.server.stop()
        advice = "first_epoch" if change in ("count", "name") else "state"
        with pytest.raises(feedline.UnavailableError, match=rf"{words}.*{advice}=stream\.state_dict"):
            read_until_unavailable(client, stream)
        state = stream.state_dict()
        resumed = client.stream(batch_size=40, epochs=None, **{advice: state if advice == "state" else state["epoch"]})
        assert next(resumed).epoch == state["epoch"] > 0


def test_a_server_that_was_left_out_is_used_once_it_matches(serve, folder, monkeypatch):
    monkeypatch.setattr(_route, "LEFT_OUT_SECONDS", 0.1)
    ours, theirs = serve(cropped(folder)), serve(cropped(folder, 9), port=(port := free_port()))
    with feedline.connect([ours.server.target, theirs.server.target]) as client:
        stream = client.stream(batch_size=40, epochs=None)
        with pytest.warns(RuntimeWarning, match="leaving out"):
            list(islice(stream, 4))
        theirs.server.stop()
        mended = serve(cropped(folder), port=port)
        with warnings.catch_warnings(action="ignore"):
            eventually(lambda: list(islice(stream, 3)) and sent(mended))


def test_cut_connections_lose_nothing_blame_no_batch_and_draw_from_nobodys_generator(serve, folder):
    direct = serve(cropped(folder), shared_cache=0)
    random.seed(0)
    before, received = random.getstate(), []
    with ExitStack() as stack:
        relays = [stack.enter_context(closing(Relay(direct.server.target))) for _ in range(2)]
        client = stack.enter_context(feedline.connect([relay.address for relay in relays]))
        for step, batch in enumerate(client.stream(batch_size=10, epochs=12)):
            received.append(batch)
            if step % 8 == 0:
                relays[step // 8 % 2].cut()
    assert random.getstate() == before
    assert contents(received) == contents(direct.stream(batch_size=10, epochs=12))


def test_load_never_changes_its_steps_silently(serve, folder):
    client, names = serve(cropped(folder), port=(port := free_port())), [["class0/0000.png"]] * 9
    batches = client.load("train", names, prefetch=0)
    assert next(batches).features.shape == (1, 8, 8, 3)
    client.server.stop()
    serve(cropped(folder, 9), port=port)
    with pytest.raises(feedline.StateMismatchError, match=r"differs.*call again"):
        next(batches)
    assert next(client.load("train", names)).features.shape == (1, 9, 9, 3)


@pytest.mark.parametrize(
    "other",
    [{"features": fs.Stack("x*", dtype="float64")}, {"steps": [fs.NumpyMap(lambda record: {"x": -record["x"]})]}],
)
def test_nor_does_it_when_the_fields_come_from_the_items(serve, other):
    same = {"features": fs.Stack("x*")}
    ours, twin, theirs = (serve(fs.Pipeline(fs.OnRequest(), **each)) for each in (same, same, same | other))
    with (
        feedline.connect([each.server.target for each in (ours, twin, theirs)]) as client,
        pytest.warns(RuntimeWarning, match=f"leaving out the server {theirs.server.target}"),
    ):
        received = {batch.features.tobytes() for batch in client.load("train", [[{"x": 1}]] * 12)}
    assert received == {next(ours.load("train", [[{"x": 1}]])).features.tobytes()}
    assert (sent(twin) > 0, sent(theirs)) == (True, 0)


def generated(gate):
    """Its cache is not filled until the file exists."""

    def samples(number):
        while not gate.exists():
            time.sleep(0.02)
        yield from ({"x": 10 * number + row} for row in range(10))

    return fs.Pipeline(fs.Generated(range(4), samples), features="x")


def test_servers_that_fill_their_caches_hold_up_no_stream_and_join_it_later(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(_transfer, "LATE_SECONDS", 600)
    monkeypatch.setattr(_route, "PASSED_OVER_SECONDS", 0.5)
    monkeypatch.setattr("feedline._transport.server._FORGET_SECONDS", 0.5)
    (gate := tmp_path / "gate").touch()
    warm = serve(generated(gate), threads=1)
    expected = contents(warm.stream(batch_size=40, epochs=12))
    gate.unlink()
    cold = [serve(generated(gate), threads=1, cache_dir=tmp_path / name) for name in "ab"]
    start = _transfer.Transfer._start_runner

    def after_a_death(transfer):
        transfer._died = [cold[0].server.target]
        start(transfer)

    # A request whose server has died does not wait for that server's cache either.
    with monkeypatch.context() as patch, feedline.connect([warm.server.target, cold[0].server.target]) as client:
        patch.setattr(_transfer.Transfer, "_start_runner", after_a_death)
        assert contents(client.stream(batch_size=40, epochs=6)) == expected[:6]

    with feedline.connect([each.server.target for each in (*cold, warm)], timeout=20) as client:
        stream = client.stream(batch_size=40, epochs=None)
        assert contents(islice(stream, 12)) == expected
        assert len(client.keys("train", [0])) == 1
        gate.touch()
        eventually(lambda: list(islice(stream, 3)) and all(map(sent, cold)))


def test_a_third_server_is_asked_when_two_hang_on_their_storage(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(_transfer, "LATE_SECONDS", 0.2)
    monkeypatch.setattr(_transfer, "_LATE_BY", 0)
    folders = {
        (each := serve(cropped(folder := numbered_folder(tmp_path / name, 40)))).server.target: (each, folder)
        for name in "abc"
    }
    (_, first), (_, second), (last, _) = (folders[target] for target in sorted(folders))  # As places are dealt.
    with hanging(file_of(first, 0)), hanging(file_of(second, 0)), feedline.connect(list(folders), timeout=20) as client:
        assert contents(client.stream(batch_size=40)) == contents(last.stream(batch_size=40))


def test_a_new_stream_goes_by_the_first_server_that_can_serve_it(serve, folder, tmp_path):
    file_of(copy := numbered_folder(tmp_path / "copy", 40), 0).unlink()
    failing = fs.Pipeline(fs.Rows([{"x": 1}]), [fs.Filter(lambda record: False)])
    servers = [serve(each) for each in ({"other": cropped(folder)}, failing, cropped(copy), cropped(folder))]
    state = next(stream := servers[-1].stream(batch_size=4)).state
    with feedline.connect([each.server.target for each in servers]) as client, warnings.catch_warnings(action="ignore"):
        assert len(client.labels("train")) == 39
        assert contents(client.stream("train", batch_size=4, state=state)) == contents(stream)
        assert next(client.load("train", [["class0/0003.png"]])).valid.all()
        with pytest.raises(feedline.InvalidRequestError, match="unknown pipeline"):
            client.stream("absent", batch_size=4)


@pytest.mark.parametrize("refusal", ["limit", "token"])
def test_a_refusal_counts_only_if_every_server_refuses(serve, folder, tmp_path, refusal):
    (tokens := tmp_path / "tokens").write_text("the-token-of-last-week\n")
    settings = {"max_batch": 1} if refusal == "limit" else {"token_file": tokens}
    error = feedline.InvalidRequestError if refusal == "limit" else feedline.AccessDeniedError
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.Resize(128)])
    willing = serve(pipeline)
    with fs.serve({"train": pipeline}, **settings) as one, fs.serve({"train": pipeline}, **settings) as other:
        with feedline.connect([one.target, other.target, willing.server.target]) as client:
            assert contents(client.stream(batch_size=40, epochs=3)) == contents(willing.stream(batch_size=40, epochs=3))
        with pytest.raises(error), feedline.connect([one.target, other.target]) as client:
            client.peek(batch_size=40)


def test_a_bad_sample_is_not_taken_to_another_server(serve, folder):
    file_of(folder, 0).write_bytes(b"x")
    servers = [serve(fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop(8)], on_error="fail")).server for _ in "ab"]
    with feedline.connect([each.target for each in servers]) as client, pytest.raises(feedline.BadDataError):
        client.peek(batch_size=40)
    assert sorted(metric(server, "processed_samples_total") > 0 for server in servers) == [False, True]


def test_the_size_of_each_server_counts(serve, folder):
    with feedline.connect([serve(cropped(folder), threads=count).server.target for count in (1, 3)]) as client:
        eventually(lambda: client.peek() and client._servers.threads == 4)


def test_keys_come_only_from_a_server_with_the_streams_samples(serve, folder, tmp_path):
    file_of(copy := numbered_folder(tmp_path / "copy", 40), 0).unlink()
    ours, port = serve(cropped(folder)), free_port()
    with feedline.connect([f"127.0.0.1:{port}", ours.server.target]) as client:
        ids = client.peek().ids
        serve(cropped(copy), port=port)
        eventually(lambda: client.pipelines()["train"].num_samples == 39)
        assert client.keys("train", ids) == client.keys(None, ids) == ours.keys("train", ids)
        ours.server.stop()
        serve(cropped(copy), port=int(ours.server.target.rpartition(":")[2]))
        with pytest.raises(feedline.StateMismatchError, match="other samples than those that the ids are of"):
            client.keys("train", ids)


DEADLY = """
import os, time, feedline_server as fs

def check(record):
    if record["n"] == 13 and os.path.exists(os.path.join(os.path.dirname(__file__), "armed")):
        time.sleep(SECONDS)
        os.kill(os.getppid(), 9)
        time.sleep(60)
    return record

pipelines = {"train": fs.Pipeline(fs.Rows([{"n": n} for n in range(40)]), [fs.NumpyMap(check)], features="n")}
"""


@pytest.mark.heavy
@pytest.mark.parametrize("seconds", [0, 5], ids=["at once", "after it is late"])
def test_a_batch_that_has_killed_two_servers_is_named_and_not_sent_to_a_third(tmp_path, monkeypatch, seconds):
    monkeypatch.setattr(_transfer, "LATE_SECONDS", 2.5)
    (file := tmp_path / "deadly.py").write_text(DEADLY.replace("SECONDS", str(seconds)))
    with ExitStack() as stack:
        servers = [stack.enter_context(server_process(file)) for _ in range(3)]
        client = stack.enter_context(feedline.connect([server.target for server in servers]))
        (tmp_path / "armed").touch()
        stream = client.stream(batch_size=4, shuffle=False)
        assert [batch.ids[0] for batch in islice(stream, 3)] == [0, 4, 8]
        for _ in range(2):
            with pytest.raises(feedline.BadDataError, match="died while making one batch") as raised:
                next(stream)
            assert ", ".join(map(repr, client.keys("train", range(12, 16)))) + "." in str(raised.value)
        assert sorted(server.poll() is None for server in servers) == [False, False, True]


@pytest.mark.heavy
def test_a_frozen_process_of_one_server_is_gone_round(folder):
    import psutil

    with server_process(folder, "--threads", 2, "--processes", 2) as server, feedline.connect(server.target) as client:
        expected = contents(client.stream(batch_size=20, epochs=4))
        eventually(lambda: len(client._servers.all[0].processes._found) == 2)
        assert all(map(client._servers.all[0].processes.reaches, (0, 1)))  # So a cut connection is no death.
        assert not client._servers.all[0].processes.reaches(2)
        stream = client.stream(batch_size=20, epochs=4)
        (sibling,) = psutil.Process(server.pid).children()
        sibling.send_signal(signal.SIGSTOP)
        try:
            assert contents(stream) == expected
        finally:
            sibling.send_signal(signal.SIGCONT)


@pytest.mark.heavy
@pytest.mark.timeout(400)
def test_a_short_run_of_chaos():
    command = [sys.executable, "-m", "benchmarks.chaos", "--faults", "9", "--servers", "2", "--slack", "5"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    assert "equal those of an undisturbed run" in ended.stdout
