"""The base of the server's settings. Each is declared once, and is then a keyword, a flag and a variable."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from types import NoneType
from typing import Any, Self, TypeVar, get_args

from feedline._protocol.arguments import unknown, whole_number

_T = TypeVar("_T")


@dataclass(frozen=True)
class Usage:
    """How `--help` presents a setting, and which values it takes."""

    help: str
    metavar: str | None
    least: int | None
    bits: int


def setting(default: _T, help: str, metavar: str | None = None, *, least: int | None = None, bits: int = 31) -> _T:
    """Declare a field of a `SettingGroup`. With `least`, its value is a whole number from there to below 2^`bits`."""
    return dataclasses.field(default=default, metadata={"usage": Usage(help, metavar, least, bits)})


@dataclass(frozen=True)
class SettingGroup:
    """Its fields are settings or further groups. To users, the settings of all these groups are one flat list."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            usage, value = field.metadata.get("usage"), getattr(self, field.name)
            is_unset = value is None and NoneType in get_args(field.type)
            if usage and usage.least is not None and not is_unset:
                object.__setattr__(self, field.name, whole_number(field.name, value, usage.least, usage.bits))

    def declared(self) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
        """Each setting of this group and of the groups in it, with its value."""
        for field in dataclasses.fields(self):
            if isinstance(value := getattr(self, field.name), SettingGroup):
                yield from value.declared()
            else:
                yield field, value

    def keywords(self) -> dict[str, Any]:
        return {field.name: value for field, value in self.declared()}

    def changed(self, **keywords: Any) -> Self:
        """A copy with these settings, whichever group they are in."""
        if unknown_names := keywords.keys() - self.keywords():
            raise TypeError(unknown("setting", min(unknown_names), self.keywords()))
        groups = {
            name: group.changed(**{key: keywords.pop(key) for key in keywords.keys() & group.keywords()})
            for name, group in vars(self).items()
            if isinstance(group, SettingGroup)
        }
        return dataclasses.replace(self, **groups, **keywords)
