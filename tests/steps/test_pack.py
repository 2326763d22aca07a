"""`pack`, on documents in which every word is a token that occurs nowhere else."""

import json
import re
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import feedline
import feedline_server as fs
from benchmarks.relay import Relay
from feedline._cli import main
from feedline_server.sources import remembered
from feedline_server.sources.packed import fill_packed_rows
from feedline_server.sources.tabular.reader import TableReader
from feedline_server.steps import pack
from feedline_server.storage import native
from tests.commands.test_commands import feedline_command
from tests.requirements import require, shared_data
from tests.warming import flip

WORDS, PAD = 6000, 0
SIZES = [n * n % 23 + 1 for n in range(60)]


def write_documents(path, sizes, first=1):
    """Returns each document's tokens. Its first two are also under `head`, and the others under `tail`."""
    documents = [list(range(start, stop)) for start, stop in pairwise(np.cumsum([first, *sizes]).tolist())]
    parts = ({"text": words, "head": words[:2], "tail": words[2:]} for words in documents)
    rows = ({name: "".join(f"w{word} " for word in words) for name, words in part.items()} for part in parts)
    path.write_text("".join(json.dumps(row | {"label": n % 2}) + "\n" for n, row in enumerate(rows)))
    return documents


@pytest.fixture(scope="module")
def tokenize(tmp_path_factory):
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return lambda field="text", **options: fs.Tokenize(field=field, tokenizer=path, **options)


@pytest.fixture
def packed(tmp_path, tokenize):
    def pipeline(*steps, sizes=SIZES, **options):
        write_documents(tmp_path / "a.jsonl", sizes)
        return fs.Pipeline(fs.Jsonl(tmp_path / "a.jsonl"), [tokenize(), *steps], **options)

    return pipeline


def everything(client, name="train"):
    (batch,) = client.stream(name, batch_size=1000, shuffle=False)
    return batch


def tokens_in(batches):
    rows = (batch.features["input_ids"][batch.valid] for batch in batches)
    return [token for block in rows for token in block[block != PAD].tolist()]


def test_joined_rows_have_positions_segments_and_labels(serve, packed):
    pipeline = packed(fs.Pack(5), sizes=[3, 8, 1], shuffle=False)
    client = serve({"train": pipeline, "all": replace(pipeline, features=["input_ids", "segment_ids"])})
    batch = everything(client)
    assert {name: rows.tolist() for name, rows in batch.features.items()} == {
        "input_ids": [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, PAD, PAD, PAD]],
        "position_ids": [[0, 1, 2, 0, 1], [0, 1, 2, 3, 4], [0, 0, 0, 1, 2]],
    }
    assert batch.labels.tolist() == [[-100, 2, 3, -100, 5], [-100, 7, 8, 9, 10], [-100] * 5]
    assert batch.labels.dtype == np.int64
    assert batch.lengths["input_ids"].tolist() == [5, 5, 2]
    assert everything(client, "all").features["segment_ids"].tolist() == [[1, 1, 1, 2, 2], [1] * 5, [1, 2, 0, 0, 0]]
    assert client.keys("train", [2, 0]) == ["a.jsonl:1[7:8] + a.jsonl:2", "a.jsonl:0 + a.jsonl:1[0:2]"]
    assert "pack puts 12 tokens of 3 documents into 3 rows, which are 80.0% full" in client.server.summary


@pytest.mark.parametrize("steps", [[], [fs.Pack(32)], [fs.Pack(32), fs.Cache()]])
def test_a_filler_has_tokens_and_no_loss(serve, packed, steps):
    client = serve(packed(*steps, labels={"targets": "labels"}))
    batches = [
        batch for rank in range(2) for batch in client.stream(batch_size=13, rank=rank, world_size=2, remainder="pad")
    ]
    fillers = [row for batch in batches for row in batch.features["input_ids"][~batch.valid]]
    assert min(row[0] for row in fillers) != PAD
    targets = np.concatenate([batch.labels["targets"].ravel() for batch in batches])
    once = everything(client).labels["targets"]
    assert sorted(targets[targets != -100]) == sorted(once[once != -100])


