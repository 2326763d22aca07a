"""All randomness: each epoch's order, the draws of random steps, and the choice of fillers.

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


@dataclass(frozen=True)
class Keys:
    """The keys of some rows: one seed and epoch, and a position for each row."""

    seed: int
    epoch: int
    positions: _Positions

    def __getitem__(self, rows: slice | _Positions) -> "Keys":
        return Keys(self.seed, self.epoch, self.positions[rows])

    def uniform(self, purpose: str, count: int) -> NDArray[np.float64]:
        """`count` draws from [0, 1) for each row. Those for another `purpose` are independent of them."""
        per_row = _hash(self._key(purpose), self.positions)
        return (_hash(per_row[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53

    def seeds(self, purpose: str) -> _Words:
        """Two words for each row, to seed users' own draws with."""
        return _hash(_hash(self._key(purpose), self.positions)[:, None], np.arange(2))

    def shuffled(self, num_samples: int) -> _Positions:
        """The sample that stands at each row's position in the epoch's order."""
        return _permute(self._key("order"), num_samples, self.positions)

    def block_shuffled(self, num_samples: int, block: int, window: int) -> _Positions:
        """As `shuffled`, but neighbours come at about the same time. The samples are cut into blocks, the blocks are
        shuffled, and then the samples within each `window` of so many blocks. What is left of a block comes last."""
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
        """The sample at which this epoch's first block begins. It moves, so that other samples meet in each epoch."""
        return int(self._key("first cut")) % num_samples

    def filler(self, num_samples: int, probe: int) -> _Positions:
        """The sample to try as a filler for each row, at attempt `probe`. No row is offered the same one twice."""
        start = _hash(self._key("filler start"), self.positions) % np.uint64(num_samples)
        return _permute(self._key("filler"), num_samples, (start.astype(np.int64) + probe) % num_samples)

    def _key(self, purpose: str) -> np.uint64:
        digest = hashlib.blake2b(f"{self.seed} {self.epoch} {purpose}".encode(), digest_size=8).digest()
        return np.uint64(int.from_bytes(digest, "little"))


def _hash(key: np.uint64 | _Words, counters: _Positions | _Words) -> _Words:
    """Element `counter` of the SplitMix64 sequence that starts at `key`."""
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


def _feistel(round_keys: _Words, side: np.uint64, values: _Words) -> _Words:
    left, right = np.divmod(values, side)
    # For many values it is cheaper to hash all that a half can be, and look each one up.
    halves = np.arange(int(side)) if len(values) > side else None
    for key in round_keys:
        left += _hash(key, right) % side if halves is None else (_hash(key, halves) % side).take(right.view(np.int64))
        left, right = right, np.minimum(left, left - side)  # Modulo `side`, since the difference wraps below zero.
    return left * side + right
