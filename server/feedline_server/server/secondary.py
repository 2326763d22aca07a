"""A secondary process. It serves the same pipelines as the first process on the same port, and follows its orders."""

import logging
import os
import signal
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from feedline import FeedlineError, InvalidRequestError
from feedline._display import logs as _logs
from feedline_server.api.access import AccessControl
from feedline_server.api.rpc.listener import GrpcListener
from feedline_server.api.rpc.service import Service
from feedline_server.server.health import Watchdog
from feedline_server.server.reloading import PipelineReloader
from feedline_server.server.serving import dedicate_process
from feedline_server.server.supervisor import Order, SecondarySetup

_log = logging.getLogger("feedline")


def main(connection: Connection) -> None:
    signal.signal(signal.SIGTERM, _interrupt)
    signal.signal(signal.SIGHUP, lambda *_: None)  # A SIGHUP to the whole service also reaches the first process.
    with ExitStack() as parts, suppress(KeyboardInterrupt):
        try:
            style, setup = connection.recv()
            dedicate_process(setup.settings.compute.device)
            parts.enter_context(_logs.logging_in(style))
            _log.setLevel(logging.ERROR)  # The first process has already logged the warnings about these pipelines.
            try:
                service, reloader = _start(setup, parts)
            except FeedlineError as error:
                connection.send(str(error))
                return
            _log.setLevel(logging.WARNING)
            connection.send(None)
            while True:
                if connection.poll(0.2):  # A signal that reaches another thread does not end an endless wait.
                    connection.send(_follow(service, reloader, *connection.recv()))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _start(setup: SecondarySetup, parts: ExitStack) -> tuple[Service, PipelineReloader]:
    """Start serving, until `parts` is closed."""
    service = Service(setup.plan, setup.limits, parts.enter_context(closing(AccessControl(setup.access, logs=False))))
    reloader = parts.enter_context(closing(PipelineReloader(setup.path, setup.settings, service)))
    reloader.prepare(setup.fingerprints)
    reloader.adopt()
    try:  # The port comes last, since the kernel sends trainers here from then on.
        listener = GrpcListener(service, str(setup.address), shared=True)
    except RuntimeError:
        raise InvalidRequestError(f"cannot listen on {setup.address}") from None
    parts.callback(listener.close)
    listener.set_serving()
    # A process that is stuck ends, since the first process then starts another.
    parts.enter_context(closing(Watchdog(reloader.stuck_seconds, lambda is_healthy: os._exit(1))))
    return service, reloader


def _follow(service: Service, reloader: PipelineReloader, order: Order, argument: Any) -> object:
    match order:
        case Order.REPORT:
            return service.report()
        case Order.PUBLISH:
            service.published = argument
        case Order.ADOPT:
            reloader.adopt()
        case Order.DISCARD:
            reloader.discard()
        case Order.PREPARE:
            _log.setLevel(logging.ERROR)
            try:
                reloader.prepare(argument)
            except Exception as error:
                return str(error) if isinstance(error, FeedlineError) else f"internal error, {error!r}"
            finally:
                _log.setLevel(logging.WARNING)
    return None


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The first process kills this one if it takes too long to stop.
    raise KeyboardInterrupt
