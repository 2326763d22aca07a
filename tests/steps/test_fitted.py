"""`categorical` and `standardize`."""

import numpy as np
import pytest

import feedline_server as fs

TRAIN = [
    {"city": "Oslo", "age": 20, "size": 1.0, "label": "b"},
    {"city": "Lima", "age": 30, "size": None, "label": "a"},
    {"city": "Oslo", "age": 70, "size": 3.0, "label": "a"},
]
TEST = [{"city": "Pune", "age": 40, "size": 4.0, "label": "b"}, {"city": "Lima", "age": 0, "size": 2.0, "label": "b"}]


def prepared(source, fit_from=None):
    steps = [fs.Categorical(fit_from=fit_from), fs.Standardize(fit_from=fit_from, fill_missing=True)]
    return fs.Pipeline(source, steps, features=fs.Stack("*"))


def test_both_are_fitted_on_one_pipeline_and_used_in_others(serve):
    client = serve(
        {
            "test": prepared(fs.Rows(TEST, classes_from="train"), "train"),
            "train": prepared(fs.Rows(TRAIN), "train"),
            "live": prepared(fs.OnRequest(classes_from="train"), "train"),
        }
    )
    ages = np.array([20, 30, 70])
    standard = (ages - ages.mean()) / ages.std()
    np.testing.assert_allclose(client.peek("train").features.T, [[1, 0, 1], standard, [-1, 0, 1]], rtol=1e-6)
    test = client.peek("test")
    np.testing.assert_allclose(test.features, [[2, 0, 2], [0, -40 / ages.std(), 0]], rtol=1e-6)
    info = client.pipelines()["test"]
    assert (info.vocabularies, info.statistics["size"]) == ({"city": ["Lima", "Oslo"]}, {"mean": [2.0], "std": [1.0]})

    (live,) = client.load("live", [TEST])
    assert np.array_equal(live.features, test.features)
    assert live.labels.tolist() == test.labels.tolist() == [1, 1]


def test_statistics_equal_numpys_over_many_blocks_and_far_from_zero(serve, tmp_path):
    values = np.random.default_rng(0).normal([1e9, 0, 0.1], [1, 1e-6, 0], (150_000, 3))
    np.save(tmp_path / "data.npy", values)
    client = serve(fs.Pipeline(fs.Numpy(tmp_path / "data.npy"), [fs.Standardize()], features="data"))
    fitted = client.pipelines()["train"].statistics["data"]
    np.testing.assert_allclose(fitted["std"], [*values.std(axis=0)[:2], 1], rtol=1e-6)
    np.testing.assert_allclose(client.peek().features[:, 2], 0, atol=1e-9)


def test_padding_counts_in_neither(serve):
    rows = [{"words": ["b", "c", "b"], "values": [1.0, 3.0, 1.0]}, {"words": ["a"], "values": [3.0]}]
    client = serve(fs.Pipeline(fs.Rows(rows), [fs.Categorical(min_count=2), fs.Standardize()]))
    features, _ = client.peek()
    assert (features["words"].tolist(), features["values"].tolist()) == (
        [[0, 1, 0], [1, 0, 0]],
        [[-1, 1, -1], [1, 0, 0]],
    )


def test_labels_come_as_the_steps_leave_them(serve):
    client = serve(fs.Pipeline(fs.Rows(TRAIN), [fs.Standardize("age")], labels="age"))
    assert np.array_equal(client.labels(), client.peek().labels)
    assert client.labels().mean() == pytest.approx(0, abs=1e-6)


def test_fitting_from_nothing_is_refused(serve):
    with pytest.raises(fs.PipelineError, match='"train" has no such step for "city"'):
        serve({"train": fs.Pipeline(fs.Rows(TRAIN)), "test": prepared(fs.Rows(TEST), "train")})
    with pytest.raises(fs.PipelineError, match='"city" is not a field of numbers'):
        serve(fs.Pipeline(fs.Rows(TRAIN), [fs.Standardize("city")]))


def test_a_column_of_codes_is_categorical_even_where_it_reads_as_numbers(serve):
    train, test = fs.Rows([{"zip": "02139"}, {"zip": "94110"}, {"zip": ""}]), fs.Rows([{"zip": 94110}, {"zip": None}])
    client = serve({"train": prepared(train), "test": prepared(test, "train")})
    assert client.peek("test").features.tolist() == [[2], [0]]
