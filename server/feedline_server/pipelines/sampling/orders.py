"""The weighted orders. They compute in whole numbers, so that all machines choose the same samples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.fingerprint import digest
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Column, Ids

Weights: TypeAlias = NDArray[np.float64]

# Shares add up to this number, which is under 2^31. It keeps usual shares exact, since 1 to 16 and 10,000 divide it.
_WHOLE = 1_441_440_000
_BLOCK = 1 << 16


class WeightedOrder(ABC):
    fingerprint: str
    candidates: int
    """How many samples the order chooses from."""

    @abstractmethod
    def ids(self, keys: RandomKeys, num_samples: int) -> Ids:
        """Give the samples at some positions of an epoch."""

    @abstractmethod
    def fillers(self, keys: RandomKeys, num_samples: int, probe: int) -> Ids:
        """Give the sample to try as each row's filler at attempt `probe`. It is one that the order chooses."""

    def saved(self) -> tuple[dict[str, Any], dict[str, Column]]:
        """Give the order's attributes, as a JSON value and as arrays."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return {name: value for name, value in vars(self).items() if name not in arrays}, arrays

    @classmethod
    def restored(cls, plain: Mapping[str, Any], arrays: Mapping[str, Column]) -> "WeightedOrder":
        vars(order := cls.__new__(cls)).update({**plain, **arrays})
        return order


class GroupTurnsOrder(WeightedOrder):
    """Groups, such as classes or sources, take turns by their shares. None repeats a sample before all have come."""

    def __init__(self, shares: Weights, starts: Ids, sizes: Ids, members: Ids | None = None) -> None:
        """Each group is a range of `members`, or else of all ids. The shares are positive, and add up to 1."""
        self._shares = np.rint(shares * _WHOLE).astype(np.int64).clip(1)
        self._starts, self._sizes, self._members, self._ends = starts, sizes, members, np.cumsum(sizes)
        self.candidates = int(self._ends[-1])
        self.fingerprint = digest(self._shares, starts, sizes, b"" if members is None else members)

    def ids(self, keys: RandomKeys, num_samples: int) -> Ids:
        return self.ids_since(0, keys.in_run(num_samples), np.arange(len(self._sizes)), np.zeros_like(self._sizes))

    def ids_since(self, start: int, run: RandomKeys, numbers: Ids, earlier_turns: Ids) -> Ids:
        """Give the samples at positions of the run, if the groups have taken turns by these shares since `start`.

        Each group has one of the `numbers`, which keys its passes, and had its `earlier_turns` before the start.
        """
        groups, turns = run.turns(self._shares, start)
        return self._member(groups, run.places(numbers[groups], earlier_turns[groups] + turns, self._sizes[groups]))

    def turns_taken(self, run: RandomKeys, start: int, stop: int) -> Ids:
        return run.turns_taken(self._shares, start, stop)

    def first_members(self) -> Ids:
        """Give a sample of each group, by which another order's equal group can be recognized."""
        return self._member(np.arange(len(self._sizes)), np.zeros_like(self._sizes))

    def fillers(self, keys: RandomKeys, num_samples: int, probe: int) -> Ids:
        numbers = keys.filler(self.candidates, probe)
        groups = self._ends.searchsorted(numbers, "right")
        return self._member(groups, numbers - self._ends[groups] + self._sizes[groups])

    def _member(self, groups: Ids, places: Ids) -> Ids:
        places = self._starts[groups] + places
        return places if self._members is None else self._members[places]


class SampleWeightsOrder(WeightedOrder):
    """Each epoch has a sample, and each group of samples, as often as its weight is due, rounded up or down."""

    def __init__(self, members: Ids, weights: Weights, groups: Column) -> None:
        """`weights` and `groups` have one value for each of the `members`, which are samples' ids."""
        # Neighbours on the line are rounded in opposite directions. Left as they are stored, an epoch could have all
        # the even rows and none of the odd ones.
        line = np.empty(len(members), np.int64)
        blocks = [slice(start, min(start + _BLOCK, len(line))) for start in range(0, len(line), _BLOCK)]
        for block in blocks:
            line[block] = RandomKeys(0, -1, np.arange(block.start, block.stop)).shuffled(len(line))
        if groups.any():
            line = line[np.argsort(groups[line], kind="stable")]
        longest, heaviest, lengths = 2.0 ** (62 - len(line).bit_length()), weights.max(), np.empty_like(line)
        for block in blocks:
            lengths[block] = np.rint(weights[line[block]] / heaviest * longest).astype(np.int64).clip(1)
            line[block] = members[line[block]]
        self._members, self._ends = line, lengths.cumsum(out=lengths)
        self.candidates = len(members)
        self.fingerprint = digest(self._members, self._ends)

    def ids(self, keys: RandomKeys, num_samples: int) -> Ids:
        return self._members[keys.resampled(num_samples, self._ends)]

    def fillers(self, keys: RandomKeys, num_samples: int, probe: int) -> Ids:
        return self._members[keys.filler(self.candidates, probe)]
