"""Pages, rows and batches that expand beyond --memory are refused before they are allocated, and others are indexed."""

import io
import re
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline
from feedline_server.core.errors import PipelineError
from feedline_server.sources.arrow import Arrow
from feedline_server.sources.columnar import column_sizes, record_batches
from feedline_server.sources.columnar.column_sizes import ColumnSizes, rows_within
from feedline_server.sources.columnar.page_headers import PageHeader
from feedline_server.sources.parquet import Parquet
from feedline_server.sources.tabular.chunks import DataFile, TableScan
from tests.capped import capped_server
from tests.sources.test_expanding_inputs import refused

capped = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
MIB = 1 << 20
LEAST = ("--memory", 928, "--threads", 2)


def lists(lengths, value=0):
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), pa.repeat(value, sum(lengths)))


def write_arrow(path, table, new=pa.ipc.new_file, rows=None, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**{"compression": "zstd"} | options)) as writer:
        writer.write_table(table, rows)


def tables(source, room):
    """Parses a file with so many bytes of memory beyond what any index takes."""
    file = DataFile(source.path, source.path.name, source.path.stat().st_size)
    scan = TableScan(lambda _: None, source.path.parent, room=room)
    return [chunk.table for chunk in source.parse([file], scan)]


def measured(column, **options):
    pq.write_table(pa.table({"x": column}), stream := io.BytesIO(), **options)
    parquet = pq.ParquetFile(stream)
    sizes = ColumnSizes(stream, parquet.metadata.row_group(0).column(0), parquet.schema.column(0), len(column))
    sizes.measure_rows()
    return sizes


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "zstd", "lz4"])
@pytest.mark.parametrize("depth", [1, 2, 4])
def test_the_levels_tell_the_number_of_rows_and_the_longest(version, compression, depth):
    rng = np.random.default_rng(depth)
    column = lists([*rng.integers(0, 12, 3000), 40_000, *[1] * 3000, *rng.integers(0, 300, 100)])
    for _ in range(depth - 1):
        column = pa.ListArray.from_arrays([*range(0, len(column), 2), len(column)], column)
    options = {"data_page_size": 4000, "use_dictionary": False}
    sizes = measured(column, data_page_version=version, compression=compression, **options)
    assert sizes.pieces[-1][0] == len(column)
    assert 40_000 <= sizes.most_values <= 41_100


@pytest.mark.parametrize("seed", range(20))
def test_any_bytes_may_stand_for_levels(seed):
    runs = list(column_sizes.level_runs(np.random.default_rng(seed).bytes(50 * seed), 1 + seed % 5, 1 << seed))
    assert all(0 <= begun <= count for count, begun in runs)
    assert sum(count for count, _ in runs) <= 1 << seed


def test_only_long_rows_that_lie_together_make_the_reads_short():
    def step(gap):
        return rows_within([measured(lists([1] * 5000 + [100_000, *[1] * gap] * 6))], 1_000_000)

    assert (step(0), step(999)) == (2, 2000)
    assert rows_within([measured(lists([1] * 5000 + [1_000_000]))], 1_000_000) is None


def test_the_pages_of_a_list_of_texts_that_goes_on_over_several_are_added_up(monkeypatch):
    # Arrow now ends each page with a row, which its older releases and other writers do not.
    begins, goes_on = b"\x02\x00\x12\x01", b"\x14\x01"  # Each is the levels of ten values.
    stream = io.BytesIO(begins + goes_on)
    first, later = (PageHeader(0, 0, MIB, "zstd", False, 10, levels, False) for levels in ((0, 4), (4, 2)))
    monkeypatch.setattr(column_sizes, "page_headers", lambda *_: [first, later, later, later, first, later])
    leaf = SimpleNamespace(physical_type="BYTE_ARRAY", length=0, max_repetition_level=1)
    (sizes := ColumnSizes(stream, SimpleNamespace(num_values=60), leaf, 2)).measure_rows()
    assert (sizes.most_values, sizes.most_text) == (40, 3 * MIB)


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"data_page_version": "2.0"}])
def test_a_page_is_indexed_only_if_memory_has_room_for_it(tmp_path, options):
    table = pa.table({"id": range(3), "text": ["a", "x" * MIB, "b"]})
    pq.write_table(table, path := tmp_path / "a.parquet", compression="zstd", **options)
    assert tables(Parquet(path), 7 * MIB)[0]["text"].to_pylist() == table["text"].to_pylist()
    with pytest.raises(PipelineError, match=r'a\.parquet: a page of "text" in group 0 expands to 1,048,\d+ bytes'):
        tables(Parquet(path), 5 * MIB)


def test_a_group_of_small_pages_and_rows_may_be_larger_than_memory(tmp_path):
    table = pa.table({"text": [f"{row:01000}" for row in range(4000)], "list": lists([100] * 4000)})
    options = {"data_page_size": 10_000, "write_batch_size": 10, "use_dictionary": False}
    pq.write_table(table, path := tmp_path / "a.parquet", **options)
    assert pa.concat_tables(tables(Parquet(path), MIB)).to_pydict() == table.to_pydict()