@pytest.mark.parametrize("split", [True, False])
def test_rows_hold_what_their_keys_name_with_no_loss_on_prompts(serve, tmp_path, tokenize, split):
    documents = write_documents(tmp_path / "a.jsonl", [size + 2 for size in SIZES])
    steps = [tokenize("tail", prompt="head"), fs.Pack(32, split=split)]
    client = serve(fs.Pipeline(fs.Jsonl(tmp_path / "a.jsonl"), steps, features="*_ids"))
    batch = everything(client)
    for row, key in enumerate(client.keys("train", batch.ids)):
        expected = []
        for segment, name in enumerate(key.split(" + "), 1):
            number, start, stop = re.fullmatch(r"a\.jsonl:(\d+)(?:\[(\d+):(\d+)\])?", name).groups()
            assert split or start is None
            piece = list(enumerate(documents[int(number)]))[int(start or 0) : stop and int(stop)]
            expected += [(t, at, segment, t if at and own >= 2 else -100) for at, (own, t) in enumerate(piece)]
        expected += [(PAD, at, 0, -100) for at in range(32 - len(expected))]
        columns = [*(batch.features[name] for name in ("input_ids", "position_ids", "segment_ids")), batch.labels]
        assert list(zip(*(column[row].tolist() for column in columns), strict=True)) == expected


@pytest.mark.parametrize(("dtype", "has_prompts"), [(np.uint16, True), (np.uint32, False)])
def test_native_code_fills_rows_as_numpy_does_and_refuses_pieces_that_do_not_fit(dtype, has_prompts):
    require(native.built, "needs the native data path")
    counts, sizes, rng = np.array([37, 1, 1, 30, 5, 20, 17]), np.array([1, 3, 1, 2]), np.random.default_rng(0)
    tokens = rng.integers(0, np.iinfo(dtype).max, 111, dtype)
    has_loss = rng.random(111) < 0.5 if has_prompts else None
    names = "input_ids", "labels", "position_ids", "segment_ids"
    found, expected = np.full((2, 4, 4, 37), -1)
    for fill, out in ((native.data.fill_packed_rows, found), (fill_packed_rows, expected)):
        fill(tokens, has_loss, counts, sizes, 37, 9, **dict(zip(names, out, strict=True)))
    assert found.tolist() == expected.tolist()
    for wrong in ((tokens[:-1], counts, sizes), (tokens, counts + 1, sizes), (tokens, -counts, sizes)):
        with pytest.raises(ValueError, match="do not fit"):
            native.data.fill_packed_rows(wrong[0], None, *wrong[1:], 37, 9, labels=found[0])


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tokenize):
    """Two servers that share neither data nor a cache."""

    def start(threads):
        root = tmp_path_factory.mktemp("data")
        write_documents(root / "a.jsonl", SIZES[:40])
        write_documents(root / "b.jsonl", SIZES[40:], first=1 + sum(SIZES[:40]))
        folder, mix = fs.Jsonl(root), fs.Mix([fs.Jsonl(root / "a.jsonl"), fs.Jsonl(root / "b.jsonl")])
        pipelines = {
            "joined": fs.Pipeline(folder, [tokenize(), fs.Pack(13)]),
            "whole": fs.Pipeline(folder, [tokenize(), fs.Pack(16, split=False, too_long="cut")]),
            "mixed": fs.Pipeline(mix, [tokenize(), fs.Pack(13)]),
        }
        return fs.serve(pipelines, threads=threads, cache_dir=tmp_path_factory.mktemp("cache"))

    with start(1) as one, start(3) as other, pytest.MonkeyPatch.context() as patch:
        patch.setattr("feedline._transport.transfer._CALM_SECONDS", (0.0, 0.0))
        yield one, other


@settings(max_examples=10)
@given(
    st.sampled_from(["joined", "whole", "mixed"]),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 9)), min_size=1, max_size=3),
    st.integers(0, 2**64 - 1),
    st.integers(0, 1),
)
def test_each_token_comes_once_an_epoch_through_resumes_and_failover(fleet, name, runs, seed, lost):
    """Each run has a batch size, a world size and a number of steps. One of its two servers vanishes after a step."""
    batches, state = [], None
    for number, (batch_size, world_size, steps) in enumerate([*runs, (4, 2, None)]):
        failing, lasting = fleet[::-1] if (lost + number) % 2 else fleet
        relay = Relay(failing.target)
        with feedline.connect([relay.address, lasting.target]) as client:
            options = {"batch_size": batch_size, "world_size": world_size, "seed": seed, "epochs": 2, "state": state}
            ranks = [client.stream(name, rank=rank, **options) for rank in range(world_size)]
            for step in islice(zip(*ranks, strict=True), steps):
                batches += step
                relay.close()
            relay.close()
            state = json.loads(json.dumps(ranks[0].state_dict()))
    first, second = (tokens_in(batch for batch in batches if batch.epoch == epoch) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(1, 1 + sum(SIZES)))
    assert first != second


