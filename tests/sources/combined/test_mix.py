from dataclasses import replace

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.core.keyed import RandomKeys
from feedline_server.pipelines.loading import load
from tests.folders import numbered, numbers_in, save, write_examples
from tests.sources.reading import open_source, read
from tests.sources.records.shards import write_tar
from tests.sources.test_coco import OBJECTS, rectangle, write
from tests.steps.test_boxes import objects_in


def counting(start, stop, **fields):
    return fs.Rows([{"n": n, **fields} for n in range(start, stop)])


def labelled(*labels, field="label", **options):
    return fs.Rows([{"x": 0, field: label} for label in labels], **options)


def seen(client, name=None, **options):
    return np.concatenate([batch.features["n"] for batch in client.stream(name, batch_size=500, **options)])


def names_in(client, name):
    return [client.pipelines()[name].classes[label] for label in client.labels(name)]


THREE = [counting(0, 90), counting(90, 96), counting(96, 100)]
LETTERS, BEES = labelled(0, classes=["a"]), labelled("b")


def test_sources_get_their_shares_and_repeat_no_sample_early(serve):
    weights = {"plain": None, "train": [0.7, 0.3, 0], "scaled": [7, 3, 0], "other": [7, 3, 1]}
    client = serve({name: fs.Pipeline(fs.Mix(THREE, each)) for name, each in weights.items()})
    assert sorted(seen(client, "plain")) == seen(client, "train", shuffle=False).tolist() == list(range(100))
    drawn = seen(client, "train", epochs=2)
    assert (drawn >= 90).reshape(-1, 10).sum(axis=1).tolist() == [3] * 20
    assert sorted(drawn[drawn < 90][:90]) == list(range(90))
    assert (np.sort(drawn[drawn >= 90].reshape(-1, 6)) == range(90, 96)).all()
    assert next(client.stream("train", batch_size=900, remainder="pad")).ids.max() == 95
    assert client.keys("train", [99, 0, 90]) == ["sources[2]/rows:3", "sources[0]/rows:0", "sources[1]/rows:0"]
    assert "sources[1] has 30.0% of a shuffled epoch, which is 5 times its 6 samples" in client.server.summary

    state = next(client.stream("train", batch_size=13)).state
    assert np.array_equal(seen(client, "scaled", epochs=2, state=state), drawn[13:])
    for name in ("plain", "other"):
        with pytest.raises(feedline.StateMismatchError, match="the samples' weights have changed"):
            client.stream(name, batch_size=1, state=state)


def test_shares_hold_after_a_split_and_a_filter_and_under_sampling(serve):
    parts, mix = {"train": 0.7, "test": 0.3}, fs.Mix([counting(0, 200), counting(200, 240)], [1, 1])
    even = [fs.Filter(lambda record: record["n"] % 2 == 0), fs.Cache()]
    classes = fs.Mix([labelled(*"aaaaaaaaab"), labelled(*"cccccccccccca", "b")], [1, 3])
    client = serve(
        {
            "train": fs.Pipeline(mix, even, split=fs.Split(parts, "train")),
            "test": fs.Pipeline(mix.sources[1], split=fs.Split(parts, "test")),
            "classes": fs.Pipeline(classes, sampling="balanced"),
        }
    )
    train = seen(client, "train", epochs=4)
    assert (train >= 200).mean() == 0.5
    assert set(train[train >= 200]) == set(range(200, 240, 2)) - set(seen(client, "test"))
    (batch,) = client.stream("classes", batch_size=24)
    assert np.bincount(batch.labels + 3 * (batch.ids >= 10)).tolist() == [3, 3, 0, 6, 6, 6]
    assert 'balances 3 classes of "label" within each source\'s share' in client.server.summary


def test_images_of_any_sources_keep_their_classes_by_name(serve, tmp_path):
    kinds = ["cat", "dog", "ant", "dog", "dog", "cat", "bee", "cat"]
    files = [save(tmp_path / "ab"[n > 1] / kinds[n] / "0.png", numbered(n)) for n in range(4)]
    images = [save(tmp_path / "scratch.png", numbered(n)).read_bytes() for n in range(8)]
    members = {"4.png": images[4], "4.cls": b"0", "5.png": images[5], "5.cls": b"1"}
    records = [{"image": images[n], "label": kinds[n].encode()} for n in (6, 7)]
    sources = [
        fs.ImageFolder(tmp_path / "a"),
        fs.ImageFolder(tmp_path / "b"),
        fs.WebDataset(write_tar(tmp_path / "c.tar", members), classes=["dog", "cat"]),
        fs.TFRecord(write_examples(tmp_path / "d.tfrecord", records)),
    ]
    files[3].write_bytes(b"no image")
    mixed = fs.Pipeline(fs.Mix(sources, keep=["image", "label"]), [fs.CenterCrop(8)])
    client = serve({"train": mixed, "cached": replace(mixed, steps=[fs.Cache(), fs.CenterCrop(8)])})
    assert client.pipelines()["train"].classes == ["ant", "bee", "cat", "dog"]
    for name in client.pipelines():
        with pytest.warns(feedline.BadSampleWarning, match=r"sources\[1\]/dog/0.png"):
            (batch,) = client.stream(name, batch_size=8)
        assert np.array_equal(numbers_in(batch.features), batch.ids)
        assert sorted(batch.ids[batch.valid]) == [0, 1, 2, 4, 5, 6, 7]
        assert [["ant", "bee", "cat", "dog"][label] for label in batch.labels] == [kinds[n] for n in batch.ids]
    assert names_in(client, "train") == kinds
    assert 'sources[0]: lacks 2 of the 4 classes: "ant", "bee"' in client.server.summary
    with pytest.raises(feedline.InvalidRequestError, match="is a mix"):
        next(client.load("train", [["cat/0.png"]]))


