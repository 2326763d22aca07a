import pytest

import feedline
import feedline_server as fs
from tests.folders import numbered_folder


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    pipeline = fs.Pipeline(fs.ImageFolder(numbered_folder(root / "photos", 40)), [fs.RandomCrop(8), fs.RandomFlip()])
    with fs.serve({"train": pipeline}, cache_dir=root / "cache") as server:
        yield server


@pytest.fixture
def client(shared_server):
    """A new client of a server that the tests share. It serves a copy of `folder`, which no test may change."""
    with feedline.connect(shared_server.target) as client:
        client.server = shared_server
        yield client
