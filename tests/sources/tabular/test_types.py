import numpy as np
import pyarrow as pa
import pydantic
import pytest

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.sources.parquet import Parquet
from feedline_server.sources.tabular.chunks import MAX_COLUMNS, MAX_NESTING, SQUEEZE, VARYING
from feedline_server.sources.tabular.digits import misfits
from tests.sources.tabular.scripted import flagged, serve

NAN = float("nan")
TEXT = {"typed": False}


@pytest.mark.parametrize(
    ("chunks", "options", "dtype", "expected"),
    [
        ([[1], [2]], TEXT, "int64", [1, 2]),
        ([[None], [1], [0.5]], TEXT, "float32", [NAN, 1, 0.5]),
        ([[1, None]], TEXT, "float32", [1, NAN]),
        ([[2**24 + 1, None]], TEXT, "float64", [2**24 + 1, NAN]),
        ([[0.5, 2.0**24 + 1]], TEXT, "float64", [0.5, 2**24 + 1]),
        ([[0.5, 1e39]], TEXT, "float64", [0.5, 1e39]),
        ([[6.02e23, float("inf")]], TEXT, "float32", [6.02e23, float("inf")]),
        ([[1, None]], {}, "float64", [1, NAN]),
        ([[True, None]], {}, "float32", [1, NAN]),
        ([[None, None]], {}, "float32", [NAN, NAN]),
        ([np.int8([-1]), np.uint8([255])], {}, "int16", [-1, 255]),
        ([[1], np.uint64([2**64 - 1])], {}, "uint64", [1, 2**64 - 1]),
        ([pa.array([None], pa.float64()), ["x"]], {}, "str", ["", "x"]),
        ([["é"], [b"\xff"]], {}, "bytes", ["é".encode(), b"\xff"]),
        ([[2**60 + 1, None]], {"defaults": {"v": -1}}, "int64", [2**60 + 1, -1]),
        ([[1, None]], {**TEXT, "defaults": {"v": 0.5}}, "float32", [1, 0.5]),
        ([pa.array([1, None], pa.uint8())], {"defaults": {"v": -1}}, "int64", [1, -1]),
        ([["x", None]], {"defaults": {"*": 0, "v*": "?"}}, "str", ["x", "?"]),
        ([[1.0, 255.0]], {"dtypes": {"*": "int8", "v": "uint8"}}, "uint8", [1, 255]),
        ([[0.1]], {"dtypes": {"v": "float32"}}, "float32", [0.1]),
        ([[7], ["x"]], {"dtypes": {"v": "str"}}, "str", ["7", "x"]),
        ([["7", "8"]], {"dtypes": {"v": "int32"}}, "int32", [7, 8]),
    ],
)
def test_the_type_comes_from_all_chunks(tmp_path, chunks, options, dtype, expected):
    reader, samples = serve(tmp_path, *({"v": chunk} for chunk in chunks), **options)
    assert reader.schema["v"].dtype == np.dtype(dtype)
    expected = np.array(expected, object if dtype in ("str", "bytes") else dtype)
    np.testing.assert_array_equal(samples.fields["v"], expected, strict=True)


@pytest.mark.parametrize(
    ("chunks", "options", "message"),
    [
        ([[None, 1], [5, 2**53 + 1]], {}, r'b:1: "v" is 9007199254740993.*`dtypes:`.*`defaults:`'),
        ([[0.5], [2**63 - 1]], TEXT, r'b:0: "v" is 9223372036854775807'),
        ([[[1], [], [2, 300]]], {"dtypes": {"v": "uint8"}}, r'a:2: "v" is 300, which uint8 cannot'),
        ([[1.0, 1.5]], {"dtypes": {"v": "int64"}}, r'a:1: "v" is 1.5'),
        ([[1e39]], {"dtypes": {"v": "float32"}}, r'a:0: "v" is 1e\+39'),
        ([[b"a", b"b", b"\xff"]], {"dtypes": {"v": "str"}}, "a:2: .* not UTF-8"),
        ([["1", "x"]], {"dtypes": {"v": "int64"}}, "a:1: \"v\" is 'x'"),
        ([[1, None]], {"dtypes": {"v": "int64"}}, "missing values.*`defaults:"),
        ([[1, None]], {"dtypes": {"v": "uint8"}, "defaults": {"v": -1}}, "cannot hold -1"),
        ([[1, None]], {"defaults": {"v": "x"}}, "holds numbers"),
        ([[1]], {"dtypes": {"vv": "int8"}}, 'dtypes: unknown field "vv"; did you mean "v"'),
        ([[1]], {"defaults": {"x*": 0}}, "defaults: unknown field"),
        ([[1], ["x"]], {}, "numbers in a but text in b"),
        ([[1], [[1]]], {}, "single values in a but lists in b"),
        ([[1], np.array([1], "M8[s]")], {}, "plain values in a but timestamps in b"),
        ([[], []], {}, "no rows"),
    ],
)
def test_what_would_change_a_value_is_refused(tmp_path, chunks, options, message):
    with pytest.raises(PipelineError, match=message):
        serve(tmp_path, *({"v": chunk} for chunk in chunks), **options)


