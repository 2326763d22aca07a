"""Seek indexes, scaled decoding and decoded pixels, as a server uses them."""

import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import feedline_server as fs
from feedline._cli import main
from feedline_server.engine.scheduler import Scheduler
from feedline_server.kernels.loading import load_kernel
from tests.folders import noise, save, write_examples
from tests.processes import eventually, metric
from tests.requirements import require, shared_data
from tests.warming import flip

RECIPE = [fs.RandomResizedCrop(224), fs.RandomFlip()]


@pytest.fixture
def indexed(monkeypatch):
    """Whether each image that the kernel renders comes with an index."""
    require(load_kernel().name == "native", "needs the native kernel")
    kernel, seen = type(load_kernel()), []
    render = kernel.render

    def spy(self, images, *arguments, **options):
        seen.extend(image.seek_index is not None for image in images)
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
    indexed.clear()
    assert (pixels(client), sum(indexed)) == (cold, 10)
    assert "damaged" in warm(photos, cache)["rebuilt"][0]

    # Another picture, under the same size and time.
    before = (path := photos / "00.jpg").stat()
    save(path, photo(300, 400, 99), quality=50)
    os.truncate(path, before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pixels(client) == pixels(serve(photos, jpeg_index=False)) != cold
    path.touch()
    assert warm(photos, cache)["computed_inputs"] == 1


def test_an_idle_server_indexes_by_itself_also_in_records(serve, photos, tmp_path, indexed):
    write_examples(shard := tmp_path / "a.tfrecord", [{"jpg": path.read_bytes()} for path in sorted(photos.iterdir())])
    client = ready(serve(fs.Pipeline(fs.TFRecord(shard), [fs.DecodeImage("jpg"), *RECIPE], features="jpg")), 12)
    assert pixels(client) == pixels(serve(photos, jpeg_index=False))
    assert sum(indexed) == 11


def test_a_server_that_is_never_idle_uses_what_a_warm_beside_it_has_made(serve, photos, tmp_path, indexed, monkeypatch):
    monkeypatch.setattr(Scheduler, "is_idle", False)
    client = serve(photos, cache_dir=tmp_path / "cache", shared_cache=0)
    warm(photos, tmp_path / "cache")
    eventually(lambda: pixels(client) and any(indexed))


@pytest.mark.heavy
@pytest.mark.parametrize(("data", "count"), [("photos/clothing/train", 1000), ("images/exif", 9)])
def test_cold_indexed_and_decoded_give_the_same_bytes_on_real_photos(serve, indexed, data, count):
    source = fs.ImageFolder(shared_data(data), classes=[])
    cold = pixels(serve(fs.Pipeline(source, RECIPE), jpeg_index=False))
    assert pixels(ready(serve(fs.Pipeline(source, RECIPE)), count)) == cold
    assert sum(indexed) > 0.9 * count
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
