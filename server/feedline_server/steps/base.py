"""What a step is: a definition that becomes part of a stage."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator

from feedline._arguments import unknown
from feedline_server.definition import build, describe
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


def _parse(value: object) -> Step:
    if isinstance(value, Step):
        return value
    if isinstance(value, type) and issubclass(value, Step):
        raise ValueError(f"expected a step, not its class; write {value.__name__}()")
    if isinstance(value, str):
        value = {value: None}
    if not isinstance(value, Mapping) or len(value) != 1:
        raise ValueError(f"expected one step, such as random_flip or `resize: {{size: 224}}`, not {value!r}")
    ((name, options),) = value.items()
    if name not in Step.types:
        raise ValueError(unknown("step", name, Step.types))
    cls = Step.types[name]
    if not isinstance(options, Mapping):  # `center_crop: 224` sets the first option.
        if not (fields := dataclasses.fields(cls)) and options is not None:  # type: ignore[arg-type]
            raise ValueError(f"{name} takes no options")
        options = {} if options is None else {fields[0].name: options}
    return build(cls, options)


AnyStep = Annotated[Step, PlainValidator(_parse)]
