import gzip
import json
import math
from unittest import mock

import pytest

from feedline_server.sources.text import json_rows
from feedline_server.sources.text.jsonl import Jsonl
from tests.sources.text.serving import blocks_of, refusal, serve

CLEAN = '{"n": 1, "t": "José"}\n{"t": "2020-01-01", "n": 2}\n{"n": 0.5, "t": "}{\\""}\n'
COLUMNS = {"n": [1, 2, 0.5], "t": ["José", "2020-01-01", '}{"']}


def lines(*values):
    return "".join(f'{{"x": {value}}}\n' for value in values)


@pytest.fixture(autouse=True, params=[8, 1 << 20], ids=["line by line", "at once"])
def _blocks(request):
    with blocks_of(request.param):
        yield


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN[:-1],
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", " \n\n\t\n "),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        gzip.compress(CLEAN.encode()),
    ],
)
def test_an_ordinary_file_reads_as_the_clean_one(content):
    served = serve(Jsonl, content)
    assert (served.columns, served.bad) == (COLUMNS, {})


def test_keys_may_be_absent_or_nested():
    content = {"a.jsonl": '{"a": 1, "o": null}\n{}\n', "b.ndjson": '{"o": {"p": [1, 2], "q": {"r": "s"}}}\n'}
    served = serve(Jsonl, content)
    assert served.columns["a"] == [1, None, None]
    assert served.columns["o.q.r"] == ["", "", "s"]
    assert list(served.columns["o.p"][2]) == [1, 2]


def test_values_keep_their_meaning():
    dates = ["2020-01-01", "2020-01-01T10:00:00Z"] * 3
    assert serve(Jsonl, lines(*map(json.dumps, dates))).columns["x"] == dates
    assert serve(Jsonl, lines(1, 2, 2**53 + 1)).columns["x"] == [1, 2, 2**53 + 1]
    assert serve(Jsonl, lines(1.5, 2, "NaN", "-Infinity")).columns["x"] == [1.5, 2, None, -math.inf]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"x": 1', "not JSON"),
        (b'{"x": 1} {"x": 2}', "extra data"),
        (b'{"x": 1, "x": 2}', 'the key "x" is there twice'),
        (b"[1]", "a list, not an object"),
        (b"null", "null, not an object"),
        (b'{"y": "\xff"}', "not UTF-8"),
        (b'{"y": "\\ud800"}', "half a character"),
    ],
)
def test_a_bad_line_keeps_its_place_and_tells_its_number(line, cause):
    served = serve(Jsonl, lines(1, 2).encode() + b"\n" + line + b"\n" + lines(3).encode(), encoding="utf-8")
    assert served.columns["x"] == [1, 2, None, 3]
    assert served.bad[2].startswith("line 4: ")
    assert cause in served.bad[2]


def test_an_object_over_two_lines_does_not_make_up_for_two_on_one():
    with blocks_of(18, lines=3):
        served = serve(Jsonl, lines(1, 2) + '{"x":\n3}\n{"x":4}{"x":5}\n' + lines(6))
    assert served.columns == {"x": [1, 2, None, None, None, 6]}


@pytest.mark.parametrize(
    ("values", "message", "options", "expected"),
    [
        ([1, 2, '"3"'], 'line 3: "x" is text ("3") here', {"dtypes": {"x": "str"}}, ["1", "2", "3"]),
        ([1, 2, '"3"'], "a number (1) in data.jsonl: line 1", {"dtypes": {"x": "int64"}}, [1, 2, 3]),
        ([1, 2, '"?"'], '`missing: ["?"]`', {"missing": "?"}, [1, 2, None]),
        ([1, 2, 2**64 + 1], "line 3: ", {"dtypes": {"x": "str"}}, ["1", "2", str(2**64 + 1)]),
        ([1, 2, 2**64 - 1], "beyond int64", {"dtypes": {"x": "uint64"}}, [1, 2, 2**64 - 1]),
        ([0.5, 2, 2**53 + 1], "line 3: ", {"dtypes": {"x": "float64"}}, [0.5, 2, 2.0**53]),
        ([1, 2, 2**53 + 1, 3, 0.5], "line 3: ", {"dtypes": {"x": "float64"}}, [1, 2, 2.0**53, 3, 0.5]),
    ],
)
def test_values_that_fit_no_one_type_are_an_error_that_a_setting_resolves(values, message, options, expected):
    assert message in refusal(Jsonl, lines(*values))
    assert serve(Jsonl, lines(*values), **options).columns["x"] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"x": 1}, indent=2), "jq -c '.'"),
        ("x,y\n1,2\n", "line 1: not JSON"),
        (lines(1, "[1]"), 'line 2: "x" is a list here'),
        (lines("[]", "[]", "[" * 40 + "]" * 40), "line 3: values are nested more than 32 deep"),
        (lines("[]", "[]", "[" * 100_000 + "]" * 100_000), "line 3: values are nested more than 32 deep"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_refused(content, message):
    assert message in refusal(Jsonl, content)


def test_the_number_of_keys_is_limited(monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_COLUMNS", 5)
    assert "line 6: there are more than 5" in refusal(Jsonl, "".join(f'{{"k{row}": 1}}\n' for row in range(9)))


def test_clean_lines_are_left_to_arrow():
    with mock.patch.object(json_rows, "parse_line", wraps=json_rows.parse_line) as parse_line:
        served = serve(Jsonl, '{"a": [1.5], "b": {"c": "x"}, "d": null}\n' * 50)
    assert served.columns["b.c"] == ["x"] * 50
    assert parse_line.call_count <= 2


def test_a_json_file_is_recognized_only_if_it_holds_records(tmp_path):
    contents = {"a.json": CLEAN, "b.json": '{"x": 1}\n', "c.json": '["x", "y"]', "d.jsonl": "", "e.txt": CLEAN}
    for name, content in contents.items():
        (tmp_path / name).write_text(content, "utf-8")
    assert [name for name in [*contents, "gone.json"] if Jsonl.recognizes(tmp_path / name)] == ["a.json", "d.jsonl"]
