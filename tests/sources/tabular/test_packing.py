"""An index's size follows the data's, however much padding or shared text the rows are served with."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline_server as fs
from feedline_server.core.allowance import Allowance, NoRoomError
from feedline_server.core.errors import BadSampleError
from feedline_server.sources.tabular import writer
from tests.capped import run_capped
from tests.sources.reading import open_source, read
from tests.sources.tabular.scripted import serve


def stored_bytes(cache):
    return sum(path.stat().st_size for path in cache.glob("tables/*/*"))


def nested(rng, sizes, value):
    """Makes lists with these sizes, where None is any size. Now and then a list or a value is missing."""
    if rng.random() < 0.1:
        return None
    if not sizes:
        return value(int(rng.integers(1, 100)))
    return [nested(rng, sizes[1:], value) for _ in range(sizes[0] or rng.integers(0, 4))]


@pytest.mark.parametrize("value", [float, str])
@pytest.mark.parametrize("sizes", [(3,), (None, None), (2, None), (None, 2), (None, None, 2), (2, None, None)], ids=str)
def test_a_packed_field_is_served_as_a_padded_one_is(tmp_path, monkeypatch, sizes, value):
    rng = np.random.default_rng(0)
    tables = [{"x": [nested(rng, sizes, value) for _ in range(rows)], "note": ["a"] * rows} for rows in (40, 30)]
    tables.append({"x": [None], "note": ["b"]})
    options = {"bad": {"a": {5: BadSampleError("corrupt", "it is")}}, "defaults": {"x": value(-7)}}
    found = []
    for packs in (False, True):
        monkeypatch.setattr(writer, "is_worth_packing", lambda column, packs=packs: packs and column.name == "x")
        reader, samples = serve(tmp_path, *tables, **options)
        columns = [
            {name: (column.dtype, column.shape, column.tolist()) for name, column in each.items()}
            for part in (samples, read(reader, [70, 5]), read(reader, [9, 3, 9]))
            for each in (part.fields, part.lengths)
        ]
        found.append((columns, reader.schema, [field.longest for field in reader.schema.values()]))
    assert found[0] == found[1]


def test_rows_share_long_text_across_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_RUN_BYTES", 2000)
    texts, picks = [None, *(letter * 2000 for letter in "abc"), "d" * 100], np.arange(500) * 7 % 5
    table = pa.table({"text": pa.array(texts).take(picks).dictionary_encode(), "own": [*map(str, range(500))]})
    pq.write_table(table, tmp_path / "a.parquet")
    reader = open_source(fs.Parquet(tmp_path / "a.parquet"), tmp_path)
    samples = read(reader, range(500))
    assert samples.fields["text"].tolist() == [texts[pick] or "" for pick in picks]
    assert samples.fields["own"].tolist() == table["own"].to_pylist()
    assert stored_bytes(tmp_path / ".cache") < 40_000
    assert reader.sample_bytes > 1200


@pytest.mark.parametrize(
    ("large", "small"),
    [("x" * 400_000, "x"), ([1] * 50_000, [1]), ([[1] * 50_000], [[1]])],
    ids=["text", "list", "lists"],
)
def test_a_read_reserves_its_rows_true_size_first(tmp_path, large, small):
    reader, _ = serve(tmp_path, {"x": [large, *[small] * 19]})
    with Allowance(100_000), pytest.raises(NoRoomError):
        read(reader, [0])
    with (allowance := Allowance(1 << 30)):
        assert read(reader, range(20), ["x"]).nbytes <= allowance.used


@pytest.mark.heavy
def test_one_long_inner_list_does_not_pad_the_index(tmp_path):
    rows = [{"x": [[1, 2], [3]]}] * 5000 + [{"x": [[7] * 100_000]}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert run_capped("warm", path, "--cache-dir", tmp_path / ".cache", mib=400).returncode == 0
    assert stored_bytes(tmp_path / ".cache") < 6 * path.stat().st_size
    samples = read(open_source(fs.Jsonl(path), tmp_path), [0, 5000])
    assert samples.fields["x"].sum(axis=2).tolist() == [[3, 3], [700_000, 0]]
    assert samples.fields["x_lengths"].tolist() == [[2, 1], [100_000, 0]]
