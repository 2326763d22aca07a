"""`aspect_buckets`, as trainers see it."""

import json
import os

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline
import feedline_server as fs
from feedline_server.sources import remembered
from feedline_server.sources.folders import image_folder
from feedline_server.steps.stages.decoding import DecodeStage
from tests.api.status.watching import route
from tests.folders import noise, numbers_in, save

pytestmark = pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")

BUCKETS = [(16, 8), (12, 12), (8, 16)]
SIZES = [(41, 19), (30, 32), (20, 44), (6, 13), (33, 30)]
OWN_BUCKET = [BUCKETS[number] for number in (0, 1, 2, 2, 1)]
COUNT, BAD = 63, 11


def picture(number):
    pixels = noise(*SIZES[number % len(SIZES)], seed=number)
    pixels[..., :2] = divmod(number, 256)
    return pixels


def write_pictures(root, count=COUNT):
    for number in range(count):
        save(root / f"{number:04}.png", picture(number))
    return fs.ImageFolder(root)


def bucketed(source, *later, crop="center", group_size=12, **options):
    return fs.Pipeline(source, [fs.AspectBuckets(sizes=BUCKETS, crop=crop, group_size=group_size), *later], **options)


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    def serve(threads):
        source = write_pictures(root := tmp_path_factory.mktemp("photos"))
        (root / f"{BAD:04}.png").write_bytes(b"no image")
        pipelines = {"train": bucketed(source, fs.RandomFlip(), crop="random"), "fine": bucketed(source, group_size=2)}
        return fs.serve(pipelines, threads=threads, cache_dir=tmp_path_factory.mktemp("cache"))

    with serve(2) as one, serve(1) as other, feedline.connect(one.target) as a, feedline.connect(other.target) as b:
        a.server = one
        yield a, b


def rows_of(steps):
    batches = [batch for step in steps for batch in step]
    return [
        (b.ids[row], b.features.shape[1:], b.features[row].tobytes()) for b in batches for row in b.valid.nonzero()[0]
    ]


