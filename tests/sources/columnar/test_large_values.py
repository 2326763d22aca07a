"""Large values of Parquet and Arrow files are served as Arrow reads them, and the cache holds no copy."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import feedline_server as fs
from feedline_server.core.allowance import Allowance, NoRoomError
from feedline_server.core.errors import StorageError
from feedline_server.sources.columnar import pages, record_batches, row_groups
from tests.sources.reading import open_source, read, read_all
from tests.storage.buckets import upload

PLAIN = {"use_dictionary": False}
SMALL_PAGES = {"write_batch_size": 3, "data_page_size": 50_000, "dictionary_pagesize_limit": 100_000}
PAGE_EACH = PLAIN | {"write_batch_size": 1, "data_page_size": 1}


def blobs(count=30, seed=0):
    """Like photos: a common header, then noise. Some compress well, some are repeated, and some are small or absent."""
    rng = np.random.default_rng(seed)
    values = [b"header" * 30 + rng.bytes(rng.integers(10_000, 50_000)) + bytes(n % 3 * 3000) for n in range(count)]
    values[2], values[4], values[7], values[11], values[12], values[-1] = None, b"", b"head", *[values[1]] * 3
    return values


def table_of(values, kind=None):
    images = pa.StructArray.from_arrays([pa.array(values, kind), pa.array(["a.jpg"] * len(values))], ["bytes", "path"])
    return pa.table({"n": range(len(values)), "image": images})


def parquet(**options):
    def write(table, folder):
        pq.write_table(table, folder / "a.parquet", **{"row_group_size": 12} | options)
        return fs.Parquet(folder)

    return write


def arrow(new=pa.ipc.new_stream, **options):
    def write(table, folder):
        with new(folder / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=12)
        return fs.Arrow(folder)

    return write


IN_PLACE = {
    "snappy": parquet(),
    "none": parquet(compression="none"),
    "plain": parquet(**PLAIN, write_page_index=True, write_page_checksum=True),
    "dictionary, then plain": parquet(**SMALL_PAGES, data_page_version="1.0"),
    "first version, none": parquet(**PLAIN, data_page_version="1.0", compression="none"),
    "second version": parquet(**SMALL_PAGES, data_page_version="2.0"),
    "second version, none": parquet(**PLAIN, data_page_version="2.0", compression="none"),
    "lengths first": parquet(**PLAIN, column_encoding={"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}),
    "a group for each row": parquet(row_group_size=1),
    **{f"small pages of {codec}": parquet(**PAGE_EACH, compression=codec) for codec in ("zstd", "gzip", "brotli")},
    "stream": arrow(),
    "old stream": arrow(use_legacy_format=True),
    "file": arrow(pa.ipc.new_file),
}
COPIED = {
    "hold many values each": parquet(compression="zstd", row_group_size=30),
    "its compression is lz4": parquet(compression="lz4"),
    "DELTA_BYTE_ARRAY": parquet(**PLAIN, column_encoding={"image.bytes": "DELTA_BYTE_ARRAY"}),
    "since it is compressed": arrow(compression="zstd"),
}
both = pytest.mark.parametrize("write", [parquet(**SMALL_PAGES), arrow()], ids=["parquet", "arrow"])


def cached_bytes(folder):
    return sum(path.stat().st_size for path in (folder / ".cache").rglob("*") if path.is_file())


def check_in_place(source, folder, **expected):
    reader, samples = read_all(source, folder)
    for name, values in expected.items():
        assert samples.fields[name.replace("_", ".")].tolist() == values
    assert cached_bytes(folder) < 20_000
    assert not samples.bad
    assert not any("copied" in note for note in reader.notes)
    return reader


@pytest.mark.parametrize("layout", IN_PLACE)
def test_large_values_stay_in_their_file(tmp_path, layout):
    source, expected = IN_PLACE[layout](table_of(blobs()), tmp_path), [value or b"" for value in blobs()]
    reader = check_in_place(source, tmp_path, image_bytes=expected)
    assert read(reader, [9, 0, 9, 29]).fields["image.bytes"].tolist() == [expected[n] for n in (9, 0, 9, 29)]


@pytest.mark.parametrize("cause", COPIED)
def test_values_that_would_be_slow_to_read_are_copied_with_advice(tmp_path, caplog, cause):
    reader, samples = read_all(COPIED[cause](table_of(blobs()), tmp_path), tmp_path)
    assert samples.fields["image.bytes"].tolist() == [value or b"" for value in blobs()]
    (note,) = (note for note in reader.notes if '"image.bytes" is copied into the cache' in note)
    assert cause in note
    assert caplog.text.count(note) == 1
    assert "To have it read in place" in note
    assert not reader.has_pieces


@both
def test_values_may_lie_in_lists_and_structs_after_columns_of_any_type(tmp_path, write):
    values = blobs()
    lists = [None, [], *(values[start : start + 2] for start in range(0, 30, 2))]
    table = {
        "map": pa.array([[("k", b"v")]] * 17, pa.map_(pa.string(), pa.binary())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((17, 2, 2))),
        "frames": [row and [{"n": 1, "png": value} for value in row] for row in lists],
        "pair": pa.array([values[:2], values[:2], *lists[2:]], pa.list_(pa.large_binary(), 2)),
        "maybe": [{"x": value} if value else None for value in values[:17]],
    }
    padded = [[value or b"" for value in row or [b"", b""]] for row in lists]
    expected = {"frames_png": padded, "pair": padded[2:3] * 2 + padded[2:], "maybe_x": [v or b"" for v in values[:17]]}
    check_in_place(write(pa.table(table), tmp_path), tmp_path, **expected, map_value=[[b"v"]] * 17)


@pytest.mark.parametrize("kind", [pa.large_binary(), pa.binary_view(), pa.binary(10_000)], ids=str)
def test_every_binary_type_of_an_arrow_file_stays_in_place_in_a_batch_of_any_size(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(record_batches, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr(record_batches, "_HELD_BYTES", 100_000)
    values = blobs()
    if pa.types.is_fixed_size_binary(kind):
        values = [value.ljust(10_000)[:10_000] if value else None for value in values]
    source = arrow()(table_of(values, kind), tmp_path)
    check_in_place(source, tmp_path, image_bytes=[value or b"" for value in values])


@pytest.mark.parametrize("kind", [None, pa.dictionary(pa.int32(), pa.binary())], ids=str)
def test_values_that_are_read_as_a_dictionary_stay_in_place(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(row_groups, "CHUNK_BYTES", 200_000)
    monkeypatch.setattr(row_groups, "_SAFE_BYTES", 600_000)
    values = [*blobs()[:13], np.random.default_rng(1).bytes(150_000)] * 2
    source = parquet(**SMALL_PAGES, row_group_size=14)(table_of(values, kind), tmp_path)
    check_in_place(source, tmp_path, image_bytes=[value or b"" for value in values])


@both
def test_small_values_are_copied_and_may_come_between_large_ones(tmp_path, monkeypatch, write):
    for module in row_groups, record_batches:
        monkeypatch.setattr(module, "CHUNK_BYTES", 300_000)
    large = [value or b"x" for value in blobs()]
    values = [*large[:12], *(b"header%d" % number for number in range(24)), *large[12:]]
    check_in_place(write(table_of(values), tmp_path), tmp_path, image_bytes=values)
    (small := tmp_path / "small").mkdir()
    assert not open_source(write(table_of(values[12:36]), small), small).has_pieces


def test_a_photo_in_a_snappy_page_costs_hardly_more_than_its_own_bytes(tmp_path):
    values = [b"header" * 30 + np.random.default_rng(seed).bytes(100_000) for seed in range(20)]
    reader = open_source(parquet()(table_of(values), tmp_path), tmp_path)
    assert sum(piece.size for piece in reader.pieces(np.arange(20), ["image.bytes"])) < 1.1 * sum(map(len, values))


def test_memory_is_reserved_for_the_compressed_bytes_too(tmp_path):
    reader = open_source(IN_PLACE["small pages of zstd"](table_of(blobs()), tmp_path), tmp_path)
    with pytest.raises(NoRoomError), Allowance(2 * len(blobs()[1])):
        read(reader, [1], ["image.bytes"])


@both
def test_a_file_that_has_changed_is_not_served(tmp_path, write):
    reader = open_source(write(table_of(blobs()), tmp_path), tmp_path)
    os.utime(next(tmp_path.glob("a.*")), (0, 0))
    with pytest.raises(StorageError, match="has changed"):
        read(reader, [0])


def test_a_page_that_rots_costs_its_own_samples(tmp_path):
    reader = open_source(IN_PLACE["small pages of gzip"](table_of(blobs()), tmp_path), tmp_path)
    (piece,), before = reader.pieces(np.array([5]), ["image.bytes"]), (path := tmp_path / "a.parquet").stat()
    with path.open("r+b") as file:
        file.seek(piece.offset + 500)
        file.write(bytes(100))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert {row: error.cause for row, error in read(reader, range(30)).bad.items()} == {
        5: 'the field "image.bytes" cannot be decompressed'
    }


def test_an_index_with_copies_has_the_same_fingerprint_and_is_repaired_without_them(tmp_path, monkeypatch):
    """The releases copied every value."""
    source = parquet()(table_of(blobs()), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(pages, "LARGE_BYTES", 1 << 30)
        copying, before = read_all(source, tmp_path)
    assert cached_bytes(tmp_path) > 500_000
    os.truncate(next(tmp_path.glob(".cache/tables/*/cells")), 0)
    expected = before.fields["image.bytes"].tolist()
    assert read(copying, range(30)).fields["image.bytes"].tolist() == expected
    reader = check_in_place(source, tmp_path, image_bytes=expected)
    assert (reader.fingerprint, reader.options, reader.schema) == (copying.fingerprint, copying.options, copying.schema)


def test_a_feather_file_is_served_as_pandas_writes_it(tmp_path):
    feather.write_feather(table_of(blobs()).to_pandas()[::-1][::2].sort_values("n"), tmp_path / "a.feather")
    reader, samples = read_all(fs.Arrow(tmp_path), tmp_path)
    assert list(reader.schema) == ["n", "image.bytes", "image.path"]
    assert samples.fields["image.bytes"].tolist() == [value or b"" for value in blobs()[1::2]]


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["snappy", "small pages of zstd", "stream", "file"])
def test_values_stay_in_a_bucket(serve, tmp_path, layout):
    (root := tmp_path / "data").mkdir()
    source = type(IN_PLACE[layout](table_of(blobs()), root))(upload(root))
    pipeline = fs.Pipeline(source, features="image.bytes", labels="n", shuffle={"block": 4, "window": 2})
    client = serve(pipeline, cache_dir=tmp_path / ".cache", object_cache=0)
    served = {n: value for batch in client.stream(batch_size=7) for value, n in zip(*batch, strict=True)}
    assert served == {n: value or b"" for n, value in enumerate(blobs())}
    assert cached_bytes(tmp_path) < 20_000
