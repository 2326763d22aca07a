"""Writes a command's log to standard error, as lines for people or as one JSON object a line."""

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
class LogStyle:
    format: str = "text"
    level: str = "info"
    with_times: bool = False  # Only for text, since JSON entries always have a time.


class _LogHandler(logging.Handler):
    """Drops a warning or an error that keeps coming, such as one for each request, and later says how often it came."""

    def __init__(self) -> None:
        super().__init__()
        self.style = LogStyle()
        self._seen: dict[str, tuple[float, int]] = {}  # For each message, since when and how often it has come.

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


def _installed_handler() -> _LogHandler | None:
    return next((each for each in reversed(logging.root.handlers) if isinstance(each, _LogHandler)), None)


def style() -> LogStyle:
    """The style of the log inside `logging_in`, and the default style outside it."""
    return handler.style if (handler := _installed_handler()) else LogStyle()


def set_style(new: LogStyle) -> None:
    """Change the style inside `logging_in`. Other libraries keep the root logger's level, so their warnings show."""
    if handler := _installed_handler():
        handler.style = new
        handler.setLevel(new.level.upper())
        _log.setLevel(new.level.upper())


@contextmanager
def logging_in(first: LogStyle) -> Iterator[None]:
    """Send all of Python's logging, its warnings and the exceptions that end threads to the log, in this style."""
    level, hook = _log.level, threading.excepthook
    logging.root.addHandler(handler := _LogHandler())
    set_style(first)
    threading.excepthook = _log_thread_failure
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: _log.warning("%s", message)
            yield
    finally:
        threading.excepthook = hook
        logging.root.removeHandler(handler)
        _log.setLevel(level)


def announce(text: str, file: TextIO | None = None, **fields: Any) -> None:
    """Print news that shows at any log level, such as where a server listens. In JSON it is an entry of the log."""
    if (handler := _installed_handler()) and handler.style.format == "json":
        handler.handle(_log.makeRecord(_log.name, logging.INFO, "", 0, text, (), None, extra={"fields": fields}))
    else:
        click.echo(text, file)


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        _log.error("The thread %s has failed.", failure.thread and failure.thread.name, exc_info=failure.exc_value)
