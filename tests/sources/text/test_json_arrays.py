import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.sources.tabular.chunks import DataFile, TableScan
from feedline_server.sources.text.jsonl import Jsonl
from tests.sources.text.serving import SEEDED, blocks_of, refusal, serve

RECORDS = [{"instruction": 'Say "},{" ]\n', "n": 1, "o": {"p": "é"}}, {"n": 2.5, "instruction": "\\", "o": None}]
COLUMNS = {"instruction": ['Say "},{" ]\n', "\\"], "n": [1, 2.5], "o.p": ["é", ""]}
PRETTY = json.dumps(RECORDS, indent=2, ensure_ascii=False)


@pytest.mark.parametrize("block", [3, 1 << 20])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        PRETTY,
        "\ufeff\n" + PRETTY.replace("\n", "\r\n") + "\r\n",
        "[\n" + "".join(json.dumps(record) + ",\n" for record in RECORDS) + "]",
        PRETTY.encode("utf-16"),
        PRETTY.encode("cp1252"),
        gzip.compress(PRETTY.encode()),
    ],
    ids=range(7),
)
def test_an_array_is_recognized_and_gives_its_objects(content, block):
    with blocks_of(block):
        served = serve(Jsonl, {"a.json": content, "b.json": "[]", "c.jsonl": json.dumps(RECORDS[0])})
    assert served.columns == {name: [*values, values[0]] for name, values in COLUMNS.items()}


@SEEDED
@given(
    st.lists(st.fixed_dictionaries({"i": st.integers(-(2**63), 2**63 - 1), "t": st.text(max_size=30)}), min_size=1),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.integers(1, 200),
)
def test_an_array_gives_what_the_json_module_wrote(records, indent, ascii_only, block):
    with blocks_of(block):
        served = serve(Jsonl, json.dumps(records, indent=indent, ensure_ascii=ascii_only))
    assert served.columns == {key: [record[key] for record in records] for key in "it"}


def test_an_item_that_is_no_record_keeps_its_place():
    with blocks_of(1):
        served = serve(Jsonl, '[{"x": 1}, null, -1.5e+3, {"x": 1, "x": 2}, {"x": 4}]')
    assert served.columns == {"x": [1, None, None, None, 4]}
    assert served.bad[1] == "item 2: null, not an object"


@pytest.mark.parametrize("block", [3, 1 << 20])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"x": 1},\n{"x": ', "line 3: item 2: not JSON"),
        ('[\n{"x": 1},\n', "cut short"),
        ('[{"x": 1}\n{"x": 2}]', "line 1: item 1: no comma"),
        ('[{"x": 1},\n{x: 2}]', "line 2: item 2: not JSON"),
        ('[{"x": 1}]\n[{"x": 2}]', "the file goes on"),
        ('[{"x": 1}, {"x": "a"}]', 'item 2: "x" is text'),
        ('{"data": [{"x": 1}, {"x": 2}]}', "jq -c '.data[]'"),
        ('{"x": {"0": 1, "1": 2}}', "neither a JSON array"),
    ],
)
def test_faulty_json_is_refused(content, message, block):
    with blocks_of(block):
        assert message in refusal(Jsonl, {"data.json": content})


def test_a_list_of_other_things_beside_the_data_is_refused():
    contents = {"classes.json": '[{"id": 0, "name": "cat"}]', "rows.jsonl": '{"id": 5, "text": "a", "label": 0}\n'}
    assert "classes.json and rows.jsonl hold different things" in refusal(Jsonl, contents)


def test_an_array_on_one_line_is_never_held_whole(tmp_path):
    path = tmp_path / "data.json"
    size = path.write_text(json.dumps([{"text": "x" * 1000}] * 8000))
    tracemalloc.start()
    try:
        with blocks_of(1 << 16):
            assert Jsonl.recognizes(path)
            chunks = Jsonl(path).parse([DataFile(path, path.name, size)], TableScan(lambda _: None, tmp_path))
            assert sum(chunk.rows for chunk in chunks) == 8000
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
