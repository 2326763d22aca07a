"""Quick pictures are made several batches at a time, which no trainer may notice."""

import sys
from contextlib import contextmanager
from itertools import count, islice
from types import SimpleNamespace

import pytest

import feedline
import feedline_server as fs
from feedline._stream import read_ahead
from feedline_server.engine import portions, scheduler
from feedline_server.engine.portions import Portions
from tests.folders import file_of, hanging
from tests.processes import metric


@pytest.fixture
def cuts(monkeypatch):
    """Makes any machine count as quick, and lists the rows of each job's slices."""
    made, cut = [], Portions.cut

    def noting(*arguments):
        parts = cut(*arguments)
        made.append([part.stop - part.start for part in parts])
        return parts

    monkeypatch.setattr(Portions, "cut", noting)
    monkeypatch.setattr(portions, "_JOB_SECONDS", 1e6)
    monkeypatch.setattr(portions, "_SLICE_SECONDS", 1e6)
    return made


def contents(batches):
    return [(batch.ids.tolist(), batch.features.tobytes(), [bad.row for bad in batch.errors]) for batch in batches]


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_batches_that_are_made_together_are_the_same_and_are_shared(serve, folder, cuts, monkeypatch):
    file_of(folder, 21).write_bytes(b"")
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.RandomResizedCrop(8)])

    def read(client):
        ranks = [client.stream(batch_size=3, epochs=3, rank=rank, world_size=2) for rank in range(2)]
        return [*map(contents, ranks), contents(client.stream(batch_size=4, epochs=3))]

    with monkeypatch.context() as patch:
        patch.setattr(portions, "_JOB_SECONDS", 0)
        expected = read(serve(pipeline, shared_cache=0))
    assert max(map(sum, cuts)) == 4
    cuts.clear()
    assert read(client := serve(pipeline)) == expected
    assert max(map(sum, cuts)) == 40
    assert max(map(max, cuts)) > 4
    assert metric(client.server, "processed_samples_total") == 120


@pytest.mark.parametrize("fault", ["hangs", "vanishes"])
def test_a_faulty_file_holds_up_none_of_the_batches_before_its_own(serve, folder, cuts, monkeypatch, fault):
    monkeypatch.setattr(scheduler, "HUNG_SECONDS", 0.1)
    monkeypatch.setattr("feedline_server.storage.watch._RETRY_PAUSES", ())
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)], shuffle=False), shared_cache=0)
    client.peek()
    with hanging(file_of(folder, 26)) if fault == "hangs" else moved(file_of(folder, 26)):
        stream = client.stream(batch_size=4)
        assert [batch.ids[0] for batch in islice(stream, 6)] == [0, 4, 8, 12, 16, 20]
        assert 16 in map(sum, cuts)
        if fault == "vanishes":
            with pytest.raises(feedline.UnavailableError, match=r"0026\.png"):
                next(stream)
    assert [batch.ids[0] for batch in stream] == [24, 28, 32, 36]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has shared memory")
@pytest.mark.parametrize(("bytes_per_second", "rows"), [(1e9, 4), (1, 8)])
def test_only_a_fast_stream_asks_for_the_longest_requests(serve, folder, cuts, monkeypatch, bytes_per_second, rows):
    batch_bytes, seconds = 2 * 8 * 8 * 3 + 16, count()
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "auto")
    monkeypatch.setattr("feedline._transport.mailbox.LEAST_BYTES", 1)
    monkeypatch.setattr("feedline._stream.stats.time", SimpleNamespace(monotonic=lambda: next(seconds)))
    for name, batches in {"_REQUEST_BYTES": 1, "_LENT_REQUEST_BYTES": 2, "_FAST_REQUEST_BYTES": 4}.items():
        monkeypatch.setattr(read_ahead, name, batches * batch_bytes)
    monkeypatch.setattr(read_ahead, "_FAST_BYTES_PER_SECOND", bytes_per_second)
    monkeypatch.setattr(read_ahead, "_ROWS_PER_THREAD", 1)
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)]), threads=1)
    assert len(list(client.stream(batch_size=2, epochs=2))) == 40
    assert max(map(sum, cuts)) == rows


@contextmanager
def moved(path):
    away = path.rename(path.with_name(".away"))
    yield
    away.rename(path)
