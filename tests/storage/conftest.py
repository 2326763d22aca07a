from contextlib import closing

import pytest

from benchmarks.relay import Relay
from tests.storage.buckets import Wire, s3


@pytest.fixture
def wire(monkeypatch):
    with closing(Relay(f"127.0.0.1:{s3().port}", hook=(wire := Wire()))) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{relay.address}")
        yield wire
