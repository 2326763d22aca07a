"""Fills the cache with the tokens of all documents, a block at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from feedline_server.cache.packs import PackWriter
from feedline_server.cache.token_pages import PAGE_TOKENS, BlockWriter
from feedline_server.cache.work import Compute, OnSamples, keys_of
from feedline_server.core.allowance import in_parts
from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.base import open_source
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, ids_in
from feedline_server.steps.builder import PipelineBuilder
from feedline_server.steps.sample_work import StepWork
from feedline_server.steps.tokenizing.documents import DocumentEncoder
from feedline_server.steps.tokenizing.tokenizer import TextTooLongError

_VERSION = 1  # Raise this when the same documents would be stored differently.
_BLOCK_BYTES = 2 << 20
_MOST_DOCUMENTS = 1 << 14


class TokenWork(StepWork):
    """Its inputs are blocks of documents, so that nothing is kept or looked up for each document but its length."""

    unit = "blocks"
    often_quick = True

    def __init__(self, builder: PipelineBuilder, encoder: DocumentEncoder, fields: Sequence[str]) -> None:
        super().__init__(builder, "the tokenize step", fields)
        self.recipe = {**self.recipe, "format": f"{_VERSION} {PAGE_TOKENS}"}
        self._encoder, self._fields = encoder, fields
        self.bounds = _block_bounds(open_source(builder.source, builder.context), builder.reader)
        self.weights = np.diff(self.bounds)
        self.claimed_together = self.packed_together = min(max(len(self.weights) // 64, 1), 8)

    def name(self, index: int) -> str:
        return super().name(int(self.bounds[index]))

    def samples_in(self, inputs: int, stored: int) -> int:
        return int(self.bounds[inputs])

    @contextlib.contextmanager
    def lane(self, stopped: Callable[[], bool]) -> Iterator[Compute]:
        try:
            yield self._compute_blocks
        finally:
            self._encoder.rest()

    def _find_keys(self, context: Context) -> None:
        # The count tells a block from that of another split, which pruning would take for its newer state.
        firsts = zip(self._reader.keys(self.bounds[:-1]), np.diff(self.bounds).tolist(), strict=True)
        names = [f"{key} {count}" for key, count in firsts]
        with context.progress(f"Looking at the samples for {self.what}", "samples", len(self._reader)) as advance:
            stamps = []
            for start, stop in pairwise(self.bounds.tolist()):
                stamps.append(self._reader.stamp_of(np.arange(start, stop)))
                advance(stop - start)
        self.keys = keys_of(zip(map(str.encode, names), map(str.encode, stamps), strict=True))

    def _compute_blocks(self, inputs: Ids, path: Path, report: OnSamples) -> None:
        with PackWriter(path) as pack:
            for block in inputs.tolist():
                writer, ids = BlockWriter(pack, self._encoder.form), np.arange(*self.bounds[block : block + 2])
                rows = self._slice_rows if self._plan.stages else len(ids)
                for start in range(0, len(ids), rows):
                    for samples in in_parts(ids[start : start + rows], self.read):
                        self._tokenize(samples, writer)
                        report(pack.samples, pack.size)
                writer.finish()
                pack.end_input(self.keys[block].tobytes())
            self.dependencies.commit(pack)

    def _tokenize(self, samples: Slice, writer: BlockWriter) -> None:
        try:
            with self._large_samples.claim(self._encoder.memory_for(samples, self._fields)):
                writer.add(*self._encoder.encode(samples, self._fields), samples.bad)
        except TextTooLongError as error:
            sizes = [samples.part(range(row, row + 1), self._fields).nbytes for row in range(len(samples))]
            (key,) = self._reader.keys(samples.ids[[np.argmax(sizes)]])
            raise PipelineError(f"tokenize: {key!r}: {error}") from None


def _block_bounds(whole: Reader, reader: Reader) -> Ids:
    """Returns the documents at which blocks begin, and their number.

    Blocks begin anew at each file that is not small, so that a new or changed file leaves the others' blocks as they
    are. Their size is a power of two, which a slightly different mean size of the documents seldom changes.
    """
    size = min(1 << max(_BLOCK_BYTES // max(whole.sample_bytes, 1), 1).bit_length() - 1, _MOST_DOCUMENTS)
    counts = np.array([count for _, count in whole.files], np.int64)
    ends, is_large = counts.cumsum(), counts > size // 8
    edges = np.unique([0, len(whole), *ends[is_large], *(ends - counts)[is_large]]).tolist()
    bounds = np.concatenate([*(np.arange(start, stop, size) for start, stop in pairwise(edges)), [len(whole)]])
    return bounds if (ids := ids_in(whole, reader)) is None else np.unique(ids.searchsorted(bounds))
