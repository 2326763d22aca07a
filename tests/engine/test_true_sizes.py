"""Samples and batches that turn out larger than their source's mean, on a server whose budgets are patched down."""

from itertools import islice

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.core.allowance import Allowance, NoRoomError, in_parts, reserve
from feedline_server.engine import scheduler
from feedline_server.engine.gate import FairGate
from feedline_server.steps import sample_work
from tests.folders import noise, numbered_folder, save
from tests.processes import eventually


@pytest.fixture
def gates(monkeypatch):
    """Makes the budgets tiny, and gives the gates that servers make from then on."""
    made = []
    monkeypatch.setattr(scheduler, "FairGate", lambda *a, **k: made.append(gate := FairGate(*a, **k)) or gate)
    for name in ("BATCH_MEMORY", "READ_MEMORY", "_LEAST_SLICE_BYTES", "_MOST_SLICE_BYTES"):
        monkeypatch.setattr(scheduler, name, 100_000)
    return made


def contents(stream):
    return [(batch.ids.tolist(), batch.features.tolist()) for batch in stream]


def test_an_allowance_grows_only_if_it_may_and_ends_with_its_block():
    with Allowance(10, lambda needed: needed <= 15):
        reserve(8)
        reserve(7)
        with pytest.raises(NoRoomError) as caught:
            reserve(1)
    assert caught.value.needed == 16
    reserve(1 << 60)


def test_work_in_parts_isolates_a_giant_and_keeps_the_order():
    def work(ids):
        reserve(sum(1 << 30 if number == 5 else 1 for number in ids))
        return ids.tolist()

    parts = list(in_parts(np.arange(100), work))
    assert [5] in parts
    assert [number for part in parts for number in part] == list(range(100))
    assert len(parts) < 30


def test_slices_that_are_cut_or_made_again_give_the_same_batches(serve, tmp_path, request):
    folder = numbered_folder(tmp_path / "photos", 60)
    for number, side in enumerate([150] * 6 + [300]):  # The last is larger than the whole budget.
        save(folder / "class0" / f"0003-{number}.bmp", noise(side, side, number))
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop(8)], shuffle=False)
    expected = contents(serve(pipeline).stream(batch_size=16))
    gates = request.getfixturevalue("gates")
    client = serve(pipeline)
    assert [contents(client.stream(batch_size=16)) for _ in range(2)] == [expected] * 2
    eventually(lambda: not any(gate.used for gate in gates))


def test_a_fill_reads_large_samples_alone_and_caches_the_same(serve, tmp_path, monkeypatch):
    folder = numbered_folder(tmp_path / "photos", 60)
    for number in range(6):
        save(folder / "class0" / f"0003-{number}.bmp", noise(200, 200, number))
    source, crop = fs.ImageFolder(folder), fs.CenterCrop(8)
    expected = contents(serve(fs.Pipeline(source, [crop], shuffle=False)).stream(batch_size=16))
    read, sizes = sample_work.SampleWork.read, []

    def measured(work, ids):
        samples = read(work, ids)
        sizes.append((len(ids), sum(key.endswith(".bmp") for key in samples.locate(ids))))
        return samples

    monkeypatch.setattr(sample_work.SampleWork, "read", measured)
    monkeypatch.setattr(sample_work, "_ALLOWED_BYTES", 100_000)
    client = serve(fs.Pipeline(source, [crop, fs.Cache()], shuffle=False), jpeg_index=False)
    assert contents(client.stream(batch_size=16)) == expected
    assert [rows for rows, large in sizes if large] == [1] * 6
    assert max(rows for rows, _ in sizes) == 16


@pytest.mark.parametrize("value", [lambda length: "x" * length, lambda length: [7] * length], ids=["text", "numbers"])
def test_batches_that_outgrow_their_budget_come_whole_and_in_order(serve, gates, value):
    values = [value(20_000 if 40 <= number < 52 else 1 + number % 3) for number in range(600)]
    client = serve(fs.Pipeline(fs.Rows([{"x": each} for each in values]), features="x", shuffle=False))
    streams = [client.stream(batch_size=size) for size in (4, 10)]
    for stream in streams:
        found = []
        with stream:
            for batch in islice(stream, 30):
                rows, lengths = batch.features.tolist(), batch.lengths.get("x")
                found += rows if lengths is None else [row[:length] for row, length in zip(rows, lengths, strict=True)]
        assert found == values[: len(found)]
        assert len(found) >= 120
    eventually(lambda: not any(gate.used for gate in gates))


@pytest.mark.heavy
def test_a_sample_that_no_budget_holds_is_named_and_the_others_are_served(serve, folder):
    with (folder / "class2" / "zz.png").open("wb") as file:
        file.truncate(300 << 20)
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)], shuffle=False)
    stream = serve(pipeline, memory=1536, threads=2).stream(batch_size=20)
    assert [len(batch.ids) for batch in islice(stream, 2)] == [20, 20]
    with pytest.raises(feedline.InvalidRequestError, match=r"'class2/zz\.png' would take 300 MiB.*--memory"):
        next(stream)


def test_a_trainer_does_not_pad_a_request_that_it_could_not_send(serve):
    client = serve(fs.Pipeline(fs.OnRequest()))
    items = [{"tokens": np.zeros(1 << 20 if number else 1, np.int64)} for number in (1, *[0] * 10_000)]
    with pytest.raises(feedline.InvalidRequestError, match="with 'tokens' padded, takes 80008 MiB"):
        next(client.load("train", [items]))
