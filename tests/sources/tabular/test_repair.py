"""An index that is damaged while it is served is rebuilt, or the damage is reported."""

import asyncio
import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline
import feedline_server as fs
from feedline_server.cache import entries, repair
from feedline_server.core.errors import OutageError, StorageError
from feedline_server.sources.tabular import indexing
from tests.capped import capped_server
from tests.processes import eventually
from tests.sources.reading import open_source, read

ROWS = 300


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xa5" * min(64, path.stat().st_size // 2))


def cut(path):
    os.truncate(path, 0)


@pytest.fixture
def reader(tmp_path):
    lines = [f'{{"x": {n}, "text": "t{n}", "list": {[*range(n % 4)]}, "big": {[n] * 70}}}' for n in range(ROWS)]
    lines[7] = lines[200] = "{"
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    return open_source(fs.Jsonl(tmp_path / "a.jsonl"), tmp_path)


@pytest.fixture
def builds():
    with mock.patch.object(indexing, "index_files", wraps=indexing.index_files) as built:
        yield built


def part(tmp_path, name):
    (path,) = tmp_path.glob(f".cache/tables/*/{name}")
    return path


def everything(reader, **options):
    samples = read(reader, range(ROWS), **options)
    columns = {name: column.tolist() for name, column in samples.fields.items()}
    return columns, samples.lengths["list"].tolist(), {row: error.cause for row, error in samples.bad.items()}


@pytest.mark.parametrize("damage", [overwrite, cut])
@pytest.mark.parametrize("name", ["records", "arrays", "cells", "cell_ends", "causes", entries.CHECKSUMS])
def test_readers_wait_for_one_repair_and_get_the_right_values(builds, reader, tmp_path, caplog, name, damage):
    expected = everything(reader)
    damage(part(tmp_path, name))
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(everything, [reader] * 3)] == [expected] * 3
    assert caplog.text.count("Repairing the index of") == 1
    assert builds.call_count == (1 if name == entries.CHECKSUMS else 2)


def test_a_server_takes_the_index_that_another_has_repaired(builds, reader, tmp_path):
    other, expected = open_source(fs.Jsonl(tmp_path / "a.jsonl"), tmp_path), everything(reader)
    cut(part(tmp_path, "records"))
    assert everything(reader) == everything(other) == expected
    assert builds.call_count == 2


@pytest.mark.parametrize("keeps_time", [False, True])
def test_damage_is_reported_if_the_source_has_changed(reader, tmp_path, keeps_time):
    before = (path := tmp_path / "a.jsonl").stat()
    path.write_text(path.read_text().replace('"x": 1,', '"x": 9,'))
    os.utime(path, ns=(0, before.st_mtime_ns if keeps_time else 0))
    overwrite(part(tmp_path, "records"))
    with pytest.raises(StorageError, match=r"a\.jsonl is damaged, and cannot be rebuilt: .*restart the server"):
        everything(reader)


def test_a_repair_that_meets_a_full_disk_is_tried_again(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "PAUSE_SECONDS", 0)
    expected = everything(reader)
    cut(part(tmp_path, "cells"))
    full = mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(OutageError, match="No space left"):
        everything(reader)

    def is_served():
        with contextlib.suppress(OutageError):
            return everything(reader) == expected

    eventually(is_served)


def test_a_read_that_waits_shows_progress_and_the_event_loop_does_not_wait(builds, reader, tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "_REPORT_SECONDS", 0.001)
    expected, seen, keys = everything(reader), threading.Event(), set()

    def slowly(*arguments):
        with arguments[-2]("Reading", "bytes") as advance:
            while not seen.wait(0.001):
                advance(1)
        return mock.DEFAULT

    def watch(key, access):
        access()
        keys.add(key)
        seen.set()

    async def in_loop():
        everything(reader)

    builds.side_effect = slowly
    cut(part(tmp_path, "records"))
    with pytest.raises(OutageError, match="being rebuilt"):
        asyncio.run(in_loop())
    assert everything(reader, watch=watch) == expected
    assert keys == {f"the index of {tmp_path / 'a.jsonl'}, which is being rebuilt"}


@pytest.mark.heavy
def test_a_stream_goes_on_with_the_right_bytes_while_its_index_is_overwritten_and_cut(tmp_path):
    rows = 200_000
    pq.write_table(pa.table({"x": np.arange(rows), "label": np.arange(rows) * 3}), path := tmp_path / "a.parquet")
    with capped_server(path, "--cache-dir", tmp_path / ".cache") as server, feedline.connect(server.target) as client:
        # The damage comes after a first epoch has read all of the index and found it sound.
        for seed, damage in enumerate([None, overwrite, cut]):
            if damage:
                damage(part(tmp_path, "records"))
            batches = [*client.stream(batch_size=1000, seed=seed)]
            assert sum(batch.valid.sum() for batch in batches) == rows
            assert all(np.array_equal(batch.features["x"], batch.ids) for batch in batches)
            assert all(np.array_equal(batch.labels, batch.ids * 3) for batch in batches)
