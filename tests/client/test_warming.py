"""What trainers see of a server whose cache is being filled."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from click.testing import CliRunner

import feedline
import feedline_server as fs
from feedline._cli import main
from feedline._display.terminal import describe_pipeline
from tests.processes import eventually, metric


def gated(gate, pause=0.0):
    """Four inputs of five samples. The third waits for a file, and from there on the samples are longer."""

    def samples(number):
        while number == 2 and not gate.exists():
            time.sleep(0.02)
        for row in range(5):
            time.sleep(pause)
            yield [number * 5 + row] * (1 + (number > 1)), number

    return fs.Pipeline(fs.Generated(range(4), samples))


def firsts(batches):
    return [int(value) for batch in batches for value in batch.features[:, 0]]


def test_an_unshuffled_stream_reads_along_and_its_state_outlasts_the_warm(serve, tmp_path):
    """Both remainders share one warm, since each warm starts a process."""
    client, begun = serve(gated(gate := tmp_path / "gate"), threads=1), []
    for remainder, count in [("keep", 20), ("drop", 18)]:
        settings = {"batch_size": 3, "epochs": 2, "remainder": remainder}
        stream = client.stream(shuffle=False, **settings)
        early = [next(stream) for _ in range(3)]
        assert client.pipelines()["train"].num_samples is None
        assert early[0].lengths["features"].tolist() == [1, 1, 1]
        assert firsts([next(client.stream(state=early[0].state, **settings))]) == [3, 4, 5]
        begun.append((settings, count, stream, early))

    gate.touch()
    other = serve(gated(gate, 0.001), threads=1)
    for settings, count, stream, early in begun:
        assert firsts(early) + firsts(stream) == [*range(count)] * 2
        assert firsts(client.stream(state=early[-1].state, **settings)) == [*range(9, count), *range(count)]
        with pytest.raises(feedline.StateMismatchError, match="inputs or code have changed"):
            other.stream(state=early[-1].state, **settings)


def test_a_stream_that_has_read_along_to_the_very_end_ends(serve, tmp_path):
    def samples(number):
        while number and not (tmp_path / "gate").exists():
            time.sleep(0.02)
        yield from ({"x": row} for row in range(4 * (number == 0)))

    stream = serve(fs.Pipeline(fs.Generated(range(2), samples)), threads=1).stream(batch_size=4, shuffle=False)
    assert next(stream).ids.tolist() == [0, 1, 2, 3]
    (tmp_path / "gate").touch()
    assert next(stream, None) is None
    assert (stream.state_dict()["epoch"], stream.state_dict()["num_samples"]) == (1, 4)


def test_ls_and_the_metrics_show_the_warm_and_a_stuck_one_is_named(serve, tmp_path, monkeypatch):
    client = serve(gated(gate := tmp_path / "gate"), threads=2)
    eventually(lambda: client.pipelines()["train"].warming.done == 3)
    assert "warming: 3 of 4 inputs, 15 samples" in describe_pipeline(client.pipelines()["train"])
    names = "warm", "warm_inputs_done", "warm_inputs", "warm_samples"
    assert [metric(client.server, name) for name in names] == [0, 3, 4, 15]
    assert math.isfinite(metric(client.server, "warm_projected_bytes"))
    with monkeypatch.context() as patch:
        patch.setattr(client._servers, "timeout", 1)
        with pytest.raises(feedline.StalledError, match="stage \"warm\" on '2'"):
            client.stream(batch_size=2)

    gate.touch()
    eventually(lambda: client.pipelines()["train"].num_samples == 20)
    assert client.pipelines()["train"].warming is None
    assert [metric(client.server, name) for name in names] == [1, 4, 4, 20]


def test_the_timeout_does_not_fire_while_one_long_input_advances(serve, tmp_path, monkeypatch, capsys):
    def slow(number):
        (tmp_path / "started").touch()
        while not gate.exists():
            time.sleep(0.02)
        for row in range(32):
            time.sleep(0.05)
            yield {"x": row}

    monkeypatch.setattr("feedline._stream.finder._FIRST_LINE_SECONDS", 0)
    gate = tmp_path / "gate"
    client = serve(fs.Pipeline(fs.Generated([0], slow)))
    eventually((tmp_path / "started").exists)  # Starting the worker process may take longer than the timeout.
    with monkeypatch.context() as patch:
        patch.setattr(client._servers, "timeout", 1)
        gate.touch()
        stream = client.stream(batch_size=50)
    assert sorted(next(stream).features["x"]) == [*range(32)]
    assert "Waiting for the cache of train: 0 of 1 inputs" in capsys.readouterr().err


def test_a_stream_waits_for_a_server_that_has_come_back_with_an_empty_cache(serve, tmp_path):
    (gate := tmp_path / "gate").touch()
    first = serve(gated(gate), timeout=30, threads=1)
    stream = first.stream(batch_size=5, epochs=30, shuffle=False)
    assert len(stream) == 120
    first.server.stop()
    serve(gated(gate), port=int(first.server.target.rpartition(":")[2]), threads=1, cache_dir=tmp_path / "empty")
    assert firsts(stream) == [*range(20)] * 30


def test_peek_and_keys_wait_for_the_samples_that_they_need(serve, tmp_path):
    def samples(number):
        while not (tmp_path / str(number)).exists():
            time.sleep(0.02)
        yield from ({"x": number * 4 + row} for row in range(4))

    client = serve(fs.Pipeline(fs.Generated(range(2), samples)), threads=1)
    peek = partial(CliRunner().invoke, main, catch_exceptions=False)
    with ThreadPoolExecutor() as pool:
        try:
            peeked = pool.submit(peek, ["peek", client.server.target, "--batch-size", "2", "--json"])
            first, last, beyond = (pool.submit(client.keys, "train", [number]) for number in (0, 7, 8))
            time.sleep(0.2)  # Lets the calls begin while there is no sample. They must succeed either way.
            (tmp_path / "0").touch()
            assert [row["fields"] for row in json.loads(peeked.result().stdout)["rows"]] == [{"x": 0}, {"x": 1}]
            assert (first.result(), last.done()) == (["0:0"], False)
        finally:
            (tmp_path / "0").touch()
            (tmp_path / "1").touch()
        assert last.result() == ["1:3"]
        with pytest.raises(feedline.InvalidRequestError, match="there is no sample 8: ids run from 0 to 7"):
            beyond.result()
