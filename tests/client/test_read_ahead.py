"""A stream's window is bounded in bytes, also where only the batches show how large they are."""

import numpy as np
import pytest

import feedline_server as fs
from feedline._stream import read_ahead


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("kind", ["numbers", "text"])
def test_fields_of_undeclared_size_are_read_no_further_ahead_than_the_window(serve, monkeypatch, kind, transport):
    monkeypatch.setenv("FEEDLINE_TRANSPORT", transport)
    monkeypatch.setattr("feedline._transport.mailbox.LEAST_BYTES", 1)
    for name, size in {"_REQUEST": 80, "_LENT_REQUEST": 160, "_FAST_REQUEST": 256, "_WINDOW": 1024}.items():
        monkeypatch.setattr(read_ahead, f"{name}_BYTES", size << 10)
    sizes = range(20_000, 20_200)
    rows = [{"x": "x" * size if kind == "text" else np.ones(size // 8)} for size in sizes]
    stream = serve(fs.Pipeline(fs.Rows(rows), features="x")).stream(batch_size=4, epochs=2)
    ahead = [stream._feed._read_ahead._steps_asked - taken for taken, _ in enumerate(stream, 1)]
    assert len(ahead) == 100
    assert 4 <= max(ahead) <= (1 << 20) // (4 * max(sizes))
