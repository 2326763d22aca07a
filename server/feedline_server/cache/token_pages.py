"""Keeps the tokens of documents in a cache, and reads any ranges of them.

Each input of the cache is a *block* of consecutive documents. The block's tokens lie end to end in *pages*, which are
its samples, so a range costs only the pages that it touches, and the cache checks and repairs them as any others. A
page holds `PAGE_TOKENS` tokens, and then one bit for each if some can be without loss. The block's last sample is its
index: each document's length as uint32, and then the bad documents in JSON.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedline_server.cache.packs import PackWriter
from feedline_server.cache.reading import CacheReader
from feedline_server.core.allowance import reserve
from feedline_server.core.columns import spread_runs
from feedline_server.core.errors import BadSampleError
from feedline_server.core.samples import Ids
from feedline_server.storage import native
from feedline_server.storage.watch import Watch, retrying

PAGE_TOKENS = 1024
_DATA = "data"
_LENGTH = np.dtype("<u4")
_INDEXES_READ_TOGETHER = 256
_PIECE_BYTES = 320  # What Python's objects take for each piece that is joined.


class TokenRun(NamedTuple):
    """Tokens end to end."""

    ids: NDArray[Any]
    has_loss: NDArray[np.bool_] | None
    """Whether each token counts in the loss, or None if all do."""


@dataclass(frozen=True)
class TokenFormat:
    """What a tokenizer and a step's options say about all the tokens that they make."""

    dtype: np.dtype[Any]
    has_prompts: bool
    """Whether any token can be without loss."""
    pad_id: int
    special: tuple[int, int]
    """How many tokens the tokenizer's own rules put before and after each text."""


class BlockWriter:
    """Writes the samples of one block."""

    def __init__(self, pack: PackWriter, form: TokenFormat) -> None:
        self._pack = pack
        self._rest = TokenRun(np.empty(0, form.dtype), np.empty(0, np.bool_) if form.has_prompts else None)
        self._lengths = bytearray()
        self._bad: list[tuple[int, str, str]] = []

    def add(self, run: TokenRun, lengths: Ids, bad: Mapping[int, BadSampleError]) -> None:
        """Appends some documents, of which those that are `bad` have no tokens."""
        before = len(self._lengths) // _LENGTH.itemsize
        self._bad += [(before + row, bad[row].reason, bad[row].cause) for row in sorted(bad)]
        self._lengths += lengths.astype(_LENGTH).tobytes()
        self._write_pages(run)

    def finish(self) -> None:
        ids, has_loss = self._rest
        padding = -len(ids) % PAGE_TOKENS
        self._write_pages(TokenRun(np.zeros(padding, ids.dtype), None if has_loss is None else np.zeros(padding, bool)))
        self._pack.add({}, {_DATA: np.frombuffer(self._lengths + json.dumps(self._bad).encode(), np.uint8)})

    def _write_pages(self, run: TokenRun) -> None:
        ids, has_loss = np.concatenate([self._rest.ids, run.ids]), None
        end = len(ids) - len(ids) % PAGE_TOKENS
        pages = ids[:end].reshape(-1, PAGE_TOKENS).view(np.uint8)
        if self._rest.has_loss is not None and run.has_loss is not None:
            has_loss = np.concatenate([self._rest.has_loss, run.has_loss])
            pages = np.hstack([pages, np.packbits(has_loss[:end].reshape(-1, PAGE_TOKENS), axis=1)])
        for page in pages:
            self._pack.add({}, {_DATA: page})
        self._rest = TokenRun(ids[end:], None if has_loss is None else has_loss[end:])


