"""`split` and `limit`."""

import hashlib

import numpy as np
import pytest

import feedline
import feedline_server as fs

PARTS = {"train": 0.7, "val": 0.2, "test": 0.1}


def write_visits(folder, *files):
    for file in files:
        lines = [f"{file * 1000 + n},p{(file * 1000 + n) % 150},k{n % 3}" for n in range(1000)]
        (folder / f"{file}.csv").write_text("\n".join(["visit,patient,label", *lines]))
    return fs.Csv(folder)


def parts(serve, source, field="visit", **options):
    orders = dict(zip(PARTS, [PARTS, dict(reversed(PARTS.items())), PARTS], strict=True))
    client = serve({name: fs.Pipeline(source, split=fs.Split(orders[name], name, **options)) for name in PARTS})
    return {name: set(client.peek(name, 9999).features[field]) for name in PARTS}


def test_parts_cover_the_source_without_overlap_and_adding_files_moves_nothing(serve, tmp_path):
    before = parts(serve, write_visits(tmp_path, 1, 3))
    assert sorted(visit for part in before.values() for visit in part) == [*range(1000, 2000), *range(3000, 4000)]
    assert [len(part) / 2000 for part in before.values()] == pytest.approx(list(PARTS.values()), abs=0.03)
    after = parts(serve, write_visits(tmp_path, 0, 2))
    assert all(before[name] < after[name] for name in PARTS)


def test_samples_with_one_value_stay_together_by_a_hash_that_never_changes(serve, tmp_path):
    def place(patient):
        return int.from_bytes(hashlib.blake2b(patient.encode(), digest_size=8).digest(), "little") / 2**64

    patients = parts(serve, write_visits(tmp_path, 0), "patient", by="patient")
    assert sum(map(len, patients.values())) == 150
    assert patients["test"] == {f"p{n}" for n in range(150) if place(f"p{n}") < 0.1}


def test_a_missing_value_that_makes_the_column_float_moves_no_sample(serve):
    rows = [{"id": number} for number in range(100)]
    whole, fractional = (parts(serve, fs.Rows(each), "id", by="id") for each in (rows, [*rows, {"id": None}]))
    assert all(whole[name] <= fractional[name] for name in PARTS)


def test_a_limit_is_a_seeded_subset_with_the_whole_sources_classes(serve, tmp_path):
    source = write_visits(tmp_path, 0)
    limits = {"one": 1, "few": 20, "more": 50, "other": fs.Limit(20, seed=1), "all": 5000}
    client = serve({name: fs.Pipeline(source, limit=limit) for name, limit in limits.items()})
    one, few, more, other, everything = (client.peek(name, 9999).features["visit"] for name in limits)
    assert [len(visits) for visits in (one, few, more, other, everything)] == [1, 20, 50, 20, 1000]
    assert set(few) < set(more)
    assert set(few) != set(other)
    assert np.ptp(few) > 500
    assert client.pipelines()["one"].classes == ["k0", "k1", "k2"]
    assert client.keys("few", [0]) == [f"0.csv:{few[0]}"]
    with pytest.raises(feedline.StateMismatchError, match="selection"):
        client.stream("other", batch_size=1, state=client.peek("few", 1).state)


def test_mistakes_in_a_split_are_named(serve, tmp_path):
    with pytest.raises(ValueError, match=r"add up to 0\.9"):
        fs.Split({"a": 0.8, "b": 0.1}, "a")
    with pytest.raises(ValueError, match='did you mean "train"'):
        fs.Split(PARTS, "trian")
    source = write_visits(tmp_path, 0)
    with pytest.raises(fs.PipelineError, match='too few different values of "label"'):
        serve(fs.Pipeline(source, split=fs.Split({"a": 0.9999, "b": 0.0001}, "b", by="label")))


@pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")
def test_bad_rows_are_spread_over_the_parts(serve, tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n" + "".join(f"{n},1{',1' * (n % 40 == 39)}\n" for n in range(2000)))
    halves = {name: fs.Pipeline(fs.Csv(tmp_path), split=fs.Split({"a": 50, "b": 50}, name, by="id")) for name in "ab"}
    client = serve(halves)
    assert all(15 < len(client.peek(name, 2000).errors) < 35 for name in halves)
