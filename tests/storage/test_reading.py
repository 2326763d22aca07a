"""What is asked of the storage, and what becomes of its faults."""

import json
import os
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import feedline
import feedline_server as fs
from feedline._cli import main
from feedline_server.host.limits import HELD_BYTES
from feedline_server.storage.reader import PrefetchBuffer
from tests.folders import file_of, numbered, numbers_in, save
from tests.processes import eventually, metric
from tests.sources.records.shards import write_tar
from tests.storage.buckets import answer, key_of, s3, upload

pytestmark = pytest.mark.heavy


def in_order(url):
    return fs.Pipeline(fs.ImageFolder(url), [fs.CenterCrop(8)], shuffle=False)


@pytest.fixture
def start(wire, serve, monkeypatch):
    """With nothing that would spare or add a request, unless it is asked for."""
    monkeypatch.setattr("feedline_server.storage.watch._RETRY_PAUSES", (0.01,) * 3)

    def start(pipeline, **settings):
        wire.reads.clear()
        client = serve(pipeline, **{"jpeg_index": False, "object_cache": 0, "shared_cache": 0, **settings})
        client.read_at_start = [path.rpartition("/")[2] for path, _ in wire.reads]
        wire.reads.clear()
        return client

    return start


def numbers(client, **arguments):
    batches = list(client.stream(**{"batch_size": 40, **arguments}))
    assert all(batch.valid.all() and (numbers_in(batch.features) == batch.ids).all() for batch in batches)
    return np.concatenate([batch.ids for batch in batches]).tolist()


def test_the_files_of_a_batch_are_asked_for_at_once(start, wire, folder):
    client, all_in_flight = start(in_order(upload(folder))), threading.Barrier(40, timeout=8)

    def hold(path):
        all_in_flight.wait()

    wire.fault = hold
    assert numbers(client) == list(range(40))
    assert len(wire.reads) == 40


@pytest.mark.parametrize("capacity", [HELD_BYTES, 100_000])
def test_a_block_shuffle_reads_each_block_with_one_ranged_request(start, wire, tmp_path, monkeypatch, capacity):
    monkeypatch.setattr("feedline_server.host.limits.HELD_BYTES", capacity)
    monkeypatch.setattr(PrefetchBuffer, "has_room_for", lambda self, size: True)  # As when other streams take the room.
    (tmp_path / "shards").mkdir()
    members = {}
    for number in range(96):
        image = save(tmp_path / "scratch.png", numbered(number)).read_bytes()
        members[f"{number:03}.png"] = image + bytes(70_000)  # Too large for a request to pass over one.
    size = write_tar(tmp_path / "shards/0.tar", members).stat().st_size
    full = fs.Pipeline(fs.WebDataset(upload(tmp_path / "shards")), [fs.CenterCrop(8)], features="image")
    client = start({"full": full, "blocks": replace(full, shuffle={"block": 16, "window": 3})})

    assert sorted(numbers(client, name="full", batch_size=4)) == list(range(96))
    assert len(wire.reads) > 80
    for _ in ("run", "rerun"):
        wire.reads.clear()
        assert sorted(numbers(client, name="blocks", batch_size=4)) == list(range(96))
        # One block may go round the end of the data. What does not fit is read singly, and nothing twice.
        assert len(wire.reads) in (6, 7) if capacity > size else len(wire.reads) > 48
        assert sum(length for _, length in wire.reads) < size


def test_blocks_are_read_whole_through_a_zip_a_prefix_and_a_limit_and_not_behind_a_cache(start, wire, tmp_path):
    (root := tmp_path / "data").mkdir()
    images = (save(tmp_path / "scratch.png", numbered(number)).read_bytes() for number in range(64))
    write_tar(root / "0.tar", {f"{number:03}.png": image for number, image in enumerate(images)})
    (root / "labels.csv").write_text("label\n" + "".join(f"{number}\n" for number in range(64)))
    source = fs.Zip([fs.Csv(f"{(url := upload(root))}/labels.csv"), fs.WebDataset(f"{url}/0.tar", prefix="a_")])
    plain = fs.Pipeline(source, [fs.CenterCrop(8)], features="a_image", limit=48, shuffle={"block": 12, "window": 4})
    client = start({"plain": plain, "cached": replace(plain, steps=[*plain.steps, fs.Cache()])})
    eventually(lambda: client.pipelines()["cached"].num_samples)
    for name, requests in [("cached", [0]), ("plain", [1, 2, 3, 4, 5])]:
        wire.reads.clear()
        batches = list(client.stream(name, batch_size=2))
        assert all(numbers_in(batch.features).tolist() == batch.labels.tolist() for batch in batches)
        assert (len(batches), len(wire.reads) in requests) == (24, True)


@pytest.mark.parametrize("fault", ["busy", "closed", "cut short"])
def test_passing_faults_are_retried(start, wire, folder, fault):
    client, attempts = start(in_order(upload(folder))), Counter()

    def fail_at_first(path):
        attempts[path] += 1
        if attempts[path] > (3 if path.endswith("0007.png") else path.endswith("0.png")):
            return None
        whole = answer(200, file_of(folder, int(path[-8:-4])).read_bytes())
        return {"busy": answer(503), "closed": b"", "cut short": whole[:-100]}[fault]

    wire.fault = fail_at_first
    assert numbers(client) == list(range(40))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (answer(500), "HTTP 500"),
        (answer(404), "vanished"),
        (answer(403, b"<Error><Code>InvalidAccessKeyId</Code><AWSAccessKeyId>dummy-key-id"), "access is denied"),
        (answer(400), "refuses the request"),
        (answer(416), "has changed"),
    ],
    ids=["500", "404", "403", "400", "416"],
)
def test_a_lasting_fault_is_an_error_and_no_bad_sample(start, wire, folder, caplog, monkeypatch, fault, cause):
    stream = start(in_order(upload(folder))).stream(batch_size=40)
    monkeypatch.setattr("feedline_server.storage.watch._RETRY_PAUSES", ())
    monkeypatch.setattr(stream._servers, "timeout", 4)
    wire.fault = lambda path: fault if path.endswith("0009.png") else None
    with pytest.raises(feedline.UnavailableError, match=rf"class0/0009\.png.*{cause}") as caught:
        next(stream)
    assert "dummy" not in str(caught.value) + caplog.text
    assert os.environ["AWS_ENDPOINT_URL"] not in str(caught.value) + caplog.text
    wire.fault = lambda path: None
    assert next(stream).valid.all()


