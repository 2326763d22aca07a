"""What fields are padded with."""

import numpy as np
import pytest

import feedline_server as fs
from feedline_server.core.definition import describe

LISTS = [[0, *range(1, 1 + n * 7 % 5)] for n in range(150)]
ROWS = fs.Rows([{"x": x, "y": [[n / 2, 1.0] for n in x], "label": x, "words": ["a"] * len(x), "n": 1} for x in LISTS])
FILLS = {"x": {"fill": 9}, "y": {"fill": -11.5, "pad_to": 6}, "label": {"fill": -100}}


def padded(lists, fill):
    return [each + [fill] * (max(map(len, lists)) - len(each)) for each in lists]


def test_each_field_is_padded_with_its_fill_however_the_rows_are_cut(serve, monkeypatch):
    monkeypatch.setattr("feedline_server.pipelines.compiled._TABLE_ROWS", 2)  # Slices of a batch differ in width.
    monkeypatch.setattr("feedline_server.engine.labels._BLOCK_ROWS", 2)
    client = serve(fs.Pipeline(ROWS, fields=FILLS))
    for batch in client.stream(batch_size=32, remainder="pad"):
        lists = [LISTS[number] for number in batch.ids]
        labels = [each if is_valid else [-100] * len(each) for each, is_valid in zip(lists, batch.valid, strict=True)]
        assert (batch.features["x"].tolist(), batch.labels.tolist()) == (padded(lists, 9), padded(labels, -100))
        assert batch.features["y"][..., 1].tolist() == [[1.0] * len(x) + [-11.5] * (6 - len(x)) for x in lists]
        assert batch.lengths["x"].tolist() == batch.lengths["y"].tolist() == [*map(len, lists)]
    assert client.labels().tolist() == padded(LISTS, -100)


def test_steps_change_the_values_and_not_the_fill(serve):
    steps = [fs.Cache(), fs.Standardize("x"), fs.Cast("float16", fields="x")]
    batch = serve(fs.Pipeline(ROWS, steps, fields=FILLS, features={"renamed": "x"})).peek()
    is_padding = np.arange(5) >= batch.lengths["renamed"][:, None]
    assert np.array_equal(batch.features["renamed"] == 9, is_padding)


def test_a_fill_of_zero_keeps_the_released_fingerprints(serve):
    pipelines = {"zero": {"pad_to": 6, "fill": 0}, "none": {"pad_to": 6}, "one": {"pad_to": 6, "fill": 1}}
    infos = serve({name: fs.Pipeline(ROWS, fields={"x": each}) for name, each in pipelines.items()}).pipelines()
    assert infos["zero"].output_fingerprint == infos["none"].output_fingerprint != infos["one"].output_fingerprint
    assert repr(describe(fs.FieldOptions("mask", fill=255.0))) == "{'FieldOptions': {'kind': 'mask', 'fill': 255}}"


@pytest.mark.parametrize(
    ("name", "fill", "steps", "message"),
    [
        ("n", 1, [], "a fill is for a list of numbers"),
        ("words", 1, [], "a fill is for a list of numbers"),
        ("x", 0.5, [], "int64, which cannot hold its fill of 0.5"),
        ("x", -100, [fs.Cast("uint8", fields="x")], "uint8, which cannot hold its fill of -100"),
        ("y", 1e9, [fs.Cast("float16", fields="y")], "float16, which cannot hold"),
    ],
)
def test_a_fill_that_does_not_fit_is_refused(serve, name, fill, steps, message):
    with pytest.raises(fs.PipelineError, match=message):
        serve(fs.Pipeline(ROWS, steps, fields={name: {"fill": fill}}))
