"""Features, labels and classes of tables."""

import tracemalloc

import numpy as np
import pytest

import feedline
import feedline_server as fs
from tests.folders import write_examples


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "rows.csv").write_text("x2,name,x1,label,y\n1,ann,0.5,dog,7\n2,bo,1.5,cat,8\n3,cy,2.5,dog,9\n")
    return fs.Csv(path)


def test_by_default_the_label_gets_classes_and_the_rest_is_a_dict(serve, table):
    client = serve(fs.Pipeline(table))
    features, labels = client.peek()
    assert {name: (array.dtype.name, array.tolist()) for name, array in features.items()} == {
        "x2": ("int64", [1, 2, 3]),
        "name": ("object", ["ann", "bo", "cy"]),
        "x1": ("float32", [0.5, 1.5, 2.5]),
        "y": ("int64", [7, 8, 9]),
    }
    assert labels.tolist() == client.labels().tolist() == [1, 0, 1]
    assert client.pipelines()["train"].classes == ["cat", "dog"]
    assert client.keys("train", [2]) == ["rows.csv:2"]


def test_a_stack_is_one_matrix_in_the_sources_order_and_is_never_squeezed(serve, table):
    client = serve(fs.Pipeline(table, features=fs.Stack("x*"), labels=fs.Stack("y")))
    features, labels = client.peek(batch_size=1)
    np.testing.assert_array_equal(features, np.float32([[1, 0.5]]), strict=True)
    np.testing.assert_array_equal(labels, np.float32([[7]]), strict=True)
    assert client.labels().tolist() == [[7], [8], [9]]


