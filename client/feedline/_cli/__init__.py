"""The `feedline` command. An installed server adds its commands through the entry point group `feedline.commands`."""

import logging
import warnings
from importlib.metadata import PackageNotFoundError, entry_points, version
from typing import Any

import click

from feedline._cli.bench import bench
from feedline._cli.ls import ls
from feedline._cli.peek import peek
from feedline._errors import FeedlineError
from feedline._terminal import printable

_GROUP = "feedline.commands"
_SERVER_COMMANDS = ("cache", "check", "serve", "warm")


class _Mistake(click.ClickException):
    exit_code = 2


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"{record.levelname.capitalize()}: {printable(self.format(record), lines=True)}", err=True)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=_GROUP).names})

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in self.commands:
            return self.commands[name]
        for entry in entry_points(group=_GROUP, name=name):
            command: click.Command = entry.load()
            return command
        if name in _SERVER_COMMANDS:
            raise _Mistake(f"`feedline {name}` needs the server, and only the client is installed here.")
        return None

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("feedline"), _Messages()
        log.addHandler(handler)
        log.propagate = False
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *where: log.warning("%s", message)
                return super().invoke(ctx)
        except FeedlineError as error:
            raise _Mistake(printable(str(error), lines=True)) from None
        finally:
            log.removeHandler(handler)
            log.propagate = True


def _print_version(ctx: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        try:
            click.echo(f"feedline {version('feedline')}")
        except PackageNotFoundError:
            click.echo(f"feedline-client {version('feedline-client')}")
        ctx.exit()


@click.group(cls=_Commands, commands=[bench, ls, peek], context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_print_version, help="Show the version."
)
def main() -> None:
    """Feedline streams training batches from an input server to trainers.

    Every flag can also be set as an environment variable: --http-port as FEEDLINE_HTTP_PORT, and so on.
    """
