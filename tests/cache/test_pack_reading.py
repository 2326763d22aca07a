"""Whatever happens to a pack under a running server, the batches stay the same."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline
import feedline_server as fs
from feedline_server.cache import pack_reader, packs
from feedline_server.cache.contents import CacheContents
from feedline_server.cache.pack_reader import PackReader
from feedline_server.cache.packs import KEY, PackWriter, load_pack, sound_pack
from feedline_server.core.columns import set_column
from feedline_server.core.errors import BadSampleError
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.nesting import as_array
from feedline_server.core.samples import Slice
from feedline_server.kernels.loading import load_kernel
from feedline_server.storage import native
from feedline_server.storage.watch import retrying
from tests.capped import capped_server
from tests.folders import noise, save
from tests.processes import eventually
from tests.requirements import require

pytestmark = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
CROP = [fs.RandomResizedCrop(48), fs.RandomFlip()]


def scribble(pack):
    """Overwrites some bytes in each row of the first picture, and leaves its head alone."""
    with pack.open("r+b") as file:
        data = np.frombuffer(file.read(), np.uint8).copy()
        data[1000:30_000:100] ^= 1
        file.seek(0)
        file.write(data)


DAMAGE = {
    "cut": lambda pack: os.truncate(pack, 5000),
    "emptied": lambda pack: os.truncate(pack, 0),
    "overwritten": scribble,
    "swapped": lambda pack: shutil.copyfile(min({*pack.parent.glob("*.pack")} - {pack}), pack),
}


@pytest.fixture
def photos(tmp_path):
    """Eight photos, of which one is so small that it lies in its head, and a file that is none."""
    for number in range(8):
        save(tmp_path / f"photos/a/{number}.bmp", noise(*((9, 7) if number == 5 else (100, 100 + number % 2)), number))
    (tmp_path / "photos/a/8.bmp").write_bytes(b"BM")
    return tmp_path / "photos"


def batches(client, name="train"):
    return [(batch.features.tobytes(), batch.valid.tolist()) for batch in client.stream(name, batch_size=9, seed=1)]


@pytest.fixture
def cached(serve, photos, tmp_path):
    """Starts a server, and gives its client, its first pack, and the batches of the same steps without a cache."""

    def start():
        source, cache = fs.ImageFolder(photos), tmp_path / "cache"
        pipelines = {"train": fs.Pipeline(source, [fs.Cache(), *CROP]), "plain": fs.Pipeline(source, CROP)}
        client = serve(pipelines, cache_dir=cache, shared_cache=0, threads=1)
        eventually(lambda: client.pipelines()["train"].warming is None)
        expected = batches(client, "plain")
        assert batches(client) == expected
        large = [pack for pack in cache.glob("samples/*/*.pack") if load_pack(pack).places["body"][0]]
        return client, min(large), expected

    return start


@pytest.mark.parametrize("built", [True, False], ids=["native", "without a compiler"])
def test_damaged_pixels_are_repaired(cached, monkeypatch, built):
    monkeypatch.setattr(native, "built", built and native.built)
    client, pack, expected = cached()
    before = pack.read_bytes()
    for name, damage in DAMAGE.items():
        damage(pack)
        assert (batches(client), pack.read_bytes()) == (expected, before), name


@pytest.mark.parametrize("checkpoints", [True, False], ids=["with checkpoints", "of an earlier release"])
def test_pixels_that_change_between_the_read_and_the_resize_are_repaired(cached, monkeypatch, checkpoints):
    require(load_kernel().reads_deferred and native.built, "needs the native modules")
    if not checkpoints:
        monkeypatch.setattr(packs, "_is_large_image", lambda value: False)
    client, pack, expected = cached()
    kernel, pending = type(load_kernel()), []
    render, before = kernel.render, pack.read_bytes()

    def damage_and_render(self, images, *arguments, **options):
        if pending and images.formats[0] == "DEFERRED" and len(images) > 1:
            pending.pop()(pack)
        return render(self, images, *arguments, **options)

    monkeypatch.setattr(kernel, "render", damage_and_render)
    for name, damage in DAMAGE.items():
        pending.append(damage)
        assert (batches(client), pending, pack.read_bytes()) == (expected, [], before), name


@pytest.mark.parametrize(
    ("limit", "value"), [("granted_memory", lambda: 300_000), ("_MOST_MAPPED_BYTES", 150_000), ("_MOST_MAPPED", 0)]
)
def test_a_cache_beyond_a_limit_is_not_left_mapped(cached, monkeypatch, limit, value):
    require(sys.platform == "linux" and native.built, "needs Linux and the native data path")
    monkeypatch.setattr(pack_reader, limit, value)
    _, pack, _ = cached()
    assert str(pack) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("fault", ["a full disk", "more damage"])
def test_a_repair_that_fails_for_a_moment_is_made_again(cached, monkeypatch, fault):
    client, pack, expected = cached()
    commit = PackWriter.commit

    def fail_once(writer, *arguments):
        monkeypatch.setattr(PackWriter, "commit", commit)
        if fault == "a full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        commit(writer, *arguments)
        os.truncate(pack, 10)

    monkeypatch.setattr(PackWriter, "commit", fail_once)
    os.truncate(pack, 0)
    assert (batches(client), PackWriter.commit) == (expected, commit)


@pytest.mark.parametrize(("again", "is_same"), [([200, 1], True), ([200, 2], False), ([201, 1], False)])
def test_a_repair_compares_samples_however_their_packs_number_the_forms(tmp_path, again, is_same):
    def pack_of(name, values):
        with PackWriter(tmp_path / name) as pack:
            for value in values:  # Large values lie in the body, which makes another form.
                pack.add({"x": "x"}, {"x": np.full(100 if value > 100 else 3, value)})
                pack.end_input(bytes(16))
            pack.commit()
        return load_pack(tmp_path / name)

    contents, inputs = CacheContents(_Inputs(keys=np.zeros(2, KEY), name=str)), np.arange(2)
    contents.adopt(pack_of("first", [0, 200, 1]), inputs, inputs + 1)
    with contextlib.nullcontext() if is_same else pytest.raises(fs.PipelineError, match="came out differently"):
        contents.adopt(pack_of("second", again), inputs, inputs)
    assert contents.packs[contents.pack_of[0]] == str(tmp_path / ("second" if is_same else "first"))


def test_damaged_checkpoints_change_no_pixel_and_are_found(cached):
    client, pack, expected = cached()
    offset, head, body, _, _ = load_pack(pack).places[0].item()
    with pack.open("r+b") as file:
        file.seek(offset + head + body + 2 * 16 + 12)
        file.write(bytes(20))
    assert batches(client) == expected
    assert sound_pack(pack) is None


@pytest.mark.heavy
def test_a_server_outlives_packs_that_are_cut_while_it_reads_them(photos, tmp_path):
    (photos / "a/8.bmp").unlink()
    source = "source: {type: image_folder, path: photos}"
    (file := tmp_path / "pipelines.yaml").write_text(
        f"pipelines:\n  train: {{{source}, steps: [cache, {{random_resized_crop: 48}}]}}\n"
        f"  plain: {{{source}, steps: [{{random_resized_crop: 48}}]}}\n"
    )
    with capped_server(file, "--cache-dir", tmp_path / "cache") as server, feedline.connect(server.target) as client:
        streams = [client.stream(name, batch_size=8, seed=0, epochs=100) for name in ("train", "plain")]
        for number, (batch, expected) in enumerate(zip(*streams, strict=True)):
            assert batch.features.tobytes() == expected.features.tobytes()
            for pack in sorted(tmp_path.glob("cache/samples/*/*.pack"))[:1] if number % 5 == 0 else ():
                with contextlib.suppress(FileNotFoundError):  # It is being repaired.
                    os.truncate(pack, number * 200)
        assert server.poll() is None


class _Inputs(SimpleNamespace):
    def ends_with(self, index, samples):
        return False


_NUMBERS = st.sampled_from([np.int8, np.int64, np.float32])
_VALUES = st.fixed_dictionaries(
    {
        "scalar": st.builds(lambda kind, value: kind(value), _NUMBERS, st.integers(-9, 9)),
        "fixed": st.builds(np.full, st.just((2, 3)), st.integers(0, 9)),
        "tokens": st.builds(np.arange, st.sampled_from([0, 1, 64, 65, 200])),
        "boxes": st.one_of(st.just([]), st.builds(np.ones, st.tuples(st.integers(1, 40), st.just(4)), _NUMBERS)),
        "ragged": st.builds(np.ones, st.tuples(st.integers(1, 12), st.integers(1, 12))),
        "text": st.one_of(st.text("aé\0", max_size=5), st.just("long" * 200)),
        "texts": st.lists(st.binary(max_size=4), min_size=1, max_size=3),
    }
)
_SAMPLES = st.one_of(st.none(), _VALUES.flatmap(lambda values: st.permutations([*values.items()])).map(dict))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(_SAMPLES, min_size=1, max_size=3), min_size=1, max_size=3), st.randoms())
def test_every_way_of_reading_gives_the_columns_of_the_values_that_were_written(inputs, random):
    written = [sample and {name: as_array(v) for name, v in sample.items()} for each in inputs for sample in each]
    with tempfile.TemporaryDirectory() as folder:
        contents, rest = CacheContents(_Inputs(keys=np.zeros(len(inputs), KEY))), iter(written)
        for number, each in enumerate(inputs):
            with PackWriter(path := Path(folder, str(number))) as pack:
                for values in islice(rest, len(each)):
                    pack.add({n: n for n in values}, values) if values else pack.add_bad(BadSampleError("empty", "a b"))
                pack.end_input(bytes(16))
                pack.commit()
            contents.adopt(load_pack(path), np.array([number]), np.array([0]))

        ids = np.array(random.choices(range(len(written)), k=5))
        for built, small in [(False, 0), (native.built, 0), (native.built, 1 << 30)]:
            with patch.object(native, "built", built), patch.object(pack_reader, "_MOST_MAPPED_BYTES", small):
                stored = PackReader(contents).read(*contents.locate(ids)[1:], True, retrying, pytest.fail)
                assert {row: error.cause for row, error in stored.errors.items()} == {
                    row: "a b" for row, number in enumerate(ids) if written[number] is None
                }
                for name, field in contents.observed.schema().items():
                    found, expected = (Slice(ids, RandomKeys(0, 0, ids)) for _ in range(2))
                    stored.values(name).store(found, name, field)
                    set_column(expected, name, field, [written[number] and written[number][name] for number in ids])
                    assert _plain(found, name) == _plain(expected, name)


def _plain(samples, name):
    column = samples.fields[name]
    values = [value.tolist() if isinstance(value, np.ndarray) else value for value in column]
    return column.dtype, column.shape, values, [lengths.tolist() for lengths in samples.lengths.values()]
