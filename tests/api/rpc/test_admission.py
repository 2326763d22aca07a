"""Requests that are malformed, too large or too many."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline._protocol.schema import leaves
from feedline._protocol.wire import ChunkDecoder
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.rpc import admission
from feedline_server.api.rpc.delivery import WriteTimeouts
from tests.api.rpc.calls import METHODS, ask, good_request, outcome, pipelines, start
from tests.folders import file_of, hanging, numbered_folder, save
from tests.processes import eventually, metric


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with fs.serve(
        pipelines(numbered_folder(tmp_path_factory.mktemp("photos"), 6)), max_batch=1, max_upload=2
    ) as server:
        yield server


@pytest.fixture
def channel(server, caplog):
    with grpc.insecure_channel(server.target) as channel:
        yield channel
        assert ask(channel, "ReadBatches", good_request("ReadBatches"))[0] == "OK"
    assert not caplog.get_records("call")


@pytest.mark.parametrize("method", METHODS)
def test_each_call_refuses_what_is_malformed_or_oversized(channel, method):
    assert ask(channel, method, b"\xff\xff\xff")[0] == "INVALID_ARGUMENT"
    assert ask(channel, method)[:2] == ("INVALID_ARGUMENT", "the call has no request")
    assert ask(channel, method, bytes(3 << 20))[0] == "RESOURCE_EXHAUSTED"
    status, details, _ = ask(channel, method, bytes(3 << 19))
    assert (status, "limit is 1 MiB" in details) == ("INVALID_ARGUMENT", method != "LoadBatch")


def test_a_malformed_message_does_not_look_like_the_end_of_a_live_pass(channel):
    assert ask(channel, "ReadLive", good_request("ReadLive"), b"\xff")[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "columns",
    [
        [],
        [pb.Column(values=[pb.Column.Value(data=b"x")])] * 2,
        [pb.Column(array=pb.Array(dtype="uint8", shape=[1, 2**20, 2**20]))],
        [pb.Column(array=pb.Array(dtype="uint8", shape=[1, 0, *[2**30] * 4]))],
        [pb.Column(array=pb.Array(dtype="object", shape=[1]), numbers=bytes(8))],
    ],
)
def test_items_that_are_not_as_declared_are_refused(channel, columns):
    request = pb.LoadBatchRequest(pipeline="train", rows=1, columns=columns)
    assert ask(channel, "LoadBatch", request)[0] == "INVALID_ARGUMENT"


def test_a_batch_is_held_to_the_limit_when_only_its_samples_show_its_size(serve, tmp_path):
    save(tmp_path / "large.png", np.zeros((500, 500, 3), np.uint8))
    client = serve(fs.Pipeline(fs.OnRequest(tmp_path)), max_batch=1)
    assert next(client.load("train", [["large.png"]])).features.shape == (1, 500, 500, 3)
    with pytest.raises(feedline.InvalidRequestError, match=r"2 rows would take 1\.4 MiB.*--max-batch"):
        next(client.load("train", [["large.png"] * 2]))


def test_a_trainer_on_a_slow_link_gets_longer_before_it_counts_as_frozen():
    timeouts = WriteTimeouts()
    for trainer, seconds in [("near", 0.01), ("far", 2), ("far", 0.5), ("woken", 600)]:
        timeouts.note_write(trainer, seconds)
    assert [timeouts.seconds_for(trainer) for trainer in ("near", "far", "woken", "new")] == [1, 8, 30, 1]


def test_what_can_never_fit_is_refused_by_the_name_of_its_limit(server):
    with feedline.connect(server.target) as client:
        with pytest.raises(feedline.InvalidRequestError, match=r"1 MiB.*--max-batch"):
            next(client.stream("train", batch_size=10_000, remainder="pad"))
        with pytest.raises(feedline.InvalidRequestError, match="--max-batch"):
            next(client.stream("live", batch_size=100_000))
        with pytest.raises(feedline.InvalidRequestError, match="--max-upload"):
            next(client.load("train", [[bytes(3 << 20)]]))
        assert client.peek("train").valid.all()


def test_a_greedy_trainer_is_told_to_wait_and_leaves_room_for_others(serve, folder):
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)], shuffle=False)
    client = serve(pipeline, max_requests=8, max_trainer_requests=4, shared_cache=0)

    def request(trainer, position=0):
        return pb.ReadBatchesRequest(batch_size=1, position=position, trainer=pb.Trainer(id=trainer))

    def refusal(trainer):
        call = start(channel, "ReadBatches", request(trainer, 1))
        assert (call.code().name, call.trailing_metadata()) == ("UNAVAILABLE", ())
        return call.details()

    def hold(*trainers):
        held.extend(start(channel, "ReadBatches", request(trainer)) for trainer in trainers)
        eventually(lambda: metric(client.server, "queue_depth", queue="pending") == len(held))

    held = []
    with grpc.insecure_channel(client.server.target) as channel:
        with hanging(file_of(folder, 0)):
            hold(*"aaaa")
            assert "--max-trainer-requests" in refusal("a")
            hold(*"bb")
            assert "trainers with none" in refusal("b")
            assert ask(channel, "ReadBatches", request("c", 1))[0] == "OK"
            hold(*"cd")
            assert "8 requests in flight" in refusal("e")
            assert list(client.pipelines()) == ["train"]
            for call in held:
                call.cancel()
        assert metric(client.server, "refused_requests_total", reason="requests") == 2
        eventually(lambda: ask(channel, "ReadBatches", request("a", 1))[0] == "OK")


def test_a_stream_gets_everything_from_a_server_that_takes_one_request_at_a_time(serve, folder):
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)]), max_trainer_requests=1)
    assert sorted(np.concatenate([batch.ids for batch in client.stream(batch_size=4)])) == list(range(40))


def test_a_call_for_many_steps_gets_them_in_order(client):
    with grpc.insecure_channel(client.server.target) as channel:
        _, _, chunks = ask(channel, "ReadBatches", pb.ReadBatchesRequest(batch_size=1, steps=40, shuffle=False))
    (info,) = client.pipelines().values()
    events = map(ChunkDecoder(leaves(info.features, info.labels)).feed, chunks)
    batches = [batch for event in events if isinstance(event, list) for batch in event]
    assert [batch.ids.tolist() for batch in batches] == [[number] for number in range(40)]


def test_uploads_wait_for_memory_and_a_stalled_one_gives_up_its_place(server, channel, monkeypatch):
    monkeypatch.setattr(admission, "SLOW_UPLOAD_SECONDS", 0.5)
    never, own_connection = threading.Event(), [("grpc.use_local_subchannel_pool", 1)]
    others = [grpc.insecure_channel(server.target, own_connection) for _ in range(4)]
    stalled = [each.stream_stream("/feedline.v1.Feedline/LoadBatch")(iter(never.wait, True)) for each in others]
    try:
        eventually(lambda: any(call.done() for call in stalled))  # There is room for three.
        assert "too slow" in outcome(next(call for call in stalled if call.done()))[1]
        assert ask(channel, "LoadBatch", good_request("LoadBatch"))[0] == "OK"
    finally:
        for each in others:
            each.close()
        never.set()


def test_a_call_that_sends_no_request_gives_up_its_place(server, channel, monkeypatch):
    monkeypatch.setattr(admission, "SLOW_UPLOAD_SECONDS", 0.2)
    never = threading.Event()
    call = channel.stream_stream("/feedline.v1.Feedline/ReadBatches")(iter(never.wait, True))
    try:
        assert outcome(call)[:2] == ("UNAVAILABLE", "the call's request did not arrive")
    finally:
        never.set()


def test_more_uploads_than_fit_at_once_all_arrive(serve):
    client = serve(fs.Pipeline(fs.OnRequest(), features="x"), max_upload=1)

    def load(number):
        items = [{"x": np.full(900_000, number, np.uint8)}]
        return [int(batch.features.max()) for batch in client.load(None, [items] * 4, prefetch=3)]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(load, range(6))) == [[number] * 4 for number in range(6)]
