import os

import numpy as np
import pytest

from feedline_server.cache.checked_files import BLOCK_BYTES, CHUNK_BYTES, MemoryFile, UnusableError
from feedline_server.cache.entries import CHECKSUMS, obtain, use
from feedline_server.host.progress import silent
from feedline_server.storage import native

DATA = np.random.default_rng(0).bytes(BLOCK_BYTES + 1000)


@pytest.fixture(autouse=True, params=["native", "python"])
def _with_and_without_a_compiler(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(native, "built", False)
    elif not native.built:
        pytest.skip("the native module is not built")


def stored(folder, **files):
    def build(new):
        for name, data in files.items():
            (new / name).write_bytes(data)

    return obtain(folder, "stamp", build, silent, "it").files


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_any_ranges_are_the_files_bytes(tmp_path):
    rng, files = np.random.default_rng(1), stored(tmp_path / "e", a=b"before", b=DATA, empty=b"")
    for file in (files["b"], MemoryFile(DATA)):
        for longest in (0, 1, 84, 128, 700):
            sizes = rng.integers(0, longest, 50, endpoint=True)
            scattered = rng.integers(len(DATA) - 3000, len(DATA) - longest, 50, endpoint=True)
            for offsets in (scattered, sizes.cumsum() - sizes, np.arange(50) * longest, scattered[:0]):
                for given in (sizes[: len(offsets)], longest):
                    ranges = zip(offsets, np.broadcast_to(given, len(offsets)), strict=True)
                    assert file.gather(offsets, given).tobytes() == b"".join(DATA[a : a + n] for a, n in ranges)
        assert b"".join(block.tobytes() for block in file.blocks(items=1 << 20)) == DATA
    assert not len(files["empty"].read())


def test_one_install_reads_what_another_has_stored(tmp_path, monkeypatch):
    stored(tmp_path / "e", data=DATA)
    checksums = (tmp_path / "e" / CHECKSUMS).read_bytes()
    monkeypatch.undo()
    use(tmp_path / "e", "stamp", suspect=True)
    assert (tmp_path / "e" / CHECKSUMS).read_bytes() == checksums


@pytest.mark.parametrize(("offset", "size"), [(-1, 1), (999, 2), (1001, 0), (1 << 62, 1)])
def test_a_range_outside_the_file_is_refused(tmp_path, offset, size):
    with pytest.raises(IndexError):
        stored(tmp_path / "e", data=DATA[:1000])["data"].gather(np.array([offset]), size)


def test_each_changed_byte_fails_the_reads_of_its_chunk_alone(tmp_path):
    file = stored(tmp_path / "e", data=DATA[:300])["data"]
    for offset in range(300):
        overwrite(tmp_path / "e/data", offset, bytes([DATA[offset] ^ 1 << offset % 8]))
        with pytest.raises(UnusableError, match='"data" is damaged'):
            file.read(offset, offset + 1)
        other = (offset // CHUNK_BYTES + 1) % 3 * CHUNK_BYTES
        assert file.read(other, other + 9).tobytes() == DATA[other : other + 9]
        overwrite(tmp_path / "e/data", offset, DATA[offset : offset + 1])


@pytest.mark.parametrize("name", ["data", CHECKSUMS])
@pytest.mark.parametrize("size", [0, 100])
def test_a_file_that_is_cut_fails_the_read(tmp_path, name, size):
    file = stored(tmp_path / "e", data=DATA[:200_000])["data"]
    os.truncate(tmp_path / "e" / name, size)
    for start in (3500, 199_000):
        with pytest.raises(UnusableError):
            file.read(start, start + 10)


def test_sound_chunks_of_another_place_or_entry_are_damage(tmp_path):
    moved, replaced = (stored(tmp_path / name, data=DATA[:256])["data"] for name in ("moved", "replaced"))
    stored(tmp_path / "other", data=DATA[256:512])
    for name in ("data", CHECKSUMS):
        own = (tmp_path / "moved" / name).read_bytes()
        overwrite(tmp_path / "moved" / name, 0, own[len(own) // 2 :])
        overwrite(tmp_path / "replaced" / name, 0, (tmp_path / "other" / name).read_bytes())
    for file in (moved, replaced):
        with pytest.raises(UnusableError):
            file.read(0, 1)
