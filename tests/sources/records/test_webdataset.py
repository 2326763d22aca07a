"""WebDataset shards, from the path to the arrays."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import ENCODED_IMAGE, Field
from feedline_server.sources.records.shards import expand_braces
from feedline_server.sources.records.webdataset import WebDataset
from tests.requirements import shared_data
from tests.sources.reading import read_all
from tests.sources.records.shards import npy, write_tar

LABEL, KEY = Field(np.dtype(np.int64)), Field(np.dtype(str))


def test_a_real_shard_equals_what_tarfile_reads(tmp_path):
    folder = shared_data("webdataset")
    reader, samples = read_all(WebDataset(folder), tmp_path)
    with tarfile.open(folder / "sample" / "sample.tgz") as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    keys = list(dict.fromkeys(name.partition(".")[0] for name in members))
    assert (reader.schema, samples.bad) == ({"image": ENCODED_IMAGE, "key": KEY, "label": LABEL}, {})
    assert samples.fields["key"].tolist() == keys
    assert samples.fields["image"].tolist() == [members[f"{key}.png"] for key in keys]
    assert samples.fields["label"].tolist() == [int(members[f"{key}.cls"]) for key in keys]


def test_plain_and_compressed_shards_are_served_alike(tmp_path):
    def members(n):
        return {
            f"{n}.jpg": b"photo%d" % n,
            f"{n}.seg.png": b"mask",
            f"{n}.cls": b"1",
            f"{n}.npy": npy(np.ones((n, 2), "u1")),
        }

    write_tar(tmp_path / "a.tar", members(1) | {"9.jpg": b"unlabelled"})
    write_tar(tmp_path / "b.tar", members(2), "xz")
    reader, samples = read_all(WebDataset(tmp_path), tmp_path)
    arrays = Field(np.dtype(np.uint8), (None, 2))
    assert reader.schema == {
        "image": ENCODED_IMAGE,
        "key": KEY,
        "label": LABEL,
        "npy": arrays,
        "seg.png": ENCODED_IMAGE,
    }
    assert list(samples.bad) == [1]
    assert samples.fields["image"][::2].tolist() == [b"photo1", b"photo2"]
    assert samples.lengths["npy"][::2].tolist() == [1, 2]


def test_braces_name_shards_that_must_all_exist(tmp_path):
    for name in ("s-08.tar", "s-09.tar", "s-10.tar", "s-{1,2}.tar"):
        write_tar(tmp_path / name, {"0.txt": name.encode()})
    assert read_all(WebDataset("s-{09..10}.tar"), tmp_path)[1].fields["txt"].tolist() == ["s-09.tar", "s-10.tar"]
    assert read_all(WebDataset("s-{1,2}.tar"), tmp_path)[1].fields["txt"].tolist() == ["s-{1,2}.tar"]
    with pytest.raises(PipelineError, match=r"s-11\.tar: no such file"):
        read_all(WebDataset("s-{09..11}.tar"), tmp_path)
    with pytest.raises(PipelineError, match="the limit is"):
        read_all(WebDataset("s-{0..999999999999}.tar"), tmp_path)


@pytest.mark.parametrize(
    ("pattern", "paths"), [("{9..10}", "9 10"), ("{a,b}/%-{00..1}", "a/%-00 a/%-01 b/%-00 b/%-01"), ("{a}", "{a}")]
)
def test_braces_expand_as_in_a_shell(pattern, paths):
    assert expand_braces(Path(pattern)) == [Path(path) for path in paths.split()]
