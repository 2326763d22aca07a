import errno
import os
import shutil
from contextlib import closing, contextmanager

import pytest

from feedline_server.cache import entries
from feedline_server.cache.entries import describe, obtain, remove
from feedline_server.core.errors import PipelineError
from feedline_server.host.progress import silent
from tests.forking import ForkedChild


def main(connection):
    """Runs in another process, and waits in the middle of a build."""

    def build(folder):
        (folder / "data").write_bytes(b"theirs")
        connection.send("halfway")
        connection.recv()

    obtain(connection.recv(), "stamp", build, silent, "it")


def get(folder, data, stamp="stamp", progress=silent):
    return obtain(folder, stamp, lambda new: (new / "data").write_bytes(data), progress, "the index").files["data"]


@contextmanager
def halfway_through_building(folder):
    with closing(ForkedChild(__name__)) as other:
        other.send(folder)
        assert other.receive() == "halfway"
        yield other


def test_an_entry_is_kept_until_its_stamp_changes_and_outlives_its_removal(tmp_path):
    first = get(tmp_path / "e", b"first")
    assert get(tmp_path / "e", b"second") == b"first"
    assert get(tmp_path / "e", b"third", stamp="new") == b"third"
    shutil.rmtree(tmp_path / "e")
    assert first == b"first"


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
