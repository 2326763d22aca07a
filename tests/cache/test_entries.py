import errno
import os
import shutil
import signal
import threading
from contextlib import closing, contextmanager, nullcontext
from unittest import mock

import pytest

from feedline_server.cache import entries, turns
from feedline_server.cache.entries import describe, obtain, remove
from feedline_server.core.errors import PipelineError
from feedline_server.host.progress import silent
from tests.forking import ForkedChild


def main(connection):
    """Runs in another process, and waits in the middle of a build."""

    def build(folder):
        (folder / "data").write_bytes(b"theirs")
        connection.send(os.getpid())
        connection.recv()

    obtain(connection.recv(), "stamp", build, silent, "it")
    connection.send("done")


def opened(folder, data, stamp="stamp", progress=silent):
    return obtain(folder, stamp, lambda new: (new / "data").write_bytes(data), progress, "the index").files["data"]


def get(*arguments, **options):
    return opened(*arguments, **options).read().tobytes()


@contextmanager
def halfway_through_building(folder):
    with closing(ForkedChild(__name__)) as other:
        other.send(folder)
        other.builder = other.receive()
        yield other


def test_an_entry_is_kept_until_its_stamp_changes_and_outlives_its_removal(tmp_path):
    first = opened(tmp_path / "e", b"first")
    assert get(tmp_path / "e", b"second") == b"first"
    assert get(tmp_path / "e", b"third", stamp="new") == b"third"
    shutil.rmtree(tmp_path / "e")
    assert first.read().tobytes() == b"first"


@pytest.mark.parametrize("name", ["data", "manifest"])
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-2] + b"X" + data[-1:], None])
def test_a_damaged_entry_is_rebuilt(tmp_path, name, damage):
    get(tmp_path / "e", b"first")
    path = tmp_path / "e" / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert get(tmp_path / "e", b"second") == b"second"


def test_an_entry_of_another_version_is_rebuilt(tmp_path, monkeypatch):
    get(tmp_path / "e", b"first")
    monkeypatch.setattr(entries, "VERSION", entries.VERSION + 1)
    assert get(tmp_path / "e", b"second") == b"second"


def test_the_next_build_clears_away_a_killed_one_but_not_a_running_one(tmp_path):
    with halfway_through_building(tmp_path / "e") as other:
        get(tmp_path / "f", b"")
        assert (tmp_path / "e.unfinished/data").exists()
        other.kill()
    get(tmp_path / "g", b"")
    assert not list(tmp_path.glob("*.unfinished"))
    assert get(tmp_path / "e", b"mine") == b"mine"


@pytest.mark.parametrize(("killed", "expected"), [(False, b"theirs"), (True, b"mine")])
def test_a_second_process_waits_for_the_first(tmp_path, killed, expected):
    with halfway_through_building(tmp_path / "e") as other:

        def waiting(*task):
            other.kill() if killed else other.send("go on")
            return silent(*task)

        assert get(tmp_path / "e", b"mine", progress=waiting) == expected


@pytest.fixture
def _quick_heartbeat(monkeypatch):
    monkeypatch.setattr(turns, "BEAT_SECONDS", 0.01)


@pytest.mark.usefixtures("_quick_heartbeat")
def test_a_frozen_builder_holds_up_nobody_and_may_thaw(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "FROZEN_SECONDS", 0.05)
    with halfway_through_building(tmp_path / "e") as other:
        os.kill(other.builder, signal.SIGSTOP)
        try:
            assert get(tmp_path / "e", b"mine") == b"mine"
        finally:
            os.kill(other.builder, signal.SIGCONT)
        other.send("go on")
        assert other.receive() == "done"
    assert get(tmp_path / "e", b"") == b"mine"
    assert not list(tmp_path.glob("*.unfinished"))


@pytest.mark.usefixtures("_quick_heartbeat")
def test_one_that_waits_sees_the_builders_heartbeat(tmp_path):
    beats, building = threading.Semaphore(0), threading.Event()

    def build(folder):
        building.set()
        (folder / "data").write_bytes(b"theirs" * all(beats.acquire(timeout=30) for _ in range(3)))

    (builder := threading.Thread(target=obtain, args=[tmp_path / "e", "stamp", build, silent, "it"])).start()
    building.wait()
    assert get(tmp_path / "e", b"mine", progress=lambda *task: nullcontext(lambda _: beats.release())) == b"theirs"
    builder.join()


@pytest.mark.parametrize("read_only", [False, True])
def test_an_entry_without_checksums_of_chunks_gets_them_once_its_blocks_are_checked(tmp_path, monkeypatch, read_only):
    data = os.urandom(100_000)
    get(tmp_path / "e", data)
    expected = (checksums := tmp_path / "e" / entries.CHECKSUMS).read_bytes()
    checksums.unlink()
    with monkeypatch.context() as patch:
        if read_only:
            patch.setattr(os, "replace", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
        assert get(tmp_path / "e", b"built again") == data
    assert len([*(tmp_path / "e").iterdir()]) == 3 - read_only
    assert read_only or checksums.read_bytes() == expected

    checksums.unlink(missing_ok=True)
    (tmp_path / "e/data").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert get(tmp_path / "e", b"built again") == b"built again"


def test_a_pipe_in_place_of_a_file_is_damage(tmp_path):
    for name in ("manifest", "data"):
        get(tmp_path / name, b"first")
        (tmp_path / name / name).unlink()
        os.mkfifo(tmp_path / name / name)
        assert get(tmp_path / name, b"second") == b"second"


def test_a_full_or_unwritable_cache_is_explained(tmp_path):
    def fill(folder):
        (folder / "data").write_bytes(b"some")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(PipelineError, match=r"No space left on device\. Free some space.*--cache-dir"):
        obtain(tmp_path / "e", "stamp", fill, silent, "the index")
    assert [path.name for path in tmp_path.iterdir()] == ["e.lock"]
    with pytest.raises(PipelineError, match=r"cannot write the index to the cache.*writable"):
        get(tmp_path / "e.lock/below/e", b"")


def test_an_entry_says_what_it_is_and_when_it_was_last_used(tmp_path):
    get(tmp_path / "e", b"")
    os.utime(tmp_path / "e", (0, 0))
    assert describe(tmp_path / "e") == "the index"
    assert (tmp_path / "e").stat().st_mtime == 0
    get(tmp_path / "e", b"")
    assert (tmp_path / "e").stat().st_mtime > 0
    (tmp_path / "e/manifest").write_text("damaged")
    assert describe(tmp_path / "e") is describe(tmp_path / "absent") is None


def test_an_entry_can_be_removed_unless_it_is_being_built(tmp_path):
    with halfway_through_building(tmp_path / "e") as other:
        assert not remove(tmp_path / "e")
        other.kill()
    get(tmp_path / "f", b"")
    assert remove(tmp_path / "e")
    assert remove(tmp_path / "f")
    assert {path.suffix for path in tmp_path.iterdir()} == {".lock"}
