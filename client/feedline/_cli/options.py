"""The arguments and options that commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_F = TypeVar("_F", bound=Callable[..., Any])


def option(flag: str, *names: str, **settings: Any) -> Callable[[_F], _F]:
    """An option that can also be set as FEEDLINE_<FLAG>."""
    variable = "FEEDLINE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_default=True, **settings)


target = click.argument("target", envvar="FEEDLINE_TARGET")
name = click.argument("name", required=False)
json_flag = option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
timeout = option("--timeout", type=float, default=10.0, help="Seconds to wait without progress.")
