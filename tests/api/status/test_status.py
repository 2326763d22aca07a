"""What a server says of itself, and `feedline top`."""

import math
import os
import pty
import signal
import subprocess
import time
from collections import defaultdict
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline._protocol.layout import Cursor
from feedline._protocol.summaries import waits_in
from feedline._protocol.wire import Payload
from feedline._stream import stats as _stats
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.rpc import activity
from feedline_server.api.status.http import OverviewCache
from feedline_server.api.tokens import EVERYTHING, Scope
from feedline_server.server import monitor
from feedline_server.sources.folders import image_files
from tests.api.rpc.calls import ask, pipelines
from tests.api.status.watching import route, status_once, top, training
from tests.commands.test_commands import feedline_command
from tests.folders import intercept_reads, save
from tests.processes import FEEDLINE, eventually, free_port, get

pytestmark = [pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning"), pytest.mark.usefixtures("quick_clocks")]


def test_a_trainer_reports_its_recent_past_and_each_wait_once(monkeypatch):
    clock, meter, reported = SimpleNamespace(monotonic=lambda: second), _stats.StatsRecorder(), 0.0
    monkeypatch.setattr(_stats, "time", clock)
    for second in range(100):
        slow = {"storage_seconds" if second < 70 else "decode_seconds": 1.0}
        meter.record(Payload(np.arange(2), np.ones(2), [], **slow), 0.5, Cursor(1, second))
        reported += (report := meter.report()).waited_seconds
    assert (report.pace.epoch, report.pace.position, report.pace.seconds, report.pace.samples) == (1, 99, 15, 30)
    assert waits_in(report.pace) == pytest.approx({"storage": 0, "decode": 7.5, "network": 0}, abs=1e-6)
    assert (reported, meter.stats().bottleneck) == (pytest.approx(50), "storage")


def test_a_pause_lowers_the_busy_threads_and_for_a_while_not_their_peak():
    history, seen = monitor._RateHistory(defaultdict(float), 0), {}
    for second in range(1, 61):
        counts = defaultdict(float, {monitor._DECODING: 4 * min(second, 10)})
        history.advance(counts, second, pb.PipelineStatus.Moment())
        seen[second] = history.rates()[monitor._DECODING], history.peak_busy_threads()
    assert (seen[10], seen[40], seen[60]) == ((4, 4), (0, 4), (0, 0))


def test_reading_that_is_computing_is_not_blamed_on_storage(client, monkeypatch):
    """The clock says that the reading thread computed all the time, which it would not on a busy machine."""
    read = image_files._read
    intercept_reads(monkeypatch, lambda *arguments: time.sleep(0.01) or read(*arguments))
    monkeypatch.setattr(time, "thread_time", time.perf_counter)
    with client.stream(batch_size=40) as stream:
        next(stream)
        waits = stream.stats().wait_by_cause
    assert waits["storage"] < waits["decode"] / 2


def test_what_is_remembered_is_bounded(monkeypatch):
    watched = activity.PipelineActivity("train")
    monkeypatch.setattr(activity, "ACTIVE_SECONDS", 0)
    for number in range(3000):
        watched.hear(str(number), pb.Trainer(tag="long" * 1000))
        watched.metrics.count_bad([feedline.BadSample(0, number, f"{number}\udcff", "empty", "long" * 1000)])
    time.sleep(0.001)
    watched.hear("last", pb.Trainer())
    status = watched.status()
    assert (len(watched._trainers), len(status.trainers), len(status.bad_samples)) == (1024, 1024, 50)
    assert (status.bad_samples[0].id, status.ByteSize() < 200_000) == (2999, True)


def test_an_overview_is_made_once_for_each_status_and_scope():
    service = SimpleNamespace(published=pb.Status(id="first"))
    service.status = lambda scope: pb.Status(pipelines=[pb.PipelineStatus(name=name) for name in scope.names])
    service.current = lambda: SimpleNamespace(catalog=SimpleNamespace(definitions=["open", "secret"]))
    overviews = OverviewCache(service, "here")
    whole, part = overviews.of(EVERYTHING), overviews.of(Scope(frozenset({"open"})))
    assert (b"secret" in whole.json, b"secret" in part.json) == (True, False)
    assert overviews.of(EVERYTHING) is whole
    service.published = pb.Status(id="second")
    assert overviews.of(EVERYTHING) is not whole


def test_a_trainer_cannot_spoil_the_status(client):
    paces = [pb.Pace(seconds=math.nan), pb.Pace(seconds=2, waited=pb.Timing(decode_seconds=math.inf))]
    paces.append(pb.Pace(seconds=1, samples=2**64 - 1, waited=pb.Timing(decode_seconds=1e7)))
    with grpc.insecure_channel(client.server.target) as channel:
        for number, pace in enumerate(paces):
            request = pb.ReadBatchesRequest(batch_size=1, trainer=pb.Trainer(id=str(number), pace=pace))
            assert ask(channel, "ReadBatches", request)[0] == "OK"
    (pipeline,) = status_once(client.server, lambda pipeline: len(pipeline["trainers"]) == 3)["pipelines"]
    assert [trainer["wait_fraction"] for trainer in pipeline["trainers"]] == [1, None, None]


def test_top_covers_a_fleet_with_a_server_down_and_shows_names_as_text(serve, tmp_path):
    name, tag, down = "[red]", "[red]\x1b[2J", f"127.0.0.1:{free_port()}"
    picture = save(tmp_path / "0.png").read_bytes()
    for number in range(1, 600):
        (tmp_path / f"{number}.png").write_bytes(picture)
    (tmp_path / f"{tag}.png").write_bytes(b"")
    served = {name: fs.Pipeline(fs.ImageFolder(tmp_path)), "other": fs.Pipeline(fs.Rows([{"x": 1}]))}
    addresses = [serve(served).server.target, down, serve(served).server.target]
    target = ",".join(addresses)

    def all_have_sent():
        time.sleep(0.2)
        seen = top(target)
        sending = [server["samples_per_second"] > 0 for server in seen["servers"]]
        return sending == [True, False, True] and seen["pipelines"][0]["bad_samples"]

    with feedline.connect(target) as client, training(client, 0.01, name, tag=tag):
        eventually(all_have_sent)
        seen, text = top(target, name), feedline_command("top", target, color=True).stdout
    assert [(each["address"], each["error"]) for each in seen["servers"]] == [
        (address, "connection refused" if address == down else None) for address in addresses
    ]
    ((trainer,),) = (pipeline["trainers"] for pipeline in seen["pipelines"])
    assert (trainer["tag"], trainer["batch_size"], trainer["position"] % 4) == (tag, 4, 0)
    unwrapped = " ".join(text.split())
    assert all(words in unwrapped for words in ("1 of 3 servers is down", "down: connection refused", "other"))
    assert (text.count(r"[red]\x1b[2J"), "[red]  601 samples" in text, "\x1b" in text) == (2, True, False)
    assert "no server was ready" in feedline_command("top", down, "--timeout", 0.1, status=2).stderr
    assert 'did you mean "other"' in feedline_command("top", target, "otter", status=2).stderr


def test_in_a_terminal_top_runs_until_it_is_interrupted(client):
    ours, theirs = pty.openpty()
    command, environment = [*FEEDLINE, "top", client.server.target], os.environ | {"TERM": "xterm"}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would hand on its deafness.
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        signal.signal(signal.SIGINT, before)
        os.close(theirs)
        shown = b""
        while shown.count(b"No trainer is reading") < 2:
            shown += os.read(ours, 1 << 16)
        process.send_signal(signal.SIGINT)
    os.close(ours)
    assert process.returncode == 0


def test_samples_are_shared_by_viewers_and_count_in_no_metric(serve, folder):
    server = serve(pipelines(folder)).server

    def series():
        return [line for line in get(f"{server.http_url}/metrics")[1].splitlines() if "_total" in line]

    before, first = series(), route(server, "/samples.json?pipeline=train")["samples"]
    assert [sample["label"] for sample in first] == [sample["key"].partition("/")[0] for sample in first]
    assert (len(first), route(server, "/samples.json?pipeline=train")["samples"]) == (12, first)
    eventually(lambda: route(server, "/samples.json?pipeline=train&others")["samples"] != first, 120)
    assert route(server, "/samples.json?pipeline=live")["note"] == "A live dataset is run only for trainers."
    assert series() == before
    assert status_once(server, lambda pipeline: len(pipeline["history"]["ready"]) > 1)["verdict"]["state"] == "idle"