def test_no_pattern_lets_the_label_into_the_features(serve, table):
    assert list(serve(fs.Pipeline(table, features=["*"], labels="y")).peek().features) == ["x2", "name", "x1", "label"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": fs.Stack("*")}, 'features: "name" is text, so it cannot be stacked'),
        ({"features": fs.Stack("z*")}, r'the pattern "z\*" matches none of the fields x2, name'),
        ({"labels": ["*"]}, "no field is left"),
        ({"steps": [fs.RandomFlip()]}, "no field is an image"),
        ({"fields": {"y": {"pad_to": 3}}}, '"y" has no length'),
        ({"fields": {"y": {"kind": "image"}}}, '"y" is int64. An image is'),
    ],
)
def test_a_selection_that_cannot_work_is_named(serve, table, options, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(fs.Pipeline(table, **options))


def rows(labels, **options):
    return fs.Pipeline(fs.Rows([{"x": 0, "label": label} for label in labels], **options))


def test_classes_can_be_given_shared_or_turned_off(serve):
    client = serve(
        {
            "train": rows(["10", "9", "2"]),
            "text": rows(["10"], classes_from="train"),
            "numbers as names": rows([10, 9], classes_from="train"),
            "numbers as places": rows([1, 0], classes=["no", "yes"]),
            "given": rows(["a", "b"], classes=["b", "c", "a"]),
            "captions": rows(["a cat"], classes=[]),
        }
    )
    assert [client.labels(name).tolist() for name in client.pipelines()] == [
        [2, 1, 0],
        [2],
        [2, 1],
        [1, 0],
        [2, 0],
        ["a cat"],
    ]
    assert client.pipelines()["numbers as places"].classes == ["no", "yes"]


@pytest.mark.parametrize(("labels", "message"), [(["zebra"], '"zebra" is not among'), ([0, 2], "has the value 2")])
def test_a_label_outside_the_classes_is_named(serve, labels, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve({"train": rows(["a", "b"]), "test": rows(labels, classes_from="train")})


@pytest.fixture
def sequences(tmp_path):
    rows = [{"tokens": list(range(1, n + 1)), "words": [b"w"] * (n % 3 + 1)} for n in (2, 5, 1, 3)]
    return fs.TFRecord(write_examples(tmp_path / "a.tfrecord", rows))


def test_a_varying_length_is_padded_to_the_longest_in_its_batch(serve, sequences):
    client = serve(fs.Pipeline(sequences, labels="tokens", shuffle=False))
    first, second = client.stream(batch_size=2)
    assert (first.labels.tolist(), second.labels.tolist()) == (
        [[1, 2, 0, 0, 0], [1, 2, 3, 4, 5]],
        [[1, 0, 0], [1, 2, 3]],
    )
    assert (second.lengths["tokens"].tolist(), second.features["words"].tolist()) == (
        [1, 3],
        [[b"w", b"w"], [b"w", b""]],
    )
    assert client.pipelines()["train"].labels.shape == (None,)
    assert client.labels()[3].tolist() == [1, 2, 3, 0, 0]


def test_padding_holds_across_slices_and_fillers(serve):
    source = fs.Rows([{"v": [n] * (n % 7 + 1)} for n in range(20_000)])
    batch = next(serve(fs.Pipeline(source, features="v")).stream(batch_size=20_100, remainder="pad"))
    assert np.array_equal(batch.lengths["v"], batch.ids % 7 + 1)
    assert np.array_equal(batch.features, np.where(np.arange(7) <= batch.ids[:, None] % 7, batch.ids[:, None], 0))


def test_pad_to_fixes_the_shape_and_never_cuts(serve, sequences):
    client = serve(fs.Pipeline(sequences, features="tokens", fields={"tokens": {"pad_to": 4}}))
    with pytest.warns(feedline.BadSampleWarning, match="has the length 5, more than its pad_to of 4"):
        batch = client.peek()
    assert batch.features[batch.valid].tolist() == [[1, 2, 0, 0], [1, 0, 0, 0], [1, 2, 3, 0]]
    assert batch.lengths["tokens"][batch.valid].tolist() == [2, 1, 3]


def test_on_error_fail_gives_every_batch_before_the_bad_row(serve, tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n" + "1,2\n" * 9 + "3\n" + "1,2\n" * 9)
    stream = serve(fs.Pipeline(fs.Csv(tmp_path), shuffle=False, on_error="fail")).stream(batch_size=4)
    assert [next(stream).step, next(stream).step] == [0, 1]
    with pytest.raises(feedline.BadDataError, match=r"a\.csv:9.*line 11"):
        next(stream)


def test_a_stack_has_the_column_order_of_the_pipeline_that_it_follows(serve):
    def stacked(row, **options):
        return fs.Pipeline(fs.Rows([row | {"label": "a"}], **options), features=fs.Stack("x*"))

    train, swapped = stacked({"x2": 2, "x1": 1}), {"x1": 1, "x2": 2}
    live = fs.Pipeline(fs.OnRequest(classes_from="train"), features=fs.Stack("x*"))
    client = serve({"train": train, "test": stacked(swapped, classes_from="train"), "live": live})
    assert client.peek("test").features.tolist() == next(client.load("live", [[swapped]])).features.tolist() == [[2, 1]]
    with pytest.raises(feedline.BadDataError, match='the stack lacks "x2"'):
        next(client.load("live", [[{"x1": 1}]]))


def test_a_number_means_the_same_class_whichever_others_are_present(serve):
    client = serve({"train": rows([1, 2, 3], classes=[1, 2, 3]), "test": rows([1, 2], classes=[1, 2, 3])})
    assert (client.labels("train").tolist(), client.labels("test").tolist()) == ([0, 1, 2], [0, 1])
    with pytest.raises(fs.PipelineError, match='"0" is not among'):
        serve(rows([0, 1], classes=[1, 2, 3]))


def test_a_state_is_refused_when_the_labels_mean_something_else(serve):
    client = serve({"before": rows(["a", "b"]), "after": rows(["a", "b"], classes=["b", "a"])})
    with pytest.raises(feedline.StateMismatchError, match="labels have changed"):
        client.stream("after", batch_size=1, state=client.peek("before", 1).state)


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_one_very_long_row_does_not_pad_all_the_others(serve):
    source = fs.Rows([{"v": [1] * 5}] * 2000 + [{"v": [1] * 200_000}])
    client = serve({"fixed": fs.Pipeline(source, fields={"v": {"pad_to": 8}}), "free": fs.Pipeline(source)})
    tracemalloc.start()
    try:
        assert client.peek("fixed", 2001).valid.sum() == 2000
        with pytest.raises(feedline.InvalidRequestError, match="length 200,000 in 'rows:2000'"):
            client.peek("free", 2001)
        assert tracemalloc.get_traced_memory()[1] < 200e6  # Padded to the longest, they would take 3,200 MB.
    finally:
        tracemalloc.stop()


def test_neighbouring_and_other_columns_are_stacked_in_the_order_given(serve, tmp_path):
    values = {name: np.arange(700, dtype=np.float32) * 10 + number for number, name in enumerate("abcdef")}
    values |= {"whole": np.arange(700, dtype=np.int16), "pair": np.arange(1400, dtype=np.float32).reshape(-1, 2)}
    np.savez(tmp_path / "a.npz", **values)
    names = ["b", "c", "d", "a", "pair", "f", "e", "whole"]
    client = serve(fs.Pipeline(fs.Numpy(tmp_path / "a.npz"), features=fs.Stack(names)))
    batch = next(client.stream(batch_size=700))
    assert np.array_equal(batch.features, np.column_stack([values[name] for name in names])[batch.ids])
