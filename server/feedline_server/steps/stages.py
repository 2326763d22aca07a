"""Stages, and which of them and of the source's fields it takes to make some fields."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

from feedline_server.core.samples import Slice
from feedline_server.steps.render import Render

Stage: TypeAlias = Callable[[Slice], None]
"""One or more steps, ready to run. Many threads call it at once, each with a slice of its own. It changes those of its
fields that the slice has, and may mark rows as bad."""


@runtime_checkable
class Dependent(Protocol):
    """A stage that changes or makes some fields with the help of others."""

    def needs(self, wanted: set[str]) -> set[str]:
        """The fields that a slice must have before it, if it is to have those `wanted` after it."""
        ...


@dataclass(frozen=True)
class Rewrite:
    """A stage of users' code. It needs all its `inputs`, and replaces the slice's fields."""

    run: Stage
    inputs: frozenset[str]
    passed: frozenset[str]
    """The fields that it is certain to leave as they are."""

    def __call__(self, samples: Slice) -> None:
        self.run(samples)


@dataclass(frozen=True)
class Route:
    fields: frozenset[str]
    """What to read."""
    stages: Sequence[Stage]
    renders: bool

    @property
    def runs_code(self) -> bool:
        return any(isinstance(stage, Rewrite) for stage in self.stages)

    def process(self, samples: Slice) -> Slice:
        for stage in self.stages:
            stage(samples)
        return samples


def route(stages: Sequence[Stage], wanted: Collection[str], shortest: bool) -> Route:
    """The `shortest` goes round users' steps that leave all the wanted fields as they are."""
    fields, kept, renders = set(wanted), [], False
    for stage in reversed(stages):
        if isinstance(stage, Rewrite):
            if shortest and fields <= stage.passed:
                continue
            fields = set(stage.inputs)
        elif isinstance(stage, Dependent):
            fields = stage.needs(fields)
            renders |= isinstance(stage, Render) and not fields.isdisjoint(stage.names)
        kept.append(stage)
    return Route(frozenset(fields), kept[::-1], renders)
