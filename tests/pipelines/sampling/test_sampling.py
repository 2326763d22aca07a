"""`sampling`, as trainers see it."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.pipelines.loading import load
from tests.folders import file_of, numbered, numbers_in, save

KINDS = ["a"] * 81 + ["b"] * 36 + ["c"] * 3
ROWS = fs.Rows([{"n": n, "w": n % 4, "site": n % 2, "label": kind} for n, kind in enumerate(KINDS)])


def sampled(*steps, source=ROWS, **options):
    return fs.Pipeline(source, steps, sampling=fs.Sampling(**options))


def ids_of(client, name=None, batch_size=500, **options):
    return np.concatenate([batch.ids[batch.valid] for batch in client.stream(name, batch_size=batch_size, **options)])


def test_classes_get_their_shares(serve):
    client = serve(
        {
            "equal": fs.Pipeline(ROWS, sampling="balanced"),
            "root": sampled(source=fs.Rows(ROWS.rows[:117]), balance=True, strength=0.5),
            "chosen": sampled(balance=True, class_weights={"a": 3, "c": 0}),
            "natural": sampled(balance="label", strength=0),
            "sites": sampled(balance="site", class_weights={1: 2}),
            "within": sampled(balance=True, weights="w"),
        }
    )

    def counts(name, epochs=1):
        return np.bincount(client.labels(name)[ids_of(client, name, epochs=epochs)], minlength=3).tolist()

    assert counts("equal") == [40, 40, 40]
    assert counts("root", 5) == pytest.approx([351, 234, 0], abs=1)
    assert counts("chosen") == [90, 30, 0]
    assert counts("natural") == pytest.approx([81, 36, 3], abs=1)
    assert np.bincount(ids_of(client, "sites") % 2).tolist() == [40, 80]
    assert counts("within") == pytest.approx([40, 40, 40], abs=1)
    assert np.bincount(ids_of(client, "within"), minlength=120)[117:] == pytest.approx([40 / 6, 40 / 3, 20], abs=1)
    assert len(set(ids_of(client, "equal", epochs=3))) == 120
    assert "a sample comes 0.494 to 13.3 times" in client.server.summary


@pytest.mark.parametrize("options", [{"balance": True}, {"weights": "w"}], ids=["balance", "weights"])
def test_any_layout_and_any_resume_give_the_same_order(serve, options):
    others = {"plain": fs.Pipeline(ROWS), "other": sampled(balance=True, weights="w")}
    client = serve({"train": sampled(**options), **others})
    whole = ids_of(client, "train", epochs=2, seed=3)
    first = client.stream("train", batch_size=35, seed=3)
    assert np.array_equal(next(first).ids, whole[:35])
    state = first.state_dict()
    ranks = [client.stream("train", batch_size=7, epochs=2, rank=rank, world_size=3, state=state) for rank in range(3)]
    rest = [batch.ids[batch.valid] for step in zip(*ranks, strict=True) for batch in step]
    assert np.array_equal(np.concatenate(rest), whole[35:])
    for name in others:
        with pytest.raises(feedline.StateMismatchError, match="the samples' weights have changed"):
            client.stream(name, batch_size=1, state=state)
    assert ids_of(client, "train", shuffle=False).tolist() == list(range(120))


def test_a_sample_of_weight_zero_is_neither_drawn_nor_a_filler(serve):
    client = serve({"weights": sampled(weights="w"), "classes": sampled(balance="w", class_weights={0: 0})})
    for name in client.pipelines():
        (batch,) = client.stream(name, batch_size=1000, remainder="pad")
        assert set(batch.ids[~batch.valid] % 4) == set(batch.ids[batch.valid] % 4) == {1, 2, 3}
        assert np.array_equal(batch.features["n"], batch.ids)
    assert np.bincount(ids_of(client, "weights", epochs=20) % 4) == pytest.approx([0, 400, 800, 1200], abs=20)
    assert "never drawn: 30 samples with a weight of 0" in client.server.summary


def test_shares_hold_among_what_a_split_a_limit_a_filter_and_a_cache_leave(serve):
    def twice(record):
        return {"n": record["n"], "made": 2.0 * (record["n"] < 50), "label": record["label"]}

    odd = fs.Filter(lambda record: record["n"] % 5 > 0)
    cut = {"split": fs.Split({"a": 0.8, "b": 0.2}, "a"), "limit": 90}
    client = serve(
        {
            "plain": fs.Pipeline(ROWS, [odd], **cut),
            "classes": replace(sampled(odd, fs.Cache(), balance="site"), **cut),
            "shifted": replace(sampled(odd, fs.Standardize("w"), fs.Cache(), weights="w"), **cut),
            "dropped": replace(sampled(odd, fs.NumpyMap(twice), weights="w"), **cut),
            "made": replace(sampled(odd, fs.NumpyMap(twice), weights="made"), **cut),
        }
    )

    def seen(name):
        return np.concatenate([batch.features["n"] for batch in client.stream(name, batch_size=200, epochs=8)])

    left = set(seen("plain"))
    assert set(classes := seen("classes")) == left
    assert (classes % 2).mean() == 0.5
    assert set(seen("shifted")) == set(seen("dropped")) == {n for n in left if n % 4}
    assert set(seen("made")) == {n for n in left if n < 50}


def test_a_repeated_image_gets_new_draws_and_a_bad_one_is_reported_each_time(serve, tmp_path):
    for number in range(12):
        save(tmp_path / ("many" if number < 10 else "rare") / f"{number:02}.png", numbered(number))
    (tmp_path / "rare/11.png").write_bytes(b"no image")
    client = serve(sampled(fs.RandomCrop(8), source=fs.ImageFolder(tmp_path), balance=True))
    with pytest.warns(feedline.BadSampleWarning, match="11.png"):
        (batch,), (again,) = (client.stream(batch_size=12) for _ in range(2))
    assert np.array_equal(numbers_in(batch.features), batch.ids)
    assert np.array_equal(batch.features, again.features)
    assert [error.id for error in batch.errors] == [11] * 3
    assert len({image.tobytes() for image in batch.features[batch.valid & (batch.ids == 10)]}) == 3
    (loaded,) = client.load("train", [["rare/10.png", (tmp_path / "many/03.png").read_bytes()]])
    assert numbers_in(loaded.features).tolist() == [10, 3]


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_a_cache_changes_no_order_and_hides_no_bad_image(serve, folder):
    file_of(folder, 39).write_bytes(b"no image")
    plain = sampled(fs.CenterCrop(8), source=fs.ImageFolder(folder), balance=True, class_weights={"class2": 2})
    client = serve({"plain": plain, "cached": replace(plain, steps=[*plain.steps, fs.Cache()])})
    state = next(client.stream("plain", batch_size=3)).state
    (one,), (other,) = (client.stream(name, batch_size=40, state=state) for name in ("plain", "cached"))
    assert np.array_equal(one.features, other.features)
    assert {error.id for error in other.errors} == {39}


def test_classes_go_by_their_names_however_labels_are_stored(serve):
    def doubling(name, labels, *steps, **options):
        source = fs.Rows([{"x": 0, "label": label} for label in labels], **options)
        return sampled(*steps, source=source, balance=True, class_weights={name: 2})

    pipelines = {
        "places": doubling("b", [0, 0, 0, 0, 0, 1], classes=["a", "b", "unseen"]),
        "numbers": doubling(0, [1, 1, 1, 1, 1, 0], classes=[1, 0]),
        "column": doubling(7, [[3]] * 5 + [[7]]),
        "merged": doubling("c", "abcccc", fs.Categorical("label", min_count=2)),
        "flags": doubling(True, [False] * 5 + [True]),
        "words": doubling(True, ["FALSE"] * 5 + ["TRUE"]),
    }
    client = serve(pipelines)
    for name in pipelines:
        assert (ids_of(client, name) >= (2 if name == "merged" else 5)).sum() == 4


def test_code_that_changes_only_a_rare_weight_is_followed(serve):
    step = fs.NumpyMap(lambda record: record | {"w": record["w"] * (record["n"] != 3)})
    drawn = set(ids_of(serve(sampled(step, weights="w")), epochs=3))
    assert drawn == {n for n in range(120) if n % 4} - {3}


PICTURED = fs.Rows([{"image": numbered(0), "n": n, "w": 1} for n in range(40)])


def without_3(record):
    return record | {"w": record["w"] * (record["n"] != 3)}


@pytest.mark.parametrize("after", [[], [fs.Cache()], [fs.Standardize("w")], [fs.RandomFlip()]])
def test_code_on_images_that_changes_a_rare_weight_is_followed(serve, after):
    client = serve(sampled(fs.DecodeImage(), fs.NumpyMap(without_3), *after, source=PICTURED, weights="w"))
    assert set(ids_of(client, epochs=3)) == set(range(40)) - {3}


def test_labels_and_balance_follow_code_on_images_that_changes_a_rare_label(serve, folder):
    def relabel(record):
        return record | {"label": np.int64(3) if record["image"][0, 0, 1] == 3 else record["label"]}

    client = serve(sampled(fs.RandomCrop(8), fs.NumpyMap(relabel), source=fs.ImageFolder(folder), balance=True))
    assert client.labels().tolist() == [3 if n == 3 else n * 3 // 40 for n in range(40)]
    (batch,) = client.stream(batch_size=40)
    assert np.bincount(batch.labels).tolist() == [10] * 4


def test_a_field_that_is_drawn_for_a_rare_sample_is_refused(serve):
    def drawing(chance):
        def weight(rng):
            return 1 + (rng.random() < chance) * 1

        def draw(record, rng):
            return record | {"w": weight(rng)} if record["n"] == 3 else record

        return sampled(fs.DecodeImage(), fs.NumpyMap(draw), source=PICTURED, weights="w")

    def jitter(record, rng):
        return record | {"w": rng.integers(1, 2**40)} if record["n"] == 3 else record

    steps = fs.DecodeImage(), fs.NumpyMap(jitter)
    with pytest.raises(fs.PipelineError, match="depends on a random draw"):
        serve(sampled(*steps, source=PICTURED, weights="w"))
    with pytest.raises(feedline.InvalidRequestError, match="differ from epoch to epoch"):
        serve(fs.Pipeline(PICTURED, steps, labels="w")).labels()
    client = serve(drawing(0.1))
    with pytest.raises(feedline.BadDataError, match=r"depends on a random draw.*'rows:3'"):
        ids_of(client, epochs=100)


def relabelled_once_in_a_billion(record, rng):
    is_noisy = rng.random() < 1e-9
    if is_noisy:
        record["w"] = 0
    return record


def flipped_by_chance(record, rng):
    label = record["w"] + 1
    if rng.random() < 0.5:
        return {"image": record["image"][::-1], "w": label}
    return {"image": record["image"], "w": label}


@pytest.mark.parametrize(
    "function",
    [
        relabelled_once_in_a_billion,
        lambda record, rng: record | {"w": 0} if rng.random() < 1e-9 else record,
        lambda record, rng: {**record, "w": record["w"] + rng.binomial(1, 1e-9)},
    ],
)
def test_a_draw_that_is_too_rare_for_two_seeds_to_show_is_refused(serve, function):
    steps = fs.DecodeImage(), fs.NumpyMap(function)
    with pytest.raises(fs.PipelineError, match="depends on a random draw"):
        serve(sampled(*steps, source=PICTURED, weights="w"))
    with pytest.raises(feedline.InvalidRequestError, match="differ from epoch to epoch"):
        serve(fs.Pipeline(PICTURED, steps, labels="w")).labels()


def test_a_label_that_every_draw_gives_alike_is_not(serve):
    pipeline = fs.Pipeline(PICTURED, [fs.DecodeImage(), fs.NumpyMap(flipped_by_chance)], labels="w")
    assert serve(pipeline).labels().tolist() == [2] * 40


def test_weights_may_be_made_after_a_random_crop_but_not_of_it(serve):
    def after_crop(weigh):
        step = fs.NumpyMap(lambda record: record | {"made": weigh(record)})
        return sampled(fs.DecodeImage(), fs.RandomCrop(4), step, source=PICTURED, weights="made")

    assert set(ids_of(serve(after_crop(lambda record: record["n"] % 2)))) == set(range(1, 40, 2))
    with pytest.raises(fs.PipelineError, match="depends on a random draw"):
        serve(after_crop(lambda record: record["image"].mean()))


def test_rows_that_cannot_be_parsed_are_counted_and_never_drawn(serve, tmp_path):
    (tmp_path / "a.csv").write_text("w,label\n" + "1,a\n" * 30 + "1,b,c\n" + "1,b\n" * 9)
    pipeline = sampled(source=fs.Csv(tmp_path), balance=True)
    client = serve(pipeline)
    assert Counter(np.sign(ids_of(client) - 30)) == {-1: 20, 1: 20}
    assert "never drawn: 1 sample whose class or weight is bad" in client.server.summary
    with pytest.raises(fs.PipelineError, match=r"the sample 'a\.csv:30' is bad"):
        serve(replace(pipeline, on_error="fail"))


def weighing(*weights):
    return sampled(source=fs.Rows([{"w": weight} for weight in weights]), weights="w")


def test_weights_may_have_any_scale(serve):
    client = serve({"huge": weighing(1e308, 1e308, 1e-300), "tiny": weighing(1e-300, 1e-300, 0.0)})
    for name in client.pipelines():
        assert np.bincount(ids_of(client, name, epochs=20)) == pytest.approx([30, 30], abs=2)


REFUSED = {
    "\"w\" is -1 in 'rows:1'": weighing(1, -1),
    "missing or NaN in 'rows:1'.*`defaults:`": weighing(1.0, None),
    '"w" is inf': weighing(1.0, float("inf")),
    "every sample has a weight of 0": weighing(0, 0),
    "holds text or classes": sampled(weights="label"),
    "one number or text for each sample": weighing([1, 2], [3, 4]),
    'did you mean "site"': sampled(balance="sites"),
    "is 0.5 in 'rows:1'": replace(weighing(1, 0.5), sampling={"balance": "w"}),
    "has no labels": replace(weighing(1, 2), sampling="balanced"),
    'class_weights: unknown class "d"': sampled(balance=True, class_weights={"d": 1}),
    "depends on a random draw": sampled(fs.NumpyMap(lambda record, rng: record | {"r": rng.random()}), weights="r"),
    "leave one of the two out": replace(sampled(balance=True), shuffle=False),
    "a shuffle in blocks": replace(sampled(balance=True), shuffle={"block": 4}),
    "no numbered samples": sampled(source=fs.OnRequest(), balance=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_sampled_is_refused(serve, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(REFUSED[message])


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ("balance", "expected balanced"),
        ({}, "give `balance: true`"),
        ({"weight": "w"}, 'did you mean "weights"'),
        ({"weights": "w", "strength": 0.5}, "need `balance: true`"),
        ({"balance": True, "class_weights": {"a": -1}}, r"sampling\.class_weights\.a: .*greater than or equal to 0"),
    ],
)
def test_a_wrong_option_is_explained(sampling, message):
    with pytest.raises(fs.PipelineError, match=message):
        load({"train": {"source": {"type": "csv", "path": "a.csv"}, "sampling": sampling}})
