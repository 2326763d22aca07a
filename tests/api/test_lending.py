"""Batches in shared memory: the same bytes, the trainer's to keep, and nothing left behind."""

import asyncio
import errno
import gc
import json
import mmap
import os
import signal
import socket
import sys
from contextlib import closing, nullcontext, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline
import feedline_server as fs
from feedline._protocol import shared_memory
from feedline._transport import mailbox
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.lending import blocks, lender, pool
from feedline_server.api.lending.blocks import Block, block_of
from feedline_server.api.lending.pool import BlockPool
from feedline_server.api.rpc import service
from feedline_server.engine.portions import Portions
from feedline_server.host import memory_files
from tests.folders import file_of
from tests.processes import eventually, metric, run_python, running, server_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

PAGE, BYTE = mmap.PAGESIZE, np.dtype(np.uint8)
ROWS = np.random.default_rng(0).integers(0, 256, (64, 128, 128, 3), np.uint8)  # Four rows are enough for a loan.


@pytest.fixture(scope="module")
def pipeline_file(tmp_path_factory):
    np.save((root := tmp_path_factory.mktemp("lending")) / "rows.npy", ROWS)
    pipeline = {"source": {"type": "numpy", "path": str(root / "rows.npy"), "field": "x"}, "features": "x"}
    (path := root / "pipelines.yaml").write_text(json.dumps({"pipelines": {"train": pipeline}}))
    return path


@pytest.fixture
def lenders(monkeypatch):
    """The lenders of the servers that the test starts. They free spare blocks sooner."""
    made = []
    monkeypatch.setattr(lender, "_ANSWER_SECONDS", 30)
    monkeypatch.setattr(service, "Lender", lambda capacity: made.append(lender.Lender(capacity)) or made[-1])
    for module in (lender, pool):
        monkeypatch.setattr(module, "SPARE_SECONDS", 0.1)
    return made


@pytest.fixture
def client(serve, pipeline_file, lenders):
    client = serve(pipeline_file)
    client.pool = lenders[0].pool
    return client


def read(client, **options):
    """The transport by which a stream came, once its batches have proved right."""
    stream = client.stream(batch_size=16, **options)
    assert are_right(list(stream))
    return stream.stats().transport


def are_right(batches):
    return batches and all(np.array_equal(batch.features, ROWS[batch.ids]) for batch in batches)


def blocks_in(pid="self"):
    """How many descriptors and mappings of blocks a process has."""
    names = Path(f"/proc/{pid}/maps").read_text().splitlines()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            names.append(os.readlink(link))
    return sum("feedline-batch" in name for name in names)


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def test_large_arrays_come_in_shared_memory_and_small_ones_by_grpc(client):
    assert read(client) == "shared_memory"
    assert are_right(list(stream := client.stream(batch_size=1)))
    assert stream.stats().transport == "grpc"


@pytest.mark.parametrize("side", ["trainer", "server"])
def test_either_side_can_turn_it_off(serve, pipeline_file, monkeypatch, side):
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "grpc" if side == "server" else "auto")
    target = serve(pipeline_file).server.target
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "grpc" if side == "trainer" else "auto")
    with feedline.connect(target) as client:
        assert read(client) == "grpc"
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "shm")
    with pytest.raises(feedline.InvalidRequestError, match="FEEDLINE_TRANSPORT must be auto or grpc, not 'shm'"):
        feedline.connect(target)


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
@pytest.mark.parametrize("batch_steps", [[], [fs.MixUp()]], ids=["made in place", "copied"])
def test_both_transports_give_the_same_photos(serve, folder, lenders, monkeypatch, batch_steps):
    file_of(folder, 5).write_bytes(b"not an image")
    lent = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.RandomResizedCrop(96)], batch_steps=batch_steps))
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "grpc")
    with feedline.connect(lent.server.target) as plain:
        ours, theirs = (client.stream(batch_size=10) for client in (lent, plain))
        for one, other in zip(ours, theirs, strict=True):
            np.testing.assert_equal(tuple(one), tuple(other))
            one.features[:] = 0  # The other stream copies its rows from this batch's memory on the server.
    assert (ours.stats().transport, theirs.stats().transport) == ("shared_memory", "grpc")
    assert ours.stats().bytes == theirs.stats().bytes


