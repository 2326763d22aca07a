"""Computes all randomness: each epoch's order, the draws of random steps, and the choice of fillers.

Everything is computed from (seed, epoch, position) in constant memory. Saved states rely on these exact values, so they
are pinned by tests and use no library's generator.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_Words = NDArray[np.uint64]
_Positions = NDArray[np.int64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
_SORTED_UP_TO = 1024  # A Feistel network mixes small ranges poorly, and sorting them is cheap.
_UNSORTED_ROUNDS = 8  # Where each row has a permutation of its own, small ranges get more rounds instead.
_STRETCH = 1024  # So many ids of an order cost little more than one batch's, as NumPy's time is mostly for each call.

# NumPy takes arrays without axes quicker than it takes scalars.
_ONE, _STEP, _FIRST_FACTOR, _SECOND_FACTOR, _BY_11, _BY_27, _BY_30, _BY_31 = (
    np.array(number, np.uint64) for number in (1, _GOLDEN, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 11, 27, 30, 31)
)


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
        return (_hash(per_row[:, None], np.arange(count)) >> _BY_11) * 2.0**-53

    def seeds(self, purpose: str) -> _Words:
        """Returns two words for each row, which seed the draws of users' own code."""
        return _hash(_hash(self._key(purpose), self.positions)[:, None], np.arange(2))

    def shuffled(self, num_samples: int) -> _Positions:
        """Returns the id of the sample at each row's position in the epoch's order."""
        key, positions = self._key("order"), self.positions
        if 1 < len(positions) < _STRETCH:
            first = int(positions[0]) // _STRETCH * _STRETCH
            if (places := positions - first).view(np.uint64).max() < _STRETCH:
                return _stretch_of_order(key, num_samples, first)[places]
        return _permute(key, num_samples, positions)

    def shuffled_in_passes(self, num_samples: int) -> _Positions:
        """Returns ids for an epoch of any length. It goes through all samples, in a new order each time."""
        passes, places = np.divmod(self.positions, num_samples)
        return _permute_each(_hash(self._key("passes of an epoch"), passes), np.full(len(passes), num_samples), places)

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

    def in_run(self, num_samples: int) -> "RandomKeys":
        """Returns keys whose positions count on across epochs, which have `num_samples` positions each."""
        return RandomKeys(self.seed, 0, self.positions + self.epoch % (2**62 // num_samples) * num_samples)

    def turns(self, shares: _Positions, start: int = 0) -> tuple[_Positions, _Positions]:
        """Returns the group whose turn it is in each row, and how many turns it has had since the position `start`.

        Groups take turns by their `shares`, which are positive and add up to less than 2^31.
        """
        return _interleave(self._key_of_turns(start), shares, self.positions - start)

    def turns_taken(self, shares: _Positions, start: int, stop: int) -> _Positions:
        """Returns how many of the `turns` from `start` to `stop` each group gets, without going through them."""
        return _count_turns(self._key_of_turns(start), shares, stop - start)

    def places(self, groups: _Positions, turns: _Positions, sizes: _Positions) -> _Positions:
        """Returns the place in its group that each turn takes, given the size of that group.

        A group goes through all its places, in a new order each time, before it repeats one.
        """
        passes, places = np.divmod(turns, sizes)
        return _permute_each(_hash(_hash(self._key("passes"), groups), passes), sizes, places)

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

    def _key_of_turns(self, start: int) -> np.uint64:
        return self._key(f"turns from {start}" if start else "turns")

    def _key(self, purpose: str) -> np.uint64:
        return _key_of(f"{self.seed} {self.epoch} {purpose}")


@lru_cache(1024)
def _key_of(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little"))


@lru_cache(64)
def _stretch_of_order(key: np.uint64, size: int, first: int) -> _Positions:
    return _permute(key, size, np.arange(first, min(first + _STRETCH, size)))


def _hash(key: np.uint64 | _Words, counters: _Positions | _Words) -> _Words:
    """Returns element `counter` of the SplitMix64 sequence that starts at `key`."""
    x = key + (counters.view(np.uint64) + _ONE) * _STEP
    x ^= x >> _BY_30
    x *= _FIRST_FACTOR
    x ^= x >> _BY_27
    x *= _SECOND_FACTOR
    x ^= x >> _BY_31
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
    # The groups from `low` to `high` are halved until one is left.
    bounds = np.concatenate([[0], np.cumsum(shares)])
    lows, highs, turns = np.zeros_like(moments), np.full_like(moments, count), moments.copy()
    while len(rows := np.flatnonzero(highs - lows > 1)):
        low, high, turn = lows[rows], highs[rows], turns[rows]
        middle = (low + high) // 2
        goes_lower, lower_turns = _halve(_hash(key, middle), bounds[low], bounds[middle], bounds[high], turn)
        turns[rows] = np.where(goes_lower, lower_turns, turn - lower_turns)
        lows[rows], highs[rows] = np.where(goes_lower, low, middle), np.where(goes_lower, middle, high)
    return lows, turns


def _count_turns(key: np.uint64, shares: _Positions, moments: int) -> _Positions:
    """Returns how many turns `_interleave` gives each group in so many first moments."""
    count = len(shares)
    if (shares == shares[0]).all():
        last_round, _ = _interleave(key, shares, np.arange(moments - moments % count, moments))
        return np.bincount(last_round, minlength=count) + moments // count
    bounds, turns = np.concatenate([[0], np.cumsum(shares)]), np.zeros(count, np.int64)
    # The turns of the groups from `low` to `high` are kept at `low`, until they are divided between the halves.
    low, high, turns[0] = np.array([0]), np.array([count]), moments
    while len(low):
        middle = (low + high) // 2
        _, lower_turns = _halve(_hash(key, middle), bounds[low], bounds[middle], bounds[high], turns[low])
        turns[middle], turns[low] = turns[low] - lower_turns, lower_turns
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
        low, high = low[high - low > 1], high[high - low > 1]
    return turns


def _halve(
    keys: _Words, low: _Positions, middle: _Positions, high: _Positions, turns: _Positions
) -> tuple[NDArray[np.bool_], _Positions]:
    """Returns whether each turn goes to the share from `low` to `middle`, and how many have gone to it before.

    The turns are cut into stretches, and the smaller of the two shares gets one turn in each, at random.
    """
    total, lower = high - low, middle - low
    smaller = np.minimum(lower, total - lower)
    laps, place = np.divmod(turns, total)  # So that the products stay within 64 bits.
    stretch = place * smaller // total
    start, stop = -(-stretch * total // smaller), -(-(stretch + 1) * total // smaller)
    stretch += laps * smaller
    chosen = start + (_hash(keys, stretch) >> np.uint64(1)).view(np.int64) % (stop - start)
    stretch += place > chosen
    return (place == chosen) == (lower == smaller), np.where(lower == smaller, stretch, turns - stretch)


def _feistel(round_keys: _Words, side: np.uint64 | _Words, values: _Words) -> _Words:
    left, right = np.divmod(values, side)
    # For many values it is cheaper to hash all that a half can be, and look each one up.
    halves = np.arange(int(side)) if isinstance(side, np.uint64) and len(values) > side else None
    for key in round_keys:
        left += _hash(key, right) % side if halves is None else (_hash(key, halves) % side).take(right.view(np.int64))
        left, right = right, np.minimum(left, left - side)  # Modulo `side`, since the difference wraps below zero.
    return left * side + right
