"""Several views of one image."""

import itertools

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.kernels.loading import load_kernel
from tests.folders import file_of, label_of, numbered, numbers_in, save
from tests.steps.test_boxes import DECLARED, check_against_pixels, scenes

CROPS = [fs.View([fs.RandomCrop(12), fs.RandomFlip()], count=2), fs.View([fs.RandomResizedCrop(6)], count=3)]


def test_each_view_is_of_the_same_sample_with_draws_of_its_own(serve, folder):
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.Views(CROPS)]))
    assert [spec.shape for spec in client.pipelines()["train"].features] == [(12, 12, 3)] * 2 + [(6, 6, 3)] * 3
    batch = next(client.stream(batch_size=40))
    assert batch.labels.tolist() == [label_of(number, 40) for number in batch.ids]
    for view in batch.features:
        np.testing.assert_array_equal(numbers_in(view), batch.ids)
    for one, other in (*itertools.combinations(batch.features[:2], 2), *itertools.combinations(batch.features[2:], 2)):
        assert (one == other).all(axis=(1, 2, 3)).sum() <= 1
    assert client.labels().tolist() == [label_of(number, 40) for number in range(40)]


def test_views_are_keyed_and_a_greater_count_moves_none(serve, folder):
    more = [fs.View(CROPS[0].steps, count=3), CROPS[1]]
    pipelines = {
        name: fs.Pipeline(fs.ImageFolder(folder), [fs.Views(v)]) for name, v in {"a": CROPS, "b": more}.items()
    }
    client = serve(pipelines, shared_cache=0)
    first, second = (batch.features for batch in client.stream("a", batch_size=40, epochs=2, shuffle=False))
    pieces = [batch.features for batch in client.stream("b", batch_size=7, shuffle=False)]
    for number, there in enumerate((0, 1, 3, 4, 5)):
        np.testing.assert_array_equal(np.concatenate([piece[there] for piece in pieces]), first[number])
        assert not np.array_equal(first[number], second[number])
    assert not np.array_equal(next(client.stream("a", batch_size=40, shuffle=False, seed=1)).features[0], first[0])


def test_a_file_is_decoded_once_for_all_views(serve, folder, monkeypatch):
    client, kernel, formats = serve(fs.Pipeline(fs.ImageFolder(folder), [fs.Views(CROPS)])), type(load_kernel()), []

    def render(self, images, *arguments, real=kernel.render, **options):
        formats.extend(image.format for image in images)
        return real(self, images, *arguments, **options)

    monkeypatch.setattr(kernel, "render", render)
    client.peek(batch_size=40)
    assert (formats.count("PNG"), formats.count("RAW")) == (40, 5 * 40)


def test_large_photos_are_held_whole_only_a_few_at_a_time(serve, tmp_path, monkeypatch):
    first = save(tmp_path / "0.jpg", np.zeros((1500, 2000, 3), np.uint8))
    for number in range(1, 20):
        (tmp_path / f"{number}.jpg").hardlink_to(first)
    chains = {"views": [fs.Views(CROPS)], "crop": [fs.RandomCrop(8)]}
    client = serve({name: fs.Pipeline(fs.ImageFolder(tmp_path), chain) for name, chain in chains.items()}, threads=1)
    kernel, counts = type(load_kernel()), []

    def render(self, images, *arguments, real=kernel.render, **options):
        counts.append(len(images))
        return real(self, images, *arguments, **options)

    monkeypatch.setattr(kernel, "render", render)
    client.peek("views", 20)
    assert max(counts) == (64 << 20) // (1500 * 2000 * 3)
    client.peek("crop", 20)
    assert max(counts) == 20


def test_a_view_has_the_pixels_that_its_steps_give_alone(serve, folder):
    before, own, after = [fs.Resize(16)], [[], [fs.CenterCrop(10), fs.Resize(7)]], [fs.RandomFlip(1)]
    chains = {"views": [fs.Views(own)], "cached": [fs.Views(own), fs.Cache()], "v0": own[0], "v1": own[1]}
    client = serve({name: fs.Pipeline(fs.ImageFolder(folder), before + c + after) for name, c in chains.items()})
    for name, number in itertools.product(("views", "cached"), (0, 1)):
        np.testing.assert_array_equal(client.peek(name).features[number], client.peek(f"v{number}").features)


def test_each_view_has_its_own_masks_and_boxes(serve):
    with_mask = fs.NumpyMap(lambda record: record | {"mask": record["image"][..., 0]})
    fields = DECLARED | {"mask": {"kind": "mask"}, "boxes": DECLARED["boxes"] | {"pad_to": 3}}
    views = fs.Views([fs.View([fs.RandomCrop(24), fs.RandomFlip()], count=2), [fs.RandomCrop(40)]])
    batch = serve(scenes([with_mask, views], fields)).peek(batch_size=12)
    for number, images in enumerate(batch.features):
        boxes, labels, masks = (batch.labels[name][number] for name in ("boxes", "labels", "mask"))
        assert boxes.shape == (12, 3, 4)
        check_against_pixels(images, boxes, labels, batch.lengths[f"boxes.{number}"])
        np.testing.assert_array_equal(masks, images[..., 0])
    assert batch.lengths["boxes.0"].tolist() != batch.lengths["boxes.1"].tolist()


