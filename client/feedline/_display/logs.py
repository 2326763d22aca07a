"""A command's log, on standard error: lines for people, or one JSON object a line."""

import json
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TextIO

import click

from feedline._display.terminal import printable

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")
_REPEATS, _REPEAT_SECONDS = 3, 60.0
_MOST_REMEMBERED = 256
_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Style:
    format: str = "text"
    level: str = "info"
    with_times: bool = False
    """For text. JSON always has them."""


class _Handler(logging.Handler):
    """Drops a warning or an error that keeps coming, such as one for each request, and later says how often it came."""

    style = Style()

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[str, tuple[float, int]] = {}  # Since when, and how often.

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
            if record.levelno >= logging.WARNING and (message := self._unless_repeated(message, record.created)) == "":
                return
            trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
            click.echo(self._line(record, message, trace), err=True)
        except Exception:
            self.handleError(record)

    def _unless_repeated(self, message: str, now: float) -> str:
        since, count = self._seen.pop(message, (now, 0))
        is_over = now - since > _REPEAT_SECONDS
        self._seen[message] = (now, 1) if is_over else (since, count + 1)
        if len(self._seen) > _MOST_REMEMBERED:
            del self._seen[next(iter(self._seen))]
        if is_over:
            return f"{message} (and {count - _REPEATS:,} more like it before)" if count > _REPEATS else message
        return message if count < _REPEATS else ""

    def _line(self, record: logging.LogRecord, message: str, trace: str | None) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        if self.style.format == "json":
            entry = {
                "time": time.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "message": message,
                "logger": record.name,
                "pid": record.process,
            }
            return json.dumps(entry | getattr(record, "fields", {}) | ({"traceback": trace} if trace else {}))
        parts = [f"{time.astimezone():%Y-%m-%d %H:%M:%S}"] * self.style.with_times
        parts += [f"{record.levelname.capitalize()}:"] * (record.levelno != logging.INFO)
        parts += [f"{record.name}:"] * (record.name != _log.name)
        return printable(" ".join([*parts, message]) + (f"\n{trace}" if trace else ""), lines=True)


_handler = _Handler()


def style() -> Style:
    return _handler.style


def set_style(new: Style) -> None:
    """Other libraries stay at the root logger's level, which lets their warnings through."""
    _handler.style = new
    _handler.setLevel(new.level.upper())
    _log.setLevel(new.level.upper())


@contextmanager
def logging_in(first: Style) -> Iterator[None]:
    """Meanwhile all of Python's logging and warnings, and the exceptions that end threads, go into the log."""
    level, hook = _log.level, threading.excepthook
    set_style(first)
    logging.root.addHandler(_handler)
    threading.excepthook = _thread_has_failed
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: _log.warning("%s", message)
            yield
    finally:
        threading.excepthook = hook
        logging.root.removeHandler(_handler)
        _handler._seen.clear()
        _log.setLevel(level)


def announce(text: str, file: TextIO | None = None, **fields: Any) -> None:
    """What a server prints whatever the level, such as where it listens. As JSON it is an entry of the log."""
    if style().format == "json":
        _handler.handle(_log.makeRecord(_log.name, logging.INFO, "", 0, text, (), None, extra={"fields": fields}))
    else:
        click.echo(text, file)


def _thread_has_failed(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        _log.error("The thread %s has failed.", failure.thread and failure.thread.name, exc_info=failure.exc_value)
