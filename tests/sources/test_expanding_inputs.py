"""Files that stand for far more than they hold are served in bounded memory, or refused with name and cause."""

import gzip
import io
import json
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline
import feedline_server as fs
from feedline_server.core.errors import PipelineError
from feedline_server.sources.columnar import batches, row_groups
from feedline_server.sources.parquet import Parquet
from feedline_server.sources.records import example_rows
from feedline_server.sources.records.tfrecord import TFRecord
from feedline_server.sources.records.webdataset import WebDataset
from feedline_server.sources.tabular import expansion, indexing
from feedline_server.sources.tabular.chunks import DataFile, TableScan
from feedline_server.sources.text import files, json_rows, json_syntax, tokenizer
from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.jsonl import Jsonl
from tests.capped import capped_server, run_capped
from tests.folders import write_examples
from tests.sources.reading import read_all
from tests.sources.text.serving import blocks_of, refusal, serve

capped = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
TEXTS = [letter * 1000 for letter in "abc"]


def first_batch(path, batch_size=2, **caps):
    with (
        capped_server(path, "--cache-dir", path.parent / "cache", **caps) as server,
        feedline.connect(server.target, timeout=60) as client,
    ):
        return next(iter(client.stream(batch_size=batch_size, shuffle=False)))[0]


def refused(path, *flags):
    flags += ("--port", 0, "--http-port", 0, "--cache-dir", path.parent / "cache")
    result = run_capped("serve", path, *flags, mib=400)
    assert result.returncode
    return " ".join(result.stderr.split())


def shared(texts, rows):
    return pa.DictionaryArray.from_arrays(np.arange(rows, dtype=np.int32) % len(texts), texts)


@capped
@pytest.mark.heavy
def test_rows_that_share_long_strings_share_them_in_the_index(tmp_path):
    texts = [letter * 50_000 for letter in "abcdefghij"]
    pq.write_table(pa.table({"text": shared(texts, 60_000)}), tmp_path / "a.parquet", store_schema=False)
    assert list(first_batch(tmp_path / "a.parquet", 12)["text"]) == texts + texts[:2]
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*")) < 100 << 20


@capped
@pytest.mark.heavy
def test_a_csv_cell_of_200_mib_is_indexed(tmp_path):
    with (tmp_path / "a.csv").open("w") as file:
        file.writelines(["id,text\n1,a\n2,b\n3,", *["x" * (1 << 20)] * 200, "\n4,d\n"])
    with capped_server(tmp_path / "a.csv", "--cache-dir", tmp_path / "cache", seconds=120) as server:
        assert "4 samples" in server.summary


@capped
@pytest.mark.heavy
def test_a_large_cell_full_of_escapes_is_indexed(tmp_path):
    with (tmp_path / "a.csv").open("w") as file:
        file.writelines(['id,text\n1,"a \\"b\\" c"\n2,"', *["ab\\\\" * (1 << 18)] * 12, '"\n'])
    assert run_capped("warm", tmp_path / "a.csv", "--cache-dir", tmp_path / "cache", mib=330).returncode == 0


def test_a_coco_file_that_cannot_fit_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "a.json").open("w") as file:
        file.truncate(800 << 20)
    with pytest.raises(PipelineError, match=r"a\.json: parsing it takes over 1,600 MiB, and there are 1,536"):
        fs.serve({"train": fs.Pipeline(fs.Coco(tmp_path / "a.json"))}, memory=1536, threads=1, cache_dir=tmp_path)


@capped
@pytest.mark.heavy
def test_a_csv_of_5000_columns_is_served(tmp_path):
    values = np.arange(200 * 5000).reshape(200, 5000) * 7 % 1009
    np.savetxt(tmp_path / "a.csv", values, "%d", ",", header=",".join(f"x{n}" for n in range(5000)), comments="")
    features = first_batch(tmp_path / "a.csv")
    np.testing.assert_array_equal(np.stack([features[f"x{n}"] for n in range(5000)], 1), values[:2])


@capped
@pytest.mark.heavy
def test_keys_that_are_data_are_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"id": n, f"key_{n}": 1.5}) + "\n" for n in range(20_000)))
    message = refused(tmp_path / "a.jsonl")
    assert "a.jsonl: the first" in message
    assert "fill less than 1 in 1,000" in message


