import os
import shutil
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.sources.parquet import Parquet
from tests.sources.reading import open_source, read_all


def write(root, *names, value=1):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"v": [value]}), root / name)


def tasks_of(source, tmp_path, during=lambda: None):
    done = {}

    @contextmanager
    def progress(description, unit, total=None):
        counts = []
        yield lambda count: (counts.append(count), unit == "bytes" and during())
        done[unit] = sum(counts), total

    open_source(source, tmp_path, progress)
    return done


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("d", ["a.pq", "b/c.pq", "e1.pq", "e[1].pq"]),
        ("d/**", ["a.pq", "b/c.pq", "e1.pq", "e[1].pq"]),
        ("d/**/?.pq", ["a.pq", "b/c.pq"]),
        ("*/b", ["d/b/c.pq"]),
        ("d/e[1].pq", ["e[1].pq"]),
        ("d/e[12].pq", ["e1.pq"]),
        (["d/b", "d/a.pq", "d/a*"], ["a.pq", "b/c.pq"]),
    ],
)
def test_paths(tmp_path, path, names):
    root = tmp_path / "[mount]"
    write(root / "d", "b/c.pq", "a.pq", "e[1].pq", "e1.pq", "._a.pq", "_temporary/f.pq")
    assert [name for name, _ in open_source(Parquet(path), root).files] == names


def test_what_is_passed_over_is_counted(tmp_path):
    write(tmp_path / "d", "part-0", ".part-0.crc", "_SUCCESS")
    (tmp_path / "d/notes.txt").touch()
    assert open_source(Parquet("d"), tmp_path).notes == ["ignored: 1 hidden or system, 1 of no known type, 1 .txt"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("d", r"no parquet files here. Found only other files: 1 \.csv"),
        ("d/*.pq", r"no file matches.* holds a\.csv"),
        ("d/b.pq", r"no such file.* holds a\.csv"),
        ("delta", "Delta table"),
        ([], "empty"),
    ],
)
def test_finding_nothing_says_what_is_there(tmp_path, path, message):
    write(tmp_path, "delta/_delta_log/0.parquet")
    (tmp_path / "d").mkdir()
    (tmp_path / "d/a.csv").touch()
    with pytest.raises(PipelineError, match=message):
        open_source(Parquet(path), tmp_path)


def test_the_index_is_built_once_for_each_state_of_files_and_options(tmp_path):
    write(tmp_path, "d/a.pq")
    size = (tmp_path / "d/a.pq").stat().st_size
    assert tasks_of(Parquet("d"), tmp_path)["bytes"] == (size, size)
    assert "bytes" not in tasks_of(Parquet("d", prefix="x/"), tmp_path)
    assert "bytes" in tasks_of(Parquet("d", dtypes={"v": "int8"}), tmp_path)
    write(tmp_path, "d/a.pq", value=2)
    os.utime(tmp_path / "d/a.pq", (5, 5))
    assert read_all(Parquet("d"), tmp_path)[1].fields["v"].tolist() == [2]
    assert os.listdir(tmp_path / "d") == ["a.pq"]


def test_fingerprints_follow_the_content_and_not_the_place(tmp_path):
    write(tmp_path, "d/a.pq")
    shutil.copytree(tmp_path / "d", tmp_path / "copy", copy_function=shutil.copy)
    write(tmp_path, "other/a.pq", value=2)
    first, copy, other = (open_source(Parquet(path), tmp_path) for path in ("d", "copy", "other"))
    cast = open_source(Parquet("d", dtypes={"v": "int8"}), tmp_path)
    assert first.fingerprint == copy.fingerprint == cast.fingerprint
    assert first.options == copy.options != cast.options
    assert [aspect for aspect, value in first.fingerprint.items() if value != other.fingerprint[aspect]] == ["content"]


def test_a_file_that_changes_during_indexing_is_noticed(tmp_path):
    write(tmp_path, "a.pq")
    with pytest.raises(PipelineError, match=r"a\.pq: the file changed while"):
        tasks_of(Parquet("a.pq"), tmp_path, during=lambda: os.utime(tmp_path / "a.pq", (5, 5)))
