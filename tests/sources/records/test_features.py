import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_server.core.errors import PipelineError
from feedline_server.sources.records import features, tfrecord
from feedline_server.sources.records.features import Feature
from feedline_server.sources.records.tfrecord import TFRecord
from tests.sources.records.shards import example, mutate, mutations, parse, sequence_example, write_records

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=50)
VALUES = {"i": (int, st.integers(-(2**63), 2**63 - 1)), "f": (float, st.floats(width=32, allow_nan=False))}
VALUES["b"] = (bytes, st.binary(max_size=4) | st.just(b"large\0" * 1000))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """The first batch is read record by record, and the later ones by TensorFlow."""
    monkeypatch.setattr(tfrecord, "_BATCH_RECORDS", 2)


@pytest.fixture
def read(tmp_path):
    return lambda records, **options: parse(TFRecord(write_records(tmp_path / "shard", records), **options))


def test_any_records_come_back_as_written(read):
    one = {
        name: st.none() | st.just(kind) | st.lists(value, min_size=1, max_size=3)
        for name, (kind, value) in VALUES.items()
    }
    many = {f"{name}s": st.lists(values, max_size=3) for name, values in one.items()}

    def stored(values):
        return values if isinstance(values, list) else []

    @SEEDED
    @given(
        st.lists(st.tuples(*(st.fixed_dictionaries({}, optional=part) for part in (one, many))), min_size=1, max_size=6)
    )
    def check(records):
        expected = [
            {name: stored(values) for name, values in context.items() if values is not None}
            | {name: [stored(step) for step in steps] for name, steps in lists.items()}
            for context, lists in records
        ]
        assert read([sequence_example(context, **lists) for context, lists in records] * 2).rows == expected * 2

    check()


def test_known_features_are_parsed_in_batches(read, monkeypatch):
    calls, one_by_one = [], features.FeatureParser._one_by_one
    monkeypatch.setattr(features.FeatureParser, "_one_by_one", lambda *args: calls.append(1) or one_by_one(*args))
    read([example(a=[1], b=[b""], c=None), sequence_example({"a": None}, s=[[1.0]])] * 5 + [example(a=[2])] * 4)
    assert len(calls) == 1


def test_a_feature_or_kind_that_only_a_late_record_has_is_found(read):
    early = [example(a=[1], b=None)] * 4
    rows = read([*early, example(b=[b"x"]), example(b=None), example(c=[0.5]), *early]).rows
    assert rows[4:7] == [{"b": [b"x"]}, {}, {"c": [0.5]}]


@pytest.mark.parametrize("other", [[0.5], float])
def test_a_feature_of_two_kinds_is_an_error_with_both_places(tmp_path, other):
    first = write_records(tmp_path / "first", [example(x=None), example(x=[1], y=[1])])
    second = write_records(tmp_path / "second", [example(x=other, y=[2]), example(x=[1], y=[3])])
    where = rf'"x" is int64_list in first at offset {len(example(x=None)) + 16}, but float_list in second at offset 0'
    with pytest.raises(PipelineError, match=where):
        parse(TFRecord([first, second]))
    assert parse(TFRecord([first, second], schema={"y": {}})).rows == [{}, {"y": [1]}, {"y": [2]}, {"y": [3]}]


def test_records_that_each_have_features_of_their_own_are_refused_early(read, monkeypatch):
    monkeypatch.setattr(tfrecord, "_BATCH_RECORDS", 4096)
    records = [example(label=[1], **{f"{n}/{m}": None for m in range(3)}) for n in range(4096)]
    with pytest.raises(PipelineError, match=r"too many .*`schema:`"):
        read(records)


@pytest.mark.parametrize("record", [b"\xff\xff", b"\x0a\x05ab", b"\x18\x01"])
def test_a_record_that_is_no_example_is_a_bad_sample(read, record):
    parsed = read([example(x=[1])] * 3 + [record, example(x=[2])])
    assert parsed.rows[2:] == [{"x": [1]}, None, {"x": [2]}]
    assert parsed.bad[3].cause.startswith(f"offset {3 * (len(example(x=[1])) + 16)}: ")