@dataclass(frozen=True, eq=False)
class Tokens(TokenFormat):
    """The tokens of numbered documents. Many threads read at once."""

    cache: CacheReader
    starts: Ids
    """Where each document begins, if every sample of the cache counts as a page."""
    lengths: Ids
    bad: Mapping[int, BadSampleError]
    """The errors of the bad documents, whose length is 0."""
    gap: int | None = None
    skipped: Ids | None = None
    """How many stored tokens each document leaves out at the place `gap`."""

    @classmethod
    def open(cls, cache: CacheReader, bounds: Ids, form: TokenFormat) -> Self:
        """Reads the indexes of a full cache, whose blocks begin and end at the documents `bounds`."""
        counts = cache.fill.contents.counts
        indexes, blocks = counts.cumsum() - 1, [*pairwise(bounds.tolist())]
        starts, lengths = np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int64)
        bad: dict[int, BadSampleError] = {}
        for group in range(0, len(blocks), _INDEXES_READ_TOGETHER):
            stored = cache.read_stored(indexes[group : group + _INDEXES_READ_TOGETHER], retrying)
            for block, index in enumerate(stored.values(_DATA).raw(), group):
                first, end = blocks[block]
                own = lengths[first:end] = np.frombuffer(index, _LENGTH, end - first)
                starts[first:end] = (indexes[block] + 1 - counts[block]) * PAGE_TOKENS + own.cumsum(dtype=int) - own
                bad |= {first + row: BadSampleError(*error) for row, *error in json.loads(index[own.nbytes :])}
        return cls(**vars(form), cache=cache, starts=starts, lengths=lengths, bad=bad)

    def select(self, ids: Ids) -> Self:
        """Returns tokens in which document `i` is document `ids[i]` of these."""
        rows = np.flatnonzero(np.isin(ids, list(self.bad))).tolist() if self.bad else []
        bad = {row: self.bad[int(ids[row])] for row in rows}
        skipped = None if self.skipped is None else self.skipped[ids]
        return replace(self, starts=self.starts[ids], lengths=self.lengths[ids], bad=bad, skipped=skipped)

    def without(self, gap: int, counts: Ids) -> Self:
        """Returns tokens in which each document lacks so many from the place `gap` on. These must have no gap yet."""
        return replace(self, lengths=self.lengths - counts, gap=gap, skipped=counts)

    def read(self, documents: Ids, offsets: Ids, counts: Ids, watch: Watch) -> TokenRun:
        """Returns `counts[i]` tokens of `documents[i]` from `offsets[i]` on, for each `i`."""
        starts = self.starts[documents] + offsets
        if self.gap is not None and self.skipped is not None:
            before = (self.gap - offsets).clip(0, counts)
            starts = np.column_stack([starts, starts + before + self.skipped[documents]]).ravel()
            counts = np.column_stack([before, counts - before]).ravel()
        pages, firsts, ends = _pieces(starts, counts)
        if not len(pages):
            return TokenRun(np.empty(0, self.dtype), np.empty(0, np.bool_) if self.has_prompts else None)
        width = self.dtype.itemsize
        reserve(int(counts.sum()) * (width + 2 * self.has_prompts) + len(pages) * _PIECE_BYTES)
        is_new = np.append(True, pages[1:] != pages[:-1])  # Short documents that are read in order share pages.
        stored = self.cache.read_stored(pages[is_new], watch).values(_DATA)
        places = stored.starts[is_new.cumsum() - 1]
        ids = _joined(stored.buffer, places + firsts * width, places + ends * width).view(self.dtype)
        if not self.has_prompts:
            return TokenRun(ids, None)
        sizes, places = (ends + 7) // 8 - firsts // 8, places + PAGE_TOKENS * width + firsts // 8
        bits = np.unpackbits(_joined(stored.buffer, places, places + sizes))
        begins = 8 * (sizes.cumsum() - sizes) + firsts % 8
        return TokenRun(ids, _joined(bits, begins, begins + ends - firsts).view(np.bool_))


def _pieces(starts: Ids, counts: Ids) -> tuple[Ids, Ids, Ids]:
    """Cuts ranges of tokens where pages end. Returns each piece's page, and where it begins and ends in that page."""
    stops, first_pages = starts + counts, starts // PAGE_TOKENS
    touched = np.where(counts > 0, (stops - 1) // PAGE_TOKENS + 1 - first_pages, 0)
    pages = spread_runs(first_pages, touched)
    firsts = np.maximum(np.repeat(starts, touched) - pages * PAGE_TOKENS, 0)
    return pages, firsts, np.minimum(np.repeat(stops, touched) - pages * PAGE_TOKENS, PAGE_TOKENS)


def _joined(buffer: NDArray[np.uint8], starts: Ids, stops: Ids) -> NDArray[np.uint8]:
    if native.built:
        native.data.join_ranges(buffer, starts, stops, joined := np.empty((stops - starts).sum(), np.uint8))
        return joined
    pieces = map(buffer.data.__getitem__, map(slice, starts.tolist(), stops.tolist()))
    return np.frombuffer(bytearray().join(pieces), np.uint8)
