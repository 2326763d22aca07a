"""The tokens, and each source's share, in the metrics and in the status."""

from itertools import islice

import numpy as np
import pytest

import feedline_server as fs
from feedline._display.overview import pipeline_overview
from feedline.v1 import feedline_pb2 as pb
from tests.api.status.watching import status_once, training
from tests.commands.test_commands import feedline_command
from tests.processes import metric
from tests.tokenizing import small_tokenizer, tokenizer_file, write_jsonl

pytestmark = pytest.mark.usefixtures("quick_clocks")
TEXTS = {"web": ["a" + " a" * (n % 4) for n in range(40)], "books": ["dog" + " dog" * 8] * 9}


@pytest.fixture
def pipeline(tmp_path):
    """Gives a pipeline of two sources, of which the second has rows that `pack` fills badly."""
    files = [write_jsonl(tmp_path / name / "a.jsonl", [{"text": text} for text in TEXTS[name]]) for name in TEXTS]
    schedule = [{"from": 0, "weights": [1, 0]}, {"from": 4, "weights": [3, 1]}]
    mix, tokenize = fs.Mix([*map(fs.Jsonl, files)], schedule=schedule), fs.Tokenize(tokenizer_file(tmp_path))
    return lambda *steps: fs.Pipeline(mix, [tokenize, *steps])


@pytest.mark.parametrize("steps", [[], [fs.Pack(20, split=False)], [fs.Pack(20, split=False), fs.Cache()]], ids=len)
def test_the_counters_have_each_sources_tokens_without_padding_and_fillers(serve, pipeline, steps):
    client = serve(pipeline(*steps))
    batches = list(client.stream(batch_size=6, epochs=2, shuffle=False, remainder="pad"))
    assert not all(batch.valid.all() for batch in batches)
    keys = [key for batch in batches for key in client.keys(None, batch.ids[batch.valid])]
    tokens = [2 * sum(map(len, small_tokenizer().encode_batch(texts))) for texts in TEXTS.values()]
    assert metric(client.server, "tokens_total") == sum(tokens)
    for number in range(2):
        rows = sum(key.startswith(f"sources[{number}]") for key in keys)
        assert metric(client.server, "source_samples_total", source=str(number)) == rows
        assert metric(client.server, "source_tokens_total", source=str(number)) == tokens[number]


def test_a_schedule_over_packed_rows_has_shares_of_tokens_and_the_status_shows_them(serve, pipeline):
    client = serve(pipeline(fs.Pack(20, split=False)))
    with client.stream(batch_size=16, epochs=None) as stream:
        batches = list(islice(stream, 30))
    lengths = np.concatenate([batch.lengths["input_ids"] for batch in batches])[4:]
    keys = client.keys(None, np.concatenate([batch.ids for batch in batches]))[4:]
    is_book = np.array([key.startswith("sources[1]") for key in keys])
    assert lengths[is_book].sum() / lengths.sum() == pytest.approx(0.25, abs=0.01)
    assert is_book.mean() > 0.26

    with training(client, 0.01):
        (shown,) = status_once(client.server, lambda each: each["tokens_per_second"])["pipelines"]
        screen = feedline_command("top", client.server.target).stdout
    web, books = shown["sources"]
    assert (web["name"], books["name"]) == ("sources[0] web/a.jsonl", "sources[1] books/a.jsonl")
    assert books["share"] == pytest.approx(books["tokens_per_second"] / shown["tokens_per_second"])
    assert ("tokens/s" in screen, "sources[1] books/a.jsonl" in screen) == (True, True)


def test_a_fleets_shares_are_of_all_its_servers_and_of_samples_if_there_are_no_tokens():
    def status(*rates):
        return pb.PipelineStatus(sources=[pb.PipelineStatus.Source(samples_per_second=rate) for rate in rates])

    busy, idle = pipeline_overview({"a": status(5, 1), "b": status(1, 1)}), pipeline_overview({"a": status(0, 0)})
    assert [source.share for source in (*busy.sources, *idle.sources)] == [0.75, 0.25, None, None]
    assert busy.tokens_per_second is None
