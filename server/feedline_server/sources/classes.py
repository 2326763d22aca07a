"""Gives class names their numbers."""

import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from feedline_server.core.errors import PipelineError, elided, quoted
from feedline_server.core.samples import Field
from feedline_server.sources.context import Context

MAX_CLASSES = 1_000_000
NUMBER = re.compile(r"-?\d+(\.\d+)?")
"""A label that is a number is its class's index, unless some class has a number as its name."""


def normalized(name: str) -> str:
    """Returns the one spelling of a class's name, since macOS writes é as two code points and other systems as one."""
    return unicodedata.normalize("NFC", name)


def sort_classes(names: Collection[str]) -> list[str]:
    """Sorts names by value if all are whole numbers, so that 10 comes after 9, and otherwise by code point."""
    if all(re.fullmatch(r"-?[0-9]{1,100}", name) for name in names):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def names_by_value(field: Field, classes: Sequence[str]) -> dict[str, str]:
    """Maps each of a field's values, as text, to the class that it stands for."""
    by_name = not field.classes and (field.is_text or any(map(NUMBER.fullmatch, classes)))
    return {name if by_name else str(number): name for number, name in enumerate(classes)}


def mask_of(classes: Sequence[str]) -> Field:
    """Returns the field that has a class for each pixel. In uint8, the value 255 stays free to be a `fill`."""
    return Field(np.dtype(np.uint8 if len(classes) <= 255 else np.int32), (None, None), "mask", tuple(classes))


def given_classes(
    found: Collection[str], classes: Sequence[str] | None, classes_from: str | None, context: Context, where: object
) -> Sequence[str] | None:
    """Returns the classes that a source's options set, or None. Raises if they lack one that was `found`."""
    if classes is not None and classes_from is not None:
        raise PipelineError("give classes or classes_from, not both")
    if classes_from is not None:
        classes = context.classes_of(classes_from)
        if classes is None:
            raise PipelineError(f'classes_from: the pipeline "{classes_from}" has no classes')
    if classes is not None and (strangers := sorted(set(found).difference(classes))):
        listed = elided(quoted(strangers))
        owner = "those under `classes:`" if classes_from is None else f'those of the pipeline "{classes_from}"'
        alone = f". If this pipeline is for another model, set `classes_from: {context.pipeline.name}`"
        raise PipelineError(
            f"{where}: the class {listed} is not among {owner}, so it has no label. "
            "Correct or remove it, or list all classes under `classes:` in every pipeline" + alone * bool(classes_from)
        )
    return classes


def as_in_training(own: Sequence[str], training: Sequence[str], where: object) -> Sequence[str]:
    """Returns the classes for a held-out split that is served without the training split that lies beside it."""
    strangers = sorted(set(own).difference(training))
    if not strangers:
        return training
    numbers = {name: number for number, name in enumerate(training)}
    if any(numbers.get(name, number) != number for number, name in enumerate(own)):
        raise PipelineError(
            f"{where}: the training split beside it lacks the class {elided(quoted(strangers))}, so the other classes "
            "would have other labels than there. Correct or remove it, or list all `classes:` in a pipeline file"
        )
    return own
