from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline
import feedline_server as fs
from feedline_server.core.keyed import RandomKeys
from feedline_server.pipelines.loading import load
from tests.sources.records.shards import write_tar


def test_the_values_that_saved_states_rely_on_never_change():
    keys = RandomKeys(7, 3, np.array([0, 1, 2, 9]))
    assert keys.block_shuffled(10, 3, 2).tolist() == [1, 4, 6, 7]
    assert keys.block_shuffled(1_281_167, 64, 32).tolist() == [187354, 666769, 187298, 1156310]
    assert RandomKeys(7, 3, np.array([0, 5 * 10**11, 10**12 - 1])).block_shuffled(10**12, 1000, 7).tolist() == [
        304097495571,
        121597651108,
        402466571070,
    ]


@given(st.integers(1, 5000), st.integers(1, 70), st.integers(1, 40), st.integers(0, 2**64 - 1))
def test_an_order_has_every_sample_once_and_a_window_has_whole_blocks(size, block, window, seed):
    keys = RandomKeys(seed, 0, np.arange(size))
    ids = keys.block_shuffled(size, block, window)
    assert np.array_equal(np.sort(ids), np.arange(size))
    some = np.array([size - 1, size // 2, 0])
    assert np.array_equal(keys[some].block_shuffled(size, block, window), ids[some])
    blocks = (ids - keys.first_cut(size)) % size // block
    for start in range(0, size, block * window):
        part = blocks[start : start + block * window]
        assert len(set(part)) == -(-len(part) // block)


def test_any_sample_is_as_likely_to_come_first_or_last():
    ends = np.array([RandomKeys(0, epoch, np.array([0, 9])).block_shuffled(10, 3, 1) for epoch in range(3000)])
    for ids in ends.T:
        assert np.abs(np.bincount(ids) / 300 - 1).max() < 0.2


def test_a_stream_follows_the_order_and_a_state_from_another_is_refused(serve, folder):
    full = fs.Pipeline(fs.ImageFolder(folder), [fs.CenterCrop(8)])
    ways = {"blocks": {"block": 4, "window": 2}, "wider": {"block": 4, "window": 3}, "full": True}
    client = serve({name: replace(full, shuffle=way) for name, way in ways.items()})
    batch = next(client.stream("blocks", batch_size=20, seed=5))
    assert batch.ids.tolist() == RandomKeys(5, 0, np.arange(20)).block_shuffled(40, 4, 2).tolist()
    assert client.peek("blocks").ids.tolist() == list(range(8))
    for name in ("wider", "full"):
        with pytest.raises(feedline.StateMismatchError, match="shuffle blocks have changed"):
            client.stream(name, batch_size=20, state=batch.state)


@pytest.mark.parametrize(
    ("shuffle", "message"),
    [
        ({"window": 4}, r"train\.shuffle\.block is required"),
        ({"block": 0}, r"train\.shuffle\.block: .*greater than or equal to 1"),
        ({"blok": 4}, 'did you mean "block"'),
        ("blocks", "expected true, false, .* or blocks"),
    ],
)
def test_a_wrong_option_is_explained(shuffle, message):
    with pytest.raises(fs.PipelineError, match=message):
        load({"train": {"source": {"type": "image_folder", "path": "photos"}, "shuffle": shuffle}})


def test_what_is_read_ahead_is_limited_by_the_servers_memory(serve, tmp_path):
    write_tar(tmp_path / "0.tar", {f"{number:02}.bin": bytes(1 << 20) for number in range(16)})
    pipeline = fs.Pipeline(fs.WebDataset(tmp_path / "0.tar"), shuffle=fs.BlockShuffle(4, 4))
    small, large = (serve(pipeline, threads=1, memory=memory).server.summary for memory in (912, 4096))
    assert "its blocks are not read whole" in small
    assert "its blocks are not read whole" not in large
