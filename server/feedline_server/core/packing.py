"""Plans which tokens go into which row, from nothing but the documents' lengths.

Saved states rely on these exact plans, so they are computed in whole numbers and pinned by tests.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from feedline_server.core.columns import spread_runs
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Column, Ids

_WINDOW = 1 << 20  # So many documents are planned at a time, which bounds the memory beside the plan's own.
_ROWS_TRIED, _PAIRS_TRIED, _MISSES = 4, 24, 4
_CLOSE_ENOUGH = 1000  # A row counts as full if less than one part in so many is left.


class PackingPlan(NamedTuple):
    """A piece is a document, or the part of one that lies in one row. The pieces are listed row after row."""

    documents: Column
    offsets: Column
    """Where in its document each piece begins."""
    counts: Column
    """The number of tokens in each piece."""
    row_bounds: Ids
    """The pieces at which the rows begin and end."""
    source_bounds: Ids
    """The rows at which the sources begin and end."""


class _Pieces(NamedTuple):
    documents: Ids
    offsets: Ids
    counts: Ids

    def at(self, places: Ids) -> "_Pieces":
        return _Pieces(*(column[places] for column in self))


def plan_rows(lengths: Ids, bounds: Ids, row_length: int, *, split: bool, shuffle: bool) -> PackingPlan:
    """Packs the documents between each two `bounds` into rows of their own.

    Without `split`, a document is cut only if it is longer than a row. Documents of length 0 are in no row.
    """
    largest = len(lengths), int(lengths.max()), row_length
    columns: list[list[Column]] = [[np.empty(0, np.min_scalar_type(most))] for most in largest]
    row_starts, source_bounds, pieces_before = [], [0], 0
    for first, stop in pairwise(bounds.tolist()):
        windows = (window[lengths[window] > 0] for window in _windows(first, stop, shuffle=shuffle))
        for pieces, starts in (_joined if split else _whole)(filter(len, windows), lengths, row_length):
            for blocks, column in zip(columns, pieces, strict=True):
                blocks.append(column.astype(blocks[0].dtype))
            row_starts.append(pieces_before + starts)
            pieces_before += len(pieces.counts)
        source_bounds.append(sum(map(len, row_starts)))
    documents, offsets, counts = map(np.concatenate, columns)
    row_bounds = np.concatenate([*row_starts, [pieces_before]])
    return PackingPlan(documents, offsets, counts, row_bounds, np.array(source_bounds))


def _windows(first: int, stop: int, *, shuffle: bool) -> Iterator[Ids]:
    for start in range(0, count := stop - first, _WINDOW):
        places = np.arange(start, min(start + _WINDOW, count))
        yield first + (RandomKeys(0, -1, places).shuffled(count) if shuffle else places)  # No stream has epoch -1.


def _joined(windows: Iterator[Ids], lengths: Ids, row_length: int) -> Iterator[tuple[_Pieces, Ids]]:
    """Yields the pieces of documents that lie end to end, and which of them begin a row."""
    filled = 0
    for documents in windows:
        ends = filled + (sizes := lengths[documents]).cumsum()
        pieces, places = _cut(documents, ends - sizes, ends, row_length)
        yield pieces, np.flatnonzero(places % row_length == 0)
        filled = int(ends[-1]) % row_length


def _cut(documents: Ids, starts: Ids, ends: Ids, row_length: int) -> tuple[_Pieces, Ids]:
    """Cuts documents that lie on a line at each multiple of `row_length`. Also returns the pieces' places on it."""
    first_rows = starts // row_length
    spanned = (ends - 1) // row_length - first_rows + 1
    owners, row_places = np.repeat(np.arange(len(documents)), spanned), spread_runs(first_rows, spanned) * row_length
    places = np.maximum(starts[owners], row_places)
    counts = np.minimum(ends[owners], row_places + row_length) - places
    return _Pieces(documents[owners], places - starts[owners], counts), places


