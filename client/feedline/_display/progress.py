"""Shows progress on standard error: as a bar in a terminal, and otherwise as a line of the log every few seconds."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column

from feedline._display import logs
from feedline._display.terminal import printable

_SECONDS_BETWEEN_LINES = 5.0
_log = logging.getLogger("feedline")


@contextmanager
def show_progress(description: str, unit: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yield a function `advance(amount, facts="")`. Any `facts` are shown in place of the count and the clock."""
    console, description = Console(stderr=True), printable(description)
    done, printed_at = 0, None

    def count(amount: int) -> str:
        nonlocal done
        done += amount
        return f"{done:,}{f' of {total:,}' if total else ''} {unit}"

    if console.is_terminal and logs.style().format == "text" and _log.isEnabledFor(logging.INFO):
        text = TextColumn("{task.fields[text]}", markup=False, table_column=Column(overflow="fold"))
        columns = TextColumn("{task.description}", markup=False), BarColumn(20), text
        clock = TimeRemainingColumn() if total else TimeElapsedColumn()
        with Progress(*columns, clock, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total, text=count(0))

            def advance_bar(amount: int, facts: str = "") -> None:
                counted = count(amount)
                bar.columns = columns if facts else (*columns, clock)
                bar.update(task, completed=done, text=facts or counted)

            yield advance_bar
        return

    began = time.monotonic()

    def advance_log(amount: int, facts: str = "") -> None:
        nonlocal printed_at
        counted, now = count(amount), time.monotonic()
        if (facts and printed_at is None) or now - (printed_at or began) >= _SECONDS_BETWEEN_LINES:
            printed_at = now
            _log.info("%s: %s", description, facts or counted)

    yield advance_log
