"""What needs no storage."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline_server as fs
from feedline_server.core.errors import StorageError
from feedline_server.pipelines.loading import load
from feedline_server.storage import FileState, Piece, paths, pieces, place_of
from tests.storage.buckets import require_storage


def test_a_url_is_normalized_and_cannot_leave_its_bucket():
    path = place_of("s3://data//a/./b.tar.gz/")
    assert (str(path), path.name, path.suffix) == ("s3://data/a/b.tar.gz", "b.tar.gz", ".gz")
    assert [*map(str, path.parents)] == ["s3://data/a", "s3://data"]
    assert str(path / "../../../../other") == "s3://data/other"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("https://user:secret@example.invalid/photos", "https:// is not supported"),
        ("s3://key:secret@data/photos", "environment variables"),
        ("gs:///photos", "expected a bucket's name"),
    ],
)
def test_other_urls_are_refused_without_being_quoted(url, message):
    for pipelines in (url, {"train": {"source": {"type": "image_folder", "path": url}}}):
        with pytest.raises(fs.PipelineError, match=message) as caught:
            load(pipelines)
        assert "secret" not in str(caught.value)


def test_a_pipeline_file_must_be_local():
    with pytest.raises(fs.PipelineError, match="a pipeline file must be local"):
        load("s3://data/pipelines.py")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "feedline_server.storage.file_system", raising=False)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    monkeypatch.setattr(paths, "_connect", paths._connect.__wrapped__)
    with pytest.raises(fs.PipelineError, match=r"need the package fsspec.*\[storage\]"):
        load("s3://data/photos")


def test_without_credentials_no_client_is_made_where_the_metadata_service_is_ruled_out(monkeypatch):
    require_storage()
    from feedline_server.storage import clients

    monkeypatch.setattr(clients, "S3Store", lambda *_, **__: pytest.fail("a client was made"))
    with pytest.raises(StorageError, match="no usable credentials"):
        clients.Client("s3", "data", {"AWS_EC2_METADATA_DISABLED": "true"})


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 200), st.integers(1, 100))))
def test_runs_have_each_piece_once_and_fetch_little_else(drawn):
    given = [Piece(path, FileState(1 << 30, 1), offset << 16, size << 16, "") for path, offset, size in drawn]
    found = pieces.runs(given)
    assert sorted(piece for run in found for piece in run) == sorted(set(given))
    for run in found:
        assert len({piece.path for piece in run}) == 1
        assert run[-1].end == max(piece.end for piece in run) <= run[0].offset + (8 << 20)
        assert run[-1].end - run[0].offset - sum(piece.size for piece in run) <= (len(run) - 1) << 16
