"""Stages, which do the work of steps on slices of samples, and the plan of which stages some fields need."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

from feedline_server.core.samples import Slice
from feedline_server.steps.stages.decoding import DecodeStage

Stage: TypeAlias = Callable[[Slice], None]
"""The work of one or more steps. A stage changes those of its fields that a slice has, and may mark rows as bad. Many
threads call it at once, each with a slice of its own."""


@runtime_checkable
class NeedsOtherFields(Protocol):
    """A stage that changes or makes some fields with the help of others."""

    def needs(self, wanted: set[str]) -> set[str]:
        """Give the fields that a slice must have before this stage, if it is to have the `wanted` ones after it."""


@dataclass(frozen=True)
class CodeStage:
    """A stage of users' code. It needs all its `inputs`, and replaces the slice's fields."""

    run: Stage
    inputs: frozenset[str]
    passed: frozenset[str]
    """The fields that the code is certain to leave as they are."""

    def __call__(self, samples: Slice) -> None:
        self.run(samples)


@dataclass(frozen=True)
class StagePlan:
    """The `fields` to read from the source and the `stages` to run on them, in order to get some wanted fields."""

    fields: frozenset[str]
    stages: Sequence[Stage]
    decodes: bool
    """Whether any picture is decoded."""

    @property
    def runs_code(self) -> bool:
        return any(isinstance(stage, CodeStage) for stage in self.stages)

    def process(self, samples: Slice) -> Slice:
        for stage in self.stages:
            stage(samples)
        return samples


def plan_stages(stages: Sequence[Stage], wanted: Collection[str], shortest: bool) -> StagePlan:
    """Work back from the wanted fields to the source's. The `shortest` plan skips code that leaves them all alone."""
    fields, kept, decodes = set(wanted), [], False
    for stage in reversed(stages):
        if isinstance(stage, CodeStage):
            if shortest and fields <= stage.passed:
                continue
            fields = set(stage.inputs)
        elif isinstance(stage, NeedsOtherFields):
            fields = stage.needs(fields)
            decodes |= isinstance(stage, DecodeStage) and not fields.isdisjoint(stage.names)
        kept.append(stage)
    return StagePlan(frozenset(fields), kept[::-1], decodes)
