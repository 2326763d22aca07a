"""Reading a slice's files in one native call, and what a watch sees of it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from feedline_server.core.errors import StorageError
from feedline_server.engine.read_watch import ReadWatch
from feedline_server.sources.folders.image_files import MAX_FILE_BYTES, read_image_files, read_sound_files
from feedline_server.sources.folders.listing import BROKEN_LINK
from feedline_server.storage import ObjectReader, native
from feedline_server.storage.watch import retrying
from tests.processes import eventually
from tests.requirements import require

CONTENTS = [b"x", bytes(range(256)) * 300, b"", b"last"]


@pytest.fixture
def files(tmp_path):
    for number, content in enumerate(CONTENTS):
        (tmp_path / str(number)).write_bytes(content)
    return [(os.fsencode(tmp_path / str(n)), f"file {n}", len(content), 0) for n, content in enumerate(CONTENTS)]


@pytest.fixture(params=["native", "python"])
def either_way(request, monkeypatch):
    require(native.built or request.param == "python", "needs the native data path")
    monkeypatch.setattr(native, "built", request.param == "native")
    monkeypatch.setattr("feedline_server.storage.watch._RETRY_PAUSES", ())


def test_files_come_whole_and_bad_ones_keep_their_places(files, either_way):
    bad = [(b"nowhere", "link", BROKEN_LINK, 0), (files[0][0], "huge", MAX_FILE_BYTES + 1, 0)]
    link, huge, *contents = read_image_files([*bad, *files], ObjectReader(), retrying)
    assert (link.reason, huge.reason, contents) == ("missing", "too_large", CONTENTS)


@pytest.mark.parametrize(("size", "message"), [(76_799, "has changed"), (76_801, "has changed"), (None, "vanished")])
def test_a_file_that_is_not_as_listed_is_named(files, either_way, size, message):
    os.unlink(files[1][0]) if size is None else os.truncate(files[1][0], size)
    with pytest.raises(StorageError, match=f"'file 1'.*{message}"):
        read_image_files(files, ObjectReader(), retrying)


def test_a_name_is_not_cut_at_a_zero_byte(files):
    assert read_sound_files(files[0][0], [b"\0.jpg"], np.array([1]), str, retrying) == [None]


def test_a_watch_sees_which_file_hangs_and_an_abandoned_read_opens_no_more(files):
    require(native.built, "needs the native data path")
    os.unlink(pipe := files[1][0])
    os.mkfifo(pipe)
    watch, paths, released = ReadWatch({}), [path for path, *_ in files], threading.Event()
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(2))
        reading = threads.submit(read_sound_files, b"", paths, np.array([1, 2, 0, 4]), "file {}".format, watch)
        threads.submit(lambda: released.wait() and _write(pipe, b"ab"))
        stack.callback(released.set)
        eventually(lambda: (watch.key, watch.accesses) == ("file 1", 1))
        watch.abandon()
    assert (reading.result(), watch.key, watch.accesses) == ([b"x", b"ab", None, None], "", 2)


def _write(path, content):
    with open(path, "wb") as file:
        file.write(content)
