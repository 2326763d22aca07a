"""Turns settings into the flags of a command."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from feedline._display.options import logs, option
from feedline_server.host.settings import SettingGroup, Usage

_Command = Callable[..., None]

path = click.argument("path", type=click.Path())  # It stays text, since it may be a URL.


def settings(defaults: SettingGroup, *only: str) -> Callable[[_Command], _Command]:
    """Give a command a flag for each setting, or for `only` some, and those of the log.

    The command gets one argument for all of them, `settings`, which is `defaults` with what the user has changed.
    """
    flags = {field.name: _flag(field, value) for field, value in defaults.declared() if not only or field.name in only}

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def with_settings(**arguments: Any) -> None:
            given = defaults.changed(**{name: arguments.pop(name) for name in flags})
            command(settings=given, **arguments)

        decorated: _Command = logs(with_settings)
        for flag in reversed(flags.values()):
            decorated = flag(decorated)
        return decorated

    return decorate


def _flag(field: dataclasses.Field[Any], default: object) -> Callable[[_Command], _Command]:
    usage: Usage = field.metadata["usage"]
    words = field.name.replace("_", "-")
    if default is True:
        return option(f"--no-{words}", field.name, is_flag=True, callback=lambda _, __, off: not off, help=usage.help)
    if default is False:
        return option(f"--{words}", is_flag=True, help=usage.help)
    return option(f"--{words}", type=_type_of(field, usage), default=default, metavar=usage.metavar, help=usage.help)


def _type_of(field: dataclasses.Field[Any], usage: Usage) -> Any:
    if field.name == "gpus":
        return _gpu_numbers
    if field.name == "cache_dir":
        return click.Path(file_okay=False, path_type=Path)
    if field.type is float:
        return click.FloatRange(0)
    if usage.least is not None:
        return click.IntRange(usage.least, 2**usage.bits - 1 if usage.bits < 31 else None)
    literals = [each for each in (field.type, *get_args(field.type)) if get_origin(each) is Literal]
    return click.Choice(get_args(literals[0])) if literals else str


def _gpu_numbers(text: str) -> list[int] | Literal["all"]:
    try:
        return "all" if text == "all" else [int(each) for each in text.split(",")]
    except ValueError:
        raise ValueError(f'expected numbers such as 0,1, or "all", not {text!r}') from None
