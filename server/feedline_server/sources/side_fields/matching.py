"""Gives each sample of a folder the row of a table that describes its file."""

from collections.abc import Callable, Collection

import numpy as np

from feedline_server.core.errors import BadSampleError, PipelineError
from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.core.samples import Ids, Slice
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, ReaderWrapper
from feedline_server.sources.scanning import id_blocks
from feedline_server.storage.watch import Watch

NO_ROW = -1
_BLOCK = 1 << 16
_ALWAYS_ALLOWED = 10  # A stream allows this many bad samples too.


def rows_of(folder: Reader, find: Callable[[str], int], context: Context) -> Ids:
    """Returns what `find` gives for the file of each sample."""
    folder.require_whole()
    blocks = id_blocks(len(folder), _BLOCK, context.progress, "Matching the files")
    return np.concatenate([np.fromiter(map(find, folder.families(ids)), np.int64, len(ids)) for ids in blocks])


def refuse_gaps(folder: Reader, rows: Ids, lack: str, context: Context, hint: str = "") -> None:
    """Refuses a folder in which so many samples have no row that its streams would fail."""
    gaps = np.flatnonzero(rows == NO_ROW)
    if len(gaps) == len(rows) or len(gaps) > max(_ALWAYS_ALLOWED, context.pipeline.max_bad_fraction * len(rows)):
        (example,) = folder.families(gaps[:1])
        raise PipelineError(
            f'{folder.root}: {len(gaps):,} of {len(rows):,} samples have {lack}, such as "{example}"{hint}. '
            "Add what is missing, or move those files away; or raise `max_bad_fraction` in a pipeline file"
        )


class MatchedRows(ReaderWrapper):
    """Sample `i` is the table's row `rows[i]`. A sample without a row is bad, for the `lack` of one."""

    def __init__(self, table: Reader, rows: Ids, lack: str) -> None:
        super().__init__(table)
        self._rows, self._lack = rows, lack
        self.fingerprint = {"content": digest(digest_of_value([table.fingerprint, table.options]).encode(), rows)}
        if gaps := np.count_nonzero(rows == NO_ROW):
            self.notes = [*table.notes, f"{gaps:,} of the samples have {lack}, and are bad"]

    def __len__(self) -> int:
        return len(self._rows)

    def inner_ids(self, ids: Ids) -> Ids:
        return self._rows[ids].clip(0)

    def stamps(self, ids: Ids) -> list[str]:
        return [*map("{} {}".format, super().stamps(ids), self._rows[ids].tolist())]

    def read(self, samples: Slice, fields: Collection[str], watch: Watch) -> None:
        self.inner.read(part := Slice(self.inner_ids(samples.ids), samples.keys), fields, watch)
        for row in np.flatnonzero(self._rows[samples.ids] == NO_ROW).tolist():
            part.bad[row] = BadSampleError("missing", f"it has {self._lack}")
        samples.absorb(part, {name: name for name in fields})
