"""What a step is: a definition that becomes part of a stage."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from feedline_server.definition import describe
from feedline_server.sources.base import Context
from feedline_server.steps.draft import Draft
from feedline_server.steps.geometry import Draw, Geometry


class Step(ABC):
    types: ClassVar[dict[str, type["Step"]]] = {}
    name: ClassVar[str]
    """Its name in YAML. It also keys the step's draws, so it never changes."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            Step.types[name] = cls

    @abstractmethod
    def add_to(self, draft: Draft) -> None: ...

    def recipe(self, context: Context) -> dict[str, Any]:
        """What decides its result, for fingerprints and caches, by the names that people know those parts by."""
        return {"steps": describe(self)}


class GeometricStep(Step):
    """Acts on all of a sample's images and masks with one draw. It is a `Move`."""

    random: ClassVar[bool] = False

    def add_to(self, draft: Draft) -> None:
        draft.add_move(self, self.name)
        if self.random:
            draft.random_step = draft.random_step or self.name

    @abstractmethod
    def apply(self, geometry: Geometry, draw: Draw) -> None: ...

    @abstractmethod
    def evens_sizes(self) -> bool: ...
