"""Trainers that want the same rows."""

import asyncio
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
import feedline_server as fs
from feedline_server.core.samples import Slice
from feedline_server.engine.job import Job
from feedline_server.engine.shared_rows import BatchMemory, SharedRows, SharingKey, copy_into
from feedline_server.engine.slice_task import Trace
from tests.folders import file_of, hanging, intercept_reads, numbered_folder, save
from tests.processes import metric

KEY = SharingKey("", "", 0, True)


def rows(stream):
    return b"".join(batch.features[batch.valid].tobytes() for batch in stream)


def test_streams_on_one_seed_share_the_work_whatever_their_batch_sizes_and_ranks(serve, folder):
    pipeline = fs.Pipeline(fs.ImageFolder(folder), [fs.RandomResizedCrop(8)])
    expected = rows(serve(pipeline, shared_cache=0).stream(batch_size=40, epochs=2))
    client = serve(pipeline)
    streams = [client.stream(batch_size=size, epochs=2) for size in (7, 16, 3)]
    firsts = [rows([next(stream)]) for stream in streams]
    assert [first + rows(stream) for first, stream in zip(firsts, streams, strict=True)] == [expected] * 3
    ranks = [client.stream(batch_size=5, epochs=2, rank=rank, world_size=2) for rank in range(2)]
    assert rows(batch for step in zip(*ranks, strict=True) for batch in step) == expected
    assert (metric(client.server, "processed_samples_total"), metric(client.server, "samples_total")) == (80, 320)

    assert rows(client.stream(batch_size=40, epochs=2, seed=1)) != expected
    assert metric(client.server, "processed_samples_total") == 160


def test_two_folders_of_equal_names_and_sizes_share_nothing(serve, tmp_path):
    for name, level in {"dark": 10, "bright": 240}.items():
        save(tmp_path / name / "a.bmp", np.full((8, 8, 3), level, np.uint8))
    client = serve({name: fs.Pipeline(fs.ImageFolder(tmp_path / name)) for name in ("dark", "bright")})
    assert [client.peek(name).features.mean() for name in ("dark", "bright")] == [10, 240]


def test_a_batch_counts_whole_for_as_long_as_any_of_its_rows_is_kept():
    async def on_a_loop():
        shared, used = SharedRows(25), []
        for place, batch in enumerate([*[BatchMemory(20)] * 2, BatchMemory(10), BatchMemory(30)]):
            ((_, each),) = shared.cover(KEY, range(place, place + 1), "stream")
            shared.settle(each, "rows", 1, batch)
            used.append(shared.used)
        assert used == [21, 22, 22, 22]

    asyncio.run(on_a_loop())


def test_every_stream_is_told_of_a_shared_bad_sample(serve, folder):
    file_of(folder, 5).write_bytes(b"")
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)]))
    with pytest.warns(feedline.BadSampleWarning):
        errors = [[(e.id, e.row) for b in client.stream(batch_size=n, shuffle=False) for e in b.errors] for n in (9, 4)]
    assert errors == [[(5, 5)], [(5, 1)]]


def test_a_stream_does_not_hang_on_a_file_that_only_another_needs(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline_server.engine.rows.HUNG_SECONDS", 0.1)
    folder = numbered_folder(tmp_path / "photos", 8)
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)]), timeout=10)
    with hanging(file_of(folder, 7)), feedline.connect(client.server.target, timeout=0.5) as impatient:
        stuck = impatient.stream(batch_size=8, shuffle=False)
        stuck._feed._read_ahead._top_up()
        assert next(client.stream(batch_size=2, shuffle=False)).ids.tolist() == [0, 1]


