"""Caches that were filled while some pictures were misread."""

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.kernels import pillow_decode
from feedline_server.steps.stages import pictures
from tests.folders import noise, save
from tests.kernels.pictures import png
from tests.kernels.test_tiff import tiff


def first_batch(pipeline, cache):
    with fs.serve({"train": pipeline}, cache_dir=cache) as server, feedline.connect(server.target) as client:
        (batch,) = client.stream(batch_size=2, shuffle=True, seed=0)
        return batch.features[batch.ids.argsort()]


@pytest.fixture
def fill_wrongly(tmp_path, monkeypatch):
    """With zeros for all pictures, and as the first release left it."""

    def fill(pipeline):
        with monkeypatch.context() as patch:
            patch.setattr(pillow_decode, "decode", lambda image: np.zeros((6, 8, 3), np.uint8))
            patch.setattr(pictures, "decode_mask", lambda image: np.zeros((6, 8), np.uint8))
            assert not first_batch(pipeline, tmp_path / "cache").any()
        (listing,) = tmp_path.glob("cache/samples/*/unchecked.json")
        listing.unlink()

    return fill


@pytest.mark.parametrize("kind", ["image", "mask"])
def test_misread_pictures_are_cached_anew_and_only_once(tmp_path, fill_wrongly, kind):
    pixels = noise(6, 8)
    save(tmp_path / "data/a.png", pixels if kind == "image" else pixels[..., 0])
    if kind == "image":
        (tmp_path / "data/b.tif").write_bytes(tiff(pixels.astype(np.uint16) << 8, True, photometric="rgb"))
    else:
        (tmp_path / "data/b.png").write_bytes(png(pixels[..., [0, 0, 0]], 16, 2))
    fields = {"image": {"kind": "mask", "dtype": "uint8"}} if kind == "mask" else {}
    pipeline = fs.Pipeline(fs.ImageFolder(tmp_path / "data"), [fs.Cache()], fields=fields, features="image")
    fill_wrongly(pipeline)
    times = []
    for _ in range(2):
        assert np.array_equal(
            first_batch(pipeline, tmp_path / "cache")[1], pixels if kind == "image" else pixels[..., 0]
        )
        times.append({path.stat().st_mtime_ns for path in tmp_path.glob("cache/samples/*/*.pack")})
    assert times[0] == times[1]


@pytest.mark.parametrize("kind", ["image", "mask"])
def test_a_cache_of_ordinary_pictures_is_kept(tmp_path, fill_wrongly, kind):
    for name in "ab":
        save(tmp_path / f"data/{name}.png", noise(6, 8)[..., 0])
    fields = {"image": {"kind": "mask"}} if kind == "mask" else {}
    pipeline = fs.Pipeline(fs.ImageFolder(tmp_path / "data"), [fs.Cache()], fields=fields, features="image")
    fill_wrongly(pipeline)
    assert not first_batch(pipeline, tmp_path / "cache").any()
