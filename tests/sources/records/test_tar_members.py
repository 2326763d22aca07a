import gzip
import random
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_server.core.errors import PipelineError
from feedline_server.sources.records import tar_rows
from feedline_server.sources.records.webdataset import WebDataset
from tests.sources.records.shards import cut, flip, link, mutate, mutations, parse, write_tar

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)
ROWS = [{"key": f"{n}", "a": random.Random(n).randbytes(300), "b": b"%d" % n} for n in range(5)]
MEMBERS = {f"{row['key']}.{name}": row[name] for row in ROWS for name in "ab"}
SAMPLE = 2048  # Two headers, and two blocks of data.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shard"


@pytest.mark.parametrize("kind", ["", "gz", "bz2", "xz"])
def test_the_content_decides_the_compression(path, kind):
    parsed = parse(WebDataset(write_tar(path, MEMBERS, kind)))
    assert WebDataset.recognizes(path)
    assert (parsed.rows, parsed.extents) == (ROWS, 0 if kind else 10)


def test_a_name_that_looks_like_a_compression_header_is_a_name(path):
    assert parse(WebDataset(write_tar(path, {"BZh9.a": b"x"}))).rows == [{"key": "BZh9", "a": b"x"}]


def test_other_files_are_not_recognized(path):
    for data in (b"", b"{}", bytes(2000), gzip.compress(b"a,b\n" * 500)):
        path.write_bytes(data)
        assert not WebDataset.recognizes(path)


def test_members_in_any_order_and_under_any_names_are_grouped(path):
    keys = st.tuples(st.sampled_from(["", "v1.2/", "a.b/c.d/", "long" * 40 + "/"]), st.text("ab é-", min_size=1))
    members = st.dictionaries(st.tuples(keys.map("".join), st.sampled_from(["a", "b", "b.c"])), st.binary(), min_size=1)
    forms = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])

    @SEEDED
    @given(members, forms, st.sampled_from(["", "./"]), st.sampled_from(["", "gz"]))
    def check(members, form, start, kind):
        expected = {}
        for (key, suffix), data in members.items():
            expected.setdefault(key, {"key": key})[suffix] = data
        write_tar(path, {start + ".".join(name): data for name, data in members.items()}, kind, format=form)
        assert parse(WebDataset(path)).rows == list(expected.values())

    check()


def test_litter_is_counted_and_skipped(path):
    litter = {"d": link("", tarfile.DIRTYPE), "d/._0.a": b"", "__MACOSX/0.a": b"", "d/Thumbs.db": b"", "LICENSE": b""}
    parsed = parse(WebDataset(write_tar(path, litter | MEMBERS)))
    assert parsed.rows == ROWS
    assert parsed.notes == ["ignored in the tars: 3 hidden or system, 1 folders, 1 without an extension"]


def test_the_same_member_twice_is_an_error(path):
    with pytest.raises(PipelineError, match=r'shard: the member "1\.a" is in the tar twice'):
        parse(WebDataset(write_tar(path, [*MEMBERS.items(), ("./1.a", b"again")])))


def test_shards_may_share_keys_and_be_empty_or_concatenated(tmp_path, path):
    parts = [
        write_tar(tmp_path / f"{n}", list(MEMBERS.items())[at:end])
        for n, (at, end) in enumerate([(0, 4), (4, 10), (0, 0)])
    ]
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    (tmp_path / "nothing").touch()
    assert parse(WebDataset([*parts, tmp_path / "nothing", path])).rows == ROWS * 2


@pytest.mark.parametrize("kind", ["", "gz"])
def test_links_are_followed_within_the_tar(path, kind):
    members = {"d/0.a": link("../1.a"), "1.a": b"data", "2.a": link("1.a", tarfile.LNKTYPE)}
    members |= {"3.a": link("../1.a"), "4.a": link("/1.a"), "5.a": link("5.a")}
    parsed = parse(WebDataset(write_tar(path, members, kind)))
    assert [row and row["a"] for row in parsed.rows] == [b"data"] * 3 + [None] * 3
    assert '"3.a" is a link to no file of this tar' in parsed.bad[3].cause


