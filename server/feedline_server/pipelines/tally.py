"""Counts the samples and tokens that each source has in some rows. Only the metrics and the status depend on this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_server.core.samples import Ids
from feedline_server.pipelines.outputs import ServedFields
from feedline_server.sources.base import Source
from feedline_server.sources.combined.mix import Mix
from feedline_server.sources.reader import ids_in
from feedline_server.steps.builder import PipelineBuilder

TokensIn: TypeAlias = Callable[[Ids, Mapping[str, Ids]], Ids]
"""Gives each row's tokens without padding, from the rows' ids and the lengths of their served fields."""


class Tally(NamedTuple):
    """Each list has one number for each source."""

    samples: list[int]
    tokens: list[int]


@dataclass(frozen=True)
class RowCounter:
    bounds: Ids
    """The ids at which the sources begin and end."""
    tokens_in: TokensIn | None

    @classmethod
    def of(cls, builder: PipelineBuilder, outputs: ServedFields) -> "RowCounter":
        return cls(builder.source_bounds(), _tokens_in(builder, outputs))

    def count(self, ids: Ids, valid: NDArray[np.bool_], lengths: Mapping[str, Ids]) -> Tally | None:
        """Count the valid rows, unless they have only one source and no tokens."""
        if ((count := len(self.bounds) - 1) == 1 and self.tokens_in is None) or not valid.any():
            return None
        sources = self.bounds[1:-1].searchsorted(ids[valid], "right")
        tokens = np.zeros(len(sources)) if self.tokens_in is None else self.tokens_in(ids, lengths)[valid]
        return Tally(*(np.bincount(sources, each, count).astype(np.int64).tolist() for each in (None, tokens)))


def _tokens_in(builder: PipelineBuilder, outputs: ServedFields) -> TokensIn | None:
    if (rows := builder.packed) is not None and not rows.gives_lengths:
        kept = ids_in(rows, builder.reader)
        return lambda ids, lengths: rows.tokens_in(ids if kept is None else kept[ids])
    served = (name for name, field in outputs.sources.items() if field in builder.token_fields)
    if (name := next(served, None)) is None or not (shape := outputs.schema[name].shape):
        return None
    return lambda ids, lengths: lengths[name] if name in lengths else np.full(len(ids), shape[0] or 0)


def source_names(source: Source) -> list[str]:
    """Name each source of a mix for people, by its number and the end of its path. Other sources have no names."""
    paths = [getattr(part, "path", "") for part in source.sources] if isinstance(source, Mix) else []
    ends = ("/".join(PurePath(str(path)).parts[-2:]) for path in paths)
    return [f"sources[{number}] {end}".rstrip() for number, end in enumerate(ends)]
