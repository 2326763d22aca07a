"""A shuffle for storage that is slow to seek, and the reading that makes use of it."""

import os
import threading
from collections.abc import Collection
from functools import partial
from typing import Annotated

import numpy as np
import pydantic

from feedline._display.terminal import size_text
from feedline_server.core.definition import Count, definition
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.storage import ObjectReader, Piece, is_url
from feedline_server.storage.pieces import runs
from feedline_server.storage.watch import Watch

_BLOCKS_REMEMBERED = 1 << 14


@definition
class BlockShuffle:
    """Shuffles blocks of neighbouring samples, and then the samples of a few blocks at a time.

    It suits large files on storage that is slow to seek, since each block is read in one go.

    Attributes:
        block: How many samples are read together.
        window: How many blocks are mixed.
    """

    block: Annotated[Count, pydantic.Field(ge=1, le=1 << 20)]
    window: Annotated[Count, pydantic.Field(ge=1, le=1 << 20)] = 32

    def order(self, keys: RandomKeys, num_samples: int) -> Ids:
        return keys.block_shuffled(num_samples, self.block, self.window)

    def of(self, reader: Reader, context: Context) -> Reader:
        if not reader.has_pieces:
            return reader
        prefetch, size = context.shared.prefetch, min(self.block * self.window, len(reader)) * reader.sample_bytes
        if prefetch.has_room_for(size):
            return _InBlocks(reader, self, context.object_reader())
        wrapper = ReaderWrapper(reader)
        wrapper.notes = [
            *reader.notes,
            f"a window of the shuffle takes {size_text(size)}, and at most {size_text(prefetch.capacity)} are read "
            "ahead, so its blocks are not read whole. Lower `block` or `window`",
        ]
        return wrapper


class _InBlocks(ReaderWrapper):
    """Fetches a whole block when an epoch first comes to it. This changes only the time at which bytes are fetched."""

    def __init__(self, inner: Reader, shuffle: BlockShuffle, objects: ObjectReader) -> None:
        super().__init__(inner)
        self._shuffle, self._objects = shuffle, objects
        # This counts the samples that are yet to be read, by seed, epoch and block.
        self._begun: dict[tuple[int, int, int], int] = {}
        self._lock = threading.Lock()

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        # Without the lock, another slice could find a block begun before its pieces are on their way.
        with self._lock:
            ids = self._new_blocks(samples)
            pieces = self.inner.pieces(ids, fields) if len(ids) else []
            self._objects.expect(piece for piece in pieces if is_url(piece.path))
        for run in runs(piece for piece in pieces if not is_url(piece.path)):
            watch(run[0].key, partial(_announce, run))
        self.inner.read(samples, fields, watch)

    def _new_blocks(self, samples: Slice) -> Ids:
        """Returns the ids in the blocks that this slice begins. Fillers, scans and unshuffled streams begin none."""
        keys, count, size = samples.keys, len(self), self._shuffle.block
        if (keys.positions >= count).any() or not np.array_equal(self._shuffle.order(keys, count), samples.ids):
            return samples.ids[:0]
        cut = keys.first_cut(count)
        blocks, counts = np.unique((samples.ids - cut) % count // size, return_counts=True)
        new = []
        for block, read in zip(blocks.tolist(), counts.tolist(), strict=True):
            if (key := (keys.seed, keys.epoch, block)) not in self._begun:
                new.append(block)
            # A block that has been read to its end is forgotten, so that a rerun fetches it whole again.
            if (left := self._begun.pop(key, min(size, count - block * size)) - read) > 0:
                self._begun[key] = left
        while len(self._begun) > _BLOCKS_REMEMBERED:
            del self._begun[next(iter(self._begun))]
        places = (np.array(new, np.int64)[:, None] * size + np.arange(min(size, count))).ravel()
        return (places[places < count] + cut) % count


def _announce(run: list[Piece]) -> None:
    """Asks the operating system to read a stretch of a local file into its page cache."""
    if hasattr(os, "posix_fadvise"):
        file = os.open(run[0].path, os.O_RDONLY)
        try:
            os.posix_fadvise(file, run[0].offset, run[-1].end - run[0].offset, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(file)