def test_a_sample_that_is_too_large_is_a_bad_sample(path, monkeypatch):
    monkeypatch.setattr(tar_rows, "MAX_RECORD_BYTES", 301)
    parsed = parse(WebDataset(write_tar(path, MEMBERS | {"1.a": bytes(301)})))
    assert (parsed.rows, parsed.bad[1].reason) == ([ROWS[0], None, *ROWS[2:]], "too_large")


@pytest.mark.parametrize(("extra", "whole"), [(0, 2), (100, 2), (512, 3), (600, 3), (1024, 3), (1100, 3), (2047, 3)])
def test_a_cut_is_one_bad_sample_which_may_have_lost_members(path, extra, whole):
    cut(write_tar(path, MEMBERS), 3 * SAMPLE + extra)
    parsed = parse(WebDataset(path))
    assert parsed.rows == [*ROWS[:whole], None]
    assert parsed.bad[whole].reason == "truncated"
    assert parsed.bad[whole].cause.startswith(f"offset {3 * SAMPLE + extra // 1024 * 1024}: ")


@pytest.mark.parametrize(("kind", "lost", "whole"), [("gz", 600, 3), ("gz", 2, 5), ("xz", 600, 3), ("bz2", 600, 0)])
def test_a_cut_in_compressed_data_keeps_the_samples_before_it(path, kind, lost, whole):
    cut(write_tar(path, MEMBERS, kind), -lost)
    parsed = parse(WebDataset(path))
    assert (parsed.rows, parsed.bad[whole].reason) == ([*ROWS[:whole], None], "truncated")


def test_after_a_cut_no_scattered_sample_is_served_in_part(path):
    cut(write_tar(path, sorted(MEMBERS.items(), key=lambda member: member[0][-1])), 7 * 1024 + 600)
    assert parse(WebDataset(path)).rows == [*ROWS[:2], None, None, None]


def test_a_damaged_header_costs_only_the_samples_beside_it(path):
    flip(write_tar(path, MEMBERS), 2 * SAMPLE + 1)
    parsed = parse(WebDataset(path))
    assert parsed.rows == [ROWS[0], None, None, *ROWS[3:]]
    assert parsed.bad[2].cause == f"offset {2 * SAMPLE}: the tar has a damaged header"


def test_nothing_is_served_from_a_gzip_stream_that_fails_its_checksum(path):
    data = write_tar(path, MEMBERS).read_bytes()
    second = gzip.compress(data[2 * SAMPLE :], compresslevel=0).replace(ROWS[3]["a"], bytes(300))
    path.write_bytes(gzip.compress(data[: 2 * SAMPLE]) + second)
    assert parse(WebDataset(path)).rows == [*ROWS[:2], None, None, None]


@pytest.mark.parametrize("size", [-512, -1024, 1 << 62])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_SPARSE])
def test_a_header_with_an_absurd_size_is_damage(path, kind, size):
    header = tarfile.TarInfo("9.a")
    header.type, header.size = kind, size
    data = write_tar(path, MEMBERS).read_bytes()
    path.write_bytes(data[: 2 * SAMPLE] + header.tobuf(tarfile.GNU_FORMAT) + data[2 * SAMPLE :])
    parsed = parse(WebDataset(path))
    assert parsed.rows[0] == ROWS[0]
    assert parsed.bad
    assert all(row in ROWS for row in parsed.good)


@pytest.mark.parametrize("kind", ["", "gz", "bz2", "xz"])
def test_no_mutation_gives_a_partial_sample_or_defeats_a_checksum(path, kind):
    original = write_tar(path, MEMBERS, kind).read_bytes()

    @SEEDED
    @given(mutations(original))
    def check(mutation):
        path.write_bytes(mutate(original, mutation))
        try:
            parsed = parse(WebDataset(path))
        except PipelineError:
            return
        assert all(row.keys() == {"key", "a", "b"} for row in parsed.good)
        if kind and not any(error.reason == "truncated" for error in parsed.bad.values()):
            assert all(row in ROWS for row in parsed.good)

    check()
