"""A process beside the first. It serves the same pipelines on the same port, and reports its series when asked."""

import logging
import signal
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

from prometheus_client import disable_created_metrics

from feedline import FeedlineError
from feedline._cli import _Messages
from feedline_server.allocator import keep_freed_memory
from feedline_server.server import join_team
from feedline_server.tensorflow import keep_off_gpus
from feedline_server.user_code.worker import _die_with


def main(handle: int, first: int) -> None:
    _die_with(first)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    keep_freed_memory()
    signal.signal(signal.SIGTERM, _interrupt)
    log = logging.getLogger("feedline")
    log.addHandler(_Messages())
    log.propagate = False
    log.setLevel(logging.ERROR)  # The first process has said what there is to say about opening the pipelines.
    with Connection(handle) as connection, ExitStack() as parts, suppress(KeyboardInterrupt, EOFError, ConnectionError):
        try:
            sys.argv[:], brief = connection.recv()
            if brief.settings.device == "cpu":
                keep_off_gpus()
            try:
                report = join_team(brief, parts)
            except FeedlineError as error:
                connection.send(str(error))
                return
            log.setLevel(logging.WARNING)
            connection.send(None)
            while True:
                if connection.poll(0.2):  # A signal that reaches another thread does not end an endless wait.
                    connection.recv()
                    connection.send(report())
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The first process kills one that takes too long.
    raise KeyboardInterrupt
