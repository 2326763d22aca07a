from datetime import date
from decimal import Decimal
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.sources.columnar import row_groups
from feedline_server.sources.parquet import Parquet
from tests.sources.reading import read_all


def served(tmp_path, *tables, **options):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), tmp_path / f"{number}.parquet")
    return read_all(Parquet(tmp_path, **options), tmp_path)[1].fields


def test_a_frame_comes_back_with_its_types_and_without_its_index(tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "CHUNK_ROWS", 70)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({kind: rng.uniform(0, 99, 500).astype(kind) for kind in ("?", "u1", "i4", "f2", "f4", "f8")})
    frame["kind"] = pd.Categorical(rng.choice(["cat", "dog"], 500))
    frame = frame.sample(frac=1, random_state=0)
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=200)
    reader, samples = read_all(Parquet("a.parquet"), tmp_path)
    assert list(reader.schema) == list(frame)
    for name in frame:
        np.testing.assert_array_equal(samples.fields[name], frame[name].to_numpy(), strict=True)


def test_nested_types_are_flattened(tmp_path):
    tensors = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    table = {
        "image": [{"bytes": b"\xff\xd8", "path": None}, {"bytes": b"\x89P", "path": "b.png"}],
        "objects": [[{"id": 1}, {"id": 2}], [{"id": 3}]],
        "tags": pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int8())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
    }
    assert {name: column.tolist() for name, column in served(tmp_path, table).items()} == {
        "image.bytes": [b"\xff\xd8", b"\x89P"],
        "image.path": ["", "b.png"],
        "objects.id": [[1, 2], [3, 0]],
        "tags.key": [["a"], ["b"]],
        "tags.value": [[1], [2]],
        "tensor": tensors.tolist(),
    }


def test_times_are_counts_of_the_finest_unit(tmp_path):
    coarse, fine = np.array(["2020-01-02T03:04", "NaT"], "M8[ms]"), np.array([1_700_000_000_123_456_789], "M8[ns]")
    fields = served(tmp_path, {"t": coarse, "d": [date(1970, 1, 3)] * 2}, {"t": fine, "d": [date(1969, 12, 31)]})
    np.testing.assert_array_equal(fields["t"].view("M8[ns]"), np.concatenate([coarse, fine]))
    assert fields["d"].tolist() == [2, 2, -1]


def test_decimals_lose_no_digit(tmp_path):
    table = {"id": [Decimal(10**17 + 1)], "price": [Decimal("19.99")], "long": [Decimal("0.12345678901234567891")]}
    assert {name: column[0] for name, column in served(tmp_path, table).items()} == {
        "id": 10**17 + 1,
        "price": 19.99,
        "long": "0.12345678901234567891",
    }


def test_partitions_become_fields(tmp_path):
    table = {"v": [1, 2, 3], "year": [2020, 2021, 2021], "code": ["007", "12", None], "town": ["a b/c", "d", "d"]}
    pq.write_to_dataset(pa.table(table), tmp_path / "d", partition_cols=["year", "code", "town"])
    _, samples = read_all(Parquet("d"), tmp_path)
    assert {name: column.tolist() for name, column in samples.fields.items()} == table | {"code": ["007", "12", ""]}


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"needle", b"noodle", 1)])
def test_a_damaged_file_is_named(tmp_path, damage):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"v": ["needle"]}), path, compression="none", write_page_checksum=True)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(PipelineError, match=r"a\.parquet: cannot be read as Parquet"):
        read_all(Parquet(path), tmp_path)


def write_like_spark(path, **columns):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, store_schema=False, row_group_size=1)