@pytest.mark.parametrize("kept_bytes", [512 << 20, 0], ids=["views", "copies"])
@pytest.mark.parametrize("remainder", ["keep", "pad"])
def test_batches_that_travel_as_one_run_arrive_as_they_would_alone(client, monkeypatch, remainder, kept_bytes):
    monkeypatch.setattr(pool, "_KEPT_BYTES", kept_bytes)
    monkeypatch.setattr(Portions, "steps_per_job", lambda *arguments: 8)
    runs, lend = [], lender.CallLender.lend
    monkeypatch.setattr(lender.CallLender, "lend", lambda self, sent: runs.extend(sent) or lend(self, sent))

    def contents(stream):
        for batch in stream:
            yield batch.ids.tolist(), batch.valid.tolist(), batch.features.tobytes(), batch.step, batch.state
            batch.features[:], batch.ids[:] = 0, 0  # This must not reach the other batches of its run.

    options = {"batch_size": 5, "rank": 1, "world_size": 2, "epochs": 3, "remainder": remainder}
    found = list(contents(ours := client.stream(**options)))
    assert max(run.batches for run in runs) > 1
    assert metric(client.server, "batches_total") == len(found) == 21
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "grpc")
    with feedline.connect(client.server.target) as plain:
        assert found == list(contents(theirs := plain.stream(**options)))
    assert (ours.stats().transport, ours.stats().bytes) == ("shared_memory", theirs.stats().bytes)


def test_a_short_last_batch_does_not_keep_its_run_out_of_shared_memory(client, monkeypatch):
    monkeypatch.setattr(mailbox, "LEAST_BYTES", ROWS[:15].nbytes)
    monkeypatch.setattr(Portions, "steps_per_job", lambda *arguments: 8)
    batches = list(client.stream(batch_size=15, epochs=3))
    assert are_right(batches)
    assert all(isinstance(batch.features.base.base, shared_memory.Mapping) for batch in batches if len(batch.ids) == 15)


def test_loaded_items_come_in_shared_memory(serve, folder, lenders):
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.Resize((256, 256))], shuffle=False))
    expected = next(client.stream(batch_size=1)).features.copy()
    (batch,) = client.load("train", [["class0/0000.png"]])
    assert np.array_equal(batch.features, expected)
    assert isinstance(batch.features.base.base, shared_memory.Mapping)


def test_a_view_keeps_its_bytes_while_the_stream_goes_on_and_after_the_server_has_gone(client):
    with client.stream(batch_size=16, epochs=None) as stream:
        views = [(batch.ids[3], batch.features[3].data) for batch in islice(stream, 4)]
        assert all(are_right([batch]) for batch in islice(stream, 60))
    client.server.stop()
    for number, view in views:
        assert np.array_equal(view, ROWS[number])
        np.asarray(view)[:] = 7
        assert set(bytes(view)) == {7}


def test_a_trainer_that_keeps_everything_leaves_the_server_half_of_its_shared_memory(client):
    client.pool.capacity = 16 << 20
    descriptors = psutil.Process().num_fds()
    kept = list(client.stream(batch_size=16, epochs=16))
    assert are_right(kept)
    eventually(lambda: client.pool.used <= 8 << 20)
    assert psutil.Process().num_fds() < descriptors + 20
    with feedline.connect(client.server.target) as other:
        assert read(other) == "shared_memory"
    del kept
    eventually(lambda: not client.pool.used)


def test_rows_that_are_kept_for_other_streams_leave_room_for_loans(serve, folder, lenders):
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.RandomResizedCrop(128)]))
    lenders[0].pool.capacity = 8 << 20  # This is a quarter of what the stream leaves among the shared rows.
    stream = client.stream(batch_size=20, epochs=16)
    assert (sum(1 for _ in stream), stream.stats().transport) == (32, "shared_memory")


