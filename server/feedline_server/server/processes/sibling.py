"""A process beside the first. It serves the same pipelines on the same port, and follows the first one's orders."""

import logging
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection

from prometheus_client import disable_created_metrics

from feedline import FeedlineError, InvalidRequestError
from feedline._display import logs as _logs
from feedline_server.api.access import Guard
from feedline_server.api.rpc.listener import Listener
from feedline_server.api.rpc.service import Service
from feedline_server.host.allocator import keep_freed_memory
from feedline_server.host.orphans import die_with
from feedline_server.host.tensorflow import hush_tensorflow, keep_off_gpus
from feedline_server.server.editions.succession import Succession
from feedline_server.server.processes.orders import Do, Order, Prepare, Publish
from feedline_server.server.processes.siblings import Brief

_log = logging.getLogger("feedline")


def main(handle: int, first: int) -> None:
    die_with(first)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    keep_freed_memory()
    signal.signal(signal.SIGTERM, _interrupt)
    signal.signal(signal.SIGHUP, lambda *_: None)  # One for the whole service reaches the first process too.
    hush_tensorflow()
    with Connection(handle) as connection, ExitStack() as parts, suppress(KeyboardInterrupt, EOFError, ConnectionError):
        try:
            sys.argv[:], style, brief = connection.recv()
            parts.enter_context(_logs.logging_in(style))
            _log.setLevel(logging.ERROR)  # The first process has said what there is to say about opening the pipelines.
            if brief.settings.device == "cpu":
                keep_off_gpus()
            try:
                follow = _join(brief, parts)
            except FeedlineError as error:
                connection.send(str(error))
                return
            _log.setLevel(logging.WARNING)
            connection.send(None)
            while True:
                if connection.poll(0.2):  # A signal that reaches another thread does not end an endless wait.
                    connection.send(follow(connection.recv()))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _join(brief: Brief, parts: ExitStack) -> Callable[[Order], object]:
    """Serve until `parts` is closed."""
    service = Service(brief.team, brief.limits, parts.enter_context(closing(Guard(brief.access, logs=False))))
    succession = parts.enter_context(closing(Succession(brief.path, brief.settings, service)))
    succession.prepare(brief.fingerprints)
    succession.adopt()
    try:  # The port comes last, since the kernel sends trainers here from then on.
        listener = Listener(service, str(brief.address), shared=True)
    except RuntimeError:
        raise InvalidRequestError(f"cannot listen on {brief.address}") from None
    parts.callback(listener.close)
    listener.set_serving()
    return partial(_follow, service, succession)


def _follow(service: Service, succession: Succession, order: Order) -> object:
    match order:
        case Do.REPORT:
            return service.report()
        case Publish(status):
            service.publish(status)
        case Do.ADOPT:
            succession.adopt()
        case Do.DISCARD:
            succession.discard()
        case Prepare(fingerprints):
            _log.setLevel(logging.ERROR)
            try:
                succession.prepare(fingerprints)
            except Exception as error:
                return str(error) if isinstance(error, FeedlineError) else f"internal error, {error!r}"
            finally:
                _log.setLevel(logging.WARNING)
    return None


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The first process kills one that takes too long.
    raise KeyboardInterrupt
