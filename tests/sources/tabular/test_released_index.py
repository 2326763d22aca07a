"""An index of release 0.1.0 is served only if a new one would hold the same samples."""

from unittest import mock

import numpy as np
import pytest

import feedline_server as fs
from feedline_server.cache import entries
from feedline_server.sources.tabular import indexing
from tests.sources.reading import open_source, read
from tests.sources.records.shards import write_tar


def table(folder):
    (folder / "a.csv").write_text("x\n1\n")
    return fs.Csv(folder)


def tar(*labels):
    return lambda folder: fs.WebDataset(
        write_tar(folder / "a.tar", {f"{number}.cls": label for number, label in enumerate(labels)})
    )


def arrays(*names):
    def write(folder):
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            np.save(folder / name, [1, 2])
        return fs.Numpy(folder)

    return write


@pytest.mark.parametrize(
    ("write", "rebuilt"),
    [
        pytest.param(table, True, id="text"),
        pytest.param(tar(b"1", b"2"), False, id="sound tar"),
        pytest.param(tar(b"1", b""), True, id="tar with bad samples"),
        pytest.param(arrays("0.npy", "1.npy"), False, id="shards of an array"),
        pytest.param(arrays("a/0.npy", "b/1.npy"), True, id="folders of arrays"),
    ],
)
def test_an_index_of_the_release_is_kept_or_rebuilt_once(tmp_path, write, rebuilt):
    (folder := tmp_path / "data").mkdir()
    source, index_files = write(folder), indexing.index_files

    def as_released(*arguments):
        contents = index_files(*arguments)
        if built.call_count > 1:
            return contents
        return {key: contents[key] for key in ("layout", "notes", "digest")}

    with mock.patch.object(indexing, "index_files", side_effect=as_released) as built:
        for _ in range(2):
            assert len(open_source(source, tmp_path))
    assert built.call_count == 1 + rebuilt


def test_an_index_without_checksums_of_chunks_or_lengths_is_served_without_parsing(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"x": [1]}\n{"x": [2, 3, 4]}\n{"x": []}\n')
    index_files = indexing.index_files

    def as_released(*arguments):
        contents = index_files(*arguments)
        (arguments[-1] / "longest").unlink()
        return contents

    with mock.patch.object(indexing, "index_files", side_effect=as_released) as built:
        open_source(fs.Jsonl(path), tmp_path)
        (checksums,) = tmp_path.glob(f".cache/tables/*/{entries.CHECKSUMS}")
        checksums.unlink()
        reader = open_source(fs.Jsonl(path), tmp_path)
    assert (built.call_count, reader.schema["x"].longest, checksums.exists()) == (1, 3, True)
    assert read(reader, [1, 0]).fields["x"].tolist() == [[2, 3, 4], [1, 0, 0]]
