"""Refuses pipelines that split the same samples in different ways, so that their parts would overlap."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from feedline._protocol.releases import RECORDINGS
from feedline_server.core.errors import PipelineError
from feedline_server.pipelines.held_out import role
from feedline_server.pipelines.pipeline import Pipeline
from feedline_server.sources.base import Source, open_source
from feedline_server.sources.combined.compound import Compound
from feedline_server.sources.combined.mix import Mix
from feedline_server.sources.context import Context
from feedline_server.sources.folders.splits import role_of
from feedline_server.sources.reader import Reader
from feedline_server.storage.paths import canonical


@dataclass(frozen=True, eq=False)
class SourceData:
    """The data of a source that is not made of other sources."""

    reader: Reader
    named_by: "SourceData | None" = None
    """In a `zip` or `join`, the first source, whose keys the samples have."""

    @cached_property
    def root(self) -> str | None:
        return None if self.reader.root is None else canonical(self.reader.root)

    @cached_property
    def inputs(self) -> set[str]:
        """The files that the samples come from, or else names that stand for their inputs."""
        reader = self.reader
        names = [name for name, _ in reader.files] or reader.families(np.arange(len(reader)))
        if self.root is not None:
            return {f"{self.root}/{name}" for name in names}
        return {name if "/" in name else f"{reader.lineage} {name}" for name in names}

    def shares_samples(self, other: "SourceData") -> bool:
        mine, theirs = self.reader.fingerprint, other.reader.fingerprint
        if any(aspect in mine and mine[aspect] == theirs.get(aspect) for aspect in ("content", RECORDINGS)):
            return True
        near = are_nested(self.root, other.root) if self.root and other.root else self.root == other.root
        return near and not self.inputs.isdisjoint(other.inputs)

    def has_keys_of(self, other: "SourceData") -> bool:
        """Returns whether a sample that both sources have gets the same key in each."""
        mine, theirs = self.named_by or self, other.named_by or other
        if (mine.reader.files, len(mine.reader)) == (theirs.reader.files, len(theirs.reader)) and (
            mine.reader.files or mine.reader.fingerprint.get("names") == theirs.reader.fingerprint.get("names")
        ):
            return True
        return mine.root == theirs.root and mine.shares_samples(theirs) and not mine.inputs.isdisjoint(theirs.inputs)


def data_of(source: Source, context: Context) -> Iterator[SourceData]:
    if not isinstance(source, Compound):
        yield SourceData(open_source(source, context))
        return
    first, *others = (data for part in source.sources for data in data_of(part, context))
    yield first
    for data in others:
        yield data if isinstance(source, Mix) else SourceData(data.reader, first.named_by or first)


def are_nested(folder: str, other: str) -> bool:
    return f"{folder}/".startswith(f"{other}/") or f"{other}/".startswith(f"{folder}/")


@dataclass(frozen=True)
class PipelineSplit:
    """How a pipeline divides its data, if it does."""

    name: str
    definition: Pipeline
    data: list[SourceData]
    training: str | None
    """The pipeline that this one is held out from."""

    def is_held_out_from(self, other: "PipelineSplit") -> bool:
        return self.training == other.name and (role_of(self.name), role_of(other.name)) == ("held out", "training")


def refuse_overlap(one: PipelineSplit, other: PipelineSplit) -> None:
    split, other_split, pair = one.definition.split, other.definition.split, f'"{one.name}" and "{other.name}"'
    pairs = list(product(one.data, other.data))
    if split is None or other_split is None:
        roles = {role(each.name, each.definition) for each in (one, other)}
        if split == other_split or roles != {"training", "held out"}:
            return
        whole = one.name if split is None else other.name
        cause, advice = f'"{whole}" has no `split`', "Give it one with the same `parts`"
    elif not split.has_parts_of(other_split) or split.by != other_split.by:
        cause = f"they split it with different `{'parts' if split.by == other_split.by else 'by'}`"
        advice = "Give both the same `parts` and `by`; `take` may list several parts"
    elif (both := {*split.taken} & {*other_split.taken}) and (
        one.is_held_out_from(other) or other.is_held_out_from(one)
    ):
        cause, advice = f'both take the part "{min(both)}"', "Correct `take`, or the name of the held-out pipeline"
    else:
        pairs = [(mine, theirs) for mine, theirs in pairs if split.by is None and not mine.has_keys_of(theirs)]
        cause = "its samples have other keys in each, which is what `split` goes by"
        advice = "Give both the same source, or split `by` a field"
    if any(mine.shares_samples(theirs) for mine, theirs in pairs):
        raise PipelineError(f"split: {pair} read the same data, and would share samples, since {cause}. {advice}")
