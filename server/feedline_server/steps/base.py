"""What a step is, and how the entries under a pipeline's `steps` are read."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import build, describe
from feedline_server.sources.context import Context
from feedline_server.steps.builder import PipelineBuilder


class StepDefinition:
    """The base of `Step` and `BatchStep`. A subclass that is given a `name` can be written under that name in YAML."""

    types: ClassVar[dict[str, Any]]
    """The classes by name. Steps and batch steps each have a table, and no name may be in both."""
    name: ClassVar[str]
    """The step's name in YAML. It also keys the step's draws, so it must never change."""
    place: ClassVar[str]
    """Says where such a step belongs, for a user who has put it elsewhere."""

    def __init_subclass__(cls, name: str | None = None, aliases: Sequence[str] = ()) -> None:
        if name is not None:
            cls.name = name
            cls.types.update(dict.fromkeys([name, *aliases], cls))

    def recipe(self, context: Context) -> dict[str, Any]:
        """Describe all that decides the step's result, for fingerprints and caches. Users see the keys in messages."""
        return {"steps": describe(self)}

    @classmethod
    def parse(cls, value: object, noun: str, example: str) -> Any:
        """Make a step of this kind from an instance, a name, or a name with options."""
        if isinstance(value, StepDefinition):
            cls._check_place(type(value), type(value).__name__)
            return value
        if isinstance(value, type) and issubclass(value, StepDefinition):
            cls._check_place(value, value.__name__)
            raise ValueError(f"expected a step, not its class; write {value.__name__}()")
        if isinstance(value, str):
            value = {value: None}
        if not isinstance(value, Mapping) or len(value) != 1:
            raise ValueError(f"expected one step, such as {example}, not {value!r}")
        ((name, options),) = value.items()
        if not (found := [kind.types[name] for kind in StepDefinition.__subclasses__() if name in kind.types]):
            raise ValueError(unknown(noun, name, cls.types))
        cls._check_place(step := found[0], name)
        if not isinstance(options, Mapping):  # `center_crop: 224` sets the first option.
            positional = [field.name for field in dataclasses.fields(step) if not field.kw_only]
            if options is not None and not positional:
                raise ValueError(f"{name} takes no options")
            options = {} if options is None else {positional[0]: options}
        return build(step, options)

    @classmethod
    def _check_place(cls, step: type["StepDefinition"], name: str) -> None:
        if not issubclass(step, cls):
            raise ValueError(f"{name} {step.place}")


class Step(StepDefinition, ABC):
    """A change to each sample."""

    types: ClassVar[dict[str, type["Step"]]] = {}
    place: ClassVar[str] = "works on one sample at a time, so it belongs under `steps`"
    reshapes: ClassVar[bool] = False
    """Whether the step may give any field any shape."""
    needs_rgb: ClassVar[bool] = False
    """Whether the step hands the images to a kernel, which takes three channels."""

    @abstractmethod
    def add_to(self, builder: PipelineBuilder) -> None:
        """Check the step against the builder's fields, add its stage, and update the fields. This runs at start-up."""


AnyStep = Annotated[
    Step, PlainValidator(lambda value: Step.parse(value, "step", "random_flip or `resize: {size: 224}`"))
]
