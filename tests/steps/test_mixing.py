"""`one_hot`, MixUp and CutMix."""

from dataclasses import replace

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.steps.batch.mixing import Patch, partners_of
from tests.folders import file_of, noise
from tests.steps.test_boxes import DECLARED, scene


def photos(folder, *batch_steps, **options):
    return fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop([12, 16])], batch_steps=batch_steps, **options)


def table(*batch_steps, x=1.0, label=0, features="x", **options):
    return fs.Pipeline(fs.Rows([{"x": x, "label": label}] * 2), batch_steps=batch_steps, features=features, **options)


def flat(count, *batch_steps, **options):
    """Sample `n` has the label `n`, and an image that is `n` all over."""
    rows = [{"x": np.full((20, 30, 1), n, np.float32), "label": n} for n in range(count)]
    return fs.Pipeline(fs.Rows(rows), batch_steps=batch_steps, features="x", **options)


def test_one_hot_labels_keep_their_classes_and_are_smoothed_before_or_after_mixing(serve, folder):
    smooth = fs.OneHot(label_smoothing=0.3)
    client = serve(
        {
            "train": photos(folder, smooth),
            "wider": photos(folder, fs.OneHot(5)),
            "before": photos(folder, smooth, fs.MixUp()),
            "after": photos(folder, fs.MixUp(), smooth),
            "test": replace(photos(folder, smooth), source=fs.ImageFolder(folder / "class0", classes_from="train")),
            "both": table(fs.OneHot(2), label=1, features=["x", "label"]),
            "column": table(fs.OneHot(3), label=[2]),
            "multi": table(fs.MixUp(), label=[1, 0, 1]),
        }
    )
    info, numbers = client.pipelines()["train"], client.labels("train")
    assert (str(info.labels), info.classes) == ("float32[3]", ["class0", "class1", "class2"])
    assert client.peek("train", 40).labels == pytest.approx(np.where(np.eye(3)[numbers], 0.8, 0.1))
    assert np.array_equal(client.peek("wider", 40).labels, np.eye(5)[numbers])
    assert client.peek("before", 40).labels == pytest.approx(client.peek("after", 40).labels, abs=1e-6)
    assert client.peek("test").labels is None
    features, labels = client.peek("both", 1)
    assert (features["label"].tolist(), labels.tolist()) == ([1], [[0, 1]])
    assert client.peek("column", 1).labels.tolist() == [[0, 0, 1]]
    assert client.peek("multi").labels == pytest.approx(np.array([[1, 0, 1]] * 2))


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_valid_rows_are_mixed_with_each_other_alone_and_shared_rows_stay_as_they_are(serve, folder):
    file_of(folder, 3).write_bytes(b"no image")
    client = serve(
        {"plain": photos(folder), "mixup": photos(folder, fs.MixUp(4)), "cutmix": photos(folder, fs.CutMix(4))}
    )
    plain, mixed, cut, again = (
        list(client.stream(name, batch_size=32, remainder="pad")) for name in ("plain", "mixup", "cutmix", "mixup")
    )
    for before, blended, patched, repeated in zip(plain, mixed, cut, again, strict=True):
        assert np.array_equal(blended.features, repeated.features)
        valid, hot = before.valid, np.eye(3)[before.labels]
        own, other = before.features[valid].astype(float), np.roll(before.features[valid], 1, axis=0)
        own_labels, other_labels = hot[valid], np.roll(hot[valid], 1, axis=0)
        for batch in (blended, patched):
            assert np.array_equal(batch.features[~valid], before.features[~valid])
            assert np.array_equal(batch.labels[~valid], hot[~valid])
        kept = (blended.labels[valid] * own_labels).sum(axis=1).min()
        assert 0 < kept < 1
        assert blended.labels[valid] == pytest.approx(kept * own_labels + (1 - kept) * other_labels, abs=1e-6)
        assert np.abs(blended.features[valid] - (kept * own + (1 - kept) * other)).max() <= 1
        inside = (patched.features[valid] != own).any(axis=(0, 3))
        assert inside.any()
        assert np.array_equal(patched.features[valid], np.where(inside[..., None], other, own))
        taken = inside.mean()
        assert patched.labels[valid] == pytest.approx((1 - taken) * own_labels + taken * other_labels, abs=1e-6)
    assert not all(batch.valid.all() for batch in plain)


