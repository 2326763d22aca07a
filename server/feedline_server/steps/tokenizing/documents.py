"""Makes the tokens of a slice's documents."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline_server.cache.token_pages import TokenFormat, TokenRun
from feedline_server.core.errors import BadSampleError
from feedline_server.core.samples import Ids, Slice
from feedline_server.steps.tokenizing.tokenizer import MEMORY_PER_CHARACTER, MOST_CHARACTERS, Tokenizer
from feedline_server.steps.tokenizing.words import WordEncoder, goes_by_words, offsets_of

_COPIES = 12  # At most so many bytes are held for each character, apart from what the library needs.


class DocumentEncoder(ABC):
    """Many threads may encode at once."""

    form: TokenFormat

    @abstractmethod
    def encode(self, samples: Slice, fields: Sequence[str]) -> tuple[TokenRun, Ids]:
        """Returns the tokens of all rows, and how many each has. It may mark rows as bad, and those have none."""

    def memory_for(self, samples: Slice, fields: Sequence[str]) -> int:
        """Estimates the most memory that `encode` takes."""
        columns = [samples.fields[name] for name in fields if samples.fields[name].dtype == object]
        sizes = sum(np.array([len(text or "") for text in c.flat]).reshape(len(c), -1).sum(axis=1) for c in columns)
        return int(_COPIES * np.sum(sizes) + MEMORY_PER_CHARACTER * min(np.max(sizes), MOST_CHARACTERS))

    def rest(self) -> None:  # noqa: B027
        """Frees what only speeds up further work."""


class TextEncoder(DocumentEncoder):
    """A document is its text, after its prompt if `fields` begin with one. Each is tokenized by itself."""

    def __init__(self, tokenizer: Tokenizer, eos: str | None, *, has_prompts: bool) -> None:
        before, after = tokenizer.before, tokenizer.after
        if eos is not None and (number := tokenizer.id_of(eos)) is not None and after[-1:] != [number]:
            after = [*after, number]
        special = len(before), len(after) if tokenizer.after else 0
        self.form = TokenFormat(tokenizer.dtype, has_prompts, tokenizer.pad_id, special)
        self._before, self._after = (np.array(ids, tokenizer.dtype).tobytes() for ids in (before, after))
        self._tokenizer, self._words = tokenizer, WordEncoder(tokenizer) if goes_by_words(tokenizer) else None

    def encode(self, samples: Slice, fields: Sequence[str]) -> tuple[TokenRun, Ids]:
        columns = [_texts(samples, name) for name in fields]
        if self.form.has_prompts:  # A table gives "" for a missing answer, which would teach a model to say nothing.
            for row, answer in enumerate(columns[-1]):
                if not answer and row not in samples.bad:
                    samples.mark_bad(row, "empty", f'the answer "{fields[-1]}" is missing or empty')
        for texts in columns:
            for row in samples.bad:
                texts[row] = ""
        parts, good, binary = [*map(self._encode, columns)], pa.array(samples.good()), pa.large_binary()
        nothing = pa.scalar(b"", binary)
        before, after = (pc.if_else(good, pa.scalar(ids, binary), nothing) for ids in (self._before, self._after))
        whole, dtype = pc.binary_join_element_wise(before, *parts, after, nothing), self.form.dtype
        lengths = np.diff(offsets_of(whole)) // dtype.itemsize
        ids = np.frombuffer(whole.buffers()[2], dtype, lengths.sum())
        if not self.form.has_prompts:
            return TokenRun(ids, None), lengths
        prompts = (np.diff(offsets_of(before)) + np.diff(offsets_of(parts[0]))) // dtype.itemsize
        counts = np.column_stack([prompts, lengths - prompts]).reshape(-1)
        return TokenRun(ids, np.repeat(np.tile([False, True], len(samples)), counts)), lengths

    def rest(self) -> None:
        if self._words is not None:
            self._words.forget()

    def _encode(self, texts: list[str]) -> pa.Array:
        if self._words is not None and any(texts):
            return self._words.encode(texts)
        return pa.array(self._tokenizer.encode(texts), pa.large_binary())


def checked_text(value: str | bytes, name: str) -> str:
    """Returns text that UTF-8 can spell, or raises a `BadSampleError`."""
    try:
        if isinstance(value, bytes):
            return value.decode()
        if not value.isascii():
            value.encode()
        return value
    except UnicodeError:
        raise BadSampleError("corrupt", f'the field "{name}" is not UTF-8') from None


def _texts(samples: Slice, name: str) -> list[str]:
    texts = samples.fields[name].tolist()
    for row, text in enumerate(texts):
        if not (type(text) is str and text.isascii()) and row not in samples.bad:
            try:
                texts[row] = checked_text(text, name)
            except BadSampleError as error:
                samples.mark_bad(row, error.reason, error.cause)
    return list(texts)