def test_labels_are_matched_by_name_however_they_are_stored(serve):
    def pair(field="label", **options):
        both = (["dog", "cat"], ["cat", "dog"])
        return fs.Mix([labelled(0, 1, field=field, classes=classes) for classes in both], **options)

    client = serve(
        {
            "first": fs.Pipeline(pair()),
            "given": fs.Pipeline(pair(classes=["ant", "cat", "dog"])),
            "borrowed": fs.Pipeline(pair(classes_from="given")),
            "named": fs.Pipeline(pair("kind", prefix="b_"), labels="b_kind"),
            "nested": fs.Pipeline(fs.Mix([pair(), labelled("bee")])),
            "text": fs.Pipeline(fs.Mix([labelled("dog"), labelled("cat")])),
            "digits": fs.Pipeline(fs.Mix([labelled(10, 1, classes=[1, 10]), labelled("2")])),
            "accents": fs.Pipeline(fs.Mix([labelled(0, classes=["caf\u00e9"]), labelled("cafe\u0301")])),
            "stored": fs.Pipeline(fs.Mix([labelled(5), labelled(3)])),
        }
    )
    for name in ("first", "given", "borrowed", "named"):
        assert names_in(client, name) == ["dog", "cat", "cat", "dog"]
    assert [client.labels(name)[0] for name in ("first", "given", "borrowed")] == [0, 2, 2]
    assert names_in(client, "nested") == ["dog", "cat", "cat", "dog", "bee"]
    assert names_in(client, "text") == ["dog", "cat"]
    assert names_in(client, "digits") == ["10", "1", "2"]
    assert client.labels("accents").tolist() == [0, 0]
    assert client.labels("stored").tolist() == [5, 3]


def test_coco_files_share_one_numbering_in_their_boxes_and_their_masks(serve, tmp_path):
    categories = [
        {"id": 1, "name": "dog"},
        {"id": 2, "name": "ant"},
        *({"id": n, "name": f"z{n}"} for n in range(3, 300)),
    ]
    objects = [rectangle(10, 1, 0, 0, 5, 5), rectangle(11, 2, 12, 3, 4, 4), rectangle(11, 299, 20, 9, 2, 2)]
    files = write(tmp_path / "a", OBJECTS), write(tmp_path / "b", objects, 2, categories=categories)
    sources = [fs.Coco(file, masks=True) for file in files]
    client = serve(
        {
            "first": fs.Pipeline(sources[0], [fs.CenterCrop(20)]),
            "second": fs.Pipeline(sources[1], [fs.CenterCrop(20)]),
            "train": fs.Pipeline(fs.Mix(sources, [1, 1]), [fs.CenterCrop(20)]),
            "masks": fs.Pipeline(fs.Mix(sources, keep=["image", "mask"]), [fs.CenterCrop(20)], labels="mask"),
            "boxes": fs.Pipeline(fs.Mix([fs.Coco(file) for file in files], classes_from="train")),
        }
    )

    def named(name):
        batch, classes = client.peek(name), np.array(client.pipelines()[name].classes)
        labels = [classes[own].tolist() for own in objects_in(batch, "labels")]
        return list(zip(objects_in(batch), labels, classes[batch.labels["mask"]].tolist(), strict=True))

    assert client.pipelines()["train"].classes[:4] == ["background", "ant", "car", "dog"]
    assert named("train") == named("first") + named("second")
    assert np.array_equal(client.peek("masks").labels, client.peek("train").labels["mask"])
    assert objects_in(client.peek("boxes"), "labels")[:4] == [[3], [], [4, 2], [3]]
    assert sum((batch.ids >= 3).sum() for batch in client.stream("train", batch_size=5, epochs=2)) == 5


