"""What a step is: a definition that becomes part of a stage."""

from abc import ABC, abstractmethod
from typing import ClassVar

from feedline_server.steps.draft import Draft
from feedline_server.steps.geometry import Draw, Geometry
from feedline_server.steps.named import NamedStep


class Step(NamedStep, ABC):
    types: ClassVar[dict[str, type["Step"]]] = {}

    @abstractmethod
    def add_to(self, draft: Draft) -> None: ...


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
