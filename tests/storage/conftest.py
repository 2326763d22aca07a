import pytest

from benchmarks.proxy import proxy
from tests.storage.buckets import Wire, s3


@pytest.fixture
def wire(monkeypatch):
    with proxy(s3().port, wire := Wire()) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        yield wire
