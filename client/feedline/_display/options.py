"""The arguments and options that commands share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import click

from feedline._display.logs import FORMATS, LEVELS, LogStyle, set_style, style

_F = TypeVar("_F", bound=Callable[..., Any])


def option(flag: str, *names: str, **settings: Any) -> Callable[[_F], _F]:
    """Declare an option that can also be set through the environment variable FEEDLINE_<FLAG>."""
    variable = "FEEDLINE_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_default=True, **settings)


target = click.argument("target", envvar="FEEDLINE_TARGET")
name = click.argument("name", required=False)
json_flag = option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def logs(command: _F) -> _F:
    """Add --log-level and --log-format. They are read first, so they also apply to a mistake in another option."""

    def log_option(name: str, choices: tuple[str, ...], meaning: str) -> Callable[[_F], _F]:
        return option(
            f"--log-{name}",
            type=click.Choice(choices, case_sensitive=False),
            default=getattr(LogStyle, name),
            is_eager=True,
            expose_value=False,
            callback=lambda context, parameter, value: set_style(replace(style(), **{name: value})),
            help=meaning,
        )

    command = log_option("level", LEVELS, "The lowest level that is logged. debug adds TensorFlow's own log.")(command)
    return log_option("format", FORMATS, "The format of the log on standard error.")(command)


def connection(command: _F) -> _F:
    """Add the options that become the keyword arguments of `connect`."""
    token = option("--token", help="The bearer token. Other users can see a flag, so prefer FEEDLINE_TOKEN.")
    ca = option("--ca", metavar="PEM", help="The authority that signed the server's certificate. Turns TLS on.")
    cert = option("--cert", metavar="PEM", help="This client's certificate, for mutual TLS.")
    key = option("--key", metavar="PEM", help="The private key of --cert.")
    insecure = option("--insecure", is_flag=True, help="Trust the network: send the token without TLS.")
    timeout = option("--timeout", type=float, default=10.0, help="Seconds to wait without progress.")
    return token(ca(cert(key(insecure(timeout(command))))))
