"""Seek indexes, scaled decoding and decoded pixels, as a server uses them."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

import feedline_server as fs
from feedline._cli import main
from feedline_server.cache import collecting
from feedline_server.cache.packs import load_pack
from feedline_server.engine import jpeg_indexer
from feedline_server.kernels.loading import load_kernel
from feedline_server.steps import fresh_indexes
from tests.folders import noise, save
from tests.processes import eventually, metric
from tests.requirements import require, shared_data
from tests.warming import flip

RECIPE = [fs.RandomResizedCrop(224), fs.RandomFlip()]
NO_SPACE = SimpleNamespace(free=0)


@pytest.fixture
def indexed(monkeypatch):
    """Whether each image that the kernel renders comes with an index."""
    require(load_kernel().name == "native", "needs the native kernel")
    kernel, seen = type(load_kernel()), []
    render = kernel.render

    def spy(self, images, *arguments, **options):
        seen.extend(bool(image.seek_index) for image in images)
        return render(self, images, *arguments, **options)

    monkeypatch.setattr(kernel, "render", spy)
    return seen


def photo(height, width, seed):
    return np.asarray(Image.fromarray(noise(height // 4, width // 4, seed)).resize((width, height)))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for number in range(12):
        save(root / f"{number:02}.jpg", photo(300, 400, number), quality=95, progressive=number == 3)
    return root


@pytest.fixture
def photos(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "photos")


def warm(path, cache, *flags):
    result = CliRunner().invoke(main, ["warm", str(path), "--cache-dir", str(cache), "--json", *flags])
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["pipelines"]["train"]


def pixels(client, name=None):
    return b"".join(batch.features.tobytes() for batch in client.stream(name, batch_size=64))


def ready(client, count):
    eventually(lambda: metric(client.server, "warm_inputs_done") == count)
    return client


def test_warm_indexes_the_jpegs_and_neither_damage_nor_a_changed_file_changes_a_pixel(serve, photos, tmp_path, indexed):
    cache = tmp_path / "cache"
    assert warm(photos, cache, "--no-jpeg-index")["stored_bytes"] == 0
    assert 0 < warm(photos, cache)["stored_bytes"] < 0.15 * sum(path.stat().st_size for path in photos.iterdir())
    cold = pixels(serve(photos, cache_dir=cache, jpeg_index=False))
    assert not any(indexed)
    client = ready(serve(photos, cache_dir=cache, shared_cache=0), 12)
    indexed.clear()
    assert (pixels(client), sum(indexed)) == (cold, 11)
    lookups = [metric(client.server, "cache_lookups_total", cache="jpeg_index", result=r) for r in ("hit", "miss")]
    assert lookups == [11, 1]

    flip(min(cache.glob("samples/*/*.pack"), key=lambda pack: -pack.stat().st_size), 100)
    assert pixels(client) == cold
    assert 11 < hits(client) < 22
    assert pixels(client) == cold  # This indexes the rest of the damaged pack's photos again.
    before = hits(client)
    assert (pixels(ready(client, 12)), hits(client) - before) == (cold, 11)
    assert warm(photos, cache)["computed_inputs"] == 0

    # Another picture, under the same size and time.
    before = (path := photos / "00.jpg").stat()
    save(path, photo(300, 400, 99), quality=50)
    os.truncate(path, before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pixels(client) == pixels(serve(photos, jpeg_index=False)) != cold
    path.touch()
    assert warm(photos, cache)["computed_inputs"] == 1


def hits(client):
    return metric(client.server, "cache_lookups_total", cache="jpeg_index", result="hit")


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_the_second_epoch_is_indexed_and_a_restart_and_warm_find_the_same_indexes(serve, photos, tmp_path, indexed):
    (photos / "12.jpg").write_bytes((photos / "00.jpg").read_bytes()[:5000] + b"\xff\xd9")
    cache, warmed, cold = tmp_path / "cache", tmp_path / "warmed", pixels(serve(photos, jpeg_index=False))
    client = serve(photos, cache_dir=cache, shared_cache=0)
    assert (pixels(client), hits(client)) == (cold, 0)
    assert (pixels(client), hits(client)) == (cold, 11)
    ready(client, 13).server.stop()
    client = ready(serve(photos, cache_dir=cache), 13)
    assert (pixels(client), hits(client)) == (cold, 11)
    assert warm(photos, cache)["computed_inputs"] == 0
    warm(photos, warmed)
    assert stored_in(cache) == stored_in(warmed)


def stored_in(cache):
    """The size and checksum of each sample's index, by store and key."""
    packs = [load_pack(path) for path in cache.glob("samples/*/*.pack")]
    return {
        (pack.path.parent.name, key.tobytes()): (place["body"], place["body_crc"])
        for pack in packs
        for key, place in zip(pack.keys[pack.counts > 0], pack.places, strict=True)
    }


