"""Loads a tokenizer, and sets it up so that it gives the same tokens each time and takes all text for text."""

import json
import secrets
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from feedline._protocol.arguments import unknown
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.steps.tokenizing.model_files import MODEL, SETTINGS, SPECIAL_TOKENS, TOKENIZER, ModelFiles

MOST_CHARACTERS = 16_000_000
"""The longest text that is handed to the library, which needs about `MEMORY_PER_CHARACTER` bytes for each character."""
MEMORY_PER_CHARACTER = 200
_BATCH_CHARACTERS = 150_000
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class TextTooLongError(PipelineError):
    """A text, or a word of one, has more than `MOST_CHARACTERS`."""


class Tokenizer:
    """Turns texts into tokens, with no special token among them."""

    def __init__(self, files: ModelFiles, eos: str | None) -> None:
        if not (version := tokenizers.__version__).startswith("0."):
            raise PipelineError(f"tokenize cannot use tokenizers {version}. Run `pip install 'tokenizers<1'`")
        self.given = files.given
        description = files.json(None if files.file else TOKENIZER)
        if not isinstance(description.get("model"), dict):
            raise PipelineError(
                f"{files.given}: there is no tokenizer of the `tokenizers` library here. It is the file {TOKENIZER}, "
                "which `save_pretrained` of transformers writes"
            )
        # A file keeps the padding and the truncation of whichever call came last before it was saved.
        description |= {"padding": None, "truncation": None}
        self.digest = digest_of_value(description)
        try:
            self.library = _load(description, eos)
        except Exception as error:  # The library raises no narrower class.
            raise PipelineError(f"{files.given}: this tokenizer cannot be loaded: {error}") from None
        self.stages = {part: description.get(part) for part in ("normalizer", "pre_tokenizer")}
        self.added: list[dict[str, Any]] = description.get("added_tokens") or []
        """The tokens that are looked for in a text before anything else is done, as the file describes them."""
        self._special_ids = {token["content"]: token["id"] for token in self.added if token["special"]}
        vocabulary = self.library.get_vocab()
        self.dtype = np.dtype("<u2" if max(vocabulary.values(), default=0) < 1 << 16 else "<u4")
        self.before, self.after = self._surrounding_tokens()
        self.library.post_processor = None
        self.named = self._named_tokens(files)
        """The special tokens by their roles, such as `eos_token`, as chat templates know them."""
        if eos is not None:
            if self.id_of(eos) is None:
                raise PipelineError(f"tokenize: eos: {unknown('token', eos, self._special_ids)}")
            self.named["eos_token"] = eos
        pads = (self.id_of(self.named[role]) for role in ("pad_token", "eos_token") if role in self.named)
        self.pad_id = next((pad for pad in pads if pad is not None), 0)

    def id_of(self, token: str) -> int | None:
        return self._special_ids.get(token, self.library.token_to_id(token))

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """Returns the bytes of each text's tokens."""
        code = self.dtype.char
        return [array(code, encoding.ids).tobytes() for encoding in self.encodings(texts, with_offsets=False)]

    def encodings(self, texts: Sequence[str], *, with_offsets: bool) -> Iterator[tokenizers.Encoding]:
        """Yields the library's results, which are large, and so are made for a few texts at a time."""
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        if sizes.max(initial=0) > MOST_CHARACTERS:
            raise TextTooLongError(
                f"the text is too long, since the tokenizer takes at most {MOST_CHARACTERS:,} characters at once. "
                "Divide it into several samples"
            )
        encode = self.library.encode_batch if with_offsets else self.library.encode_batch_fast
        starts = np.flatnonzero(np.diff(sizes.cumsum() // _BATCH_CHARACTERS, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(texts)], strict=False):
            try:
                batch = encode(texts[start:stop], add_special_tokens=False)
            except Exception as error:
                raise PipelineError(f"{self.given}: this tokenizer fails on some text: {error}") from None
            yield from batch

    def _surrounding_tokens(self) -> tuple[list[int], list[int]]:
        """Returns the tokens that the tokenizer's own rules put before and after a text, such as BERT's two."""
        one_token = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
        if (rules := self.library.post_processor) is None:
            return [], []
        whole = rules.process(one_token, None, True)
        place = whole.special_tokens_mask.index(0)
        return whole.ids[:place], whole.ids[place + 1 :]

    def _named_tokens(self, files: ModelFiles) -> dict[str, str]:
        """Older models, such as GPT-2, name their tokens only by number, and a lone file only by its rules."""
        spellings = {number: token for token, number in self._special_ids.items()}
        model, settings = files.json(MODEL), files.json(SPECIAL_TOKENS) | files.json(SETTINGS)
        numbers = {"bos_token_id": self.before[0]} | model if self.before else model
        named = {}
        for role in (f"{role}_token" for role in _ROLES):
            number = numbers.get(f"{role}_id")
            token = settings.get(role, spellings.get(number) if isinstance(number, int) else None)
            if isinstance(token := token.get("content") if isinstance(token, dict) else token, str):
                named[role] = token
        return named


def _load(description: dict[str, Any], eos: str | None) -> tokenizers.Tokenizer:
    """Marks `eos` as special in the description, and loads a tokenizer that never gives a special token for text."""
    added, model = description.get("added_tokens") or [], dict(description["model"])
    for token in added:
        token["special"] |= token["content"] == eos
    if model.get("dropout"):  # It would make the tokens random.
        model["dropout"] = None
    if "merges" not in model:
        # Any model but BPE would find special tokens among its own pieces, so they get names that no text has.
        secret = secrets.token_hex(8)
        hidden = {token["content"]: token["content"] + secret for token in added if token["special"]}
        if isinstance(vocabulary := model["vocab"], list):
            model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in vocabulary]
        else:
            model["vocab"] = {hidden.get(piece, piece): number for piece, number in vocabulary.items()}
            model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
        added = [token | {"content": hidden.get(token["content"], token["content"])} for token in added]
    library = tokenizers.Tokenizer.from_str(json.dumps(description | {"model": model, "added_tokens": added}))
    library.encode_special_tokens = True
    return library
