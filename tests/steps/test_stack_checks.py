"""A stack never rounds digits that mean something."""

import numpy as np
import pytest

import feedline
import feedline_server as fs
from feedline_server.core.errors import PipelineError


def table(tmp_path, cells):
    (path := tmp_path / "rows.csv").write_text("a,big\n" + "".join(f"1,{cell}\n" for cell in cells))
    return fs.Csv(path)


@pytest.mark.parametrize(
    "values", [[5, 123456789], [1700000000.25, 1700000010.5], [19.99, 1234567.89], [37.7749295, 37.7749296]], ids=str
)
def test_a_column_that_would_be_rounded_is_refused_until_it_is_standardized_or_has_room(serve, tmp_path, values):
    for source in table(tmp_path, values), fs.Rows([{"a": 1, "big": value} for value in values]):
        with pytest.raises(
            PipelineError, match=r'features: "big" has values such as .*`standardize`.*`dtype: float64`'
        ):
            serve(fs.Pipeline(source, features=fs.Stack("*")))
    client = serve(
        {
            "wide": fs.Pipeline(source := table(tmp_path, values), features=fs.Stack("big", dtype="float64")),
            "standard": fs.Pipeline(source, [fs.Standardize()], features=fs.Stack("big")),
            "rounded": fs.Pipeline(source, [fs.Cast("float32", fields="big")], features=fs.Stack("big")),
        }
    )
    assert sorted(client.peek("wide").features.ravel().tolist()) == values
    np.testing.assert_allclose(sorted(client.peek("standard").features.ravel()), [-1, 1], rtol=1e-6)
    np.testing.assert_array_equal(sorted(client.peek("rounded").features.ravel()), np.float32(values))


@pytest.mark.parametrize(("dtype", "value"), [("float16", 2049), ("float16", 70000.5), ("float64", 2**53 + 1)])
def test_each_dtype_has_its_limit(serve, tmp_path, dtype, value):
    with pytest.raises(PipelineError, match=f'"big" has values such as {value}, which a stack of {dtype} would round'):
        serve(fs.Pipeline(table(tmp_path, [value]), features=fs.Stack("*", dtype=dtype)))


def test_measurements_in_float64_and_large_numbers_that_fit_are_stacked(serve):
    values = np.random.default_rng(0).normal(50, 10, 8).tolist()
    rows = [{"x": value, "short": round(value, 2), "n": 2**30} for value in values]
    client = serve(fs.Pipeline(fs.Rows(rows), features=fs.Stack("*"), shuffle=False))
    np.testing.assert_array_equal(client.peek().features, np.float32([[*row.values()] for row in rows]))


def test_a_value_that_comes_with_a_request_is_refused_then(serve):
    client = serve(fs.Pipeline(fs.OnRequest(), features=fs.Stack("*")))
    assert next(iter(client.load("train", [[{"n": 5}]]))).features.tolist() == [[5]]
    with pytest.raises(feedline.BadDataError, match='"n" has values such as 123456789'):
        list(client.load("train", [[{"n": 123456789}]]))
