"""Computes all randomness: each epoch's order, the draws of random steps, and the choice of fillers.

Everything is computed from (seed, epoch, position) in constant memory. Saved states rely on these exact values, so they
are pinned by tests and use no library's generator.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Words = NDArray[np.uint64]
_Positions = NDArray[np.int64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
_SORTED_UP_TO = 1024  # A Feistel network mixes small ranges poorly, and sorting them is cheap.
_UNSORTED_ROUNDS = 8  # Where each row has a permutation of its own, small ranges get more rounds instead.


@dataclass(frozen=True)
class RandomKeys:
    """The random keys of some rows: one seed and epoch, and a position for each row."""

    seed: int
    epoch: int
    positions: _Positions

    def __getitem__(self, rows: slice | _Positions) -> "RandomKeys":
        return RandomKeys(self.seed, self.epoch, self.positions[rows])

    def uniform(self, purpose: str, count: int) -> NDArray[np.float64]:
        """Returns `count` draws from [0, 1) for each row. Draws for different purposes are independent."""
        per_row = _hash(self._key(purpose), self.positions)
        return (_hash(per_row[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53

    def seeds(self, purpose: str) -> _Words:
        """Returns two words for each row, which seed the draws of users' own code."""
        return _hash(_hash(self._key(purpose), self.positions)[:, None], np.arange(2))

    def shuffled(self, num_samples: int) -> _Positions:
        """Returns the id of the sample at each row's position in the epoch's order."""
        return _permute(self._key("order"), num_samples, self.positions)

    def block_shuffled(self, num_samples: int, block: int, window: int) -> _Positions:
        """Returns ids like `shuffled`, in an order where neighbours come at about the same time.

        The samples are cut into blocks and the blocks are shuffled. The samples within each `window` of blocks are then
        shuffled too. An incomplete block comes last.
        """
        key, span = self._key("window order"), block * window
        windows, places = np.divmod(self.positions, span)
        in_turn = np.argsort(windows, kind="stable")
        for rows in np.split(in_turn, np.flatnonzero(np.diff(windows[in_turn])) + 1) if len(in_turn) else ():
            size = min(span, num_samples - int(windows[rows[0]]) * span)
            places[rows] = _permute(_hash(key, windows[rows[:1]])[0], size, places[rows])
        blocks, within = np.divmod(windows * span + places, block)
        whole = blocks < num_samples // block
        blocks[whole] = _permute(self._key("block order"), num_samples // block, blocks[whole])
        ids: _Positions = (blocks * block + within + self.first_cut(num_samples)) % num_samples
        return ids

    def first_cut(self, num_samples: int) -> int:
        """Returns the id at which this epoch's first block begins. It moves, so that blocks differ between epochs."""
        return int(self._key("first cut")) % num_samples

    def in_turns(self, num_samples: int, shares: _Positions, sizes: _Positions) -> tuple[_Positions, _Positions]:
        """Returns each row's group, and its place in that group.

        Groups take turns by their `shares`, which are positive and add up to less than 2^31. A group goes through all
        its `sizes` places, in a new order each time, before it repeats one. The turns run on across epochs, which have
        `num_samples` positions each.
        """
        run = RandomKeys(self.seed, 0, self.positions + self.epoch % (2**62 // num_samples) * num_samples)
        groups, turns = _interleave(run._key("turns"), shares, run.positions)
        passes, places = np.divmod(turns, sizes[groups])
        return groups, _permute_each(_hash(_hash(run._key("passes"), groups), passes), sizes[groups], places)

    def resampled(self, num_samples: int, ends: _Positions) -> _Positions:
        """Returns the stretch that each row falls into, on a line whose stretches have these `ends`, up to 2^62.

        An epoch's `num_samples` points lie evenly on the line, so each stretch gets its share, rounded up or down. From
        one epoch to the next the points move by the golden ratio, which leaves no short stretch out for long.
        """
        length = int(ends[-1])
        phase = (int(RandomKeys(self.seed, 0, self.positions)._key("phase")) + self.epoch * int(_GOLDEN)) % 2**64
        points, (step, rest) = self.shuffled(num_samples), divmod(length, num_samples)
        # This is (point * length + offset) // num_samples, within 64 bits.
        return ends.searchsorted(points * step + (points * rest + (phase * length >> 64)) // num_samples, "right")

    def beta(self, purpose: str, alpha: float) -> NDArray[np.float64]:
        """Returns a draw from Beta(alpha, alpha) for each row.

        It maps Student's t, drawn by the polar method, onto [0, 1]. That takes two uniform draws and rejects none.
        """
        first, second = self.uniform(purpose, 2).T
        with np.errstate(under="ignore"):
            inner = first ** (1 / alpha)
        across = np.sqrt(1 - inner) * np.cos(2 * np.pi * second)
        draws: NDArray[np.float64] = (1 + across / np.sqrt(inner + across**2)) / 2
        return draws

    def filler(self, num_samples: int, probe: int) -> _Positions:
        """Returns the sample to try as each row's filler at attempt `probe`. No row is offered a sample twice."""
        start = _hash(self._key("filler start"), self.positions) % np.uint64(num_samples)
        return _permute(self._key("filler"), num_samples, (start.astype(np.int64) + probe) % num_samples)

    def _key(self, purpose: str) -> np.uint64:
        digest = hashlib.blake2b(f"{self.seed} {self.epoch} {purpose}".encode(), digest_size=8).digest()
        return np.uint64(int.from_bytes(digest, "little"))


def _hash(key: np.uint64 | _Words, counters: _Positions | _Words) -> _Words:
    """Returns element `counter` of the SplitMix64 sequence that starts at `key`."""
    x = key + (counters.view(np.uint64) + np.uint64(1)) * _GOLDEN
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def _permute(key: np.uint64, size: int, positions: _Positions) -> _Positions:
    if size <= _SORTED_UP_TO:
        return np.argsort(_hash(key, np.arange(size)), kind="stable")[positions]
    # The network permutes a square that is a little larger than `size`. What lands outside goes through it again.
    side = np.uint64(math.isqrt(size - 1) + 1)
    round_keys = _hash(key, np.arange(_ROUNDS))
    values = _feistel(round_keys, side, positions.astype(np.uint64))
    while (outside := values >= size).any():
        values[outside] = _feistel(round_keys, side, values[outside])
    return values.astype(np.int64)


def _permute_each(keys: _Words, sizes: _Positions, positions: _Positions) -> _Positions:
    """Works like `_permute`, with a key and a size for each position."""
    sides = np.sqrt(sizes - 1).astype(np.uint64) + np.uint64(1)
    round_keys = _hash(keys, np.arange(_UNSORTED_ROUNDS)[:, None])
    values = _feistel(round_keys, sides, positions.astype(np.uint64))
    outside = np.flatnonzero(values.view(np.int64) >= sizes)
    while len(outside):
        values[outside] = _feistel(round_keys[:, outside], sides[outside], values[outside])
        outside = outside[values[outside].view(np.int64) >= sizes[outside]]
    return values.view(np.int64)


def _interleave(key: np.uint64, shares: _Positions, moments: _Positions) -> tuple[_Positions, _Positions]:
    """Returns the group whose turn it is at each moment, and how many turns that group has had before."""
    count = len(shares)
    if (shares == shares[0]).all():  # Each round has every group once.
        rounds, places = np.divmod(moments, count)
        return _permute_each(_hash(key, rounds), np.full(len(moments), count), places), rounds
    # The groups from `low` to `high` are halved until one is left. Their turns are cut into stretches, and the half
    # with the smaller share gets one turn in each, at random.
    bounds = np.concatenate([[0], np.cumsum(shares)])
    lows, highs, turns = np.zeros_like(moments), np.full_like(moments, count), moments.copy()
    while len(rows := np.flatnonzero(highs - lows > 1)):
        low, high, turn = lows[rows], highs[rows], turns[rows]
        middle = (low + high) // 2
        total, lower = bounds[high] - bounds[low], bounds[middle] - bounds[low]
        smaller = np.minimum(lower, total - lower)
        laps, place = np.divmod(turn, total)  # So that the products stay within 64 bits.
        stretch = place * smaller // total
        start, stop = -(-stretch * total // smaller), -(-(stretch + 1) * total // smaller)
        stretch += laps * smaller
        chosen = start + (_hash(_hash(key, middle), stretch) >> np.uint64(1)).view(np.int64) % (stop - start)
        turns[rows] = np.where(place == chosen, stretch, turn - stretch - (place > chosen))
        goes_lower = (place == chosen) == (lower == smaller)
        lows[rows], highs[rows] = np.where(goes_lower, low, middle), np.where(goes_lower, middle, high)
    return lows, turns


def _feistel(round_keys: _Words, side: np.uint64 | _Words, values: _Words) -> _Words:
    left, right = np.divmod(values, side)
    # For many values it is cheaper to hash all that a half can be, and look each one up.
    halves = np.arange(int(side)) if isinstance(side, np.uint64) and len(values) > side else None
    for key in round_keys:
        left += _hash(key, right) % side if halves is None else (_hash(key, halves) % side).take(right.view(np.int64))
        left, right = right, np.minimum(left, left - side)  # Modulo `side`, since the difference wraps below zero.
    return left * side + right
