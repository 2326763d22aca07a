import gzip
import struct
import tracemalloc
import zlib

import pytest
from hypothesis import given, settings

from feedline_server.core.errors import PipelineError
from feedline_server.sources.records import framing
from feedline_server.sources.records.tfrecord import TFRecord
from feedline_server.storage import compression
from tests.sources.records.shards import cut, example, flip, mutate, mutations, parse, write_records

RECORDS = [example(n=[n], text=[b"record %d" % n]) for n in range(10)]
ROWS = [{"n": [n], "text": [b"record %d" % n]} for n in range(10)]
FRAME = len(RECORDS[0]) + 16


@pytest.fixture
def shard(tmp_path):
    return write_records(tmp_path / "shard", RECORDS)


@pytest.mark.parametrize("name", ["data", "data.gz", "data.bin"])
@pytest.mark.parametrize("kind", ["", "GZIP", "ZLIB"])
def test_the_content_decides_the_compression(tmp_path, kind, name):
    path = write_records(tmp_path / name, RECORDS, kind)
    assert TFRecord.recognizes(path)
    assert parse(TFRecord(path)).rows == ROWS


def test_gzip_members_may_follow_one_another(shard):
    data = shard.read_bytes()
    shard.write_bytes(gzip.compress(data[:5]) + gzip.compress(b"") + bytes(9) + gzip.compress(data[5:]) + bytes(70_000))
    assert parse(TFRecord(shard)).rows == ROWS


@pytest.mark.parametrize("start", [b"\x1f\x8b\x08", b"\x78\x9c", b"\x78\x01"])
def test_a_length_that_looks_like_a_compression_header_is_a_length(tmp_path, start):
    size = int.from_bytes(start, "little")
    padding = bytes(2 * size - len(example(x=[bytes(size)])))
    path = write_records(tmp_path / "shard", [example(x=[padding]), example(x=[b"next"])])
    assert path.read_bytes().startswith(start)
    assert parse(TFRecord(path)).rows == [{"x": [padding]}, {"x": [b"next"]}]
    flip(path, 9)
    assert parse(TFRecord(path)).rows == [None, {"x": [b"next"]}]


def test_empty_shards_and_side_files_add_nothing(tmp_path, shard):
    empty = [write_records(tmp_path / f"empty-{kind}", [], kind) for kind in ("", "GZIP", "ZLIB")]
    side = {"dataset_info.json": b"{}", "a.tfrecord.idx": b"0 40\n40 40\n", "part-00000-of-00002": b"a,b\n1,2\n" * 9}
    side["events.out.tfevents.1.host"] = shard.read_bytes()
    for name, data in side.items():
        (tmp_path / name).write_bytes(data)
        assert not TFRecord.recognizes(tmp_path / name)
    assert not TFRecord.recognizes(tmp_path / "absent")
    parsed = parse(TFRecord([*empty, shard, tmp_path / "dataset_info.json", tmp_path / "a.tfrecord.idx"]))
    assert (parsed.rows, parsed.notes) == (ROWS, ["ignored: 2 index or description files"])


@pytest.mark.parametrize("name", ["a.tfrecord", "train-00001-of-00008"])
def test_a_shard_with_a_damaged_start_is_still_recognized(tmp_path, name):
    flip(path := write_records(tmp_path / name, RECORDS), 0)
    assert TFRecord.recognizes(path)


@pytest.mark.parametrize("row", [0, 4, 9])
@pytest.mark.parametrize(
    ("at", "part"), [(0, "length"), (7, "length"), (9, "length"), (20, "data"), (FRAME - 1, "data")]
)
def test_a_failed_checksum_is_one_bad_sample(shard, row, at, part):
    flip(shard, row * FRAME + at)
    parsed = parse(TFRecord(shard))
    assert parsed.rows == [*ROWS[:row], None, *ROWS[row + 1 :]]
    assert parsed.bad[row].cause.startswith(f"offset {row * FRAME}: the record's {part} fails its checksum")


@pytest.mark.parametrize("junk", [1, *range(16_370, 16_378), 3 << 20])
def test_the_next_record_is_found_after_junk_of_any_length(shard, junk):
    data = shard.read_bytes()
    shard.write_bytes(data[:FRAME] + bytes(junk) + data[FRAME:])
    parsed = parse(TFRecord(shard))
    assert parsed.rows == [ROWS[0], None, *ROWS[1:]]
    assert parsed.bad[1].cause.endswith(f"the next record is at offset {FRAME + junk}")


@pytest.mark.parametrize("extra", [1, 11, 12, 20, FRAME - 1])
def test_a_cut_keeps_the_records_before_it(shard, extra):
    cut(shard, 6 * FRAME + extra)
    parsed = parse(TFRecord(shard))
    assert parsed.rows == [*ROWS[:6], None]
    assert (parsed.bad[6].reason, parsed.bad[6].cause.partition(":")[0]) == ("truncated", f"offset {6 * FRAME}")


@pytest.mark.parametrize("kind", ["GZIP", "ZLIB"])
@pytest.mark.parametrize("lost", [1, 50])
def test_a_cut_in_compressed_data_keeps_all_that_can_be_inflated(tmp_path, kind, lost):
    cut(path := write_records(tmp_path / "shard", RECORDS, kind), -lost)
    whole = len(zlib.decompressobj(47).decompress(path.read_bytes())) // FRAME
    parsed = parse(TFRecord(path))
    assert parsed.rows == [*ROWS[:whole], None]
    assert parsed.bad[whole].reason == "truncated"


def test_damage_to_compressed_data_keeps_the_records_before_it(tmp_path):
    flip(path := write_records(tmp_path / "shard", RECORDS, "GZIP"), -6)
    parsed = parse(TFRecord(path))
    assert (parsed.rows, parsed.bad[10].reason) == ([*ROWS, None], "corrupt")


def test_a_huge_length_is_refused_without_allocating(shard):
    length = struct.pack("<Q", 1 << 60)
    header = length + struct.pack("<I", framing.masked(framing.crc32c(length)))
    shard.write_bytes(shard.read_bytes() + header + gzip.compress(b"rest"))
    tracemalloc.start()
    parsed, peak = parse(TFRecord(shard)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (parsed.rows, parsed.bad[10].reason) == ([*ROWS, None], "too_large")
    assert peak < 16 << 20


@pytest.mark.parametrize("kind", ["", "GZIP"])
def test_the_records_after_one_that_is_too_large_are_served(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(framing, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(compression, "_BLOCK", 37)
    path = write_records(tmp_path / "shard", [*RECORDS[:3], bytes(1001), *RECORDS[3:]], kind)
    assert parse(TFRecord(path)).rows == [*ROWS[:3], None, *ROWS[3:]]


def test_a_file_of_another_format_is_an_error(tmp_path):
    (path := tmp_path / "a.tfrecord").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(PipelineError, match=r"no record can be read.* a\.tfrecord: offset 0"):
        parse(TFRecord(path))


@pytest.mark.parametrize("kind", ["", "GZIP", "ZLIB"])
def test_no_mutation_gives_a_wrong_record(tmp_path, kind):
    path = write_records(tmp_path / "shard", RECORDS, kind)
    original = path.read_bytes()

    @settings(derandomize=True, deadline=None, database=None, max_examples=60)
    @given(mutations(original))
    def check(mutation):
        path.write_bytes(mutate(original, mutation))
        try:
            good = parse(TFRecord(path)).good
        except PipelineError:
            return
        assert all(row in ROWS for row in good)

    check()
