"""`split` and `limit`: serving only some of a source's samples."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated

import numpy as np
import pydantic

from feedline._arguments import unknown
from feedline_server.definition import Count, build, definition
from feedline_server.errors import PipelineError
from feedline_server.keyed import Keys
from feedline_server.progress import Progress
from feedline_server.samples import Column
from feedline_server.sources.base import Reader
from feedline_server.sources.scanning import scan_as_text
from feedline_server.sources.wrappers import Picked

_BLOCK = 1 << 16


@definition
class Split:
    """Divides a source by a hash of each sample's key, so that adding files moves no old sample. It has no seed, so
    that two pipelines cannot disagree on one.

    Attributes:
        parts: The share of each part. They add up to 1, or to 100.
        take: The part to serve, or several.
        by: A field to hash in place of the key. Samples with one value there stay together.
    """

    parts: Mapping[str, Annotated[float, pydantic.Field(gt=0)]]
    take: str | Sequence[str]
    _: KW_ONLY
    by: str | None = None

    def __post_init__(self) -> None:
        total = sum(self.parts.values())
        if not any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100)):
            raise ValueError(f"the parts add up to {total:g}, not to 1")
        if not self.taken:
            raise ValueError("take: name at least one part")
        for name in self.taken:
            if name not in self.parts:
                raise ValueError(f"take: {unknown('part', name, self.parts)}")

    def of(self, reader: Reader, progress: Progress) -> Reader:
        reader.require_whole()
        names = sorted(self.parts)  # So that the order in which a pipeline lists them cannot matter.
        shares = np.array([self.parts[name] for name in names])
        bounds, taken = np.cumsum(shares / shares.sum())[:-1], np.isin(names, self.taken)
        blocks = _keys(reader, progress) if self.by is None else _values(reader, self.by, progress)
        ids = np.flatnonzero(np.concatenate([taken[bounds.searchsorted(_hashed(block), "right")] for block in blocks]))
        if not len(ids):
            few = "samples" if self.by is None else f'different values of "{self.by}"'
            raise PipelineError(f"split: no sample falls into {' or '.join(self.taken)}; there are too few {few}")
        return Picked(reader, ids)

    @property
    def taken(self) -> Sequence[str]:
        return [self.take] if isinstance(self.take, str) else self.take


@definition
class Limit:
    """At most `count` samples from all over the source, in its order. A larger count includes those of a smaller."""

    count: Annotated[Count, pydantic.Field(ge=1)]
    _: KW_ONLY
    seed: Count = 0

    def of(self, reader: Reader, progress: Progress) -> Reader:
        reader.require_whole()
        if self.count >= len(reader):
            return reader
        # An epoch that no stream has, or these would be the first samples of an unlimited run's first epoch.
        return Picked(reader, np.sort(Keys(self.seed, -1, np.arange(self.count)).shuffled(len(reader))))


def _limit(value: object) -> Limit:
    return build(Limit, value if isinstance(value, Limit | Mapping) else {"count": value})


AnySplit = Annotated[Split, pydantic.PlainValidator(partial(build, Split))]
AnyLimit = Annotated[Limit | int, pydantic.PlainValidator(_limit)]


def _keys(reader: Reader, progress: Progress) -> Iterator[list[str]]:
    with progress("Splitting", "samples", len(reader)) as advance:
        for start in range(0, len(reader), _BLOCK):
            yield (keys := reader.families(np.arange(start, min(start + _BLOCK, len(reader)))))
            advance(len(keys))


def _values(reader: Reader, name: str, progress: Progress) -> Iterator[list[str]]:
    """Bad samples have none, and go by their keys, or they would all land in one part."""
    start = 0
    for block in scan_as_text(reader, name, progress, "split.by"):
        keys = iter(
            reader.families(np.array([start + row for row, value in enumerate(block) if value is None], np.int64))
        )
        yield [next(keys) if value is None else value for value in block]
        start += len(block)


def _hashed(keys: Iterable[str]) -> Column:
    """A number from [0, 1) for each. Users' test sets depend on these, so they never change."""
    digests = b"".join(hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys)
    return np.asarray((np.frombuffer(digests, "<u8") >> np.uint64(11)) * 2.0**-53)
