"""Tokenizes each different word once, where a tokenizer's rules prove that this gives the tokens of the whole text.

A *word* here begins at a space that follows anything but white space, and runs up to the next such space. Most
tokenizers cut a text there in any case, and what they do on one side never depends on the other. Byte-level ones also
cut wherever a run of ASCII letters and digits ends at another ASCII character, which leaves far fewer different words.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline_server.core.samples import Ids
from feedline_server.steps.tokenizing.tokenizer import Tokenizer

_MOST_KNOWN = 500_000  # These take about 80 MB.
_LONGEST_KNOWN = 48
_LOCAL_NORMALIZERS = {"NFC", "BertNormalizer"}
_AT_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_BYTE_LEVEL = {"ByteLevel", "Digits", "Split"}
_LOCAL_CUTTERS = {*_AT_SPACES, *_BYTE_LEVEL, "Punctuation"}
# These are the patterns of Llama 3 and of Qwen. No match has a space after anything but white space.
_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]


def goes_by_words(tokenizer: Tokenizer) -> bool:
    normalizers = _in_sequence(tokenizer.stages["normalizer"], "normalizers")
    if any(each["type"] not in _LOCAL_NORMALIZERS for each in normalizers):
        return False
    # BERT's normalizer removes characters and adds spaces, so a run of spaces may then reach across words.
    is_bert = any(each["type"] == "BertNormalizer" for each in normalizers)
    within_a_word = re.compile(r"\S*" if is_bert else r"\s*\S*")
    for token in tokenizer.added:
        looks_around = (token["rstrip"] or token["single_word"]) and not token["special"]
        if looks_around or not within_a_word.fullmatch(token["content"]):
            return False
    cutters = _in_sequence(tokenizer.stages["pre_tokenizer"], "pretokenizers")
    first = next((cutter for cutter in cutters if cutter["type"] != "Digits"), None)
    # Later cutters see one piece at a time, but Metaspace may treat the first piece of a text differently.
    return first is not None and _cuts_at_words(first) and all(each["type"] in _LOCAL_CUTTERS for each in cutters)


def _cuts_at_signs(tokenizer: Tokenizer) -> bool:
    """Tells whether a tokenizer that `goes_by_words` also cuts where letters and digits end."""
    cutters = _in_sequence(tokenizer.stages["pre_tokenizer"], "pretokenizers")
    normalizers = _in_sequence(tokenizer.stages["normalizer"], "normalizers")
    is_byte_level = all(each["type"] in _BYTE_LEVEL and not each.get("add_prefix_space") for each in cutters)
    return is_byte_level and all(each["type"] == "NFC" for each in normalizers)


def _in_sequence(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])


def _cuts_at_words(cutter: dict[str, Any]) -> bool:
    if cutter["type"] == "Split":
        keeps_all = cutter["behavior"] == "Isolated" and not cutter["invert"]
        return keeps_all and cutter["pattern"].get("Regex") in _PATTERNS
    return cutter["type"] in _AT_SPACES or (cutter["type"] == "ByteLevel" and cutter.get("use_regex", True))


class WordEncoder:
    """Remembers the tokens of the words that it has met. Many threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        # Added tokens such as <think> would be cut apart at their signs, so texts that have any are cut only at spaces.
        added = [token["content"] for token in tokenizer.added if not token["special"]]
        self._added = "|".join(re.escape(token) for token in added if not token.isspace())
        self._at_signs = _cuts_at_signs(tokenizer) and all(map(str.isascii, added))

    def encode(self, texts: Sequence[str]) -> pa.Array:
        """Returns the bytes of each text's tokens."""
        whole = pa.array(texts, pa.large_string())
        edges, data = offsets_of(whole), whole.buffers()[2]
        at_signs = self._at_signs and not (self._added and pc.match_substring_regex(whole, self._added).true_count)
        starts = _word_starts(np.frombuffer(data, np.uint8, edges[-1]), edges, at_signs=at_signs)
        words = pa.Array.from_buffers(pa.large_string(), len(starts) - 1, [None, pa.py_buffer(starts), data])
        numbered = words.dictionary_encode()
        different = numbered.dictionary.to_numpy(zero_copy_only=False).tolist()
        tokens = pa.array(self._tokens_of(different), pa.large_binary()).take(numbered.indices)
        ends = offsets_of(tokens)[starts.searchsorted(edges)]
        return pa.Array.from_buffers(pa.large_binary(), len(texts), [None, pa.py_buffer(ends), tokens.buffers()[2]])

    def forget(self) -> None:
        self._known = {}

    def _tokens_of(self, words: list[str]) -> list[bytes | None]:
        known = self._known
        found = list(map(known.get, words))
        places = [place for place, tokens in enumerate(found) if tokens is None]
        new = [words[place] for place in places]
        for place, word, tokens in zip(places, new, self._tokenizer.encode(new), strict=True):
            found[place] = tokens
            if len(word) <= _LONGEST_KNOWN:
                known[word] = tokens
        if len(known) > _MOST_KNOWN:
            self.forget()
        return found


def offsets_of(values: pa.Array) -> Ids:
    """Returns where the values of a new `large_string` or `large_binary` array begin, and where the last ends."""
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1)


def _word_starts(data: NDArray[np.uint8], edges: Ids, *, at_signs: bool) -> Ids:
    """Returns where each word begins and where the last ends, given the `edges` of the texts."""
    is_start = np.zeros(len(data) + 1, np.bool_)
    np.logical_and(data[1:] == 0x20, data[:-1] > 0x20, out=is_start[1:-1])
    # In UTF-8, all other white space has two bytes that begin with C2, or three that begin with E1, E2 or E3.
    is_start[2:-1] &= data[:-2] != 0xC2
    is_start[3:-1] &= data[:-3] - np.uint8(0xE1) > 2
    if at_signs:
        is_alphanumeric = ((data | 0x20) - np.uint8(ord("a")) < 26) | (data - np.uint8(ord("0")) < 10)
        is_start[1:-1] |= is_alphanumeric[:-1] & ~is_alphanumeric[1:] & (data[1:] < 0x80)
    is_start[edges] = True
    return np.flatnonzero(is_start)
