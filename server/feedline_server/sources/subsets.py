"""`split` and `limit` serve only some of a source's samples."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated

import numpy as np
import pydantic

from feedline._display.terminal import counted
from feedline._protocol.arguments import unknown
from feedline_server.core.definition import Count, build, definition
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import short_hashes
from feedline_server.core.keyed import RandomKeys
from feedline_server.core.samples import Column
from feedline_server.host.progress import ProgressView
from feedline_server.sources.base import Source
from feedline_server.sources.context import Context
from feedline_server.sources.reader import Reader, SubsetReader
from feedline_server.sources.remembered import Findings, Remembered
from feedline_server.sources.scanning import id_blocks, scan_as_text

_BLOCK = 1 << 16
# A part is far from its share if it is off by _FAR of all samples, or by both _NEAR of them and a factor.
_FAR, _NEAR, _FAR_FACTOR = 0.2, 0.04, 3


@definition
class Split:
    """Divides a source into parts by a hash of each sample's key, so that adding files moves no old sample.

    It has no seed, so two pipelines with the same `parts` always agree.

    Attributes:
        parts: The share of each part, by name. The shares add up to 1, or to 100.
        take: The part to serve, or several.
        by: A field to hash in place of the key. Samples with the same value in it stay together.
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

    @property
    def taken(self) -> Sequence[str]:
        return [self.take] if isinstance(self.take, str) else self.take

    def of(self, source: Source, reader: Reader, context: Context) -> Reader:
        """Returns the taken parts of a source's reader."""
        places = self.places(source, reader, context)
        is_taken, counts = np.isin(sorted(self.parts), self.taken), np.zeros(len(self.parts), np.int64)
        taken = np.empty(len(places), np.bool_)
        for start in range(0, len(places), _BLOCK):
            parts = self.parts_at(places[start : start + _BLOCK])
            taken[start : start + _BLOCK] = is_taken[parts]
            counts += np.bincount(parts, minlength=len(counts))
        if self.by is None:
            self._refuse_few_inputs(places, counts)
        del places
        ids = np.flatnonzero(taken)
        if not len(ids):
            few = "samples" if self.by is None else f'different values of "{self.by}"'
            raise PipelineError(f"split: no sample falls into {' or '.join(self.taken)}; there are too few {few}")
        return SubsetReader(reader, ids)

    def places(self, source: Source, reader: Reader, context: Context) -> Column:
        """Returns a number from [0, 1) for each sample, which decides its part."""
        reader.require_whole()

        def find() -> Findings:
            blocks: Iterable[list[str]]
            if self.by is None:
                blocks = map(reader.families, id_blocks(len(reader), _BLOCK, context.progress, "Splitting"))
            else:
                blocks = _values(reader, self.by, context.progress)
            places, start = np.empty(len(reader)), 0
            for block in blocks:
                places[start : start + len(block)] = _hashed(block)
                start += len(block)
            return None, {"places": places}

        _, arrays = Remembered(source, reader, context).findings("the samples' places in a split", self.by, find)
        return arrays["places"]

    def parts_at(self, places: Column) -> Column:
        """Returns the part of each place. Parts are numbered by name, so their order in a pipeline cannot matter."""
        return np.asarray(np.cumsum(self._shares)[:-1].searchsorted(places, "right"))

    def has_parts_of(self, other: "Split") -> bool:
        return self.parts.keys() == other.parts.keys() and np.allclose(self._shares, other._shares, 0, 1e-12)

    @property
    def _shares(self) -> Column:
        shares = np.array([self.parts[name] for name in sorted(self.parts)])
        return np.asarray(shares / shares.sum())

    def _refuse_few_inputs(self, places: Column, counts: Column) -> None:
        """Refuses parts that are far from their shares because a few large inputs each stay together."""
        asked, got = self._shares, counts / len(places)
        off = abs(got - asked)
        many_times = np.maximum(got, asked) > _FAR_FACTOR * np.minimum(got, asked)
        if not ((off > _FAR) | (many_times & (off > _NEAR))).any():
            return
        sizes = np.unique(places, return_counts=True)[1]
        # Without inputs, a key is that of one sample, or of two in a mix.
        if sizes.max() > 2:
            shares = [f"{name} {share:.0%}" for name, share in zip(sorted(self.parts), got.tolist(), strict=True)]
            raise PipelineError(
                f"split: the parts would be far from their shares ({', '.join(shares)}), since each input's samples "
                f"stay together, and they come from only {counted(len(sizes), 'input')}. Split `by` a field, such as "
                "a sample's id; or give the source more inputs, or each pipeline its own"
            )


@definition
class Limit:
    """Serves at most `count` samples from all over the source, in its order.

    A larger `count` includes the samples of a smaller one.

    Attributes:
        seed: Chooses other samples.
    """

    count: Annotated[Count, pydantic.Field(ge=1)]
    _: KW_ONLY
    seed: Count = 0

    def of(self, reader: Reader) -> Reader:
        reader.require_whole()
        if self.count >= len(reader):
            return reader
        # No stream has epoch -1. With epoch 0 these would be the first samples of an unlimited run.
        return SubsetReader(reader, np.sort(RandomKeys(self.seed, -1, np.arange(self.count)).shuffled(len(reader))))


def _limit(value: object) -> Limit:
    return build(Limit, value if isinstance(value, Limit | Mapping) else {"count": value})


AnySplit = Annotated[Split, pydantic.PlainValidator(partial(build, Split))]
AnyLimit = Annotated[Limit | int, pydantic.PlainValidator(_limit)]


def _values(reader: Reader, name: str, progress: ProgressView) -> Iterator[list[str]]:
    """Yields a field's values as text. Bad samples go by their keys, or else they would all land in one part."""
    start = 0
    for block in scan_as_text(reader, name, progress, "split.by"):
        bad_ids = start + np.flatnonzero([value is None for value in block])
        keys = iter(reader.families(bad_ids))
        yield [next(keys) if value is None else value for value in block]
        start += len(block)


def _hashed(keys: Iterable[str]) -> Column:
    """Returns a number from [0, 1) for each key. Users' test sets depend on these numbers, so they never change."""
    return np.asarray((short_hashes(map(str.encode, keys)) >> np.uint64(11)) * 2.0**-53)
