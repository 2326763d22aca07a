"""Pictures that differ, and have equal names and sizes."""

import json
import os
import wave

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.sources.folders import image_files
from tests.folders import save

COUNT = 12


def pictures(root, changed=()):
    names = [f"{number % 2}/{number:02}.bmp" for number in range(COUNT)]
    for number, name in enumerate(names):
        pixels = np.full((4, 4, 3), number, np.uint8)
        pixels[2, 2, 1] += number in changed
        save(root / "photos" / name, pixels)
    (root / "list.csv").write_text("file,weight\n" + "".join(f"photos/{name},1\n" for name in names))
    images = [{"id": number, "file_name": f"photos/{name}"} for number, name in enumerate(names)]
    boxes = [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [0, 0, 2, 2]}]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "dot"}]}
    (root / "coco.json").write_text(json.dumps(coco))
    for number in range(COUNT):
        (root / "sounds").mkdir(exist_ok=True)
        with wave.open(str(root / f"sounds/{number:02}.wav"), "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(np.full(160, number + (number in changed), "<i2").tobytes())
    return root


PIPELINES = {
    "folder": lambda root: fs.Pipeline(fs.ImageFolder(root / "photos")),
    "cached": lambda root: fs.Pipeline(fs.ImageFolder(root / "photos"), [fs.Resize(4), fs.Cache()]),
    "mix": lambda root: fs.Pipeline(fs.Mix([fs.ImageFolder(root / "photos")] * 2)),
    "file names": lambda root: fs.Pipeline(fs.Csv(root / "list.csv"), [fs.DecodeImage("file")]),
    "coco": lambda root: fs.Pipeline(fs.Coco(root / "coco.json")),
    "sounds": lambda root: fs.Pipeline(fs.AudioFolder(root / "sounds")),
}


@pytest.mark.parametrize("kind", PIPELINES)
def test_a_state_fits_a_copy_and_no_other_content(serve, tmp_path, kind):
    first, copy, other = (
        serve(PIPELINES[kind](pictures(tmp_path / name, changed)), threads=1)
        for name, changed in {"first": (), "copy": (), "other": (7,)}.items()
    )
    state = next(first.stream(batch_size=2, seed=1)).state
    assert next(copy.stream(batch_size=2, state=state)).state["position"] == 4
    with pytest.raises(feedline.StateMismatchError, match="recordings" if kind == "sounds" else "content"):
        other.stream(batch_size=2, state=state)


def test_a_large_folder_counts_by_a_sample(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "_SMALL_FILES", 4)
    monkeypatch.setattr(image_files, "_MOST_SAMPLED", 3)
    state = next(serve(pictures(tmp_path / "first") / "photos").stream(batch_size=2)).state
    with pytest.raises(feedline.StateMismatchError, match="other content"):
        serve(pictures(tmp_path / "other", range(1, COUNT, 2)) / "photos").stream(batch_size=2, state=state)


def test_the_sample_never_changes_since_states_depend_on_it():
    assert image_files.sample_of(5000, 20_000) == list(range(5000))
    assert image_files.sample_of(255_001, 100_000) == list(range(0, 255_001, 1000))
    assert image_files.sample_of(71, 10 << 20) == list(range(0, 71, 10))


def test_a_stream_takes_batches_from_only_one_of_two_such_servers(serve, tmp_path):
    roots = pictures(tmp_path / "first"), pictures(tmp_path / "other", range(COUNT))
    targets = [serve(PIPELINES["folder"](root)).server.target for root in roots]
    with feedline.connect(targets) as client, pytest.warns(match="the content of the image files"):
        batches = list(client.stream(batch_size=1, epochs=20))
    assert len({int(batch.features[0, 2, 2, 1] - batch.features[0, 0, 0, 1]) for batch in batches}) == 1


def test_a_cache_follows_other_pictures_that_have_even_the_same_times(serve, tmp_path):
    def green_of_the_eighth(changed):
        for path in pictures(tmp_path, changed).rglob("*.bmp"):
            os.utime(path, (1e9, 1e9))
        client = serve(PIPELINES["cached"](tmp_path), threads=1)
        images, _ = next(client.stream(batch_size=COUNT))
        client.server.stop()
        return int(images[images[:, 0, 0, 0] == 7][0, 2, 2, 1])

    assert [green_of_the_eighth(changed) for changed in ((), (7,), ())] == [7, 8, 7]