def test_misfits_agree_with_exact_arithmetic():
    edges = [
        sign * (2**bits + step)
        for bits in (0, 7, 8, 11, 16, 24, 31, 32, 53, 63, 64)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    ]
    whole = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    for source in whole:
        values = [edge for edge in edges if np.iinfo(source).min <= edge <= np.iinfo(source).max]
        for target in whole:
            expected = [not np.iinfo(target).min <= value <= np.iinfo(target).max for value in values]
            assert misfits(np.array(values, source), target).tolist() == expected
        for target in map(np.dtype, ("float16", "float32", "float64")):
            with np.errstate(over="ignore"):
                expected = [float(target.type(value)) != value for value in values]
            assert misfits(np.array(values, source), target).tolist() == expected


def test_an_unknown_dtype_is_refused_in_the_definition():
    with pytest.raises(pydantic.ValidationError, match='did you mean "float32"'):
        Parquet("rows", dtypes={"v": "flaot32"})


def test_bad_rows_keep_their_place_and_are_not_missing_values(tmp_path):
    error = BadSampleError("truncated", "line 2: too few cells")
    table = {"n": [1, None, 3], "s": ["x", None, "z"], "l": [[1, 2], None, [3, 4]]}
    reader, samples = serve(tmp_path, table, table, bad={"a": {1: error}, "b": {1: error}})
    assert samples.fields["n"].dtype == np.int64
    assert samples.fields["s"].tolist() == ["x", "", "z"] * 2
    assert samples.fields["l"][[0, 5]].tolist() == [[1, 2], [3, 4]]
    assert {row: (bad.reason, bad.cause) for row, bad in samples.bad.items()} == dict.fromkeys(
        [1, 4], (error.reason, error.cause)
    )
    assert reader.notes == []


def test_notes_count_missing_values_and_name_widened_fields(tmp_path):
    reader, _ = serve(tmp_path, {"x": [None, 1e39, 1], "y": [None, None, "a"]}, typed=False)
    assert reader.notes == ["missing values: 2 in y, 1 in x", "float64, since float32 would change their values: x"]


def test_columns_are_matched_by_name(tmp_path):
    _, samples = serve(tmp_path, {"y": [1], "x": [2]}, {"x": [3], "y": [4]})
    assert {name: column.tolist() for name, column in samples.fields.items()} == {"y": [1, 4], "x": [2, 3]}
    with pytest.raises(PipelineError, match='only a has "y"; only b has "z"'):
        serve(tmp_path, {"x": [1], "y": [1]}, {"x": [1], "z": [1]})
    reader, samples = serve(tmp_path, {"y": ["p"], "s": [None]}, {"x": [[1, 2]], "s": [{"t": "q"}]}, sparse=True)
    assert list(reader.schema) == ["y", "x", "s.t"]
    np.testing.assert_array_equal(samples.fields["x"], [[NAN, NAN], [1, 2]])


def test_lists_of_one_value_are_squeezed(tmp_path):
    table = flagged(SQUEEZE, one=[[1], [2]], lacking=[[1], []], two=[[1], [2, 3]], steps=[[[b"a"], []], [[b"c"]]])
    reader, samples = serve(tmp_path, table)
    assert [field.shape for field in reader.schema.values()] == [(), (), (None,), (None,)]
    np.testing.assert_array_equal(samples.fields["lacking"], [1, NAN])
    assert samples.fields["steps"].tolist() == [[b"a", b""], [b"c", b""]]
    assert samples.lengths["steps"].tolist() == [2, 1]


def test_a_length_can_be_declared_to_vary(tmp_path):
    reader, samples = serve(tmp_path, flagged(VARYING, boxes=[[[1, 2]], None]))
    assert (reader.schema["boxes"].dtype, reader.schema["boxes"].shape) == (np.int64, (None, 2))
    assert samples.lengths["boxes"].tolist() == [1, 0]


def test_limits(tmp_path):
    nested = 1
    for _ in range(MAX_NESTING + 1):
        nested = [nested]
    with pytest.raises(PipelineError, match="nested more than 32"):
        serve(tmp_path, {"v": [nested]})
    with pytest.raises(PipelineError, match="100,001 fields"):
        serve(tmp_path, dict.fromkeys(map(str, range(MAX_COLUMNS + 1)), pa.nulls(1)))
    with pytest.raises(PipelineError, match=r"\(10000, 10000\).*256\.0 MiB"):
        serve(tmp_path, {"v": [[[1]] * 10_000, [[1] * 10_000]]})