def test_a_context_feature_and_a_feature_list_may_share_a_name(read):
    parsed = read([sequence_example({"x": [1]}, x=[[0.5]])] * 3)
    assert parsed.rows == [{"x": [1], "feature_lists/x": [[0.5]]}] * 3
    assert "feature_lists/x" in parsed.notes[0]
    late = read([sequence_example({}, x=[[0.5]])] * 2 + [sequence_example({"x": [1]}, x=[[1.5]])])
    assert late.rows[1:] == [{"x": [[0.5]]}, {"context/x": [1], "x": [[1.5]]}]


@pytest.mark.parametrize(("kind", "extents"), [("", 3), ("GZIP", 0)])
def test_large_bytes_stay_in_an_uncompressed_file(tmp_path, kind, extents):
    rows = [{"image": [bytes([n]) * 5000], "name": [b"short"]} for n in range(3)]
    parsed = parse(TFRecord(write_records(tmp_path / "shard", [example(**row) for row in rows], kind)))
    assert (parsed.rows, parsed.extents) == (rows, extents)


@pytest.mark.parametrize(
    ("declared", "fits", "served", "misfit"),
    [
        ({"shape": [2, 2]}, [1, 2, 3, 4], [[1, 2], [3, 4]], [1, 2, 3]),
        ({"shape": [None, 2]}, [1, 2], [[1, 2]], [1, 2, 3]),
        ({"shape": []}, [0.5], 0.5, [0.5, 1.5]),
        ({"shape": [], "dtype": "uint8"}, [255], 255, [-1]),
        ({"shape": [], "dtype": "int32"}, [2.0], 2, [2.5]),
        ({"shape": [], "dtype": "bool"}, [1], True, [2]),
        ({"shape": [], "dtype": "float16"}, [0.5], 0.5, [1e9]),
        ({"shape": [], "dtype": "str"}, ["é".encode()], "é", [b"\xff"]),
        ({"shape": [2, 1], "dtype": "int16", "raw": True}, [b"\1\0\xff\xff"], [[1], [-1]], [b"\1\0"]),
        ({"dtype": "float32", "raw": True}, [np.float32([1, 2]).tobytes()], [1, 2], [b"12345"]),
    ],
)
def test_a_declared_feature_is_picked_and_shaped(read, declared, fits, served, misfit):
    parsed = read([example(x=misfit), example(x=fits, y=[1]), example(y=[1])] * 2, schema={"x": declared})
    assert parsed.rows == [None, {"x": served}, {}] * 2
    assert parsed.bad[0].cause.startswith('offset 0: the feature "x" ')


def test_a_declared_feature_list_must_fit_in_every_step(read):
    records = [sequence_example({}, x=steps) for steps in ([[1, 2], [3, 4]], [[1], [2, 3, 4]], [])]
    assert read(records, schema={"x": Feature(shape=[None, 2])}).rows == [{"x": [[1, 2], [3, 4]]}, None, {"x": []}]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"lable": {}}, 'did you mean "label"'),
        ({"label": {"dtype": "str"}}, "is int64_list, which cannot be str"),
        ({"pixels": {"dtype": "uint8"}}, "add `raw: true`"),
        ({"label": {"shape": [2]}}, r"has 1 values, which do not fit the shape \[2\]"),
    ],
)
def test_a_schema_that_fits_no_record_is_an_error(read, schema, message):
    with pytest.raises(PipelineError, match=message):
        read([example(label=[1], pixels=[b"ab"])], schema=schema)


@pytest.mark.parametrize(
    ("declared", "message"),
    [({"shape": [2, None]}, "only the first"), ({"raw": True}, "needs"), ({"shap": []}, "mean")],
)
def test_a_wrong_declaration_is_refused_at_once(declared, message):
    with pytest.raises(ValueError, match=message):
        TFRecord("shard", schema={"x": declared})


def test_a_mutated_message_gives_a_row_or_a_bad_sample_and_spares_its_neighbours(read):
    good = sequence_example({"i": [1, 300], "f": [0.5], "b": [b"ab"]}, s=[[1], [2]])
    row = {"i": [1, 300], "f": [0.5], "b": [b"ab"], "s": [[1], [2]]}

    @settings(SEEDED, max_examples=60)
    @given(mutations(good))
    def check(mutation):
        record = mutate(good, mutation)
        try:
            rows = read([good, good, record, good]).rows
        except PipelineError:
            return
        assert rows[:2] + rows[3:] == [row] * 3
        if rows[2] is not None:
            assert repr(rows[2]) == repr(read([record]).rows[0])  # The same in a batch as alone, NaN included.

    check()
