"""The reader whose samples are rows of packed documents."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from feedline._protocol.batch import BadSample
from feedline._protocol.schema import PACKED_ROWS
from feedline_server.core.allowance import reserve
from feedline_server.core.columns import spread_runs
from feedline_server.core.packing import PackingPlan
from feedline_server.core.samples import Column, Field, Ids, Slice
from feedline_server.sources.reader import Reader
from feedline_server.sources.tokens import IGNORED, INPUT_IDS, LABELS, Tokens
from feedline_server.storage import native
from feedline_server.storage.watch import Watch

POSITION_IDS, SEGMENT_IDS = "position_ids", "segment_ids"
_WORKING_BYTES = 8 if native.built else 48  # For each token, beside the columns.


class PackedReader(Reader):
    """Puts rows together from the tokens of `documents`, as a plan says. A row depends on its id alone.

    With `gives_lengths`, slices also say how many of each row's values are not padding.
    """

    def __init__(
        self, documents: Reader, tokens: Tokens, plan: PackingPlan, plan_digest: str, width: int, *, gives_lengths: bool
    ) -> None:
        self._documents, self._tokens, self._plan = documents, tokens, plan
        self._width, self.gives_lengths = width, gives_lengths
        self.source_bounds = plan.source_bounds
        """The rows at which the sources of a mix begin and end."""
        by_source = pairwise(plan.row_bounds[plan.source_bounds].tolist())
        self.source_tokens = np.array([plan.counts[start:stop].sum() for start, stop in by_source], np.int64)
        self.schema = dict.fromkeys((INPUT_IDS, POSITION_IDS, SEGMENT_IDS, LABELS), Field(np.dtype(np.int64), (width,)))
        self.fingerprint = {**documents.fingerprint, PACKED_ROWS: plan_digest}
        self.options, self.notes, self.sample_bytes = documents.options, documents.notes, width * _WORKING_BYTES

    def __len__(self) -> int:
        return len(self._plan.row_bounds) - 1

    def keys(self, ids: Ids) -> list[str]:
        """Names a row's documents, as `a.jsonl:7[300:412] + a.jsonl:2`. Only a part has its tokens in brackets."""
        documents, offsets, counts, sizes = self._pieces_of(ids)
        names = self._documents.keys(documents)
        for piece in np.flatnonzero(counts < self._tokens.lengths[documents]).tolist():
            names[piece] += f"[{offsets[piece]}:{offsets[piece] + counts[piece]}]"
        return [" + ".join(names[start:stop]) for start, stop in pairwise([0, *sizes.cumsum().tolist()])]

    def bad_documents(self) -> list[BadSample]:
        """Lists the documents that are in no row because they are bad. Their ids count documents, not rows."""
        bad = self._tokens.bad
        keys = self._documents.keys(np.array(ids := sorted(bad), np.int64))
        return [BadSample(0, n, key, bad[n].reason, bad[n].cause) for n, key in zip(ids, keys, strict=True)]

    def tokens_in(self, ids: Ids) -> Ids:
        """Returns how many tokens of each row are not padding."""
        *_, counts, sizes = self._pieces_of(ids)
        return np.add.reduceat(counts, sizes.cumsum() - sizes)

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        reserve(len(samples) * self.sample_bytes)
        documents, offsets, counts, sizes = self._pieces_of(samples.ids)
        tokens, has_loss = self._tokens.read(documents, offsets, counts, watch)
        columns = {name: samples.allocate(name, (self._width,), np.int64) for name in fields}
        fill = native.data.fill_packed_rows if native.built else fill_packed_rows
        fill(tokens, has_loss, counts, sizes, self._width, self._tokens.pad_id, **columns)
        if self.gives_lengths:
            samples.lengths.update(dict.fromkeys(fields, np.add.reduceat(counts, sizes.cumsum() - sizes)))

    def _pieces_of(self, ids: Ids) -> tuple[Ids, Ids, Ids, Ids]:
        """Returns the documents, the offsets and the counts of some rows' pieces, and how many pieces each row has."""
        plan = self._plan
        sizes = plan.row_bounds[ids + 1] - (firsts := plan.row_bounds[ids])
        pieces = spread_runs(firsts, sizes)
        documents, offsets, counts = (column[pieces].astype(np.int64) for column in plan[:3])
        return documents, offsets, counts, sizes


def fill_packed_rows(
    tokens: Column, has_loss: Column | None, counts: Ids, sizes: Ids, width: int, pad_id: int, **columns: Column
) -> None:
    """Writes the `columns` of rows that have `sizes` pieces each. The pieces have `counts` of the `tokens` each."""
    filled = np.add.reduceat(counts, sizes.cumsum() - sizes)
    is_real, positions = np.arange(width) < filled[:, None], spread_runs(0, counts)
    is_target = positions > 0 if has_loss is None else (positions > 0) & has_loss
    contents = {
        INPUT_IDS: (tokens, pad_id),
        LABELS: (np.where(is_target, tokens, np.int64(IGNORED)), IGNORED),
        # Positions count on through the padding, so that attention takes it for one sequence and not for many.
        POSITION_IDS: (positions, spread_runs(0, width - filled)),
        SEGMENT_IDS: (np.repeat(spread_runs(1, sizes), counts), 0),
    }
    for name, column in columns.items():
        column[is_real], column[~is_real] = contents[name]
