"""Which of a sample's fields become its features, and which its labels."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import PlainValidator

from feedline._arguments import unknown
from feedline._schema import Structure, leaves
from feedline_server.errors import PipelineError
from feedline_server.samples import Schema


def _parse(value: object) -> str | tuple[str, ...]:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(name, str) for name in value):
        return tuple(value)
    raise ValueError(f"expected a field's name, or a list of names or patterns, not {value!r}")


Selection = Annotated[str | Sequence[str], PlainValidator(_parse)]


def select(
    schema: Schema, features: Selection | None, labels: Selection | None, main_field: str | None
) -> tuple[Structure, Structure]:
    """Resolve a pipeline's `features` and `labels`. By default the features are `main_field`, or else all the rest."""
    label_fields = _pick(schema, labels or ("label" if "label" in schema else None), "labels")
    if features is None:
        taken = {spec.name for spec in leaves(label_fields)}
        features = main_field or [name for name in schema if name not in taken]
    return _pick(schema, features, "features"), label_fields


def _pick(schema: Schema, selection: Selection | None, role: str) -> Structure:
    if selection is None:
        return None
    if isinstance(selection, str):
        if selection not in schema:
            raise PipelineError(f"{role}: {unknown('field', selection, schema)}")
        return schema[selection].spec(selection)
    return {name: schema[name].spec(name) for pattern in selection for name in _matches(schema, pattern, role)}


def _matches(schema: Schema, pattern: str, role: str) -> list[str]:
    names = [pattern] if pattern in schema else [name for name in schema if fnmatchcase(name, pattern)]
    if not names:
        raise PipelineError(f"{role}: {unknown('field', pattern, schema)}")
    return names
