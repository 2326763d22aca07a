"""The order in which samples of like size come together, in groups that no step reaches beyond.

It rearranges the order that the pipeline would otherwise have, a window of positions at a time. A window is sorted by
size and cut into groups, and the groups are shuffled. A position therefore costs one window, however large the data.
Saved states rely on this arithmetic, which is in whole numbers and must never change.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline_server.core.fingerprint import digest
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Column, Ids
from feedline_server.pipelines.sampling.orders import WeightedOrder

_WINDOW_SAMPLES, _FEWEST_GROUPS = 1 << 16, 32
_SAMPLES_KEPT = 1 << 22  # Trainers on different seeds or epochs each need a window of their own.
# Lengths are stretched at random by up to 3% before sorting. Data that fits one window would otherwise give the same
# batches in every epoch.
_UNSTRETCHED, _MOST_STRETCH = 1 << 24, 3 * (1 << 24) // 100


class Group(NamedTuple):
    """The samples at the positions from `start` on."""

    start: int
    ids: Ids
    bucket: tuple[int, int] | None
    """The height and width that all their pictures get, if the groups go by aspect ratio."""

    def fillers(self, keys: RandomKeys, probe: int) -> Ids:
        """Give the sample of this group to try as each row's filler at attempt `probe`."""
        return self.ids[keys.filler(len(self.ids), probe)]


class _Window(NamedTuple):
    ids: Ids
    middles: Column
    """The size of each group's middle sample."""


class GroupedOrder:
    """Use it from one thread at a time.

    Args:
        sizes: Each sample's length, or the number of its bucket counted from 1. It is 0 for a bad or empty sample.
        group_size: The number of samples in a group. An epoch's last group also takes those that are left over.
        weighted: The order beneath, unless that has each sample once.
        buckets: The height and width of each bucket, in the order of their aspect ratios.
    """

    def __init__(
        self,
        sizes: Column,
        group_size: int,
        weighted: WeightedOrder | None = None,
        buckets: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.sizes, self.group_size, self.buckets, self._weighted = sizes, group_size, buckets, weighted
        self.fingerprint = digest(sizes, np.array([group_size, len(buckets)], np.int64))
        self._span = max(_WINDOW_SAMPLES // group_size, _FEWEST_GROUPS) * group_size
        self._windows: dict[tuple[int, int, int] | int, _Window] = {}  # The least recently used comes first.

    def window_start(self, position: int) -> int:
        """Give the earliest place to which a position's sample can be moved. Both count from the start of epoch 0."""
        in_epoch = position % len(self.sizes)
        return position - in_epoch + _stretch_at(in_epoch, self._span, len(self.sizes)).start

    def group_at(self, seed: int, epoch: int, position: int, *, shuffle: bool) -> Group:
        """Give the group that holds a position. Without `shuffle`, each window is only sorted."""
        whole, group = (_stretch_at(position, span, len(self.sizes)) for span in (self._span, self.group_size))
        key = (seed, epoch, whole.start) if shuffle else whole.start
        if (window := self._windows.pop(key, None)) is None:
            window = self._arrange(RandomKeys(seed, epoch, np.arange(whole.start, whole.stop)), shuffle=shuffle)
        self._windows[key] = window
        if len(self._windows) * self._span > _SAMPLES_KEPT:
            del self._windows[next(iter(self._windows))]
        first = group.start - whole.start
        bucket = self.buckets[window.middles[first // self.group_size] - 1] if self.buckets else None
        return Group(group.start, window.ids[first : first + len(group)], bucket)

    def first_groups(self) -> list[Group]:
        """Give the groups of one shuffled window, which show how well the samples go together."""
        count = max(len(_stretch_at(0, self._span, len(self.sizes))) // self.group_size, 1)
        return [self.group_at(0, 0, number * self.group_size, shuffle=True) for number in range(count)]

    def _arrange(self, keys: RandomKeys, *, shuffle: bool) -> _Window:
        ids, total = keys.positions, len(self.sizes)
        if shuffle:
            ids = keys.shuffled(total) if self._weighted is None else self._weighted.ids(keys, total)
        sizes = self.sizes[ids].astype(np.int64)
        # Bad samples borrow the sizes of others. Sorted together, they would leave whole batches without a row.
        known = sizes[sizes > 0]
        sizes[sizes == 0] = np.resize(known if len(known) else 1, len(sizes) - len(known))
        stretch = 0 if self.buckets else (keys.uniform("stretch", 1)[:, 0] * _MOST_STRETCH).astype(np.int64)
        by_size = np.argsort(sizes * (_UNSTRETCHED + stretch), kind="stable")

        # The groups are numbered by size, and come in the order of `turns`. The one that comes last is the long one.
        count = max(len(ids) // self.group_size, 1)
        turns = np.argsort(keys[:count].uniform("groups", 1)[:, 0], kind="stable") if shuffle else np.arange(count)
        lengths = np.full(count, self.group_size)
        lengths[-1] += (left_over := len(ids) - count * self.group_size)
        starts = turns * self.group_size + left_over * (turns > turns[-1])
        places = np.arange(len(ids)) + np.repeat(starts - np.arange(count) * self.group_size, lengths)
        return _Window(ids[by_size[places]], sizes[by_size[starts + lengths // 2]])


def _stretch_at(position: int, span: int, total: int) -> range:
    """Find a position among stretches of `span` positions, of which the last also takes those that are left over."""
    last = max(total // span - 1, 0) * span
    start = position - position % span
    return range(last, total) if start >= last else range(start, start + span)
