"""Compares where `split` has placed samples at two starts, in a bounded amount of memory however many there are."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from feedline_server.core.samples import Column
from feedline_server.sources.subsets import Split

PLACED = np.dtype([("mark", "<u8"), ("uncounted", "<u8"), ("place", "<f8")])
"""One sample's two marks, and its place."""
Blocks: TypeAlias = Iterable[Column]
BLOCK_SAMPLES = 1 << 17
_GROUP_SAMPLES = 1 << 19
_HELD_BYTES = 8 << 20


class PlacedSamples:
    """Records of the type `PLACED`, in a file unless they are few."""

    def __init__(self, blocks: Blocks, folder: Path | None) -> None:
        self.folder, self.count = folder, 0
        self._file = _scratch_file(folder)
        try:
            for block in blocks:
                self._file.write(block.tobytes())
                self.count += len(block)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Column]:
        return (self.read(start, BLOCK_SAMPLES) for start in range(0, self.count, BLOCK_SAMPLES))

    def read(self, start: int, count: int) -> Column:
        self._file.seek(start * PLACED.itemsize)
        return np.frombuffer(self._file.read(count * PLACED.itemsize), PLACED)

    def close(self) -> None:
        self._file.close()


def count_moved(split: Split, before: Blocks, now: PlacedSamples) -> int:
    """Counts the samples that would change their part, by today's shares: whoever changes those expects moves."""
    by_mark = sum(_moved(split, old, new, "mark") for old, new in _in_groups(before, now, "mark"))
    pairs = (map(_with_unique_marks, pair) for pair in _in_groups(before, now, "uncounted"))
    return max(by_mark, sum(_moved(split, old, new, "uncounted") for old, new in pairs))


def gone(before: Blocks, now: PlacedSamples) -> Iterator[Column]:
    """Yields the samples that are no longer there."""
    return (old[~np.isin(old["mark"], new["mark"])] for old, new in _in_groups(before, now, "mark"))


def _in_groups(before: Blocks, now: PlacedSamples, mark: str) -> Iterator[tuple[Column, Column]]:
    """Yields the earlier and the present samples in groups. Samples with equal marks are in one group."""
    groups = 1 + now.count // _GROUP_SAMPLES
    return zip(*(_grouped(blocks, mark, groups, now.folder) for blocks in (before, now)), strict=True)


def _grouped(blocks: Blocks, mark: str, groups: int, folder: Path | None) -> Iterator[Column]:
    """Sets the blocks aside, each sorted by group, and then collects each group from all of them."""
    sizes = []

    def by_group(block: Column) -> Column:
        numbers = (block[mark] % np.uint64(groups)).astype(np.min_scalar_type(groups))
        sizes.append(np.bincount(numbers, minlength=groups))
        return np.asarray(block[numbers.argsort(kind="stable")])

    aside = PlacedSamples(map(by_group, blocks), folder)
    try:
        counts = np.array(sizes, np.int64).reshape(-1, groups)
        starts = counts.cumsum().reshape(counts.shape) - counts
        for group in range(groups):
            pieces = map(aside.read, starts[:, group].tolist(), counts[:, group].tolist())
            yield np.concatenate([np.empty(0, PLACED), *pieces])
    finally:
        aside.close()


def _with_unique_marks(placed: Column) -> Column:
    """Returns the samples whose second mark is unique."""
    _, firsts, counts = np.unique(placed["uncounted"], return_index=True, return_counts=True)
    return np.asarray(placed[firsts[counts == 1]])


def _moved(split: Split, before: Column, now: Column, mark: str) -> int:
    """Counts the samples that are in another part than before. Samples with equal marks are interchangeable."""
    both = np.concatenate([before, now])
    marks, numbers = np.unique(both[mark], return_inverse=True)
    parts, change = split.parts_at(both["place"]), np.where(np.arange(len(both)) < len(before), -1, 1)
    lost, gained = np.zeros(len(marks)), np.zeros(len(marks))
    for part in range(len(split.parts)):
        net = np.bincount(numbers, change * (parts == part), len(marks))
        lost, gained = lost - net.clip(max=0), gained + net.clip(min=0)
    return int(np.minimum(lost, gained).sum())


def _scratch_file(folder: Path | None) -> IO[bytes]:
    """Opens a file without a name. It stays in memory while it is small, or if there is no `folder` to write to."""
    if folder is None or not os.access(folder, os.W_OK):
        return io.BytesIO()
    return tempfile.SpooledTemporaryFile(_HELD_BYTES, dir=str(folder))
