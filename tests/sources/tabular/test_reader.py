import os

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline_server.core.errors import PipelineError, StorageError
from feedline_server.sources.tabular import writer
from feedline_server.sources.tabular.chunks import IMAGE, SQUEEZE
from feedline_server.sources.tabular.conversion import extent_column, list_column
from tests.sources.reading import read
from tests.sources.tabular.scripted import flagged, serve

LEAVES = {
    "int16": (pa.int16(), st.integers(-(2**15), 2**15 - 1), 0, -7),
    "float64": (pa.float64(), st.floats(allow_nan=False), 0, -7),
    "uint8": (pa.uint8(), st.integers(0, 255), 0, 7),
    "text": (pa.string(), st.text(max_size=3), "", "?"),
    "bytes": (pa.binary(), st.binary(max_size=3), b"", b"?"),
}


def at_depth(values, depth):
    return values if not depth else at_depth([item for value in values if value for item in value], depth - 1)


def dense(value, sizes, padding, default):
    """What a value should come back as. `sizes` has the set of lengths at each depth."""
    if not sizes:
        return default if value is None else value
    if value is None and len(sizes[0]) == 1:
        return np.full([max(size) for size in sizes], default, object).tolist()
    items = [dense(item, sizes[1:], padding, default) for item in value or []]
    return items + np.full([max(sizes[0]) - len(items), *map(max, sizes[1:])], padding, object).tolist()


@given(st.data())
def test_any_table_comes_back_as_it_was(tmp_path_factory, data):
    rows = data.draw(st.integers(1, 6))
    columns, defaults, expected = {}, {}, {}
    for name in data.draw(st.lists(st.sampled_from(list(LEAVES)), min_size=1, unique=True)):
        kind, values, padding, defaults[name] = LEAVES[name]
        depth = data.draw(st.integers(0, 3))
        for shortest in data.draw(st.lists(st.sampled_from([0, 2]), min_size=depth, max_size=depth)):
            kind, values = pa.list_(kind), st.lists(values | st.none(), min_size=shortest, max_size=2)
        values = data.draw(st.lists(values | st.none(), min_size=rows, max_size=rows))
        sizes = [{len(item) for item in at_depth(values, level) if item is not None} for level in range(depth)]
        sizes = [size for size in sizes if size]
        columns[name] = pa.array(values, kind)
        if len(sizes) == depth:
            expected[name] = values, sizes, [dense(value, sizes, padding, defaults[name]) for value in values]
        else:
            del defaults[name]
    table, cut = pa.table(columns), data.draw(st.integers(0, rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_RUN_BYTES", data.draw(st.sampled_from([1, 1 << 20])))
        reader, _ = serve(tmp_path_factory.mktemp("table"), table[:cut], table[cut:], defaults=defaults)
    ids = data.draw(st.permutations(range(rows)))
    samples = read(reader, ids)
    for name, (values, sizes, wanted) in expected.items():
        assert samples.fields[name].tolist() == [wanted[index] for index in ids]
        if sizes and len(sizes[0]) > 1:
            assert samples.lengths[name].tolist() == [len(values[index] or []) for index in ids]


def test_inner_lists_come_with_their_lengths(tmp_path):
    reader, samples = serve(tmp_path, {"v": [[[1], [2, 3, 4]], [[5, 6]]]})
    assert reader.schema["v"].shape == (None, 3)
    assert samples.fields["v_lengths"].tolist() == [[1, 3], [2, 0]]
    assert read(reader, [1]).fields["v"].tolist() == [[[5, 6, 0]]]


def test_any_choice_of_fields_is_read_alone_aligned_and_writable(tmp_path):
    rng = np.random.default_rng(0)
    table = {f"c{n}": rng.integers(0, 99, 50).astype(rng.choice(["u1", "i2", "f4", "f8"])) for n in range(200)}
    table["large"] = rng.random((50, 100))
    reader, _ = serve(tmp_path, {name: list(column) for name, column in table.items()})
    for count in [1, 2, 3, 5, 20, 201] * 10:
        names, ids = rng.choice(list(table), count, replace=False).tolist(), rng.integers(0, 50, 9)
        fields = read(reader, ids, names).fields
        assert fields.keys() == set(names)
        for name, column in fields.items():
            np.testing.assert_array_equal(column, table[name][ids], strict=True)
            assert column.flags.aligned
            assert column.flags.writeable


def test_keys_count_rows_within_their_file(tmp_path):
    reader, _ = serve(tmp_path, {"v": [1, 2]}, {"v": []}, {"v": [3]})
    assert reader.files == [("a", 2), ("b", 0), ("c", 1)]
    assert reader.keys(np.array([2, 1])) == ["c:0", "a:1"]


def test_extents_are_read_from_their_file_only_when_asked_for(tmp_path):
    outside = flagged(IMAGE, v=extent_column([2, 0, 0], [3, 0, 1000], np.array([False, True, False])))
    outside = outside.append_column("n", pa.array([1, 2, 3]))
    content = bytes(range(250)) * 4
    reader, samples = serve(tmp_path, {"v": [b"\1inline"], "n": [0]}, outside, content=content)
    assert samples.fields["v"].tolist() == [b"\1inline", b"\2\3\4", b"", content]
    assert reader.schema["v"].kind == "image"
    assert reader.sample_bytes > 250
    watched = []
    for fields in ["n"], ["v"]:
        read(reader, [3, 1, 0], fields, lambda key, access: watched.append(key) or access())
    assert watched == ["b"]
    os.utime(next(tmp_path.glob("data*/b")), (0, 0))
    with pytest.raises(StorageError, match="'b' has changed"):
        read(reader, [1])


def test_extents_may_lie_in_lists_and_be_text(tmp_path):
    table = flagged(SQUEEZE, v=list_column(extent_column([0, 1, 2], [1, 1, 1]), [2, 0, 1]))
    _, samples = serve(tmp_path, table, content=b"ab\xff", dtypes={"v": "str"})
    assert samples.fields["v"][:2].tolist() == [["a", "b"], ["", ""]]
    assert list(samples.bad) == [2]
    with pytest.raises(PipelineError, match=r"a:1: the row takes .* 256\.0 MiB"):
        serve(tmp_path, {"v": extent_column([0, 0], [1, 1 << 28])})
