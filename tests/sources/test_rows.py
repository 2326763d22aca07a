import numpy as np
import pytest
from numpy.testing import assert_array_equal

from feedline_server.core.errors import PipelineError
from feedline_server.sources import rows as rows_module
from feedline_server.sources.rows import Rows
from tests.sources.reading import open_source, read, read_all


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2**62 + 1], np.int64([1, 2**62 + 1])),
        ([1, 2**64 - 1], np.uint64([1, 2**64 - 1])),
        ([1] * 100 + [0.1], np.float64([1] * 100 + [0.1])),
        ([1, None, 0.1, True], np.float64([1, np.nan, 0.1, 1])),
        ([np.float32(0.1), None, np.array(2, "f4")], np.float32([0.1, np.nan, 2])),
        ([np.eye(2, dtype="u1")] * 2, np.uint8([np.eye(2)] * 2)),
        ([np.float32([1, 2]), None], np.float32([[1, 2], [np.nan, np.nan]])),
        ([[1, 2], (3,), np.int8([4]), []], np.int64([[1, 2], [3, 0], [4, 0], [0, 0]])),
        (["a\0", None, np.str_("é")], np.array(["a\0", "", "é"], object)),
        ([b"\xff", bytearray(b"a")], np.array([b"\xff", b"a"], object)),
        ([np.datetime64(5, "s"), None], np.int64([5, -(2**63)])),
    ],
)
def test_values_keep_their_types(tmp_path, values, expected):
    _, samples = read_all(Rows([{"v": value} for value in values]), tmp_path)
    assert_array_equal(samples.fields["v"], expected, strict=True)


def test_keys_may_differ_in_order_and_be_absent(tmp_path):
    reader, samples = read_all(
        Rows([{"b": 1, "a": {"c": "x"}}, {"a": {"c": "y"}, "b": 2}, {}], defaults={"b": 9}), tmp_path
    )
    assert {name: column.tolist() for name, column in samples.fields.items()} == {"b": [1, 2, 9], "a.c": ["x", "y", ""]}
    assert reader.keys(np.array([2])) == ["rows:2"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"v": 1}, {"v": "x"}], "a number in rows:0 but text in rows:1"),
        ([{"v": [1, 2]}, {"v": [3, object()]}], 'rows:1: "v" is of the type object'),
        ([{"v": 0.5}, {"v": 2**53 + 1}], "rows:1: .* rounded"),
        ([{"v": 2**64}], "cannot be served"),
        ([{"v": 1}, [1]], "rows:1: expected a dict"),
        ([{1: 1}], "not text"),
        ([{}], "no fields"),
        ([], "no rows"),
    ],
)
def test_errors_name_the_row(rows, message, tmp_path):
    with pytest.raises(PipelineError, match=message):
        open_source(Rows(rows), tmp_path)


def test_a_wide_table_is_served_bit_for_bit(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(70, 1186))
    reader = open_source(Rows([{f"x{n}": value for n, value in enumerate(row)} for row in matrix.tolist()]), tmp_path)
    fields = read(reader, [69, 3]).fields
    assert_array_equal(np.stack([fields[name] for name in reader.schema], 1), matrix[[69, 3]], strict=True)


def test_the_digest_follows_the_values_alone(tmp_path, monkeypatch):
    def content(*values):
        return open_source(Rows([{"v": value} for value in values]), tmp_path).fingerprint["content"]

    tables = [(["a"], ["b", "c"]), (["a", "b"], ["c"]), (["ab"], ["", "c"]), (1, 2), (2, 1), (1.0, 2.0)]
    digests = [content(*table) for table in tables]
    assert len(set(digests)) == len(tables)
    monkeypatch.setattr(rows_module, "_CHUNK_BYTES", 1)
    assert [content(*table) for table in tables] == digests


def test_the_list_is_neither_copied_nor_shown():
    rows = [{"secret": 1}]
    assert Rows(rows).rows is rows
    assert "secret" not in repr(Rows(rows))
