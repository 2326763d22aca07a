"""Definitions are what users write, in YAML and in Python alike: small frozen classes that validate themselves."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic

from feedline._protocol.arguments import unknown

_T = TypeVar("_T")
_CONFIG = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class RemotePath:
    """The base class of paths that are not on a local disk. Like a `Path`, such a value is left out of fingerprints."""


def _enums_value(value: object) -> object:
    """Unwraps a member of an enum, which pydantic would otherwise accept as an `int` without checking it."""
    return value.value if isinstance(value, Enum) else value


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _distinct(names: Sequence[str]) -> tuple[str, ...]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f'the class "{repeated[0]}" is listed twice')
    return tuple(names)


def _function(value: object) -> object:
    if hasattr(value, "element_spec"):
        raise ValueError(
            'expected a function that makes the dataset. A dataset itself is a pipeline: pipelines = {"train": dataset}'
        )
    if not callable(value):
        raise ValueError(
            f"expected a function, which only a pipeline file in Python can give, not a {type(value).__name__}"
        )
    return value


Function = Annotated[Callable[..., Any], pydantic.PlainValidator(_function)]
ClassNames = Annotated[Sequence[str], pydantic.AfterValidator(_distinct)]
Whole = Annotated[int, pydantic.BeforeValidator(_enums_value)]
Number = Annotated[
    float, pydantic.BeforeValidator(_enums_value), pydantic.AfterValidator(lambda n: int(n) if n.is_integer() else n)
]
"""A number that is an `int` if it is whole, so that 1 and 1.0 have one fingerprint."""
Count = Annotated[Whole, pydantic.BeforeValidator(_not_bool), pydantic.Field(ge=0)]
GroupSize = Annotated[Count, pydantic.Field(ge=1, le=1 << 14)]
Fraction = Annotated[float, pydantic.BeforeValidator(_not_bool), pydantic.Field(ge=0, le=1)]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def definition(cls: type[_T]) -> type[_T]:
    """Makes a class a frozen dataclass that pydantic validates."""
    made: Any = pydantic.dataclasses.dataclass(cls, frozen=True, config=_CONFIG)
    validate = made.__init__
    positional = [field.name for field in dataclasses.fields(made) if not field.kw_only]

    @functools.wraps(validate)
    def init(self: Any, /, *arguments: object, **options: object) -> None:
        # Arguments are passed on by name, since pydantic's errors give a positional one only its number.
        named = dict(zip(positional, arguments, strict=False))
        if len(named) == len(arguments) and named.keys().isdisjoint(options):
            arguments, options = (), named | options
        validate(self, *arguments, **options)

    made.__init__ = init
    return cast(type[_T], made)


def build(cls: type[_T], options: object) -> _T:
    """Makes a definition from its YAML form, which is a mapping of options."""
    if isinstance(options, cls):
        return options
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    if not isinstance(options, Mapping):
        raise ValueError(f"expected options such as {{{names[0]}: ...}}, not {options!r}")
    for name in options:
        if name not in names:
            advice = getattr(cls, "foreign_options", {}).get(name)  # What to do in place of another library's option.
            raise ValueError(f'unknown option "{name}"; {advice}' if advice else unknown("option", name, names))
    return cls(**options)


def describe(value: Any) -> Any:
    """Returns a definition as plain data for fingerprints, without the options that have their defaults.

    A new option therefore changes no fingerprint, and a released default must never change. A test holds the defaults.
    """
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Path | RemotePath):
        return None  # Where data is mounted is no part of what it is.
    if not dataclasses.is_dataclass(value):
        return value
    options = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    given = [field.name for field in dataclasses.fields(value) if options[field.name] != field.default]
    return {type(value).__name__: {name: describe(options[name]) for name in given}}


def explain(error: pydantic.ValidationError, root: str) -> str:
    """Describes the first fault in a definition, as `train.steps[0].size: what is wrong`."""
    first = error.errors()[0]
    where = root + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    if first["type"] == "value_error":
        return f"{where}: {first['ctx']['error']}"
    if first["type"] in ("missing", "missing_argument"):
        return f"{where} is required"
    if first["type"] in ("is_instance_of", "sequence_str", "tuple_type"):
        return f"{where}: expected a list, as `[a, b]` or with a dash before each line, not {first['input']!r}"
    if first["type"] == "unexpected_keyword_argument":
        return f"{where} is not an option"
    return f"{where}: {first['msg'].replace('Input should be', 'expected')}, not {first['input']!r}"
