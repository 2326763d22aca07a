"""Stages, which do the work of steps on slices of samples, and the plan of which stages some fields need."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeAlias, runtime_checkable

from feedline_server.core.samples import Slice
from feedline_server.steps.stages.decoding import DecodeStage
from feedline_server.steps.stages.sounds import DecodeSoundStage

Stage: TypeAlias = Callable[[Slice], None]
"""The work of one or more steps. A stage changes those of its fields that a slice has, and may mark rows as bad. Many
threads call it at once, each with a slice of its own."""


@runtime_checkable
class NeedsOtherFields(Protocol):
    """A stage that changes or makes some fields with the help of others."""

    def needs(self, wanted: set[str]) -> set[str]:
        """Give the fields that a slice must have before this stage, if it is to have the `wanted` ones after it."""


@runtime_checkable
class ChangesLengths(Protocol):
    """A stage that makes a field whose length varies, or changes its length. Other stages must keep all lengths."""

    def measure(self, samples: Slice) -> None:
        """Set `samples.lengths` as the stage would, without doing its work and without a draw.

        Where the reader knows a field's lengths, the slice has those and not the field's values.
        """


@dataclass(frozen=True)
class CodeStage:
    """A stage of users' code. It needs all its `inputs`, and replaces the slice's fields."""

    run: Stage
    inputs: frozenset[str]
    passed: frozenset[str]
    """The fields that the code is certain to leave as they are."""
    bypassing: frozenset[str] = frozenset()
    """The fields that a later step has added to the reader. The code never sees them."""

    def __call__(self, samples: Slice) -> None:
        kept = samples.part(range(len(samples)), self.bypassing & samples.fields.keys()) if self.bypassing else None
        for name in () if kept is None else kept.fields:
            del samples.fields[name]
            samples.lengths.pop(name, None)
        self.run(samples)
        if kept is not None:
            samples.absorb(kept, {name: name for name in kept.fields})


@dataclass(frozen=True)
class StagePlan:
    """The `fields` to read from the source and the `stages` to run on them, in order to get some wanted fields."""

    fields: frozenset[str]
    stages: Sequence[Stage]
    decodes: bool
    """Whether any picture is decoded."""
    decodes_sounds: bool = False

    @property
    def runs_code(self) -> bool:
        return any(isinstance(stage, CodeStage) for stage in self.stages)

    @property
    def decodes_any(self) -> bool:
        return self.decodes or self.decodes_sounds

    @cached_property
    def deferrable(self) -> frozenset[str]:
        """The images that the kernel is the first to read, so that a cache may leave their pixels where they lie."""
        first = next(iter(self.stages), None)
        return self.fields & first.deferrable if isinstance(first, DecodeStage) else frozenset()

    def process(self, samples: Slice) -> Slice:
        for stage in self.stages:
            stage(samples)
        return samples


def plan_stages(stages: Sequence[Stage], wanted: Collection[str], shortest: bool) -> StagePlan:
    """Work back from the wanted fields to the source's. The `shortest` plan skips code that leaves them all alone."""
    fields, kept, decodes, decodes_sounds = set(wanted), [], False, False
    for stage in reversed(stages):
        if isinstance(stage, CodeStage):
            own = fields - stage.bypassing
            if (shortest and own <= stage.passed) or (fields and not own):
                continue
            fields = fields - own | stage.inputs
        elif isinstance(stage, NeedsOtherFields):
            fields = stage.needs(fields)
            decodes |= isinstance(stage, DecodeStage) and not fields.isdisjoint(stage.names)
            decodes_sounds |= isinstance(stage, DecodeSoundStage) and stage.name in fields
        kept.append(stage)
    return StagePlan(frozenset(fields), kept[::-1], decodes, decodes_sounds)
