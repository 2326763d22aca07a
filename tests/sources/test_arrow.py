import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.sources.arrow import Arrow
from feedline_server.sources.columnar import record_batches
from tests.sources.reading import read_all

formats = pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file], ids=["stream", "file"])


def encoded(table, new=pa.ipc.new_stream, rows=None):
    with new(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, max_chunksize=rows)
    return sink.getvalue().to_pybytes()


def served(tmp_path, content):
    (tmp_path / "a.arrow").write_bytes(content)
    return {name: column.tolist() for name, column in read_all(Arrow(tmp_path), tmp_path)[1].fields.items()}


@formats
@pytest.mark.parametrize("rows", [1, 7, 20])
def test_batches_are_cut_and_joined_and_keep_their_values(tmp_path, monkeypatch, new, rows):
    monkeypatch.setattr(record_batches, "CHUNK_ROWS", 5)
    texts = [f"the text of row {number}" for number in range(20)]
    columns = {"n": np.arange(20), "view": pa.array(texts, pa.string_view()), "list": [[n, -n] for n in range(20)]}
    table = pa.table(columns, metadata={"about": "rows"})
    assert served(tmp_path, encoded(table, new, rows)) == table.to_pydict()
    assert Arrow.schema_of(tmp_path / "a.arrow").equals(table.schema, check_metadata=True)


def test_a_dictionary_may_hold_a_null_and_change_within_a_stream(tmp_path):
    parts = [pa.DictionaryArray.from_arrays([1, 0, None], words) for words in (["a", None], ["b", "c"])]
    assert served(tmp_path, encoded(pa.table({"v": pa.chunked_array(parts)}))) == {"v": ["", "a", "", "c", "b", ""]}


def test_streams_that_were_appended_are_all_read(tmp_path):
    assert served(tmp_path, encoded(pa.table({"v": [1, 2]})) + encoded(pa.table({"v": [3]}))) == {"v": [1, 2, 3]}


def test_partitions_become_fields(tmp_path):
    table = pa.table({"v": [1, 2], "year": [2020, 2021]})
    pa.dataset.write_dataset(table, tmp_path / "d", format="ipc", partitioning=["year"], partitioning_flavor="hive")
    fields = read_all(Arrow("d"), tmp_path)[1].fields
    assert {name: column.tolist() for name, column in fields.items()} == table.to_pydict()


@formats
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-8],
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(np.int32([0, 6, 9]).tobytes(), np.int32([0, 1 << 30, 9]).tobytes()),
        lambda data: b"<!doctype html><title>Not found</title>\n",
    ],
    ids=["empty", "unfinished", "cut", "offsets", "other"],
)
def test_a_damaged_file_is_named(tmp_path, new, damage):
    with pytest.raises(PipelineError, match=r"a\.arrow: cannot be read as Arrow"):
        served(tmp_path, damage(encoded(pa.table({"v": ["needle", "hay"]}), new)))
