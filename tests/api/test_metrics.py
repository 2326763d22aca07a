import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import feedline_server as fs
from feedline.v1 import feedline_pb2 as pb
from tests.api.rpc.calls import ask
from tests.folders import file_of, hanging
from tests.processes import eventually, free_port, get, metric, running
from tests.requirements import program


def test_the_counters_equal_what_the_client_received(client):
    stream = client.stream(batch_size=16, epochs=3, remainder="pad")
    batches, server = list(stream), client.server
    assert metric(server, "batches_total") == metric(server, "batch_latency_seconds_count") == len(batches) == 9
    assert metric(server, "samples_total") == metric(server, "processed_samples_total") == 9 * 16
    assert metric(server, "sent_bytes_total") == sum(images.nbytes + labels.nbytes for images, labels in batches)
    assert metric(server, "sent_bytes_total") == stream.stats().bytes
    assert all(metric(server, "stage_seconds_total", stage=stage) > 0 for stage in ("read", "decode", "send"))
    eventually(lambda: metric(server, "trainer_wait_seconds_total") == pytest.approx(stream.stats().wait_seconds))


def test_a_wait_is_divided_as_the_trainers_pace_is(client):
    def report(seconds, pace=None):
        trainer = pb.Trainer(id="a", waited_seconds=seconds, pace=pace)
        with grpc.insecure_channel(client.server.target) as channel:
            assert ask(channel, "ReadBatches", pb.ReadBatchesRequest(batch_size=1, trainer=trainer))[0] == "OK"

    report(1)
    report(2, pb.Pace(seconds=10, waited=pb.Timing(storage_seconds=3, network_seconds=1)))
    causes = ("storage", "decode", "network")
    assert [metric(client.server, "wait_cause_seconds_total", cause=cause) for cause in causes] == [1.5, 0, 0.5]
    assert metric(client.server, "trainer_wait_seconds_total") == 3


@pytest.mark.usefixtures("quick_clocks")
def test_the_highest_wait_is_that_of_one_trainer_and_no_mean(client):
    with grpc.insecure_channel(client.server.target) as channel:
        for name, seconds in {"a": 0, "b": 5, "c": 1}.items():
            trainer = pb.Trainer(id=name, pace=pb.Pace(seconds=10, waited=pb.Timing(network_seconds=seconds)))
            assert ask(channel, "ReadBatches", pb.ReadBatchesRequest(batch_size=1, trainer=trainer))[0] == "OK"
    eventually(lambda: metric(client.server, "highest_trainer_wait_ratio") == 0.5)


def test_samples_from_a_cache_step_are_hits(serve, folder):
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.Resize((8, 8)), fs.Cache()]))
    eventually(lambda: metric(client.server, "warm") == 1)
    list(client.stream(batch_size=8))
    hits = metric(client.server, "cache_lookups_total", cache="samples", result="hit")
    assert hits == metric(client.server, "cache_lookups_total") == 40


def test_trainers_are_active_until_their_streams_end(client):
    streams = [client.stream(batch_size=4) for _ in range(3)]
    for stream in streams:
        next(stream)
    assert metric(client.server, "active_trainers") == 3
    streams[0].close()
    list(streams[1])
    eventually(lambda: metric(client.server, "active_trainers") == 1)


def test_queue_depth_shows_the_batches_behind_a_stuck_one(client, folder, monkeypatch):
    def depths():
        return [metric(client.server, "queue_depth", queue=queue) for queue in ("pending", "ready")]

    monkeypatch.setattr("feedline_server.engine.portions._JOB_SECONDS", 0)  # Each batch has a job of its own.
    stream = client.stream(batch_size=5, shuffle=False)
    with hanging(file_of(folder, 16)):  # In the first of the four batches that the third request asks for.
        next(stream)
        eventually(lambda: depths() == [1, 3])
        stream.close()
        eventually(lambda: depths() == [0, 0])


def test_every_series_has_a_pipeline_and_promtool_accepts_them(serve, folder):
    client = serve({'a "b" \\ ü': fs.Pipeline(fs.ImageFolder(folder), [fs.Resize(4)])})
    client.peek()
    text = get(f"{client.server.http_url}/metrics")[1]
    names = {sample.labels["pipeline"] for family in text_string_to_metric_families(text) for sample in family.samples}
    assert names == {'a "b" \\ ü'}
    checked = subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, "")


@pytest.mark.heavy
def test_prometheus_scrapes_the_server(client, tmp_path):
    list(client.stream(batch_size=8))
    job = {"job_name": "feedline", "static_configs": [{"targets": [client.server.http_url.removeprefix("http://")]}]}
    (config := tmp_path / "config.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
    )
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}", f"--web.listen-address={address}"]

    def scraped():
        with suppress(OSError, ValueError):
            answer = json.loads(get(f"http://{address}/api/v1/query?query=feedline_samples_total")[1])
            return [series["value"][1] for series in answer["data"]["result"]] == ["40"]

    with running([program("prometheus"), *flags]):
        eventually(scraped, 60)


def test_probes_answer_during_the_scan_but_not_as_ready(serve, folder):
    scanning, go_on, url = threading.Event(), threading.Event(), f"http://127.0.0.1:{(port := free_port())}"

    @contextmanager
    def held(*task):
        scanning.set()
        go_on.wait(60)
        yield lambda count: None

    with ThreadPoolExecutor() as pool:
        starting = pool.submit(serve, folder, http_port=port, progress=held)
        scanning.wait(60)
        during = [get(url + route)[0] for route in ("/healthz", "/readyz", "/metrics")]
        go_on.set()
        starting.result()
    assert during == [200, 503, 200]
    assert [get(url + route)[0] for route in ("/healthz", "/readyz", "/nothing")] == [200, 200, 404]
    assert "train: 40 samples" in get(url)[1]
