"""How a pipeline names the fields that become its features and its labels."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from feedline._protocol.arguments import unknown
from feedline_server.core.definition import build, definition
from feedline_server.core.errors import UnknownFieldError, elided
from feedline_server.core.samples import Schema


def _names(value: object) -> str | tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str | int) and not isinstance(name, bool) for name in names):
        raise ValueError(f"expected a field's name, or a list of names or patterns, not {value!r}")
    return tuple(map(str, names)) if names is value else str(value)


Names = Annotated[str | Sequence[str], PlainValidator(_names)]
"""A field's name or a pattern, or several of them."""


def match(
    names: Names, schema: Schema, aliases: Mapping[str, str], role: str, labels: Collection[str] = ()
) -> list[str]:
    """Returns the fields that names or patterns stand for. A pattern keeps the source's order, and skips `labels`."""
    found: dict[str, None] = {}
    for name in as_list(names):
        if name in schema or aliases.get(name) in schema:
            matches = [name if name in schema else aliases[name]]
        else:
            matches = [field for field in schema if fnmatchcase(field, name) and field not in labels]
        if not matches and set(name) & set("*?["):
            raise UnknownFieldError(f'{role}: the pattern "{name}" matches none of the fields {elided(schema, 20)}')
        if not matches:
            raise UnknownFieldError(f"{role}: {unknown('field', name, schema)}")
        found |= dict.fromkeys(matches)
    return list(found)


@definition
class Stack:
    """Serves fields of numbers as the columns of one matrix, under `features` or `labels`.

    Attributes:
        stack: The names or patterns of the fields, in order. A field with a shape is flattened into several columns.
        dtype: The matrix's type. A stack that would round a field's values is refused.
    """

    stack: Names
    _: KW_ONLY
    dtype: Literal["float16", "float32", "float64"] = "float32"

    def __post_init__(self) -> None:
        if not self.stack:
            raise ValueError("a stack needs at least one field")


@dataclass(frozen=True)
class RenamedFields:
    """A selection that was written as a mapping, such as `{pixel_values: image}`."""

    entries: tuple[tuple[str, str | Stack], ...]
    """Each name that trainers see, with the field, group of fields or stack that is served under it."""


def names_of(selection: "Selection") -> Names:
    """Returns the names and patterns that a selection asks for."""
    if not isinstance(selection, RenamedFields):
        return selection.stack if isinstance(selection, Stack) else selection  # type: ignore[return-value]
    return [name for _, value in selection.entries for name in as_list(names_of(value))]


def as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def single_name(selection: "Selection | None") -> str | None:
    """Returns the name that a selection asks for, if it asks for exactly one and not in a list or a stack."""
    if isinstance(selection, RenamedFields) and len(selection.entries) == 1:
        ((_, selection),) = selection.entries
    return selection if isinstance(selection, str) else None


def _selection(value: object) -> Stack | RenamedFields | str | tuple[str, ...]:
    if isinstance(value, Stack | RenamedFields):
        return value
    if not isinstance(value, Mapping):
        return _names(value)
    if "stack" in value:
        return build(Stack, value)
    if not value:
        raise ValueError("expected at least one name with its field, as in {pixel_values: image}")
    return RenamedFields(tuple(_entry(name, selected) for name, selected in value.items()))


def _entry(name: object, selected: object) -> tuple[str, str | Stack]:
    if not isinstance(name, str) or not name:
        raise ValueError(f"expected text as the name to serve a field under, not {name!r}")
    if isinstance(selected, Stack | Mapping):
        return name, build(Stack, selected)
    if isinstance(selected, bool) or not isinstance(selected, str | int):
        raise ValueError(not_one_field(name, selected))
    return name, str(selected)


def not_one_field(name: str, selected: object) -> str:
    """Returns the refusal of a list or a pattern under a new name, which may be a misspelled `stack`."""
    return (
        f'"{name}" is a name to serve one field under, so it cannot stand for {selected!r}. '
        "For a matrix of several fields, write `stack: [a, b]`"
    )


Selection = Annotated[str | Sequence[str] | Stack | Mapping[str, Any] | RenamedFields, PlainValidator(_selection)]
