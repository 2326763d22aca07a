import gc
import itertools
import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

import feedline
import feedline_server as fs
from tests.folders import numbered_folder
from tests.forking import forked_workers  # noqa: F401
from tests.transports import both_transports  # noqa: F401

_NUMBERS = itertools.count()
gc.set_threshold(20_000)  # At the default of 700, the collector slows the imports of the tests and their libraries.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Each of the processes must find the same names, and the bytes of a gzip file hold the time."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_finish():
    """Spares the garbage collector the millions of objects that the imported libraries and the tests consist of."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _clean_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("FEEDLINE_") or name == "WORLD_SIZE":
                patch.delenv(name)
        patch.setenv("FEEDLINE_CACHE_DIR", str(cache := tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setattr(os, "fsync", lambda descriptor: None)  # Only a loss of power could show the difference.
        yield


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Pytest's own folders begin with `test_`, so a source in one would look for its training split among them all."""
    (path := tmp_path_factory.getbasetemp() / f"case{next(_NUMBERS)}").mkdir()
    return path


@pytest.fixture
def serve(tmp_path_factory):
    """Starts a real server on a free port and gives a client of it, whose `server` is that server."""
    cache_dir = tmp_path_factory.mktemp("cache")
    with ExitStack() as stack:

        def start(pipelines, timeout=60, **settings):
            settings.setdefault("cache_dir", cache_dir)
            if isinstance(pipelines, fs.Pipeline):
                pipelines = {"train": pipelines}
            server = stack.enter_context(fs.serve(pipelines, **settings))
            client = stack.enter_context(feedline.connect(server.target, timeout=timeout))
            client.server = server
            return client

        yield start


@pytest.fixture
def folder(tmp_path):
    """Forty small images in three classes."""
    return numbered_folder(tmp_path / "photos", 40)


@pytest.fixture
def client(serve, folder):
    return serve(fs.Pipeline(fs.ImageFolder(folder), [fs.RandomCrop(8), fs.RandomFlip()]))