def test_a_streams_progress_never_falls_when_it_takes_over_shared_rows(serve, tmp_path, monkeypatch):
    """A trainer counts only work beyond the most that it has been told of, and would time out meanwhile."""
    monkeypatch.setattr("feedline_server.engine.rows.HUNG_SECONDS", 0.1)
    monkeypatch.setattr("feedline_server.api.rpc.progress.PROGRESS_SECONDS", 0.01)
    client = serve(fs.Pipeline(fs.ImageFolder(numbered_folder(tmp_path / "photos", 8)), [fs.CenterCrop(8)]))
    is_stuck, go_on, reported, progress = threading.Event(), threading.Event(), {}, Job.progress

    def read(path, size):
        time.sleep(0.03)
        if (path := Path(os.fsdecode(path))).stem == "0005" and not is_stuck.is_set():
            is_stuck.set()
            go_on.wait(30)
        return path.read_bytes()

    def noting(job):
        reported.setdefault(job, []).append((report := progress(job)).work_done)
        return report

    intercept_reads(monkeypatch, read)
    monkeypatch.setattr(Job, "progress", noting)
    (stuck := client.stream(batch_size=8, shuffle=False))._feed._read_ahead._top_up()
    assert is_stuck.wait(30)
    assert len(next(client.stream(batch_size=8, shuffle=False)).ids) == 8
    go_on.set()
    stuck.close()
    assert [counts == sorted(counts) for counts in reported.values()] == [True, True]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 60), st.integers(1, 20), st.booleans()), max_size=30))
def test_any_request_is_covered_exactly_within_the_capacity(requests):
    async def on_a_loop():
        shared = SharedRows(25)
        for stream, start, count, succeeds in requests:
            parts = shared.cover(KEY, range(start, start + count), stream)
            assert [place for places, _ in parts for place in places] == [*range(start, start + count)]
            for places, each in parts:
                assert set(places) <= set(each.places)
                shared.settle(each, "rows" if succeeds else None, len(each.places))
            assert shared.used <= 25

    asyncio.run(on_a_loop())


def test_a_stream_that_starts_too_far_behind_catches_up_and_a_paused_one_hinders_nobody():
    """Each turn, a stream makes one run or takes up to four that are there."""

    async def on_a_loop():
        shared, made, reached = SharedRows(20), 0, {"paused": 0, "first": 0, "late": 0}
        for turn in range(2000):
            for stream in ["first"] + ["paused"] * (turn == 0) + ["late"] * (turn >= 50):
                for _ in range(4):
                    ((_, each),) = shared.cover(KEY, range(reached[stream], reached[stream] + 1), stream)
                    reached[stream] += 1
                    if not each.made.done():
                        shared.settle(each, "rows", 1)
                        made += 1
                        break
        assert made < 1.05 * max(reached.values())
        assert np.ptp([reached["first"], reached["late"]]) < 20

    asyncio.run(on_a_loop())


@pytest.mark.parametrize(("seconds", "gives_way"), [(0.1, True), (20.0, False)])
def test_a_stream_gives_way_only_if_slices_are_too_quick_to_use_up_its_timeout(seconds, gives_way):
    async def on_a_loop():
        shared, leads = SharedRows(0), {}
        for stream, place in [("ahead", 0), ("ahead", 9), ("behind", 0)]:
            ((_, run),) = shared.cover(KEY, range(place, place + 1), stream)
            leads[stream], run.maker = shared.lead(stream, run), Trace(None, stream, decode_seconds=seconds)
            shared.settle(run, "rows", 1)
        assert leads["ahead"].is_just_ahead_of(leads["behind"]) == gives_way

    asyncio.run(on_a_loop())


@given(st.integers(0, 70), st.integers(0, 70), st.integers(0, 300), st.sampled_from(["u1", "f4", "?", "O"]))
def test_shared_rows_are_copied_exactly_wherever_they_lie(start, offset, size, dtype):
    shared = (np.arange(400) % 7 + 1).astype(dtype)[start : start + size]
    batch, expected = np.zeros(400, dtype), np.zeros(400, dtype)
    expected[offset : offset + size] = shared
    samples = Slice(np.arange(size), None, {"x": shared})
    copy_into({"x": batch[offset : offset + size]}, samples)
    np.testing.assert_array_equal(batch, expected)
    assert samples.fields["x"].base is batch