def test_sparks_timestamps_are_counted_in_a_unit_that_holds_them(tmp_path):
    far, near = (
        np.array(["2024-01-01", "9999-12-31", "0001-01-01", "NaT"], "M8[us]"),
        np.array([123, 1, 2, 3], "M8[ns]"),
    )
    write_like_spark(tmp_path / "a.parquet", t=far, near=near, nested=[{"t": [time]} for time in far])
    write_like_spark(tmp_path / "b.parquet", t=far[:1], near=near[:1], nested=[{"t": [far[0]]}])
    reader, samples = read_all(Parquet(tmp_path), tmp_path)
    assert "times, as numbers: t (us), near (ns), nested.t (us)" in reader.notes
    np.testing.assert_array_equal(samples.fields["t"].view("M8[us]"), [*far, far[0]])
    np.testing.assert_array_equal(samples.fields["nested.t"][:, 0], samples.fields["t"])
    np.testing.assert_array_equal(samples.fields["near"].view("M8[ns]"), [*near, near[0]])


def test_times_that_no_unit_holds_are_refused(tmp_path):
    write_like_spark(tmp_path / "a.parquet", t=np.array(["9999-12-31"], "M8[us]"))
    write_like_spark(tmp_path / "b.parquet", t=np.array([1], "M8[ns]"))
    with pytest.raises(PipelineError, match=r'b\.parquet:0: "t" .* cannot be counted in us'):
        read_all(Parquet(tmp_path), tmp_path)


@pytest.mark.parametrize("axes", list(permutations([1, 2, 3])))
def test_a_tensor_has_the_order_of_its_permutation(tmp_path, axes):
    """As the type's specification defines it. Arrow's own conversion has the wrong strides for a cycle of axes."""
    stored = np.arange(48).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), stored.shape[1:], permutation=[axis - 1 for axis in axes])
    column = pa.ExtensionArray.from_storage(kind, pa.array(stored.reshape(2, -1).tolist(), kind.storage_type))
    np.testing.assert_array_equal(served(tmp_path, {"v": column})["v"], stored.transpose(0, *axes), strict=True)


@pytest.mark.parametrize(
    "column",
    [
        pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, -3], pa.int8())),
        pa.ListArray.from_arrays([0, 2], pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 2], pa.int8()))),
        pa.ExtensionArray.from_storage(pa.opaque(pa.binary(), "point", "gis"), pa.array([b"\0a", b"b\0"])),
        pa.array([2**64 - 1, 0], pa.uint64()),
        pa.array([b"a\0", b"\0\0"], pa.binary(2)),
        pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int16(), 2))[1:],
        pa.array([["b", "a"], ["a", "a"]], pa.large_list(pa.dictionary(pa.int8(), pa.string()))),
    ],
    ids=lambda column: str(column.type),
)
def test_a_column_gives_the_values_that_arrow_gives(tmp_path, column):
    assert repr(served(tmp_path, {"v": column})["v"].tolist()) == repr(column.to_pylist())


def test_a_struct_of_an_offset_and_a_size_is_a_struct_like_any(tmp_path):
    fields = served(tmp_path, {"span": [{"offset": 1, "size": 2}]})
    assert {name: column.tolist() for name, column in fields.items()} == {"span.offset": [1], "span.size": [2]}


def test_defaults_stand_for_a_stored_nan_too(tmp_path):
    table = {"v": [1.5, float("nan"), None], "half": np.float16([np.nan, 1, 2]), "kept": [float("nan"), 1, 2]}
    fields = served(tmp_path, table, defaults={"v": -1, "half": 0})
    np.testing.assert_array_equal([fields[name] for name in table], [[1.5, -1, -1], [0, 1, 2], [np.nan, 1, 2]])


def test_a_footer_at_which_arrow_would_abort_the_process_is_named(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"needle": [b"x", None]}), path, row_group_size=1)
    optional, required = b"\x25\x02\x18\x06needle", b"\x25\x00\x18\x06needle"
    path.write_bytes(path.read_bytes().replace(optional, required))
    with pytest.raises(PipelineError, match=r"a\.parquet: cannot be read as Parquet"):
        read_all(Parquet(path), tmp_path)