@capped
@pytest.mark.heavy
@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_nested_anchors_are_refused(tmp_path, form):
    lines = ["x-0: &a0 {a: b}", *(f"x-{n + 1}: &a{n + 1} {form.format(', '.join([f'*a{n}'] * 9))}" for n in range(12))]
    (tmp_path / "p.yaml").write_text("\n".join([*lines, "pipelines: {train: {source: *a12}}"]))
    message = refused(tmp_path / "p.yaml")
    assert "p.yaml: line" in message
    assert "the aliases up to *a" in message


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"row_group_size": 70}, {"store_schema": False}])
def test_parquet_is_read_in_chunks_of_bounded_size_with_the_same_values(tmp_path, monkeypatch, options):
    for module in batches, expansion, row_groups:
        monkeypatch.setattr(module, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(row_groups, "_SAFE_BYTES", 40_000)
    columns = {
        "text": [None if row % 7 == 0 else TEXTS[row % 3] for row in range(200)],
        "list": [TEXTS[: row % 3] for row in range(200)],
        "map": pa.array([[("k", TEXTS[row % 3])] for row in range(200)], pa.map_(pa.string(), pa.string())),
        "kind": shared(TEXTS, 200),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", **options)
    chunks = row_groups.ParquetChunks(DataFile(path, path.name, path.stat().st_size), TableScan(print, tmp_path))
    sizes = [table.nbytes for table in chunks.read("ns")]
    assert max(sizes) < 100_000
    fields = read_all(Parquet(path), tmp_path)[1].fields
    assert fields["text"].tolist() == [text or "" for text in columns["text"]]
    assert fields["list"].tolist() == [[*texts, "", ""][:2] for texts in columns["list"]]
    assert fields["kind"].tolist() == fields["map.value"][:, 0].tolist() == columns["kind"].to_pylist()


def test_a_row_of_shared_strings_is_measured_before_it_is_decoded(tmp_path):
    lists = pa.ListArray.from_arrays([0, 0, 100_000], shared(["x" * 1_000_000], 100_000))
    pq.write_table(pa.table({"texts": lists}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(PipelineError, match=r"a\.parquet:1: the row takes 100,000,000,000 bytes"):
        read_all(Parquet("a.parquet"), tmp_path)


@pytest.mark.parametrize("window", [1, 2, 3, 5])
def test_a_csv_line_may_be_cut_anywhere(monkeypatch, window):
    monkeypatch.setattr(tokenizer, "_WINDOW_BYTES", window)
    text = 'a,b\r\n  "x ""y"", z"  , 5" nail  \r\n"""","two\nlines é"\r\nodd\r\n , p q \r\n'
    with blocks_of(1):
        served = serve(Csv, text, header=True, delimiter=",", quote='"')
    assert served.columns == {"a": ['x "y", z', '"', None, ""], "b": ['5" nail', "two\nlines é", None, "p q"]}
    assert served.bad == {2: "line 5: 1 cell where 2 are expected"}


def test_the_blocks_of_a_wide_table_do_not_multiply_with_its_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text("".join(",".join([str(row)] * 1000) + "\n" for row in range(50)))
    text = files.TextFile(DataFile(path, path.name, 0), "utf-8")
    with blocks_of(4000):
        (block,) = tokenizer.read_records(text, tokenizer.Dialect(",", '"'), 1, lambda _: None)
    assert block.data.tobytes() == path.read_bytes()
    assert (block.lines.tolist(), set(block.widths)) == (list(range(1, 51)), {1000})


def test_a_block_has_few_lines_however_short_they_are(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1\r\n" * 1_000_000))
    blocks = list(files.TextFile(DataFile(path, path.name, 0), "utf-8").blocks())
    assert [line for line, _ in blocks] == np.cumsum([1, *(len(block) // 3 for _, block in blocks[:-1])]).tolist()
    assert max(len(block) for _, block in blocks) < 1 << 20
    assert b"".join(block for _, block in blocks) == b"1\r\n" * 1_000_000


@pytest.mark.parametrize("ascii_only", [True, False])
@pytest.mark.parametrize("form", ["{}\n{}\n", "[{}, {}]"])
def test_long_json_strings_keep_their_values(monkeypatch, form, ascii_only):
    for module in json_rows, json_syntax:
        monkeypatch.setattr(module, "LONG_BYTES", 1000)
    text, key = 'é "😀" \\ \n' * 2000, "k" * 5000
    rows = [{"text": text, key: [text, "b"]}, {"text": "short", key: ["c", "d"]}]
    served = serve(Jsonl, form.format(*(json.dumps(row, ensure_ascii=ascii_only) for row in rows)))
    assert served.columns == {"text": [text, "short"], key: [[text, "b"], ["c", "d"]]}


@pytest.mark.parametrize("form", ['{{"a": {}}}\n', '[{{"a": {}}}]'])
def test_a_json_row_with_too_many_values_is_refused_before_it_is_parsed(monkeypatch, form):
    for module in json_rows, json_syntax:
        monkeypatch.setattr(module, "MAX_VALUES", 100)
    with blocks_of(64):
        assert serve(Jsonl, form.format(json.dumps('\\",' * 500))).columns == {"a": ['\\",' * 500]}
        assert " 1: there are more than 10,000,000 keys, values" in refusal(Jsonl, form.format([0] * 500))


def test_objects_in_a_list_whose_keys_are_data_are_refused():
    message = refusal(Jsonl, json.dumps({"a": [{f"k{n}": 1} for n in range(8000)]}))
    assert 'data.jsonl: from line 1 on, 8,000 objects in "a" have 8,000 different keys' in message


def test_records_and_tars_whose_names_are_data_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "MAX_EMPTY_PLACES", 100)
    monkeypatch.setattr(indexing, "MAX_PLACES_PER_VALUE", 10)
    write_examples(tmp_path / "a.tfrecord", [{f"f{n}": n} for n in range(40)])
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for n in range(40):
            tar.addfile(tarfile.TarInfo(f"{n}.f{n}"), io.BytesIO())
    for source in TFRecord("a.tfrecord"), WebDataset("a.tar"):
        with pytest.raises(PipelineError, match=f"{source.path}: the first 40 rows have 4. different fields"):
            read_all(source, tmp_path)


def test_a_record_is_measured_by_its_parsed_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(example_rows, "MAX_RECORD_BYTES", 50_000)
    write_examples(tmp_path / "a.tfrecord", [{"x": [1, 2]}, {"x": [300] * 7000}, {"x": list(range(6000))}])
    samples = read_all(TFRecord("a.tfrecord"), tmp_path)[1]
    assert list(samples.bad) == [1]
    assert "whole numbers take 56,000 bytes" in samples.bad[1].cause
    assert (samples.fields["x"][0, :2].tolist(), samples.fields["x"][2].tolist()) == ([1, 2], list(range(6000)))
