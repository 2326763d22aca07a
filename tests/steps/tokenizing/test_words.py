"""Tokenizing each different word once gives what the library gives for whole texts."""

import functools
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, trainers
from tokenizers import Tokenizer as Library
from tokenizers import pre_tokenizers as cut

from feedline_server.steps.tokenizing import words
from feedline_server.steps.tokenizing.model_files import ModelFiles
from feedline_server.steps.tokenizing.tokenizer import Tokenizer
from tests.tokenizing import PROSE

PARTS = [" ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\x85", "\u2003", "\u3000", "\u1680", "\x1c", "\x7f", "\u0301"]
PARTS += ["the", "The", "'s", "'", "2024", "7", ".", "?!", "é", "e", "я", "日本", "。", "😀"]
PARTS += ["<think>", "_", "'r", "=\u0338"]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=60).map("".join), min_size=1, max_size=3).filter(any)
BYTES = cut.ByteLevel(add_prefix_space=False, use_regex=False)
BY_WORDS = {
    "gpt2": (None, cut.ByteLevel(add_prefix_space=False)),
    "prefix": (None, cut.ByteLevel(add_prefix_space=True)),
    "smollm": (None, cut.Sequence([cut.Digits(individual_digits=True), cut.ByteLevel(add_prefix_space=False)])),
    "llama3": (None, cut.Sequence([cut.Split(Regex(words._PATTERNS[0]), "isolated"), BYTES])),
    "qwen": (normalizers.NFC(), cut.Sequence([cut.Split(Regex(words._PATTERNS[1]), "isolated"), BYTES])),
    "bert": (normalizers.BertNormalizer(), cut.BertPreTokenizer()),
    "whitespace": (None, cut.Whitespace()),
}


def trained(normalizer, cutter, added=("<think>", "   ")):
    """It learns long merges of white space, so that a cut in a wrong place changes its tokens."""
    library = Library(models.BPE(unk_token="?"))
    library.normalizer, library.pre_tokenizer = normalizer, cutter
    pairs = [f"x{first}{second}{third}" for first in PARTS[:14] for second in PARTS[:6] for third in ("y", " y")]
    library.train_from_iterator([*PROSE, *pairs, *PARTS], trainers.BpeTrainer(vocab_size=900, show_progress=False))
    library.add_tokens([*added])
    return library


def loaded(library, folder):
    (folder / "t.json").write_text(library.to_str(), encoding="utf-8")
    return Tokenizer(ModelFiles("t.json", None, folder / "t.json"), None)


@pytest.mark.parametrize("kind", BY_WORDS)
def test_words_give_the_tokens_of_the_whole_text(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "_MOST_KNOWN", 100)
    library = trained(*BY_WORDS[kind], added=["<think>"] if kind == "bert" else ["<think>", "   "])
    tokenizer = loaded(library, tmp_path)
    assert words.goes_by_words(tokenizer)
    encoder = words.WordEncoder(tokenizer)

    @given(TEXTS)
    @example([f"x{first}{second}y" for first in PARTS for second in PARTS if "<think>" not in (first, second)])
    @example([f"a{space} {space}  b{space} " for space in PARTS[:14]])
    def check(texts):
        found = [np.frombuffer(tokens, np.uint16).tolist() for tokens in encoder.encode(texts).to_pylist()]
        assert found == [library.encode(text).ids for text in texts]

    check()


def test_no_word_begins_after_any_white_space():
    spaces = [letter for letter in map(chr, range(0x3100)) if letter.isspace()]
    data = np.frombuffer("".join(f"{space} a" for space in spaces if space != " ").encode(), np.uint8)
    assert words._word_starts(data, np.array([0, len(data)]), at_signs=False).tolist() == [0, len(data)]


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(trained, None, None),
        functools.partial(trained, None, BYTES),
        functools.partial(trained, None, cut.Metaspace()),
        functools.partial(trained, None, cut.Split(Regex(r"\w+ \w+"), "isolated")),
        functools.partial(trained, normalizers.Strip(), cut.ByteLevel()),
        functools.partial(trained, None, cut.ByteLevel(), ["the dog"]),
        functools.partial(trained, *BY_WORDS["bert"], ["  "]),
        functools.partial(trained, None, cut.ByteLevel(), [AddedToken("<think>", rstrip=True)]),
    ],
)
def test_other_tokenizers_get_whole_texts(make, tmp_path):
    library = make()
    assert not words.goes_by_words(loaded(library, tmp_path)), json.loads(library.to_str())["pre_tokenizer"]
