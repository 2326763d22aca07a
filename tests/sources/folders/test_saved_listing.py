import errno
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline_server as fs
from feedline_server.cache.inventory import items_in
from feedline_server.core.errors import PipelineError, StorageError
from feedline_server.host.progress import silent
from feedline_server.sources.context import Context, OpeningSettings, SharedState
from feedline_server.sources.folders import image_files, listing, saved_listing
from feedline_server.sources.folders.image_folder import ImageFolder
from tests.folders import save
from tests.sources.reading import read

NAMES = ["1/a.jpg", "1/deep/b.jpg", "3/a.jpg", "3/é.jpg", "3/.DS_Store", "2/Thumbs.db", "notes/a.txt", "4/c.png"]


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(saved_listing, "LARGE_FILES", 4)
    monkeypatch.setattr(saved_listing, "WARMED_FILES", 2)
    monkeypatch.setattr(listing, "_BLOCK_FILES", 2)
    monkeypatch.setattr(image_files, "_SMALL_FILES", 2)
    monkeypatch.setattr(image_files, "_MOST_SAMPLED", 2)


@pytest.fixture
def make(tmp_path):
    def make(names=NAMES):
        for name in names:
            (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(name)
        for folder, _, _ in os.walk(tmp_path / "photos"):
            os.utime(folder, (1, 1))  # So that a change within the clock's tick still shows.
        return tmp_path / "photos"

    return make


@pytest.fixture
def start(tmp_path):
    def start(cache="cache", **settings):
        return ImageFolder("photos").open(
            Context(OpeningSettings(tmp_path / cache, **settings), SharedState(tmp_path), silent)
        )

    return start


def uses_saved(reader):
    return any(note.startswith("uses the saved listing") for note in reader.notes)


def all_of(reader):
    ids = np.arange(len(reader))
    fields = {name: column.tolist() for name, column in read(reader, ids).fields.items()}
    notes = [note for note in reader.notes if "listing of" not in note]
    return reader.fingerprint, reader.schema, reader.sample_bytes, reader.keys(ids), reader.stamps(ids), fields, notes


def test_a_saved_listing_gives_what_a_scan_gives_and_reads_no_folder(make, start, monkeypatch, caplog):
    root = make()
    with monkeypatch.context() as patch:
        patch.setattr(saved_listing, "LARGE_FILES", 100)
        scanned = start()
    assert all_of(start()) == all_of(scanned)
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: 1 / 0 if str(root) in os.fsdecode(path) else scandir(path))
    saved = start()
    assert all_of(saved) == all_of(scanned)
    assert saved.find("3/é.jpg") == 3
    assert f"listing of 5 files from {time.strftime('%Y-')}" in saved.notes[-1]
    assert caplog.text.count("still take a label: 2") == 3


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*NAMES, "stray.jpg"], "lies beside"),
        ([*NAMES, "4/train/a.jpg", "4/test/a.jpg", "4/x/a.jpg", "4/y/a.jpg"], r"into splits \(test, train\)"),
        ([f"pets/{number}/a.jpg" for number in range(5)], "all images lie under"),
    ],
)
def test_it_gives_the_same_errors(make, start, names, message):
    make(names)
    for _ in range(2):
        with pytest.raises(PipelineError, match=message):
            start()


def test_a_small_folder_is_saved_only_when_it_is_warmed_or_slow(make, start, tmp_path, monkeypatch):
    make(NAMES[:3])
    start()
    assert not (tmp_path / "cache").exists()
    start(save_listings=True)
    assert uses_saved(start())
    monkeypatch.setattr(saved_listing, "SLOW_SECONDS", -1)
    start("other")
    assert uses_saved(start("other"))


@pytest.mark.parametrize("name", ["5", "1/new.jpg", "1/deep/new.jpg", "2/new.jpg"])
def test_a_changed_folder_renews_it(make, start, name):
    root = make()
    before = all_of(start())
    (root / name).touch() if "." in name else (root / name).mkdir()
    assert all_of(start()) != before
    assert uses_saved(start())


def test_a_file_that_is_added_to_the_last_of_many_folders_renews_it(make, start):
    root = make([f"{number % 2}/{number:04}/a.jpg" for number in range(2100)])
    start()
    (root / "1/2099/b.jpg").write_text("new")
    os.utime(root / "1/2099", (1, 1))  # As an archiver does.
    assert start().keys(np.array([2100])) == ["1/2099/b.jpg"]


def test_a_mended_link_renews_it(make, start, tmp_path):
    (make() / "3/b.jpg").symlink_to(tmp_path / "target")
    start()
    (tmp_path / "target").write_text("found")
    assert read(start(), [3]).fields["image"][0] == b"found"


