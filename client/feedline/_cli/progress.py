"""Progress on standard error: a bar in a terminal, and now and then a plain line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from feedline._terminal import printable

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def show_progress(description: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    console, description = Console(stderr=True), printable(description)
    count = "{task.completed:,.0f}" + (f" of {total:,}" if total else "") + f" {unit}"
    if console.is_terminal:
        clock = TimeRemainingColumn() if total else TimeElapsedColumn()
        columns = [TextColumn("{task.description}", markup=False), BarColumn(), TextColumn(count), clock]
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, printed_at = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, printed_at
        done += amount
        if time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            click.echo(f"{description}: {done:,}{f' of {total:,}' if total else ''} {unit}", err=True)

    yield advance
