"""What the client and the server both need of gRPC: the service's description, and a guard against forks."""

import functools
import os

from feedline._protocol.errors import InvalidRequestError
from feedline.v1 import feedline_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Feedline"]


@functools.cache
def _first_grpc_process() -> int:
    """The id of the process that first called this. A forked child inherits the cached answer."""
    return os.getpid()


def claim_process() -> None:
    """Note that this process uses gRPC, and raise if it was forked from a process that already did.

    In such a child, gRPC's threads are gone and its locks may be held for ever.
    """
    if _first_grpc_process() != os.getpid():
        raise InvalidRequestError(
            "this process was forked after feedline.connect(), and gRPC does not survive a fork. The server does the "
            'decoding, so use num_workers=0; or start workers with the "spawn" method; or connect only in the workers'
        )


def is_forked() -> bool:
    """Whether this process was forked from one that had called `claim_process`."""
    return bool(_first_grpc_process.cache_info().currsize) and _first_grpc_process() != os.getpid()
