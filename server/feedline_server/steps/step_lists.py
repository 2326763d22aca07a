"""What may stand under a pipeline's `steps` and `batch_steps`, in Python and in YAML."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import PlainValidator

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import build
from feedline_server.steps import Step
from feedline_server.steps.batch import BatchStep


def _parse(base: type[Step | BatchStep], value: object) -> Any:
    if isinstance(value, Step | BatchStep):
        _check_place(base, type(value), type(value).__name__)
        return value
    if isinstance(value, type) and issubclass(value, Step | BatchStep):
        _check_place(base, value, value.__name__)
        raise ValueError(f"expected a step, not its class; write {value.__name__}()")
    if isinstance(value, str):
        value = {value: None}
    if not isinstance(value, Mapping) or len(value) != 1:
        example = "random_flip or `resize: {size: 224}`" if base is Step else "one_hot or `mixup: {alpha: 0.2}`"
        raise ValueError(f"expected one step, such as {example}, not {value!r}")
    ((name, options),) = value.items()
    if (cls := Step.types.get(name) or BatchStep.types.get(name)) is None:
        raise ValueError(unknown("step" if base is Step else "batch step", name, base.types))
    _check_place(base, cls, name)
    if not isinstance(options, Mapping):  # `center_crop: 224` sets the first option.
        if not (fields := dataclasses.fields(cls)) and options is not None:  # type: ignore[arg-type]
            raise ValueError(f"{name} takes no options")
        options = {} if options is None else {fields[0].name: options}
    return build(cls, options)


def _check_place(base: type, cls: type, name: str) -> None:
    if not issubclass(cls, base):
        changes, key = ("a whole batch", "batch_steps") if base is Step else ("one sample at a time", "steps")
        raise ValueError(f"{name} works on {changes}, so it belongs under `{key}`")


AnyStep = Annotated[Step, PlainValidator(partial(_parse, Step))]
AnyBatchStep = Annotated[BatchStep, PlainValidator(partial(_parse, BatchStep))]