@pytest.mark.parametrize("change", ["same size", "other size", "moved"])
def test_a_cache_step_follows_a_file_that_was_rewritten_or_moved(serve, tmp_path, change):
    for number in range(6):
        path = save(tmp_path / f"photos/{number // 3}/deep/{number}.bmp", np.full((4, 4, 3), number, np.uint8))
        os.utime(path, (1, 1))

    def served():
        client = serve(fs.Pipeline(fs.ImageFolder(tmp_path / "photos"), [fs.CenterCrop(2), fs.Cache()]))
        batch = next(client.stream(batch_size=6, shuffle=False))
        return dict(zip(batch.features[:, 0, 0, 0].tolist(), batch.labels.tolist(), strict=True))

    assert served() == {0: 0, 1: 0, 2: 0, 3: 1, 4: 1, 5: 1}
    if change == "moved":
        (tmp_path / "photos/0/deep/2.bmp").rename(tmp_path / "photos/1/deep/2.bmp")
    else:
        save(tmp_path / "photos/0/deep/2.bmp", np.full((4, 4 if change == "same size" else 8, 3), 99, np.uint8))
    assert served() == {0: 0, 1: 0, 3: 1, 4: 1, 5: 1} | ({2: 1} if change == "moved" else {99: 0})


def test_a_file_of_another_size_is_refused_and_the_next_start_has_it(make, start):
    root = make()
    start()
    (root / "3/a.jpg").write_text("something longer")
    with pytest.raises(StorageError, match=r"a\.jpg.*has changed.*restart the server"):
        read(start(), [2])
    assert read(start(), [2]).fields["image"][0] == b"something longer"
    assert uses_saved(start())


def test_rescan_renews_it_and_the_one_before_stays(make, start, tmp_path):
    make()
    old = start()
    for _ in range(3):
        assert not uses_saved(start(rescan=True))
    assert uses_saved(new := start())
    assert old.keys(np.arange(5)) == new.keys(np.arange(5))
    assert len([path for path in (tmp_path / "cache/listings").iterdir() if path.is_dir()]) == 2


def test_it_is_among_the_caches_entries_and_can_be_pruned(make, start, tmp_path):
    root = make()
    start()
    (item,) = items_in(tmp_path / "cache")
    assert item.what == f"the listing of {root}"
    assert item.remove()
    assert not uses_saved(start())


def test_a_folder_that_was_emptied_does_not_come_back(make, start):
    root = make()
    start()
    for name in NAMES:
        (root / name).unlink()
    make([])
    for rescan in (True, False):
        with pytest.raises(PipelineError, match="no images"):
            start(rescan=rescan)


@pytest.mark.parametrize("name", ["names", "ends", "sizes", "times", "manifest", None])
def test_a_damaged_one_or_one_of_another_version_is_rebuilt(make, start, tmp_path, monkeypatch, name):
    make()
    before = all_of(start())
    if name:
        (path,) = tmp_path.glob(f"cache/listings/*/{name}")
        path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])
    else:
        monkeypatch.setattr(saved_listing, "VERSION", saved_listing.VERSION + 1)
    assert not uses_saved(reader := start())
    assert all_of(reader) == before
    assert uses_saved(start())


@pytest.mark.parametrize("name", ["names", "ends", "sizes", "times"])
def test_one_that_is_cut_while_it_is_served_is_repaired_unless_the_folder_has_changed(make, start, tmp_path, name):
    root = make()
    before = all_of(reader := start())
    (path,) = tmp_path.glob(f"cache/listings/*/{name}")
    os.truncate(path, 0)
    assert all_of(reader) == before
    assert uses_saved(start())
    os.truncate(path, 0)
    (root / "1/0.jpg").write_text("new")
    with pytest.raises(StorageError, match="is damaged, and cannot be rebuilt: the folder has changed"):
        all_of(reader)


def test_a_cache_that_cannot_be_written_stops_nothing(make, start, tmp_path, monkeypatch, caplog):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    make()
    expected = all_of(start())
    (tmp_path / "file").touch()
    assert all_of(start("file/cache")) == expected
    monkeypatch.setattr(os, "fsync", full)
    assert all_of(start("full")) == expected
    assert caplog.text.count("will be scanned again") == 2


def test_servers_that_start_together_share_one(make, start, tmp_path):
    make()
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: all_of(start()), range(4))
    assert others == [first] * 3
    assert len([*tmp_path.glob("cache/listings/*/manifest")]) == 1


def test_a_start_takes_no_memory_for_each_file(make, start):
    """The names alone take 66 bytes a file, and a start takes about 30 kB whatever their number."""
    make([f"{number % 2}/{number:060}.jpg" for number in range(3000)])
    start()
    tracemalloc.start()
    try:
        assert len(start()) == 3000
        assert tracemalloc.get_traced_memory()[1] < 3000 * 16
    finally:
        tracemalloc.stop()


def test_a_stamp_changes_with_its_own_file_or_label_alone(make, start):
    root, ids = make(NAMES[:3]), np.arange(3)
    before = start().stamps(ids)
    os.utime(root / "1/a.jpg", (5, 5))
    (root / "2").mkdir()
    assert [old == new for old, new in zip(before, start().stamps(ids), strict=True)] == [False, True, False]
