import csv
import io
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from feedline_server.core.errors import PipelineError
from feedline_server.sources.tabular.chunks import DataFile, TableScan
from feedline_server.sources.text import json_rows
from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.jsonl import Jsonl
from tests.sources.text.serving import SEEDED, blocks_of, serve

BLOCKS = st.integers(1, 200)
CSV_PARTS = [*',,,;\t| ""\n\n\n\r#ab0129.-+e%$\ufeffé', "NA", "inf", "true", "sep=", "9" * 19, "1,2\n", "a,b\n", "# "]
JSON_VALUES = ["1", "-0", "1.5", "1e999", "NaN", "9007199254740993", "01", "1.", "null", "true", "tru"]
JSON_VALUES += ["[]", "{}", "[1]", "[null]", "[1.5,2]", "[[1]]"]
JSON_VALUES += ['"a"', '"\\\\"', '"\\"}"', '"\\udc00"', '"\t"', '{"a":1}', '{"a":1,"a":1}', '[{"a":null}]', "9" * 20]


def joined(parts):
    return st.lists(st.sampled_from(parts), max_size=40).map(lambda chosen: "".join(chosen).encode())


def parsed(source_type, data, block, **options):
    """The rows without their nulls, or the cause where one is bad. None if the file is refused."""
    advanced, rows = [], []
    with tempfile.TemporaryDirectory() as folder, blocks_of(block), suppress(PipelineError):
        path = Path(folder, "data")
        path.write_bytes(data)
        scan = TableScan(advanced.append, Path(folder))
        for chunk in source_type(path, **options).parse([DataFile(path, "data", len(data))], scan):
            chunk.table.validate(full=True)
            values = chunk.table.to_pylist() if chunk.table.num_columns else [{}] * chunk.rows
            assert len(values) == chunk.rows
            rows += [chunk.bad[row].cause if row in chunk.bad else _filled(value) for row, value in enumerate(values)]
        assert sum(advanced) == len(data)
        return rows
    return None


def _filled(value):
    if isinstance(value, dict):
        return {key: _filled(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return list(map(_filled, value))
    return "NaN" if value != value else value


@SEEDED
@given(
    rows=st.lists(st.lists(st.text('ab,;"\r\n\t é1', max_size=5), min_size=1, max_size=3), max_size=8),
    delimiter=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    block=BLOCKS,
)
def test_csv_reads_what_the_csv_module_writes(rows, delimiter, end, encoding, block):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL).writerows(
        [["x", "y"], *[["k", "l"]] * 9, *rows]
    )
    reader = csv.reader(io.StringIO(out.getvalue(), newline=""), delimiter=delimiter)
    expected, line = [], 1
    for row in reader:
        bad = f"line {line}: {len(row)} cell{'s' * (len(row) > 1)} where 2 are expected"
        expected.append({name: cell for name, cell in zip("xy", row, strict=True) if cell} if len(row) == 2 else bad)
        line = reader.line_num + 1
    assert parsed(Csv, out.getvalue().encode(encoding), block, dtypes={"*": "str"}) == expected[1:]


@SEEDED
@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False)), min_size=1), BLOCKS)
def test_csv_numbers_are_exact(rows, block):
    data = "i,f\n" + "".join(f"{whole},{real!r}\n" for whole, real in rows)
    assert parsed(Csv, data.encode(), 8 * block) == [{"i": whole, "f": real} for whole, real in rows]


@SEEDED
@given(
    joined(CSV_PARTS) | st.binary(max_size=40),
    st.sampled_from([{}, {"delimiter": " "}, {"quote": ""}, {"header": False}, {"keep_blank_rows": True}]),
    BLOCKS,
)
def test_any_bytes_are_csv_rows_or_refused_wherever_blocks_end(data, options, block):
    assert parsed(Csv, data, block, **options) == parsed(Csv, data, 1 << 20, **options)


@SEEDED
@given(
    st.lists(
        st.fixed_dictionaries(
            {"i": st.integers(-(2**63), 2**63 - 1)}, optional={"t": st.text(max_size=5), "b": st.just({"c": "d"})}
        ),
        min_size=1,
        max_size=8,
    ),
    st.booleans(),
    BLOCKS,
)
def test_jsonl_serves_what_the_json_module_writes(records, ascii_only, block):
    with blocks_of(block):
        served = serve(Jsonl, "\n".join(json.dumps(record, ensure_ascii=ascii_only) for record in records))
    assert served.columns["i"] == [record["i"] for record in records]
    assert served.columns.get("t", [""] * len(records)) == [record.get("t", "") for record in records]


@SEEDED
@given(
    st.lists(
        st.builds('{{"{}":{}}}\n'.format, st.sampled_from("abcd"), st.sampled_from(JSON_VALUES)).map(str.encode)
        | st.sampled_from([*(bytes([byte]) for byte in b'{}[]",\n\r \\1\0\xff'), b"null\n", b'{"a":', b"{}"]),
        max_size=12,
    ),
    BLOCKS,
)
def test_any_bytes_are_the_same_json_rows_with_arrow_as_without(parts, block):
    data = b"".join(parts + parts)
    with mock.patch.object(json_rows, "_with_arrow", return_value=None):
        expected = parsed(Jsonl, data, 1 << 20)
    assert parsed(Jsonl, data, block) == expected