def test_the_loans_of_a_stream_that_is_left_early_come_back(client):
    for _ in range(5):
        with client.stream(batch_size=16, epochs=None) as stream:
            next(stream)
    eventually(lambda: not client.pool.used)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (memory_files, "_memfd_create", lambda name, flags: -1),
        (memory_files, "_memfd_create", None),
        (os, "posix_fallocate", failing(errno.ENOSPC)),
        (Block, "loan", failing(errno.EMFILE)),
        (lender, "loans_hold", lambda: False),
        (mailbox, "Mapping", failing(errno.ENOMEM)),
        (shared_memory, "boot_id", lambda: os.urandom(8)),  # The server is on another machine.
        (shared_memory, "door_of", lambda secret: b"\0feedline-" + os.urandom(8).hex().encode()),  # Or container.
        (shared_memory, "knock_of", lambda secret: os.urandom(32)),  # The client does not answer.
        (shared_memory, "cookie_of", lambda end: os.urandom(8)),  # The mailbox is not the one that the call has named.
        (shared_memory, "cookie_of", failing(errno.ENOPROTOOPT)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_obstacle_means_grpc(client, monkeypatch, owner, name, replacement):
    assert blocks.loans_hold()
    monkeypatch.setattr(lender, "_ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(owner, name, replacement)
    assert read(client) == "grpc"


def test_a_client_hands_its_mailbox_only_to_one_who_knows_the_secret(monkeypatch):
    secret = os.urandom(32)
    monkeypatch.setattr(mailbox.secrets, "token_bytes", lambda size: secret)
    with (
        closing(mailbox.Mailbox()),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as stranger,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server,
    ):
        for end, knock in ((stranger, bytes(32)), (server, shared_memory.knock_of(secret))):
            end.bind("")
            end.sendto(knock, shared_memory.door_of(secret))
        assert server.recv(1)
        with pytest.raises(BlockingIOError):
            stranger.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.parametrize("answer", ["the mailbox", "another mailbox", "a stream", "a file", "nothing"])
def test_a_server_takes_only_the_mailbox_that_the_call_has_named(answer):
    async def reach():
        reaching = asyncio.create_task(lender._reach(pb.Mailbox(secret=secret, cookie=shared_memory.cookie_of(named))))
        _, server = await asyncio.get_running_loop().sock_recvfrom(door, 32)
        if answer == "nothing":
            door.sendto(b"!", server)
        else:
            given = {"another mailbox": other, "a file": file}.get(answer, named)
            shared_memory.send_descriptor(door, b"!", given.fileno(), server)
        return await reaching

    named, other = socket.socketpair(type=socket.SOCK_STREAM if answer == "a stream" else socket.SOCK_SEQPACKET)
    with named, other, open(__file__) as file, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as door:
        door.bind(shared_memory.door_of(secret := os.urandom(32)))
        door.setblocking(False)
        with asyncio.run(reach()) or nullcontext() as sending:
            assert (sending is not None) == (answer == "the mailbox")


def test_a_client_that_is_dropped_closes_its_mailbox(client):
    with feedline.connect(client.server.target) as other:
        assert read(other) == "shared_memory"
    dropped = feedline.connect(client.server.target)
    read(dropped)
    threads = [each._servers.mailbox()._thread for each in (other, dropped)]
    del dropped
    eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_a_loan_can_be_neither_changed_nor_resized():
    block = Block(PAGE)
    (array := block.empty((PAGE,), BYTE))[:] = 1
    with block.loan() as descriptor, open(f"/proc/self/fd/{descriptor}", "r+b", buffering=0) as file:
        for change in (lambda: file.write(b"x"), file.truncate, lambda: mmap.mmap(file.fileno(), PAGE)):
            with pytest.raises(PermissionError):
                change()
        np.asarray(shared_memory.Mapping(descriptor, 0, PAGE, mmap.MAP_PRIVATE))[:] = 2
    assert set(array) == {1}


def test_a_block_is_reused_only_when_both_sides_have_let_go_and_only_for_its_client():
    blocks = BlockPool(2 * PAGE)
    view = (block := blocks.take("one", 0, PAGE)).empty((PAGE,), BYTE)[5:]
    held = blocks.take("two", 0, PAGE).empty((PAGE,), BYTE)
    assert blocks.take("one", 0, PAGE) is None
    with block.loan() as descriptor:
        mapping = shared_memory.Mapping(descriptor, 0, PAGE, mmap.MAP_PRIVATE)
    view[:] = 1
    del view
    assert blocks.take("one", 0, PAGE) is None
    del mapping
    assert blocks.take("one", 0, PAGE) is block
    assert not blocks.take("two", 0, PAGE).empty((PAGE,), BYTE).any()
    assert blocks.used == 2 * len(held)


@pytest.mark.parametrize(("capacity", "most_blocks"), [(2 * PAGE, 9), (9 * PAGE, 2)], ids=["bytes", "descriptors"])
def test_rows_that_outlast_their_calls_use_up_no_limit_of_the_pool(capacity, most_blocks):
    blocks, rows = BlockPool(capacity), []
    blocks.most_blocks = most_blocks
    for call in range(6):
        rows.append(blocks.take("one", call, PAGE).empty((PAGE,), BYTE))
        rows[-1][:] = call
        blocks.end_call("one", call)
    assert [set(each) for each in rows] == [{call} for call in range(6)]
    assert sum(block_of(each).close.alive for each in rows) == min(most_blocks, 6)
    unsent = [blocks.take("one", 6, PAGE).empty((PAGE,), BYTE) for _ in range(2)]
    blocks.end_call("one", 5)
    assert (len(unsent), blocks.take("one", 6, PAGE)) == (2, None)


@pytest.mark.heavy
def test_a_forked_child_keeps_its_batch_and_its_writes_to_itself(client):
    code = """
import itertools, os, sys, feedline
stream = feedline.connect(sys.argv[1]).stream(batch_size=16, epochs=None)
kept, written = next(stream).features, next(stream).features
before, (reading, writing) = (kept.tobytes(), written.tobytes()), os.pipe()
if not (child := os.fork()):
    written[:] = 0
    os.read(reading, 1)
    os._exit(kept.tobytes() != before[0])
del kept
sum(1 for batch in itertools.islice(stream, 200))
os.write(writing, b"!")
print(os.waitpid(child, 0)[1], written.tobytes() == before[1], stream.stats().transport)
"""
    assert run_python(code, client.server.target) == "0 True shared_memory\n"


@pytest.mark.heavy
def test_a_trainer_without_a_free_descriptor_goes_on_by_grpc(client):
    code = """
import resource, sys, feedline
client = feedline.connect(sys.argv[1])
expected = [batch.features.tobytes() for batch in client.stream(batch_size=16)]
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
stream = client.stream(batch_size=16)
print([batch.features.tobytes() for batch in stream] == expected, stream.stats().transport)
"""
    assert run_python(code, client.server.target) == "True grpc\n"


@pytest.mark.heavy
def test_a_kill_on_either_side_leaves_nothing_and_all_processes_lend(pipeline_file):
    code = """
import itertools, sys, time, feedline
stream = feedline.connect(sys.argv[1]).stream(batch_size=16, epochs=None)
kept = list(itertools.islice(stream, 200))
print(stream.stats().transport, flush=True)
time.sleep(600)
"""
    gc.collect()
    before = blocks_in()
    with server_process(pipeline_file, "--processes", 2, "--threads", 2, "--memory", 4096) as server:
        family = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
        with feedline.connect(server.target) as client:
            eventually(lambda: read(client, epochs=8) and sum(blocks_in(each.pid) > 0 for each in family) == 2)
        with running([sys.executable, "-c", code, server.target]) as trainer:
            assert trainer.stdout.readline() == "shared_memory\n"
        eventually(lambda: not any(blocks_in(each.pid) for each in family))

        with feedline.connect(server.target) as client, client.stream(batch_size=16, epochs=None) as stream:
            kept = list(islice(stream, 8))
            for each in family:
                each.send_signal(signal.SIGKILL)
    assert are_right(kept)
    assert blocks_in() > before
    del kept
    eventually(lambda: blocks_in() <= before)