def test_each_batch_draws_whether_and_how_it_is_mixed(serve):
    step = fs.MixUpOrCutMix(50, 1, num_classes=1200, p=0.75, cutmix_p=1 / 3)
    client = serve(flat(1200, step))
    ranks = [list(client.stream(batch_size=2, rank=rank, world_size=2)) for rank in range(2)]
    kinds, shares = [], []
    for batch in (*ranks[0], *ranks[1]):
        assert batch.features.mean(axis=(1, 2, 3)) == pytest.approx(batch.labels @ np.arange(1200), rel=1e-4)
        shares.append(batch.labels[0, batch.ids[0]])
        kinds.append("none" if shares[-1] == 1 else "cut" if np.ptp(batch.features[0]) else "blend")
    assert [kinds.count(kind) / 600 for kind in ("none", "cut", "blend")] == pytest.approx([0.25, 0.25, 0.5], abs=0.06)
    blends = np.array(shares)[np.array(kinds) == "blend"]
    assert (blends.std(), len(set(blends))) == (pytest.approx(0.05, abs=0.01), len(blends))


def test_all_images_among_the_features_are_mixed_alike_and_the_rest_passes(serve):
    def sample(n):
        image = noise(8, 10, n)
        return {"a": image, "b": image.transpose(2, 0, 1).astype(np.float16), "words": ["w"] * n, "label": n}

    client = serve(fs.Pipeline(fs.Rows([sample(1), sample(2)]), batch_steps=[fs.CutMix(50, num_classes=3)]))
    batch = client.peek()
    assert 0 < batch.labels[0, 1] < 1
    assert np.array_equal(batch.features["a"], batch.features["b"].transpose(0, 2, 3, 1))
    assert batch.lengths["words"].tolist() == [1, 2]


@pytest.mark.parametrize("step", [fs.MixUp(50), fs.CutMix(50)], ids=["mixup", "cutmix"])
def test_views_are_mixed_alike_whatever_steps_have_made_of_them(serve, folder, step):
    crop, scaled = fs.RandomCrop([12, 16]), fs.Normalize(0.5, 0.25)
    views = [[crop], [crop, scaled, fs.RandomErasing(1)], [crop, fs.Grayscale(), scaled, fs.Cast("float16")]]
    plain = fs.Pipeline(fs.ImageFolder(folder), [fs.Views(views)])
    client = serve({"plain": plain, "mixed": replace(plain, batch_steps=[step])})
    before, after = (next(client.stream(name, batch_size=8)) for name in ("plain", "mixed"))
    kept = (after.labels * np.eye(3)[before.labels]).sum(axis=1).min()
    if isinstance(step, fs.CutMix):
        kept = (after.features[0] == before.features[0]).all(axis=(0, 3))[..., None]
    assert 0 < np.mean(kept) < 1
    for own, mixed, tolerance in zip(before.features, after.features, (1, 1e-6, 1e-3), strict=True):
        assert (mixed.dtype, mixed.shape) == (own.dtype, own.shape)
        exact = own.astype(float)
        assert np.abs(mixed - (kept * exact + (1 - kept) * np.roll(exact, 1, axis=0))).max() <= tolerance