def test_stopping_stores_the_indexes_that_are_not_due_yet(serve, photos, tmp_path, indexed, monkeypatch):
    monkeypatch.setattr(fresh_indexes, "_FEWEST_PACKS", 1)
    monkeypatch.setattr(fresh_indexes, "_LONGEST_WAIT_SECONDS", 1e9)
    client = ready(serve(fs.Pipeline(fs.ImageFolder(photos), RECIPE, shuffle=False), cache_dir=tmp_path / "c"), 0)
    assert len(list(client.stream(batch_size=2, rank=0, world_size=2))) == 3
    assert not stored_in(tmp_path / "c")
    client.server.stop()
    eventually(lambda: len(stored_in(tmp_path / "c")) == 6)


def test_several_fields_of_a_table_are_indexed_together(serve, photos, tmp_path, indexed):
    files = [path.read_bytes() for path in sorted(photos.iterdir())]
    pq.write_table(pa.table({"a": files[:-1], "b": files[1:]}), shard := tmp_path / "a.parquet")
    pipeline = fs.Pipeline(fs.Parquet(shard), [fs.DecodeImage("a"), fs.DecodeImage("b"), *RECIPE], features=("a", "b"))

    def both(client):
        return [array.tobytes() for array in next(client.stream(batch_size=11)).features.values()]

    client, cold = serve(pipeline, shared_cache=0), both(serve(pipeline, jpeg_index=False))
    assert both(client) == cold
    indexed.clear()
    assert (both(ready(client, 11)), sum(indexed), hits(client)) == (cold, 20, 10)


def test_a_server_uses_what_another_on_its_cache_has_indexed(serve, photos, tmp_path, indexed):
    one, other = (ready(serve(photos, cache_dir=tmp_path / "cache"), 0) for _ in range(2))
    first = pixels(one)
    assert (pixels(ready(other, 12)), hits(other)) == (first, 11)


def test_without_a_cache_that_can_be_written_indexes_serve_from_memory(serve, photos, tmp_path, indexed):
    (tmp_path / "file").touch()
    client = serve(photos, cache_dir=tmp_path / "file/cache", shared_cache=0)
    assert (pixels(client), hits(client)) == (pixels(client), 0)
    assert hits(client) == 11


def test_a_full_disk_costs_bounded_memory_and_indexing_goes_on_after_it(serve, photos, tmp_path, indexed, monkeypatch):
    monkeypatch.setattr(fresh_indexes, "MOST_BYTES", 10_000)
    monkeypatch.setattr(jpeg_indexer, "_RETRY_SECONDS", 0)
    cache, cold, refused = tmp_path / "cache", pixels(serve(photos, jpeg_index=False)), []
    with monkeypatch.context() as full:
        full.setattr(collecting, "shutil", SimpleNamespace(disk_usage=lambda _: refused.append(1) or NO_SPACE))
        client = serve(photos, cache_dir=cache, shared_cache=0)
        assert pixels(client) == pixels(client) == cold
        assert 0 < hits(client) < 5
        eventually(lambda: refused)
        assert not stored_in(cache)
    eventually(lambda: pixels(client) == cold and len(stored_in(cache)) == 11)


@pytest.mark.heavy
@pytest.mark.parametrize(("data", "count"), [("photos/clothing/train", 1000), ("images/exif", 9)])
def test_cold_indexed_and_decoded_give_the_same_bytes_on_real_photos(serve, indexed, data, count):
    source = fs.ImageFolder(shared_data(data), classes=[])
    cold = pixels(serve(fs.Pipeline(source, RECIPE), jpeg_index=False))
    client = serve(fs.Pipeline(source, RECIPE), shared_cache=0)
    assert pixels(client) == pixels(ready(client, count)) == cold
    assert hits(client) > 0.9 * count
    assert pixels(serve(fs.Pipeline(source, [fs.Cache(), *RECIPE]))) == cold


def test_damage_to_mapped_pixels_is_noticed_and_repaired(serve, photos, tmp_path):
    client = serve(fs.Pipeline(fs.ImageFolder(photos), [fs.Cache(), *RECIPE]), cache_dir=tmp_path / "c", shared_cache=0)
    expected, (one, other, *_) = pixels(client), sorted((tmp_path / "c").glob("samples/*/*.pack"))
    assert expected == pixels(serve(photos))
    with one.open("r+b") as file:
        file.seek(1000)
        file.write(bytes(300_000))
    os.truncate(other, 5000)
    assert pixels(client) == expected


def test_scaled_decoding_is_suggested_for_large_photos_and_stays_close(serve, tmp_path):
    save(tmp_path / "large/1.jpg", photo(1600, 2000, 0), quality=90)
    steps = {"whole": [fs.Resize(100)], "scaled": [fs.DecodeImage(scaled=True), fs.Resize(100)]}
    client = serve({name: fs.Pipeline(fs.ImageFolder(tmp_path / "large"), steps[name]) for name in steps})
    assert client.server.summary.count("decode_image: {field: image, scaled: true}") == 1
    whole, scaled = (client.peek(name).features.astype(int) for name in steps)
    assert 0 < np.abs(whole - scaled).mean() < 2
    assert len({info.output_fingerprint for info in client.pipelines().values()}) == 2