def test_a_mix_without_weights_is_shuffled_in_blocks(serve, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{n:02}.cls": b"%d" % n for n in range(20)})
    mix = fs.Mix([fs.WebDataset(shard), fs.Rows([{"label": n} for n in range(20, 32)])], keep="label")
    (batch,) = serve(fs.Pipeline(mix, features="label", shuffle=fs.BlockShuffle(4, 2))).stream(batch_size=32)
    assert batch.labels.tolist() == RandomKeys(0, 0, np.arange(32)).block_shuffled(32, 4, 2).tolist()


def test_a_cache_is_not_kept_when_labels_move(serve):
    for classes in (["a", "b"], ["b", "a"]):
        mix = fs.Mix([LETTERS, BEES], classes=classes)
        assert names_in(serve(fs.Pipeline(mix, [fs.Cache()])), "train") == ["a", "b"]


def test_types_and_lengths_are_those_of_one_source_with_all_the_rows(tmp_path):
    one = [{"x": 2**40 + 1, "tokens": [1, 2], "words": ["a"], "grid": [[1]]}]
    other = [{"x": 0.5, "tokens": [3] * n, "words": ["b"] * n, "grid": [[2, 2]]} for n in (1, 3)]
    reader = open_source(fs.Mix([fs.Rows(one), fs.Rows(other)]), tmp_path)
    samples = read(reader, [2, 0, 1])
    assert samples.fields["x"].tolist() == [0.5, 2**40 + 1, 0.5]
    assert samples.fields["tokens"].tolist() == [[3, 3, 3], [1, 2, 0], [3, 0, 0]]
    assert samples.fields["words"].tolist() == [["b"] * 3, ["a", "", ""], ["b", "", ""]]
    assert samples.lengths["tokens"].tolist() == [3, 2, 1]
    assert [grid.tolist() for grid in samples.fields["grid"]] == [[[2, 2]], [[1]], [[2, 2]]]
    assert (reader.schema["tokens"].shape, reader.schema["tokens"].longest) == ((None,), 3)


def test_file_names_never_lead_into_the_other_sources_folder(serve, tmp_path):
    for number, name in enumerate("ab"):
        save(tmp_path / f"{number}.png", numbered(number))
        save(tmp_path / name / "0.png")
        (tmp_path / name / "files.csv").write_text(f"image,label\n{number}.png,{number}\n")
    mix = fs.Mix([fs.Csv(tmp_path / name / "files.csv") for name in "ab"])
    with pytest.raises(fs.PipelineError, match="lie in different folders"):
        serve(fs.Pipeline(mix, [fs.DecodeImage(), fs.CenterCrop(8)]))
    client = serve(fs.Pipeline(mix, [fs.DecodeImage(root=tmp_path), fs.CenterCrop(8)], features="image"))
    assert numbers_in(client.peek().features).tolist() == [0, 1]


REFUSED = {
    r'sources\[1\] has the field "y".*`keep: \[n\]`': fs.Pipeline(fs.Mix([counting(0, 2), counting(0, 2, y=1)])),
    r'sources\[0\]: keep: unknown field "y"': fs.Pipeline(fs.Mix(THREE, keep="y")),
    r'"label" is str in sources\[0\] and int64 in sources\[1\]': fs.Pipeline(fs.Mix([labelled("a"), labelled(0)])),
    r"sources\[1\]: .* numbers without names": fs.Pipeline(fs.Mix([LETTERS, labelled(0)])),
    'the value "1", which is none of its': fs.Pipeline(fs.Mix([LETTERS, labelled(1, classes=["b"])])),
    'the class "b" is not among': fs.Pipeline(fs.Mix([LETTERS, labelled("b")], classes=["a"])),
    "differ in their `classes`": fs.Pipeline(fs.Mix([LETTERS, labelled(0, classes=["b"])]), labels="l*"),
    r"leaves no sample of sources\[": fs.Pipeline(fs.Mix(THREE, [1, 1, 1]), limit=1),
    "a shuffle in blocks": fs.Pipeline(fs.Mix(THREE, [1, 1, 1]), shuffle={"block": 4}),
    r"every sample of sources\[1\] has a weight of 0": fs.Pipeline(
        fs.Mix([counting(1, 3), counting(0, 1)], [1, 1]), sampling={"weights": "n"}
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_sources_that_do_not_fit_together_are_refused(serve, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(REFUSED[message])


TABLES = [{"type": "csv", "path": name} for name in "ab"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "give as many weights, not 1"),
        ({"weights": [0, 0]}, "must be above 0"),
        ({"weights": [1, -1]}, r"weights\[1\]: .*greater than or equal to 0"),
        ({"weights": [1, float("nan")]}, r"weights\[1\]: .*finite"),
        ({"sources": TABLES[:1]}, "at least two"),
        ({"sources": [TABLES[0], {"type": "mix", "sources": TABLES, "weights": [1, 2]}]}, "the pipeline's own source"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(fs.PipelineError, match=message):
        load({"train": {"source": {"type": "mix", "sources": TABLES, **options}}})