def test_items_are_only_mixed_together_with_their_labels(serve, folder):
    client = serve({"train": photos(folder, fs.MixUp(50, num_classes=3)), "hot": photos(folder, fs.OneHot())})
    images = [file_of(folder, n).read_bytes() for n in range(2)]
    (batch,) = client.load("train", [[{"image": image, "label": n} for n, image in enumerate(images)]])
    assert batch.labels[:, :2] == pytest.approx(np.full((2, 2), 0.5), abs=0.2)
    with pytest.raises(feedline.InvalidRequestError, match="a dict with its label"):
        next(client.load("train", [(["class0/0000.png"], [2])]))
    with pytest.raises(feedline.BadDataError, match="needs one field as the labels"):
        next(client.load("train", [(images, [0, 1])]))
    assert next(client.load("hot", [images])).labels is None


def test_a_label_that_is_no_class_names_its_sample(serve):
    labels = {"high": 3, "negative": -1, "fraction": 0.5, "infinite": float("inf")}
    pipelines = {name: table(fs.OneHot(3), label=label) for name, label in labels.items()}
    client = serve(pipelines | {"list": table(fs.OneHot(), label=[0, 2])})
    with pytest.raises(feedline.BadDataError, match=r"the label of 'rows:0' is \[0 2\], not a 0 or a 1 for each class"):
        client.peek("list")
    for name in labels:
        with pytest.raises(feedline.BadDataError, match=r"the label of 'rows:0' is .*, not a class from 0 to 2"):
            client.peek(name)


@pytest.mark.parametrize(("shape", "channels"), [((16, 16, 13), 2), ((13, 16, 16), 0), ((2, 16, 3), 2)])
def test_a_patch_has_all_channels(shape, channels):
    values = np.stack([np.zeros(shape), np.ones(shape)])
    cut = Patch(slice(0, 1), slice(2, 5), 0.5).apply(values, partners_of(2, ()))[0]
    assert np.moveaxis(cut, channels, 0).sum(axis=(1, 2)).tolist() == [3] * shape[channels]


def test_a_column_of_floats_holds_class_numbers_or_shares(serve):
    client = serve(
        {
            "hot": table(fs.OneHot(3), label=[2.0]),
            "mixed": table(fs.MixUp(num_classes=3), label=[2.0]),
            "share": table(fs.MixUp(), label=[0.5]),
            "unsaid": table(fs.MixUp(), label=[2.0]),
        }
    )
    for name, label in {"hot": [0, 0, 1], "mixed": [0, 0, 1], "share": [0.5]}.items():
        assert client.peek(name).labels[0] == pytest.approx(label)
    with pytest.raises(feedline.BadDataError, match="For class numbers, give `num_classes`"):
        client.peek("unsaid")


MASKED = fs.Rows([{"image": noise(4, 4), "mask": np.zeros((4, 4), np.uint8), "big": noise(5, 5), "label": "a"}])
SCENES = fs.Rows([scene(n) | {"n": n} for n in range(3)])
REFUSED = {
    "give `num_classes`": table(fs.MixUp()),
    "at least two classes": table(fs.OneHot(), label=[2.0]),
    "channels come first or last": table(fs.CutMix(num_classes=2), x=np.zeros((8, 8, 8))),
    "there are none": table(fs.OneHot(2), labels=[]),
    "num_classes is 3, and the labels have 2": table(fs.OneHot(3), label=[0.5, 0.5]),
    "not uint8 or floats": table(fs.MixUp(num_classes=2), x=[1, 2]),
    "needs a height and a width": table(fs.CutMix(num_classes=2), x=[1.0, 2.0]),
    "none of the features is an image": table(fs.MixUp(num_classes=2), features=["x"]),
    "cannot mix masks": fs.Pipeline(MASKED, batch_steps=[fs.MixUp()], fields={"mask": {"kind": "mask"}}),
    "cannot mix masks or boxes": fs.Pipeline(
        SCENES, [fs.Resize([8, 8])], batch_steps=[fs.MixUp(num_classes=3)], fields=DECLARED, labels="n"
    ),
    "images of different sizes": fs.Pipeline(MASKED, batch_steps=[fs.CutMix()], features=["image", "big"]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_mixed_is_refused(serve, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(REFUSED[message])