def test_keys_of_many_rows_name_each_document_once(serve, packed):
    names = " + ".join(serve(packed(fs.Pack(2), sizes=[1] * 300)).keys("train", range(150))).split(" + ")
    assert sorted(names) == sorted(f"a.jsonl:{number}" for number in range(300))


def test_a_document_that_is_too_long_is_an_error_unless_the_pipeline_says_what_to_do(serve, packed):
    sizes = [3, 11, 2, 6]
    with pytest.raises(
        feedline.UnavailableError, match=r"2 documents of more than 5 tokens.*'a.jsonl:1', with 11.*too_long"
    ):
        everything(serve(packed(fs.Pack(5, split=False), sizes=sizes)))
    steps = {
        "cut": [fs.Pack(5, split=False, too_long="cut")],
        "drop": [fs.Pack(5, split=False, too_long="drop")],
        "truncate": [fs.Truncate(5), fs.Pack(5, split=False)],
    }
    client = serve({name: packed(*each, sizes=sizes) for name, each in steps.items()})
    assert {name: sorted(tokens_in([everything(client, name)])) for name in steps} == {
        "cut": [*range(1, 23)],
        "drop": [1, 2, 3, 15, 16],
        "truncate": [*range(1, 9), *range(15, 22)],
    }
    assert "pack leaves out 2 documents of more than 5 tokens" in client.server.summary


def test_a_split_divides_documents_and_not_rows(serve, packed):
    parts = {"train": 0.7, "validation": 0.3}
    client = serve({name: packed(fs.Pack(16), split=fs.Split(parts, name)) for name in parts})
    train, validation = (tokens_in([everything(client, name)]) for name in parts)
    assert sorted(train + validation) == list(range(1, 1 + sum(SIZES)))
    owner = np.repeat(range(len(SIZES) + 1), [1, *SIZES])
    assert validation
    assert not set(owner[train]) & set(owner[validation])


def test_a_mix_has_one_source_in_each_row_and_shares_of_tokens(serve, tmp_path, tokenize):
    """The second source fills its rows to 60%, so it needs more of them."""
    write_documents(tmp_path / "a.jsonl", [5] * 300)
    write_documents(tmp_path / "b.jsonl", [6] * 100, first=2000)
    mix = fs.Mix([fs.Jsonl(tmp_path / "a.jsonl"), fs.Jsonl(tmp_path / "b.jsonl")], weights=[3, 1])
    client = serve(fs.Pipeline(mix, [tokenize(), fs.Pack(10, split=False)]))
    rows = np.concatenate([batch.features["input_ids"] for batch in client.stream(batch_size=250, epochs=4)])
    first, second = ((rows > PAD) & (rows < 2000)).sum(1), (rows >= 2000).sum(1)
    assert not (first * second).any()
    assert first.sum() / second.sum() == pytest.approx(3, rel=0.02)


def test_steps_may_choose_documents_before_and_change_rows_after(serve, packed):
    def shifted(row):
        return {"input_ids": row["input_ids"][:-1], "labels": row["labels"][1:]}

    steps = fs.Filter(lambda document: len(document["input_ids"]) > 2), fs.Pack(5), fs.NumpyMap(shifted)
    batch = everything(serve(packed(*steps, sizes=[3, 1, 4], shuffle=False)))
    assert batch.features["input_ids"].tolist() == [[1, 2, 3, 5], [7, 8, PAD, PAD]]
    assert batch.labels.tolist() == [[2, 3, -100, 6], [8, -100, -100, -100]]


