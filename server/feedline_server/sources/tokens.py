"""Serves the tokens of documents beside the documents' other fields."""

from collections.abc import Collection

import numpy as np

from feedline_server.cache.token_pages import TokenRun, Tokens
from feedline_server.core.allowance import reserve
from feedline_server.core.samples import Field, Ids, Slice
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.storage import Piece
from feedline_server.storage.watch import Watch

__all__ = ["IGNORED", "INPUT_IDS", "LABELS", "TOKEN_FIELDS", "TokenReader", "Tokens", "set_token_columns"]

INPUT_IDS, LABELS = TOKEN_FIELDS = "input_ids", "labels"
IGNORED = -100
"""The label of a token without loss, as PyTorch's cross-entropy takes it."""


class TokenReader(ReaderWrapper):
    """Reads the fields `names` from `tokens`, and all others from the inner reader."""

    tokens: Tokens

    def __init__(self, inner: Reader, tokens: Tokens, names: Collection[str] = TOKEN_FIELDS) -> None:
        super().__init__(inner)
        self.tokens, self.names = tokens, frozenset(names)
        field = Field(np.dtype(np.int64), (None,), longest=int(tokens.lengths.max()))
        self.schema = inner.schema | dict.fromkeys(names, field)
        self.sample_bytes += int(tokens.lengths.mean()) * field.dtype.itemsize * len(names)
        self._bad_ids = np.array(sorted(tokens.bad), np.int64)

    def lengths(self, ids: Ids, field: str) -> Ids | None:
        return self.tokens.lengths[ids] if field in self.names else super().lengths(ids, field)

    def pieces(self, ids: Ids, fields: Collection[str]) -> list[Piece]:
        return self.inner.pieces(ids, others) if (others := set(fields) - self.names) else []

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        if others := set(fields) - self.names:
            self.inner.read(samples, others, watch)
        for row in np.flatnonzero(np.isin(samples.ids, self._bad_ids)).tolist() if len(self._bad_ids) else ():
            samples.bad.setdefault(row, self.tokens.bad[int(samples.ids[row])])
        if names := self.names.intersection(fields):
            lengths = self.tokens.lengths[samples.ids]
            run = self.tokens.read(samples.ids, np.zeros_like(lengths), lengths, watch)
            set_token_columns(samples, names, run, lengths)


def set_token_columns(samples: Slice, names: Collection[str], run: TokenRun, lengths: Ids) -> None:
    """Gives a slice some of the `TOKEN_FIELDS`, from its documents' tokens."""
    longest = int(lengths.max(initial=0))
    reserve(len(samples) * longest * (1 + 8 * len(names)) + 8 * len(run.ids))
    is_token = np.arange(longest) < lengths[:, None]
    for name in names:
        column = samples.fields[name] = np.zeros(is_token.shape, np.int64)
        has_loss = run.has_loss if name == LABELS else None
        column[is_token] = run.ids if has_loss is None else np.where(has_loss, run.ids, np.int64(IGNORED))
        samples.lengths[name] = lengths.copy()
