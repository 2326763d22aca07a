"""Refuses the use of gRPC across a fork, where its threads are gone and its locks may be held for ever."""

import os

from feedline._protocol.errors import InvalidRequestError

_connected_in: int | None = None


def claim_process() -> None:
    """Note that this process uses gRPC. Raises if a process that it was forked from already did."""
    global _connected_in
    if is_forked():
        raise InvalidRequestError(
            "this process was forked after feedline.connect(), and gRPC does not survive a fork. The server does the "
            'decoding, so use num_workers=0; or start workers with the "spawn" method; or connect only in the workers'
        )
    _connected_in = os.getpid()


def is_forked() -> bool:
    return _connected_in not in (None, os.getpid())
