"""Tokens that are not packed, with their mask and their padding, and the step that truncates."""

import re
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import processors

import feedline
import feedline_server as fs
from tests.tokenizing import EOS, PROSE, SPECIAL, documents, small_tokenizer, write_tokenizer

TEXTS = [PROSE[number % 2][: 1 + number * 7 % 90] for number in range(14)] + [PROSE[0] * 40]
ROWS = fs.Rows([{"question": text[:9], "text": text, "n": number} for number, text in enumerate(TEXTS)])
PAD = 2


@pytest.fixture
def library():
    """It puts a token on each side of a text, as BERT's and CLIP's tokenizers do."""
    tokenizer = small_tokenizer()
    tokenizer.post_processor = processors.BertProcessing((SPECIAL[0], 0), (SPECIAL[1], 1))
    return tokenizer


@pytest.fixture
def file(library, tmp_path):
    return write_tokenizer(tmp_path, library, pad_token=SPECIAL[PAD])


def unchanged(record):
    return {name: np.copy(record[name]) for name in ("input_ids", "labels")}


@pytest.mark.parametrize("side", ["right", "left"])
def test_batches_are_those_of_the_librarys_truncation_and_padding(serve, library, file, side):
    tokenize, truncate = fs.Tokenize(file), fs.Truncate(12, side=side)
    client = serve(
        {
            "train": fs.Pipeline(ROWS, [tokenize, truncate]),
            "twice": fs.Pipeline(ROWS, [tokenize, fs.Truncate(30, side=side), truncate]),
            "cached": fs.Pipeline(ROWS, [tokenize, fs.Cache(), fs.Truncate(12, side=side, fields="input_ids")]),
            "fixed": fs.Pipeline(ROWS, [tokenize, truncate], fields={"input_ids": {"pad_to": 16}}),
        }
    )
    too_long = sum(len(each) > 12 for each in library.encode_batch(TEXTS))
    library.enable_truncation(12, direction=side)
    for name in client.pipelines():
        library.enable_padding(pad_id=PAD, length=16 if name == "fixed" else None)
        for batch in client.stream(name, batch_size=4):
            encodings = library.encode_batch([TEXTS[number] for number in batch.ids])
            ids, mask = np.array([(each.ids, each.attention_mask) for each in encodings]).swapaxes(0, 1)
            np.testing.assert_equal(batch.features, {"input_ids": ids, "attention_mask": mask})
            np.testing.assert_array_equal(batch.labels, np.where(mask, ids, -100), strict=True)
    assert f"truncate shortens {too_long} documents" in client.server.summary


def test_prompts_and_padding_have_no_loss_and_an_end_token_that_pads_keeps_its_loss(serve, tmp_path):
    library = small_tokenizer()
    tokenize = fs.Tokenize(write_tokenizer(tmp_path, library), prompt="question", eos=EOS)
    client = serve(
        {
            "train": fs.Pipeline(ROWS, [tokenize, fs.Truncate(30)]),
            "mapped": fs.Pipeline(ROWS, [tokenize, fs.NumpyMap(unchanged), fs.Truncate(30)]),
        }
    )
    prompts, answers = ([library.encode(text[:stop]).ids for text in TEXTS] for stop in (9, None))
    expected = [([*p, *a, 0][:30], [*[-100] * len(p), *a, 0][:30]) for p, a in zip(prompts, answers, strict=True)]
    assert {ids[-1] == 0 for ids, _ in expected} == {True, False}
    for name in client.pipelines():
        assert documents(client, name) == expected
        batch = client.peek(name, 15)
        assert batch.features["attention_mask"].tolist() == [[n < len(ids) for n in range(30)] for ids, _ in expected]
        assert set(batch.labels[batch.features["attention_mask"] == 0]) == {-100}


def test_the_summary_tells_of_documents_without_loss_or_without_an_end(serve, tmp_path):
    rows = fs.Rows([{"question": "a " * size, "text": "The dog"} for size in (1, 1, 1, 20)])
    tokenize = fs.Tokenize(write_tokenizer(tmp_path, small_tokenizer()), prompt="question")
    client = serve(
        {side: fs.Pipeline(rows, [tokenize, fs.Truncate(8, side=side)]) for side in ("right", "left")}
        | {"ended": fs.Pipeline(rows, [replace(tokenize, eos=EOS)])}
    )
    for name in client.pipelines():
        client.peek(name)
    assert re.findall(r"about (\S+) of the documents have no loss", client.server.summary) == ["25.0%"]
    assert client.server.summary.count("no token ends a document") == 2


def test_a_fill_of_zero_replaces_the_padding_token_and_a_stored_mask_is_not_served(serve, file):
    rows = fs.Rows([{"text": text, "attention_mask": [7]} for text in ("a", "a a a")])
    batch = serve(fs.Pipeline(rows, [fs.Tokenize(file)], fields={"input_ids": {"fill": 0}})).peek()
    assert batch.features["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert batch.features["input_ids"][0, 2:].tolist() == [0, 0, 0]


def test_other_lists_are_truncated_too(serve):
    rows = fs.Rows([{"x": [[n, -n] for n in range(size)], "words": ["a", "b", "c"][:size]} for size in (1, 5)])
    client = serve(
        {
            "all": fs.Pipeline(rows, [fs.Truncate(2)]),
            "left": fs.Pipeline(rows, [fs.Truncate(2, fields="x", side="left")]),
        }
    )
    every, left = client.peek("all"), client.peek("left")
    assert every.features["words"].tolist() == [["a", ""], ["a", "b"]]
    assert (every.features["x"][1].tolist(), left.features["x"][1].tolist()) == ([[0, 0], [1, -1]], [[3, -3], [4, -4]])
    assert (left.lengths["x"].tolist(), left.lengths["words"].tolist()) == ([1, 2], [1, 3])


def test_what_cannot_be_truncated_is_refused(serve, file):
    for message, steps in {
        "no field has a length that varies": [fs.Truncate(5), fs.Tokenize(file)],
        '"text" is not a plain list': [fs.Truncate(5, fields="text")],
        "a length of 2 leaves no room": [fs.Tokenize(file), fs.Truncate(2)],
        "none with loss": [
            fs.Tokenize(write_tokenizer(file.parent / "b", small_tokenizer()), prompt="question"),
            fs.Truncate(1),
        ],
    }.items():
        with pytest.raises((fs.PipelineError, feedline.UnavailableError), match=message):
            serve(fs.Pipeline(ROWS, steps)).peek()
    with pytest.raises((fs.PipelineError, feedline.UnavailableError), match=r"hold 1 document.*`truncate: 200`"):
        serve(fs.Pipeline(ROWS, [fs.Tokenize(file)], fields={"labels": {"pad_to": 200}})).peek()