def test_a_fault_in_a_listing_never_shortens_it(start, wire, folder, tmp_path):
    for name in ("a", "b"):
        (tmp_path / "rows" / name).mkdir(parents=True)
        (tmp_path / "rows" / name / "0.csv").write_text("x\n1\n")
    photos, rows = upload(folder), upload(tmp_path / "rows")
    wire.fault = lambda path: answer(400) if "/class1/" in path or "/rows/b/" in path else None
    for source in fs.ImageFolder(photos), fs.Csv(f"{rows}/*/*.csv"):
        with pytest.raises(fs.PipelineError, match=r"(class1|rows/b): the storage refuses .*HTTP 400"):
            start(fs.Pipeline(source))


def test_an_object_that_hangs_is_named_and_stalls_only_its_batch(start, wire, folder):
    client, release = start(in_order(upload(folder))), threading.Event()

    def hang(path):
        if path.endswith("0010.png"):
            release.wait()

    wire.fault = hang
    try:
        with feedline.connect(client.server.target, timeout=2) as impatient:
            stream = impatient.stream(batch_size=4, rank=0, world_size=2)
            assert next(stream).ids.tolist() == [0, 1, 2, 3]
            assert len(list(client.stream(batch_size=4, rank=1, world_size=2))) == 5
            with pytest.raises(feedline.StalledError, match=r"\"read\".*class0/0010\.png"):
                next(stream)
    finally:
        release.set()


def test_the_disk_cache_spares_requests_and_follows_the_etag(start, wire, folder, tmp_path):
    url, settings = upload(folder), {"object_cache": 16, "cache_dir": tmp_path / "cache"}
    stale = start(in_order(url))
    for _ in range(2):
        assert numbers(client := start(in_order(url), **settings)) == list(range(40))
        assert metric(client.server, "cache_lookups_total", cache="objects", result="miss") == len(wire.reads)
        assert metric(client.server, "cache_lookups_total", cache="objects") == 40
    assert (client.read_at_start, wire.reads) == ([], [])

    content = file_of(folder, 1).read_bytes()
    s3().upload({f"{key_of(url)}/class0/0001.png": content[:-1] + bytes([content[-1] ^ 1])})  # Of the same size.
    with pytest.raises(feedline.UnavailableError, match=r"0001\.png' has changed"):
        stale.peek()
    numbers(client := start(in_order(url), **settings))
    assert (client.read_at_start, wire.reads) == (["0001.png"], [])

    def cache(*arguments):
        result = CliRunner().invoke(main, ["cache", *arguments, "--json", "--cache-dir", str(tmp_path / "cache")])
        return json.loads(result.stdout)

    (entry,) = cache("ls")["entries"]
    assert (entry["kind"], entry["stored_bytes"]) == ("objects", 41 * 4096)
    assert cache("prune")["removed"] == []
    assert cache("prune", "--all")["freed_bytes"] == 41 * 4096
    assert len(start(in_order(url), **settings).read_at_start) == 40


def test_a_state_fits_a_bucket_only_while_its_pictures_are_those_of_the_folder(start, folder):
    url, state = upload(folder), next(start(in_order(folder)).stream(batch_size=4)).state
    assert next(start(in_order(url)).stream(batch_size=2, state=state)).ids.tolist() == [4, 5]
    content = file_of(folder, 1).read_bytes()
    s3().upload({f"{key_of(url)}/class0/0001.png": content[:-1] + bytes([content[-1] ^ 1])})
    with pytest.raises(feedline.StateMismatchError, match="other content"):
        start(in_order(url)).stream(batch_size=2, state=state)


def test_an_index_is_kept_until_an_etag_changes(start, wire):
    for content, reads in [(b"x\n1\n", True), (None, False), (b"x\n2\n", True)]:
        if content:
            s3().upload({"table/rows.csv": content})
        seen = []
        wire.fault = lambda path, seen=seen: seen.append(len(wire.reads))
        client = start(fs.Pipeline(fs.Csv("s3://data/table/rows.csv"), features="x"))
        assert any(seen) == reads
    assert client.peek().features.tolist() == [2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "dummy-but-wrong"}, "access is denied"),
        ({"AWS_ACCESS_KEY_ID": "dummy-but-wrong"}, "access is denied"),
        ({"AWS_SECRET_ACCESS_KEY": None}, "incomplete or malformed"),
        ({"AWS_ENDPOINT_URL": "dummy endpoint"}, "incomplete or malformed"),
    ],
)
def test_wrong_settings_are_explained_and_not_shown(wire, monkeypatch, changes, message):
    for name, value in changes.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    result = CliRunner().invoke(main, ["check", "s3://data/photos"])
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert "dummy" not in result.output
    assert "127.0.0.1" not in result.output
