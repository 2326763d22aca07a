"""Shows progress on standard error: as a bar in a terminal, and otherwise as a line of the log every few seconds."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column

from feedline._display import logs as _logs
from feedline._display.terminal import describe_warming, printable
from feedline._protocol.schema import Warming

_SECONDS_BETWEEN_LINES = 5.0
_log = logging.getLogger("feedline")


def _has_bars(console: Console) -> bool:
    return console.is_terminal and _logs.style().format == "text" and _log.isEnabledFor(logging.INFO)


@contextmanager
def show_progress(description: str, unit: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yield a function `advance(amount, facts="")`. Any `facts` are shown in place of the count and the clock."""
    console, description = Console(stderr=True), printable(description)
    done, printed_at = 0, None

    def count(amount: int) -> str:
        nonlocal done
        done += amount
        return f"{done:,}{f' of {total:,}' if total else ''} {unit}"

    if _has_bars(console):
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


class WarmingDisplay:  # SHIM
    """Shows one cache at a time."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bar: Progress | None = None
        self._next_line = 0.0

    def show(self, name: str, warming: Warming | None) -> None:
        if warming is None:
            self.close()
        elif not _has_bars(self._console):
            if time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                _log.info("Warming %s: %s", printable(name), describe_warming(warming))
        else:
            if self._bar is None:
                facts = TextColumn("{task.fields[facts]}", markup=False, table_column=Column(overflow="fold"))
                columns = [TextColumn("{task.description}", markup=False), BarColumn(20), facts]
                self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
                self._bar.add_task(printable(name), facts="")
                self._bar.start()
            (task,) = self._bar.task_ids
            self._bar.update(task, completed=warming.done, total=warming.total, facts=describe_warming(warming))

    def close(self) -> None:
        bar, self._bar, self._next_line = self._bar, None, 0.0
        if bar is not None:
            bar.stop()
