"""The weighted orders. They compute in whole numbers, so that all machines choose the same samples."""

from abc import ABC, abstractmethod
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.fingerprint import digest
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Ids

Weights: TypeAlias = NDArray[np.float64]

# Shares add up to this number, which is under 2^31. It keeps usual shares exact, since 1 to 16 and 10,000 divide it.
_WHOLE = 1_441_440_000


class WeightedOrder(ABC):
    fingerprint: str
    candidates: int
    """How many samples the order ever chooses."""

    @abstractmethod
    def ids(self, keys: RandomKeys, num_samples: int) -> Ids:
        """Give the samples at some positions of an epoch."""

    @abstractmethod
    def candidate(self, numbers: Ids) -> Ids:
        """Give the ids of samples that the order chooses, by their numbers from 0 to `candidates`."""


class GroupTurnsOrder(WeightedOrder):
    """Groups, such as classes or sources, take turns by their shares. None repeats a sample before all have come."""

    def __init__(self, shares: Weights, starts: Ids, sizes: Ids, members: Ids | None = None) -> None:
        """Each group is a range of `members`, or else of all ids. The shares are positive, and add up to 1."""
        self._shares = np.rint(shares * _WHOLE).astype(np.int64).clip(1)
        self._starts, self._sizes, self._members, self._ends = starts, sizes, members, np.cumsum(sizes)
        self.candidates = int(self._ends[-1])
        self.fingerprint = digest(self._shares, starts, sizes, b"" if members is None else members)

    def ids(self, keys: RandomKeys, num_samples: int) -> Ids:
        return self._member(*keys.in_turns(num_samples, self._shares, self._sizes))

    def candidate(self, numbers: Ids) -> Ids:
        groups = self._ends.searchsorted(numbers, "right")
        return self._member(groups, numbers - self._ends[groups] + self._sizes[groups])

    def _member(self, groups: Ids, places: Ids) -> Ids:
        places = self._starts[groups] + places
        return places if self._members is None else self._members[places]


class SampleWeightsOrder(WeightedOrder):
    """Each epoch has a sample, and each group of samples, as often as its weight is due, rounded up or down."""

    def __init__(self, members: Ids, weights: Weights, groups: Ids) -> None:
        """`weights` and `groups` have one value for each of the `members`, which are samples' ids."""
        # Neighbours on the line are rounded in opposite directions. Left as they are stored, an epoch could have all
        # the even rows and none of the odd ones.
        scattered = RandomKeys(0, -1, np.arange(len(members))).shuffled(len(members))
        line = scattered[np.argsort(groups[scattered], kind="stable")]
        longest = 2.0 ** (62 - len(members).bit_length())
        lengths = np.rint(weights[line] / weights.max() * longest).astype(np.int64).clip(1)
        self._members, self._ends = members[line], np.cumsum(lengths)
        self.candidates = len(members)
        self.fingerprint = digest(self._members, self._ends)

    def ids(self, keys: RandomKeys, num_samples: int) -> Ids:
        return self._members[keys.resampled(num_samples, self._ends)]

    def candidate(self, numbers: Ids) -> Ids:
        return self._members[numbers]