def _whole(windows: Iterator[Ids], lengths: Ids, row_length: int) -> Iterator[tuple[_Pieces, Ids]]:
    """Yields whole documents in the order of their rows, and which of them begin a row."""
    for documents in windows:
        pieces, _ = _cut(documents, np.zeros_like(documents), lengths[documents], row_length)
        patterns, times = zip(*_Stock(pieces.counts, row_length).patterns(), strict=True)
        sizes = np.repeat([len(pattern) for pattern in patterns], times)
        slots = np.concatenate([np.tile(pattern, count) for pattern, count in zip(patterns, times, strict=True)])
        # The first slot of some length gets the first piece of that length, and so on.
        narrow, piece_in_slot = np.min_scalar_type(row_length), np.empty_like(slots)
        piece_in_slot[slots.astype(narrow).argsort(kind="stable")] = pieces.counts.astype(narrow).argsort(kind="stable")
        # Each row takes the place of one of its pieces, so that like rows do not come together.
        leaders = np.empty_like(slots)
        leaders[piece_in_slot] = np.repeat(piece_in_slot[sizes.cumsum() - sizes], sizes)
        order = leaders.argsort(kind="stable")
        yield pieces.at(order), np.flatnonzero(np.diff(leaders[order], prepend=-1))


class _Stock:
    """How many documents of each length are yet to be packed.

    A row takes documents at random, and then one or two that fill it. That keeps the stock as varied as it was, whereas
    taking the longest first leaves lengths that do not add up to a row. Only lengths matter, so a way to fill a row is
    used for as many rows as it can be.
    """

    def __init__(self, lengths: Ids, row_length: int) -> None:
        sizes, counts = np.unique(lengths, return_counts=True)
        self._sizes: list[int] = sizes.tolist()
        self._left: dict[int, int] = dict(zip(self._sizes, counts.tolist(), strict=True))
        self._documents, self._tokens = len(lengths), int(lengths.sum())
        self._row_length, self._slack = row_length, row_length // _CLOSE_ENOUGH
        self._draws = self._drawn()

    def patterns(self) -> Iterator[tuple[list[int], int]]:
        """Uses up the stock. Yields the lengths in a row, and the number of rows that have them."""
        while self._sizes:
            best: list[int] = []
            for _ in range(_ROWS_TRIED):
                best = max(best, row := self._take_row(), key=sum)
                for size in row:
                    self._change(size, 1)
                if sum(best) >= self._row_length - self._slack:
                    break
            uses = Counter(best)
            times = min(self._left[size] // count for size, count in uses.items())
            for size, count in uses.items():
                self._change(size, -count * times)
            yield best, times

    def _take_row(self) -> list[int]:
        row: list[int] = []
        room, misses = self._row_length, 0
        while self._sizes and room >= self._sizes[0]:
            if not row and 2 * self._sizes[-1] > room:  # These need a row each, and short ones while there are some.
                taken = self._sizes[-1:]
            elif misses < _MISSES and 2 * room * self._documents > 5 * self._tokens:  # Room for 2.5 of mean length.
                taken = [size] if self._left[size := next(self._draws)] and size <= room else []
                misses = 0 if taken else misses + 1
            else:
                taken = self._filling(room)
            for size in taken:
                self._change(size, -1)
            row += taken
            room -= sum(taken)
        return row

    def _filling(self, room: int) -> list[int]:
        """Returns one or two lengths that come near to `room`. Among pairs that fill it, it prefers common lengths."""
        full, left = room - self._slack, self._left
        if (single := self._at_most(room)) >= full:
            return [single]
        best, best_score = [single], (single, 0)
        for size in islice(self._draws, _PAIRS_TRIED):
            if left[size] and (other := self._at_most(room - size)) and (other != size or left[size] > 1):
                score = min(size + other, full), left[other]
                best, best_score = ([size, other], score) if score > best_score else (best, best_score)
        return best

    def _at_most(self, room: int) -> int:
        """Returns the greatest length that fits, or 0."""
        place = bisect_right(self._sizes, room)
        return self._sizes[place - 1] if place else 0

    def _drawn(self) -> Iterator[int]:
        """Yields the lengths of random documents, as the stock was a short while ago."""
        first = 0
        while True:
            sizes = np.array(self._sizes)
            ends = np.cumsum([self._left[size] for size in self._sizes])
            places = np.arange(first, first := first + len(sizes) + _PAIRS_TRIED)
            words = RandomKeys(0, -1, places).seeds("packing")[:, 0]
            yield from sizes[ends.searchsorted((words % self._documents).astype(np.int64), "right")].tolist()

    def _change(self, size: int, count: int) -> None:
        if not self._left[size]:
            insort(self._sizes, size)
        self._left[size] += count
        self._documents, self._tokens = self._documents + count, self._tokens + size * count
        if not self._left[size]:
            del self._sizes[bisect_left(self._sizes, size)]