def test_a_damaged_header_of_a_page_is_reported(tmp_path):
    pq.write_table(pa.table({"x": range(100_000)}), path := tmp_path / "a.parquet")
    with path.open("r+b") as file:
        file.write(b"PAR1" + b"\x1c" * 5000)
    with pytest.raises(PipelineError, match=r"a\.parquet: cannot be read as Parquet: the header of the page at byte 4"):
        tables(Parquet(path), MIB)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"use_legacy_format": True}])
@pytest.mark.parametrize("encoded", [False, True])
def test_a_batch_is_indexed_only_if_memory_has_room_for_it(tmp_path, new, options, encoded):
    texts = pa.array(["a", "b", "x" * MIB, "c", "y" * MIB, "d"])
    table = pa.table({"id": range(6), "text": texts.dictionary_encode() if encoded else texts})
    write_arrow(path := tmp_path / "a.arrow", table, new, rows=2, **options)
    held = 2 if encoded else 1  # A dictionary has the values of all batches.
    assert pa.concat_tables(tables(Arrow(path), (3 * held + 1) * MIB)).to_pydict() == table.to_pydict()
    with pytest.raises(PipelineError, match=rf"a\.arrow: the batch at byte \S+ expands to {held},0\d\d,\d+ bytes"):
        tables(Arrow(path), (3 * held - 1) * MIB)


def test_views_that_share_their_bytes_count_with_a_copy_each(tmp_path, monkeypatch):
    monkeypatch.setattr(record_batches, "CHUNK_BYTES", 100_000)
    one = pa.array(["x" * 5000], pa.string_view())
    views = pa.Array.from_buffers(
        one.type, 1000, [None, pa.py_buffer(one.buffers()[1].to_pybytes()[:16] * 1000), one.buffers()[2]]
    )
    write_arrow(path := tmp_path / "a.arrow", pa.table({"x": views}))
    found = tables(Arrow(path), MIB)
    assert max(table.nbytes for table in found) < 250_000
    assert pa.concat_tables(found)["x"].to_pylist() == ["x" * 5000] * 1000

    write_arrow(path, pa.table({"x": pa.ListArray.from_arrays([0, 1000], views)}))
    with pytest.raises(PipelineError, match=r"a\.arrow: a few rows hold 1,000 texts\. .* up to 14 MiB"):
        tables(Arrow(path), MIB)


def huge_page(path):
    table = pa.table({"x": pa.repeat("x" * MIB, 600)})
    pq.write_table(table, path, compression="zstd", use_dictionary=False, data_page_size=1 << 30)


def huge_list(path):
    pq.write_table(pa.table({"x": lists([1] * 1000 + [100_000_000], np.int8(0))}), path, compression="zstd")


def huge_batch(path):
    write_arrow(path, pa.table({"x": pa.repeat("x" * MIB, 600)}))


def many_texts(path):
    write_arrow(path, pa.table({"x": lists([1, 30_000_000], "")}))


@capped
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("write", "name", "cause"),
    [
        (huge_page, "a.parquet", r'a page of "x" in group 0 expands to 629,\S+ bytes'),
        (huge_list, "a.parquet", r'a row of "x.list.element" in group 0 has about 100,00\S+ values'),
        (huge_batch, "a.arrow", r"the batch at byte \d+ expands to 629,\S+ bytes"),
        (many_texts, "a.arrow", r"a few rows hold 30,000,000 texts"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_small_file_that_expands_beyond_memory_is_refused(tmp_path, write, name, cause):
    write(path := tmp_path / name)
    assert path.stat().st_size < MIB
    assert re.search(
        rf"{name}: {cause}\. Indexing that takes up to \S+ MiB, and --memory has room for", refused(path, *LEAST)
    )


@capped
@pytest.mark.heavy
def test_long_lists_that_lie_together_among_short_ones_are_indexed(tmp_path):
    column = lists([1] * 300_000 + [4_000_000] * 20, np.int8(0))
    pq.write_table(pa.table({"x": column}), path := tmp_path / "a.parquet", compression="zstd")
    with capped_server(path, "--threads", 2, "--cache-dir", tmp_path / "cache", mib=928, seconds=120) as server:
        assert "300,020 samples" in server.summary


def photos(path):
    table = pa.table({"x": [np.random.default_rng(row).bytes(MIB) for row in range(200)]})
    pq.write_table(table, path, row_group_size=100) if path.suffix == ".parquet" else write_arrow(path, table)


def long_lists(path):
    pq.write_table(pa.table({"x": lists([1] * 1000 + [25_000_000] * 2, np.float32(1))}), path)


@capped
@pytest.mark.heavy
@pytest.mark.parametrize(("write", "name"), [(photos, "a.parquet"), (photos, "a.arrow"), (long_lists, "a.parquet")])
def test_a_file_that_just_has_room_is_indexed_and_served_within_the_least_memory(tmp_path, write, name):
    write(path := tmp_path / name)
    source = f"source: {{type: {path.suffix[1:]}, path: {name}}}"
    (file := tmp_path / "pipelines.yaml").write_text(f"pipelines: {{train: {{{source}, features: x}}}}")
    with (
        capped_server(file, "--threads", 2, "--cache-dir", tmp_path / "cache", mib=928, seconds=120) as server,
        feedline.connect(server.target) as client,
    ):
        first = next(client.stream(batch_size=1, shuffle=False)).features[0]
    assert list(first) == ([1] if write is long_lists else list(np.random.default_rng(0).bytes(MIB)))
