import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_server.sources.columnar.snappy import SnappyStream, restarts
from feedline_server.storage import native
from tests.requirements import require


def content(seed):
    """Noise, runs, and repeats from near and far, over several of Snappy's blocks."""
    rng, data = np.random.default_rng(seed), bytearray(b"x")
    while len(data) < 200_000:
        size = int(rng.choice([3, 70, 300, 5000, 40_000]))
        start = max(len(data) - int(rng.choice([10, 3000, 60_000])), 0)
        data += (rng.bytes(size), bytes(size), data[start : start + size])[rng.integers(3)]
    return bytes(data)


def taken(stream, located, size):
    offset, fragment = located
    return fragment.value(stream[offset:][: fragment.stored], size) if fragment else stream[offset:][:size]


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_any_range_is_had_from_little_more_than_its_own_bytes(seed):
    stream, rng = pa.compress(data := content(seed), "snappy", asbytes=True), np.random.default_rng(seed)
    snappy, edges = SnappyStream(stream), restarts(stream)[:, [0, 1, 3]].ravel()
    places = np.concatenate([edges - 1, edges, edges + 1, rng.integers(0, len(data), len(edges))]).clip(0, len(data))
    for start, end in np.sort([rng.choice(np.unique(places), 2, replace=False) for _ in range(20)]).tolist():
        _, fragment = located = snappy.locate(start, end - start)
        assert taken(stream, located, end - start) == data[start:end]
        assert not fragment or fragment.expanded - fragment.tail <= end - start + 2 * (65 << 10)


def test_a_copy_may_reach_further_back_than_a_block():
    noise = np.random.default_rng(0).bytes(100_000)
    literal, copy = b"\xf8" + (99_999).to_bytes(3, "little"), bytes([63 << 2 | 3]) + (99_000).to_bytes(4, "little")
    stream = b"\xe0\x8d\x06" + literal + noise + copy
    data = pa.decompress(stream, 100_064, "snappy", asbytes=True)
    assert taken(stream, SnappyStream(stream).locate(99_990, 74), 74) == data[99_990:] == noise[-10:] + noise[1000:1064]


@pytest.mark.parametrize("seed", range(5))
def test_the_native_walk_is_the_reference(monkeypatch, seed):
    require(native.built, "needs the native data path")
    found = restarts(stream := pa.compress(content(seed), "snappy", asbytes=True))
    monkeypatch.setattr(native, "built", False)
    np.testing.assert_array_equal(found, restarts(stream))


@pytest.mark.parametrize("stream", [b"\5\x10ab", b"\5\xf4\1", b"\5\1\1", b"\5\0a\1\2", b"\5\0a\3\1"])
def test_the_native_walk_stays_within_a_damaged_stream(stream):
    require(native.built, "needs the native data path")
    with pytest.raises(ValueError, match="the stream"):
        restarts(stream)
