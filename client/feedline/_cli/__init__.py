"""The `feedline` command. An installed server adds its commands through the entry point group `feedline.commands`."""

import logging
from importlib.metadata import PackageNotFoundError, entry_points, version
from typing import Any

import click

from feedline._cli.pipelines import bench, ls, peek
from feedline._cli.top import top
from feedline._display import logs
from feedline._display.terminal import printable
from feedline._protocol.errors import FeedlineError

_GROUP = "feedline.commands"
_SERVER_COMMANDS = ("cache", "check", "serve", "warm")
_log = logging.getLogger("feedline")


class _UserError(click.ClickException):
    exit_code = 2


class _CommandGroup(click.Group):
    """Loads a server's command only when it is asked for, and turns Feedline's errors into short messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=_GROUP).names})

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in self.commands:
            return self.commands[name]
        for entry in entry_points(group=_GROUP, name=name):
            command: click.Command = entry.load()
            return command
        if name in _SERVER_COMMANDS:
            raise _UserError(f"`feedline {name}` needs the server, and only the client is installed here.")
        return None

    def invoke(self, ctx: click.Context) -> Any:
        with logs.logging_in(logs.LogStyle()):
            try:
                return super().invoke(ctx)
            except (click.exceptions.Exit, click.Abort, BrokenPipeError):
                raise
            except Exception as error:
                if logs.style().format == "json":
                    raise _logged(error) from None
                if isinstance(error, FeedlineError):
                    raise _UserError(printable(str(error), lines=True)) from None
                raise


def _logged(error: Exception) -> click.exceptions.Exit:
    """Log the error, so that it appears as JSON, and return the exit that stands for it."""
    if isinstance(error, FeedlineError | click.ClickException):
        _log.error("%s", error.format_message() if isinstance(error, click.ClickException) else error)
        return click.exceptions.Exit(getattr(error, "exit_code", _UserError.exit_code))
    _log.error("The command has failed: %r", error, exc_info=error)
    return click.exceptions.Exit(1)


def _print_version(ctx: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        try:
            click.echo(f"feedline {version('feedline')}")
        except PackageNotFoundError:
            click.echo(f"feedline-client {version('feedline-client')}")
        ctx.exit()


@click.group(
    cls=_CommandGroup, commands=[bench, ls, peek, top], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_print_version, help="Show the version."
)
def main() -> None:
    """Feedline streams training batches from an input server to trainers.

    Every flag can also be set as an environment variable: --http-port as FEEDLINE_HTTP_PORT, and so on.
    """