layouts = st.integers(1, 4).flatmap(lambda ranks: st.tuples(st.just(ranks), st.integers(2, 12 // ranks)))


@hypothesis.settings(max_examples=5)
@given(layouts, layouts, st.sampled_from(["keep", "pad"]), st.booleans(), st.integers(1, 5))
def test_a_step_has_one_bucket_and_rows_depend_on_no_layout(clients, first, second, remainder, shuffle, cut):
    def ranks(client, world_size, batch_size, **options):
        options |= {"batch_size": batch_size, "world_size": world_size, "shuffle": shuffle, "_masked": True}
        return [client.stream("train", rank=rank, **options) for rank in range(world_size)]

    expected = rows_of(ranks(clients[0], 1, 12))
    assert sorted(number for number, _, _ in expected) == sorted({*range(COUNT)} - {BAD})
    streams = ranks(clients[0], *first)
    before = [[*map(next, streams)] for _ in range(cut)]
    after = [*zip(*ranks(clients[1], *second, state=streams[0].state_dict(), remainder=remainder), strict=True)]
    assert rows_of(before + after) == expected
    for step in before + after:
        (shape,) = {batch.features.shape[1:3] for batch in step}
        assert shape in BUCKETS
        assert all(numbers_in(batch.features).tolist() == batch.ids.tolist() for batch in step)


def test_a_stream_fails_over_within_a_group(clients, tmp_path):
    source = write_pictures(root := tmp_path / "photos")
    (root / f"{BAD:04}.png").write_bytes(b"no image")
    expected = rows_of([clients[0].stream("train", batch_size=5, epochs=2)])
    with (
        fs.serve({"train": bucketed(source, fs.RandomFlip(), crop="random")}, cache_dir=tmp_path / "cache") as doomed,
        feedline.connect([doomed.target, clients[0].server.target]) as client,
    ):
        stream = client.stream("train", batch_size=5, epochs=2)
        before = [next(stream) for _ in range(4)]
        doomed.stop()
        assert rows_of([before, stream]) == expected


def test_only_the_images_left_over_miss_their_nearest_bucket_and_others_in_each_epoch(clients):
    missed = [set() for _ in range(6)]
    for batch in clients[0].stream("fine", batch_size=2, epochs=len(missed)):
        missed[batch.epoch] |= {
            n for n in batch.ids.tolist() if OWN_BUCKET[n % len(SIZES)] != batch.features.shape[1:3]
        }
    assert max(map(len, missed)) <= len(BUCKETS) - 1
    assert set.union(*missed)
    assert not set.intersection(*missed)
    assert "images come in groups of 2, in 3 buckets" in clients[0].server.summary


def test_a_peek_and_the_status_page_show_one_small_group(clients):
    assert len(clients[0].peek("fine").ids) == 2
    assert 1 <= len(route(clients[0].server, "/samples.json?pipeline=fine")["samples"]) <= 2


@pytest.mark.usefixtures("both_transports")
def test_an_image_covers_its_bucket_as_in_pillow(serve, tmp_path):
    for number, size in enumerate([(300, 420), (420, 300), (90, 100)]):
        save(tmp_path / f"{number}.png", np.array(Image.fromarray(noise(9, 9, number)).resize(size[::-1])))
    client = serve(fs.Pipeline(fs.ImageFolder(tmp_path), [fs.AspectBuckets(256, multiple=32, group_size=1)]))
    served = {batch.ids[0]: batch.features[0] for batch in client.stream(batch_size=1)}
    for number, (resized, window) in enumerate(
        [((314, 224), (13, 0, 301, 224)), ((224, 314), (0, 13, 224, 301)), ((284, 256), (14, 0, 270, 256))]
    ):
        expected = Image.open(tmp_path / f"{number}.png").resize(resized, Image.Resampling.BILINEAR).crop(window)
        np.testing.assert_allclose(served[number], np.array(expected), atol=1)


def test_the_buckets_of_a_size_keep_within_its_area():
    wide = [(448, 576), (384, 640), (320, 768), (256, 1024)]
    assert [*fs.AspectBuckets(512).buckets] == [*(size[::-1] for size in wide[::-1]), (512, 512), *wide]
    assert [fs.AspectBuckets(512).group_size_for(count) for count in (3, 1000, 8191, 10**7)] == [8, 16, 128, 256]


@pytest.mark.heavy
def test_other_steps_work_before_and_after_it(serve, tmp_path):
    source = write_pictures(tmp_path / "photos", 20)
    step = fs.AspectBuckets(sizes=BUCKETS, group_size=4)
    chains = {
        "plain": [step],
        "cached": [fs.Cache(), step],
        "floats": [step, fs.Cast("float32")],
        "painted": [step, fs.RandomSolarize(threshold=0, p=1.0), fs.RandomSolarize(threshold=0, p=1.0)],
        "code": [step, fs.NumpyMap(lambda record: {"image": record["image"] + 0})],
        "views": [step, fs.Views([[], []])],
    }
    others = {
        "turned": fs.Pipeline(source, [fs.NumpyMap(lambda record: {"image": record["image"].swapaxes(0, 1)}), step]),
        "square": fs.Pipeline(source, [fs.CenterCrop(10), step]),
        "even": fs.Pipeline(source, [step, fs.CenterCrop(6)]),
    }
    client = serve({name: fs.Pipeline(source, steps) for name, steps in chains.items()} | others)
    expected = [batch.features for batch in client.stream("plain", batch_size=4)]
    for name in chains:
        for batch, pixels in zip(client.stream(name, batch_size=4), expected, strict=True):
            np.testing.assert_array_equal(batch.features[1] if name == "views" else batch.features, pixels)

    def shapes(name):
        return {n: batch.features.shape[1:3] for batch in client.stream(name, batch_size=4) for n in batch.ids.tolist()}

    assert shapes("plain") == {n: OWN_BUCKET[n % len(SIZES)] for n in range(20)}
    assert shapes("turned") == {n: OWN_BUCKET[n % len(SIZES)][::-1] for n in range(20)}
    assert ({*shapes("square").values()}, {*shapes("even").values()}) == ({(12, 12)}, {(6, 6)})
    assert next(client.load("plain", [["0002.png", "0003.png"]])).features.shape == (2, 8, 16, 3)


def test_masks_and_boxes_follow_their_image(serve, tmp_path):
    rows = []
    for number, (height, width) in enumerate([(32, 16), (16, 40)] * 2):
        (mask := np.zeros((height, width), np.uint8))[4:12, 4:12] = 1
        image = save(tmp_path / f"{number}.png", np.dstack([mask * 255] * 3)).read_bytes()
        rows.append({"image": image, "mask": save(tmp_path / "m.png", mask).read_bytes(), "boxes": [4.0, 4, 12, 12]})
    fields = {"image": {"kind": "image"}, "mask": {"kind": "mask"}, "boxes": {"kind": "boxes"}}
    client = serve(bucketed(fs.Rows(rows), group_size=2, fields=fields, features={"pixel_values": "image"}))
    for (features, labels), left in zip(client.stream(batch_size=2, shuffle=False), (2, 0), strict=True):
        assert labels["boxes"].tolist() == [[[left, 2, left + 4, 6]]] * 2
        np.testing.assert_array_equal(labels["mask"], features["pixel_values"][..., 0] > 127)
        assert labels["mask"][:, 2:6, left : left + 4].sum() == labels["mask"].sum() == 32


def test_a_restart_measures_the_images_again_only_if_a_file_has_changed(serve, tmp_path, monkeypatch):
    """Only the orientation changes, in a file that the fingerprint knows by its name and size alone."""
    measured, measure = [], DecodeStage.sizes_before_buckets
    monkeypatch.setattr(DecodeStage, "sizes_before_buckets", lambda *given: measured.append(1) or measure(*given))
    monkeypatch.setattr(remembered, "LEAST_COSTLY_SAMPLES", 1)
    monkeypatch.setattr(image_folder, "sample_of", lambda count, size: [])

    def start(orientation):
        (exif := Image.Exif())[0x0112] = orientation
        os.utime(save(tmp_path / "0.jpg", noise(20, 40), exif=exif), (orientation, orientation))
        measured.clear()
        return serve(bucketed(fs.ImageFolder(tmp_path))).peek().features.shape[1:3], len(measured)

    assert [start(1), start(1), start(6)] == [((8, 16), 1), ((8, 16), 0), ((16, 8), 1)]


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        (["aspect_buckets"], {}, "either size or sizes"),
        ([{"aspect_buckets": 224}], {}, "no multiple of 64"),
        ([{"aspect_buckets": {"sizes": [[8, 16], [16, 32]]}}], {}, "same aspect ratio"),
        ([{"aspect_buckets": 64}] * 2, {}, "only once"),
        ([{"aspect_buckets": 64}, "cache"], {}, "aspect_buckets"),
        ([{"views": [[{"aspect_buckets": 64}]]}], {}, "Put it before `views`"),
        ([{"aspect_buckets": 64}], {"shuffle": {"block": 2}}, "use `shuffle: true`"),
    ],
)
def test_a_mistake_is_explained(serve, tmp_path, steps, options, message):
    write_pictures(tmp_path / "photos", 2)
    pipeline = {"source": {"type": "image_folder", "path": "photos"}, "steps": steps, **options}
    (tmp_path / "pipelines.yaml").write_text(json.dumps({"pipelines": {"train": pipeline}}))
    with pytest.raises(fs.PipelineError, match=message):
        serve(tmp_path / "pipelines.yaml")