def test_users_code_runs_in_a_view_and_after_them(serve, folder):
    def turn(record, rng):
        return record | {"image": np.rot90(record["image"], turns := rng.integers(4)), "turns": turns}

    views = fs.Views([fs.View([fs.CenterCrop(8), fs.NumpyMap(turn)], count=2)])
    stack = fs.NumpyMap(lambda record: record | {"image": np.stack(record["image"])})
    client = serve(fs.Pipeline(fs.ImageFolder(folder), [views, stack], labels="turns"))
    images, turns = client.peek(batch_size=5)
    assert (images.shape, turns[0].tolist() != turns[1].tolist()) == ((5, 2, 8, 8, 3), True)
    for view in (0, 1):
        np.testing.assert_array_equal(images[0, view], np.rot90(numbered(0)[6:14, 8:16], turns[view][0]))


def test_a_rare_change_of_a_shared_field_is_not_lost(serve):
    def pipeline(name):
        rare = fs.NumpyMap(lambda record: record | {name: record["label"] + (record["n"] == 1)})
        rows = fs.Rows([{"image": numbered(0), "n": n, "label": 0, "note": "a", "x": np.nan} for n in range(40)])
        return fs.Pipeline(rows, [fs.DecodeImage(), fs.Views([fs.View([rare], count=2)])], labels=name)

    client = serve({name: pipeline(name) for name in ("label", "own")})
    assert [view.tolist() for view in client.peek("own", 3).labels] == [[0, 1, 0]] * 2
    with pytest.raises(feedline.BadDataError, match="changed \"label\" of 'rows:1'"):
        client.peek("label", 3)


def test_masks_and_boxes_that_a_view_makes_follow_its_later_steps(serve):
    def annotate(record):
        return record | {"mask": record["image"][..., 0], "boxes": np.array([[0, 0, 2, 4], [0, 0, 8, 2]])}

    rows = fs.Rows([{"image": numbered(0)[:8, :8], "tags": [5, 6]}])
    views = fs.Views([fs.View([fs.NumpyMap(annotate), fs.CenterCrop((8, 4)), fs.RandomFlip(1), fs.ConvertBoxes()])])
    fields = {"image": {"kind": "image"}, "mask": {"kind": "mask"}, "boxes": {"kind": "boxes", "per_box": "tags"}}
    (images,), labels = serve(fs.Pipeline(rows, [views], fields=fields, features="image")).peek()
    np.testing.assert_array_equal(labels["mask"][0], images[..., 0])
    assert (labels["boxes"][0].tolist(), labels["tags"][0].tolist()) == ([[[0, 0, 4, 2]]], [[6]])


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_a_bad_sample_gives_all_its_views_to_one_filler(serve, folder):
    file_of(folder, 1).write_bytes(b"")
    batch = next(
        serve(fs.Pipeline(fs.ImageFolder(folder), [fs.Views(CROPS)])).stream(
            batch_size=3, shuffle=False, remainder="pad"
        )
    )
    assert batch.valid.tolist() == [True, False, True]
    assert [numbers_in(view).tolist() for view in batch.features] == [batch.ids.tolist()] * 5


def test_a_change_within_a_view_changes_the_fingerprint(serve, folder):
    views = [fs.Views([fs.View([fs.RandomCrop(8), fs.RandomFlip(p)], count=2)]) for p in (0.5, 0.4)]
    client = serve({f"p{n}": fs.Pipeline(fs.ImageFolder(folder), [step]) for n, step in enumerate(views)})
    assert len({info.output_fingerprint for info in client.pipelines().values()}) == 2


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ([fs.Views([[fs.Resize(8)]]), fs.RandomFlip()], "Each view has boxes of its own"),
        ([fs.Views([[fs.Resize(8)]]), fs.ConvertBoxes()], "put this step within each view"),
        ([fs.Resize(8), fs.Normalize(0.5, 0.5), fs.Views([[]])], "Put that step after `views`"),
        ([fs.Views([[fs.Resize(8)]])] * 2, "only once"),
        ([fs.Views([[fs.RandomCrop(8)]]), fs.Cache()], "cannot come after random_crop"),
        ([fs.Views([[fs.RandomFlip()]])], "differ in size"),
        ([fs.Resize(8), fs.Views([[], [fs.NumpyMap(lambda r: r | {"n": 1})]])], r'views\[0\] has no field "n"'),
    ],
)
def test_mistakes_are_named_at_start_up(serve, chain, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(scenes(chain))


@pytest.mark.parametrize(
    ("views", "message"),
    [([], "from 1 to 256"), ([["cache"]], "cache cannot be a step of one view"), (["random_flip"], "expected options")],
)
def test_what_is_no_list_of_views_is_refused(views, message):
    with pytest.raises(ValueError, match=message):
        fs.Views(views)