def test_bad_documents_are_named_and_follow_the_rules_for_bad_samples(serve, packed):
    def with_bad(count, **options):
        pipeline = packed(fs.Pack(16), **options)
        with pipeline.source.path.open("a") as file:
            file.write('{"text": "w1\n' * count)
        return serve(pipeline)

    client = with_bad(2)
    assert sorted(tokens_in([everything(client)])) == list(range(1, 1 + sum(SIZES)))
    assert "pack leaves out 2 bad documents ('a.jsonl:60': " in client.server.summary
    with pytest.raises(feedline.UnavailableError, match=r"on_error: fail.*a.jsonl:60"):
        everything(with_bad(1, on_error="fail"))
    with pytest.raises(feedline.FeedlineError, match="max_bad_fraction"):
        everything(with_bad(11))


def test_peek_shows_the_first_tokens_and_where_there_is_loss(serve, packed):
    client = serve(packed(fs.Pack(64), sizes=[30, 20], shuffle=False))
    (row,) = json.loads(CliRunner().invoke(main, ["peek", client.server.target, "--json"]).stdout)["rows"]
    assert row["fields"]["input_ids"].startswith("int64[64]: 1 2 3 ")
    assert row["fields"]["labels"] == "int64[64], 48 with loss [1:30] [31:50]"


def test_check_lists_the_bad_documents(tmp_path, tokenize):
    (tmp_path / "a.jsonl").write_text('{"text": "w1"}\n{\n{"text": "w2"}\n')
    steps = [{"tokenize": {"tokenizer": str(tokenize().tokenizer)}}, {"pack": 4}]
    pipeline = {"source": {"type": "jsonl", "path": "a.jsonl"}, "steps": steps}
    (path := tmp_path / "pipelines.yaml").write_text(json.dumps({"pipelines": {"train": pipeline}}))
    assert "bad: a.jsonl:1: line 2: not JSON" in feedline_command("check", path, status=1).stdout


def test_a_state_is_refused_by_other_rows_even_if_they_are_as_many(serve, packed):
    state = next(serve(packed(fs.Pack(8), sizes=[5] * 3)).stream(batch_size=1)).state
    with pytest.raises(feedline.StateMismatchError, match="packed rows have changed"):
        serve(packed(fs.Pack(9), sizes=[5] * 3)).stream(batch_size=1, state=state)


def test_a_restart_reads_no_text_and_plans_nothing_unless_the_plan_is_damaged(serve, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(remembered, "LEAST_SAMPLES", 1)
    pipeline, cache = packed(fs.Pack(32, split=False)), tmp_path / "cache"
    expected = tokens_in([everything(serve(pipeline, cache_dir=cache))])
    with monkeypatch.context() as patch:
        patch.delattr(pack, "plan_rows")
        patch.delattr(TableReader, "_read")
        assert tokens_in([everything(serve(pipeline, cache_dir=cache))]) == expected
    (kept,) = cache.glob("tables/*/documents")
    flip(kept, 3)
    assert tokens_in([everything(serve(pipeline, cache_dir=cache))]) == expected


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([fs.Pack(8), fs.Pack(16)], {}, "packed already"),
        ([fs.Pack(8)], {"sampling": {"balance": "label"}}, "sampling: a packed row"),
        ([fs.Pack(8)], {"sizes": [0, 0]}, "has a token to pack"),
        ([fs.Pack(2, split=False, too_long="drop")], {"sizes": [3]}, "none is left"),
    ],
)
def test_what_cannot_be_packed_is_refused(serve, packed, steps, options, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        everything(serve(packed(*steps, **options)))


def test_pack_needs_tokens_and_too_long_needs_whole_documents(serve):
    with pytest.raises(fs.PipelineError, match="tokenize"):
        serve(fs.Pipeline(fs.Rows([{"text": "a"}]), [fs.Pack(8)]))
    with pytest.raises(ValueError, match="split: false"):
        fs.Pack(8, too_long="drop")


@pytest.mark.heavy
def test_real_questions_and_answers_fill_rows_of_four_times_their_mean_length(serve):
    steps = [fs.Tokenize("openai-community/gpt2", prompt="question", field="answer", eos="<|endoftext|>")]
    source = fs.Jsonl(shared_data("text/gsm8k/test.jsonl"))
    documents = next(serve(fs.Pipeline(source, steps)).stream(batch_size=2000)).lengths["input_ids"]
    width = round(4 * documents.mean())
    rows = everything(serve(fs.Pipeline(source, [*steps, fs.Pack(width, split=False)]))).lengths["input_ids"]
    assert rows.sum() == documents.sum()
    assert rows.mean() / width >= 0.99
