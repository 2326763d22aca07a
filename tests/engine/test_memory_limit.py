"""Servers that are held to their --memory, on data whose mean size says little about its largest samples."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline
from tests.capped import capped_server, run_capped
from tests.folders import save

pytestmark = pytest.mark.heavy
HEIGHT, WIDTH = 3000, 4000


def pipeline_file(folder, text):
    (path := folder / "pipelines.yaml").write_text("pipelines:\n train:\n" + text)
    return path


def copies(original, names):
    for name in names:
        os.link(original, original.with_name(name))


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """A folder with 48 black BMPs of 36 MB, which take no room on the disk, before 6,000 tiny JPEGs."""
    root = tmp_path_factory.mktemp("skewed")
    copies(save(root / "photos" / "b0000.jpg"), (f"b{number:04}.jpg" for number in range(1, 6000)))
    size = 54 + 3 * HEIGHT * WIDTH
    with (large := root / "photos" / "a00.bmp").open("wb") as file:
        file.write(struct.pack("<2sI4xIIiiHH24x", b"BM", size, 54, 40, WIDTH, HEIGHT, 1, 24))
        file.truncate(size)
    copies(large, (f"a{number:02}.bmp" for number in range(1, 48)))
    return root


def test_large_files_before_tiny_ones_are_served_in_order(skewed):
    path = pipeline_file(skewed, "  source: {type: image_folder, path: photos}\n  steps: [center_crop: {size: 8}]")
    with capped_server(path, "--threads", 2) as server, feedline.connect(server.target, timeout=20) as client:
        batches = list(islice(client.stream(batch_size=64, shuffle=False), 3))
    assert np.concatenate([batch.ids for batch in batches]).tolist() == list(range(192))
    assert np.concatenate([batch.features[:, 0, 0, 0] for batch in batches]).tolist() == [0] * 48 + [128] * 144


def test_large_files_before_tiny_ones_are_checked(skewed):
    path = pipeline_file(skewed, "  source: {type: image_folder, path: photos}\n  steps: [center_crop: {size: 8}]")
    result = run_capped("check", path, mib=1000)
    assert result.returncode == 0, result.stderr
    assert "6,048" in result.stdout


def test_large_cells_before_tiny_ones_are_served_or_refused_by_the_batch(tmp_path):
    schema = pa.schema({"blob": pa.binary()})
    with pq.ParquetWriter(tmp_path / "cells.parquet", schema, compression="zstd", use_dictionary=False) as writer:
        for number in range(96):
            writer.write_table(pa.table({"blob": [bytes([number]) * 4_000_000]}))
        writer.write_table(pa.table({"blob": [b"tiny"] * 200_000}))
    path = pipeline_file(tmp_path, "  source: {type: parquet, path: cells.parquet}\n  features: blob")
    with (
        capped_server(path, "--threads", 2, "--cache-dir", tmp_path / "cache", mib=1000) as server,
        feedline.connect(server.target, timeout=20) as client,
    ):
        with client.stream(batch_size=4, shuffle=False) as stream:
            found = [(blob[-1], len(blob)) for batch in islice(stream, 300) for blob in batch.features]
        assert found == [(number, 4_000_000) for number in range(96)] + [(ord("y"), 4)] * 1104
        with pytest.raises(feedline.InvalidRequestError, match=r"a batch of 96 rows would take .* lower batch_size"):
            next(client.stream(batch_size=96, shuffle=False))


def test_a_batch_that_one_long_row_would_pad_is_refused_before_it_is_allocated(tmp_path):
    rows = [np.arange(1_000_000 if number == 100 else 3) for number in range(2000)]
    pq.write_table(pa.table({"tokens": rows}), tmp_path / "tokens.parquet")
    path = pipeline_file(tmp_path, "  source: {type: parquet, path: tokens.parquet}\n  features: tokens")
    with capped_server(path, "--threads", 2) as server, feedline.connect(server.target, timeout=20) as client:
        with pytest.raises(feedline.InvalidRequestError, match=r"length 1,000,000 in 'tokens.parquet:100'.*pad_to"):
            next(client.stream(batch_size=256, shuffle=False))
        widths = [batch.features.shape[1] for batch in islice(client.stream(batch_size=16, shuffle=False), 9)]
    assert widths == [3] * 6 + [1_000_000] + [3] * 2


def test_photos_that_are_loaded_at_their_own_size_are_refused_before_they_are_decoded(tmp_path):
    photo = save(tmp_path / "photos" / "large.jpg", np.full((HEIGHT, WIDTH, 3), 200, np.uint8))
    path = pipeline_file(tmp_path, "  source: {type: on_request, path: photos}")
    with capped_server(path, "--threads", 2) as server, feedline.connect(server.target, timeout=20) as client:
        for item in (photo.name, photo.read_bytes()):
            with pytest.raises(feedline.InvalidRequestError, match="a batch of 24 rows would take 824"):
                next(client.load("train", [[item] * 24]))
        assert next(client.load("train", [[photo.name] * 4])).features.shape == (4, HEIGHT, WIDTH, 3)


CROWDED = """
import numpy as np, feedline_server as fs
table = np.ones(250 << 20, np.uint8)  # The server and each worker hold as much as TensorFlow would take.
def volume(row): return {"x": np.full(15 << 20, row["x"] * table[0], np.uint8)}
pipelines = {
    "volumes": fs.Pipeline(fs.Rows([{"x": x} for x in range(32)]), [fs.NumpyMap(volume)]),
    "photos": fs.Pipeline(fs.ImageFolder("photos"), [fs.CenterCrop(1024)]),
}
"""


def test_trainers_with_the_largest_batches_share_the_memory_with_large_workers(skewed):
    def train(name, size, seed):
        with feedline.connect(server.target, timeout=60) as client:
            batches = islice(client.stream(name, batch_size=size, shuffle=False, seed=seed), 2)
            return [number for batch in batches for number in batch.ids.tolist()]

    (path := skewed / "pipelines.py").write_text(CROWDED)
    names, sizes = ["volumes"] * 3 + ["photos"] * 2, [16, 8, 2, 8, 2]
    with capped_server(path, "--threads", 2, seconds=120) as server, ThreadPoolExecutor(5) as trainers:
        assert list(trainers.map(train, names, sizes, range(5))) == [[*range(2 * size)] for size in sizes]


LEAST_MIB = 928  # With two threads.


@pytest.mark.parametrize("steps", ["center_crop: {size: 8}", "cache, center_crop: {size: 8}"])
def test_a_picture_that_memory_has_no_room_to_decode_is_refused_by_its_name(tmp_path, steps):
    copies(save(tmp_path / "photos" / "000.jpg"), (f"{number:03}.jpg" for number in range(1, 200)))
    Image.new("RGB", (12_000, 12_000)).save(tmp_path / "photos" / "101.png", compress_level=1)
    path = pipeline_file(tmp_path, f"  source: {{type: image_folder, path: photos}}\n  steps: [{steps}]")
    with (
        capped_server(path, "--threads", 2, "--cache-dir", tmp_path / "cache", mib=LEAST_MIB) as server,
        feedline.connect(server.target, timeout=30) as client,
        pytest.raises(feedline.FeedlineError, match=r"'101\.png' would take up to \S+ MiB .* raise its --memory"),
    ):
        list(client.stream(batch_size=32, shuffle=False))


LOADED = """
import numpy as np, feedline_server as fs
table = np.ones(320 << 20, np.uint8)  # The server holds as much as TensorFlow would take.
pipelines = {
    "large": fs.Pipeline(fs.ImageFolder("large"), [fs.Cache(), fs.CenterCrop(8)]),
    "small": fs.Pipeline(fs.ImageFolder("small"), [fs.Resize(1024)]),
    "uploads": fs.Pipeline(fs.OnRequest("small"), [fs.CenterCrop(8)]),
}
"""


def test_a_fill_of_large_pictures_the_largest_batches_and_uploads_share_the_least_memory(tmp_path):
    def rows(name):
        with feedline.connect(server.target, timeout=60) as client:
            if name == "uploads":
                return sum(len(batch.ids) for batch in client.load(name, [[upload]] * 28))
            return sum(len(batch.ids) for batch in client.stream(name, batch_size=14 if name == "small" else 2))

    copies(save(tmp_path / "large" / "0.png", np.zeros((HEIGHT, WIDTH, 3), np.uint8)), ["1.png", "2.png", "3.png"])
    copies(save(tmp_path / "small" / "0.jpg", np.zeros((64, 64, 3), np.uint8)), (f"{n}.jpg" for n in range(1, 28)))
    upload = save(tmp_path / "upload.bmp", np.zeros((1000, 1000, 3), np.uint8)).read_bytes()
    (path := tmp_path / "pipelines.py").write_text(LOADED)
    flags = "--threads", 2, "--cache-dir", tmp_path / "cache"
    with capped_server(path, *flags, mib=LEAST_MIB, seconds=120) as server, ThreadPoolExecutor(7) as trainers:
        assert list(trainers.map(rows, ["large", *["small", "uploads"] * 3])) == [4, *[28] * 6]
