import fcntl
import os
import subprocess
import sys

from feedline_server.cache.inventory import items_in
from feedline_server.storage import FileState, Piece, object_cache
from feedline_server.storage.object_cache import ObjectCache
from tests.processes import running
from tests.requirements import ROOT

SIZE = 4092  # With its checksum, one block of the disk.


def copies(numbers, version=1):
    return {Piece(f"s3://data/{n}", FileState(SIZE, version), 0, SIZE, ""): b"%04d" % n * (SIZE // 4) for n in numbers}


def kept(cache, numbers):
    found = {n: (cache.get(piece), data) for n in numbers for piece, data in copies([n]).items()}
    assert all(got in (None, data) for got, data in found.values())
    return [n for n, (got, _) in found.items() if got]


def files(folder):
    return list(folder.glob("objects/*/??/*"))


def test_a_full_cache_keeps_what_is_in_use_and_drops_what_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(object_cache, "_SWEEP_PAUSE_SECONDS", 0)
    cache = ObjectCache(tmp_path, 10 * 4096)
    for start in range(0, 30, 3):
        cache.put(copies(range(start, start + 3)))
    assert kept(cache, range(30)) == list(range(10))
    for path in files(tmp_path):
        os.utime(path, (0, 0))
    assert kept(cache, range(4)) == [0, 1, 2, 3]
    cache.put(copies(range(20, 30)))
    assert kept(cache, range(30)) == [*range(4), *range(20, 26)]

    ObjectCache(tmp_path, 3 * 4096).put(copies([40]))
    assert 0 < len(files(tmp_path)) <= 3


def test_a_copy_of_another_version_or_a_damaged_one_is_a_miss(tmp_path):
    cache = ObjectCache(tmp_path, 1 << 20)
    cache.put(copies([0]) | copies([1], version=0))
    assert [cache.get(piece) for piece in copies([0], version=2) | copies([1], version=0)] == [None, None]
    (path,) = files(tmp_path)
    for damaged in (b"", path.read_bytes()[:-1], b"x" + path.read_bytes()[1:]):
        path.write_bytes(damaged)
        assert kept(cache, [0]) == []
        cache.put(copies([0]))
        assert kept(cache, [0]) == [0]
    next(tmp_path.glob("objects/*/ledger")).write_bytes(b"damaged")
    cache.put(copies([1]))
    assert [item.size for item in items_in(tmp_path)] == [2 * 4096]


def test_two_processes_keep_one_limit(tmp_path):
    code = """
import sys, pathlib
from tests.storage.test_object_cache import ObjectCache, copies, kept
cache, first = ObjectCache(pathlib.Path(sys.argv[1]), 30 * 4096), int(sys.argv[2])
print(flush=True), input()
for number in range(first, first + 40):
    cache.put(copies([number]))
    kept(cache, [number + 10, number - 10])
"""
    commands = [[sys.executable, "-c", code, tmp_path, first] for first in (10, 20)]
    with (
        running(commands[0], stdin=subprocess.PIPE, cwd=ROOT) as one,
        running(commands[1], stdin=subprocess.PIPE, cwd=ROOT) as other,
    ):
        for process in (one, other):
            process.stdout.readline()
        for process in (one, other):
            print(file=process.stdin, flush=True)
        assert (one.wait(), other.wait()) == (0, 0)
    assert [item.size for item in items_in(tmp_path)] == [sum(path.stat().st_size for path in files(tmp_path))]
    assert len(kept(ObjectCache(tmp_path, 1), range(60))) == 30


def test_a_frozen_writer_a_prune_or_an_unwritable_folder_stops_nobody(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(object_cache, "_LOCK_SECONDS", 0.01)
    (cache := ObjectCache(tmp_path, 1 << 20)).put(copies([0]))
    with next(tmp_path.glob("objects/*.lock")).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        ObjectCache(tmp_path, 1 << 20).put(copies([1]))
        assert kept(cache, [0, 1]) == [0]
    assert [item.remove() for item in items_in(tmp_path)] == [True]
    cache.put(copies([2]))
    assert kept(cache, [0, 2]) == [2]

    (tmp_path / "file").touch()
    (cache := ObjectCache(tmp_path / "file", 1 << 20)).put(copies([0]))
    assert kept(cache, [0]) == []
    assert "Objects are not being cached" in caplog.text
