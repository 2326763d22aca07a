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


def connection(command: _F) -> _F:
    """The keyword arguments of `connect`."""
    token = option("--token", help="The bearer token. Other users can see a flag, so prefer FEEDLINE_TOKEN.")
    ca = option("--ca", metavar="PEM", help="The authority that signed the server's certificate. Turns TLS on.")
    cert = option("--cert", metavar="PEM", help="This client's certificate, for mutual TLS.")
    key = option("--key", metavar="PEM", help="That certificate's private key.")
    timeout = option("--timeout", type=float, default=10.0, help="Seconds to wait without progress.")
    return token(ca(cert(key(timeout(command)))))
