"""Receives the shared memory in which servers on this machine lend a client its arrays.

The mapping of a loan is private, so it behaves as the trainer's own memory does: a write, also by a forked child, is
seen by nobody else. The client never gives a loan back. The server sees when its last mapping has gone.
"""

import contextlib
import hmac
import itertools
import mmap
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._protocol import shared_memory
from feedline._protocol.shared_memory import LOAN_MESSAGE, Mapping
from feedline._protocol.wire import Borrow
from feedline.v1 import feedline_pb2 as pb

LEAST_BYTES = 128 << 10  # A smaller array costs less to send than to map.
_TIDY_SECONDS = 1.0


class LostLoanError(Exception):
    """An array could not be had from shared memory, for example because this process may open no more files."""


class Borrower(NamedTuple):
    """What one call needs to get arrays in shared memory."""

    metadata: tuple[tuple[str, bytes], ...] = ()
    borrow: Borrow | None = None


class Mailbox:
    """Serves all calls of one client. A thread hands its sending end to each server process that knocks."""

    def __init__(self) -> None:
        secret = secrets.token_bytes(shared_memory.SECRET_BYTES)
        with contextlib.ExitStack() as sockets:
            self._door = sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._receiving, self._sending = map(sockets.enter_context, pair)
            self._receiving.setblocking(False)
            self._door.settimeout(_TIDY_SECONDS)
            self._door.bind(shared_memory.door_of(secret))
            cookie, boot_id = shared_memory.cookie_of(self._sending), shared_memory.boot_id()
            self._naming = partial(pb.Mailbox, secret=secret, boot_id=boot_id, cookie=cookie)
            self._sockets = sockets.pop_all()
        self._knock = shared_memory.knock_of(secret)
        self._numbers = itertools.count()
        self._loans: dict[int, dict[bytes, int]] = {}  # For each open call, the descriptors that wait for a header.
        self._lock = threading.Lock()
        self._process, self._closed = os.getpid(), False
        self._thread = threading.Thread(target=self._run, name="feedline-mailbox", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def call(self) -> Iterator[Borrower]:
        """Accept loans for one call. Those that it does not take go back to their server."""
        number = next(self._numbers)
        header = self._naming(call=number, least_bytes=LEAST_BYTES).SerializeToString()
        with self._lock:
            self._loans[number] = {}
        try:
            yield Borrower(((shared_memory.MAILBOX_HEADER, header),), partial(self._borrow, number))
        finally:
            with self._lock:
                for descriptor in self._loans.pop(number).values():
                    os.close(descriptor)

    def stop(self) -> None:
        """Tell the thread to close the mailbox. This takes no lock, so the garbage collector may call it."""
        if os.getpid() == self._process:  # A forked child shares the sockets with its parent.
            self._closed = True
            with contextlib.suppress(OSError):
                self._door.sendto(b"", self._door.getsockname())

    def close(self) -> None:
        self.stop()
        if self._thread is not threading.current_thread():
            self._thread.join(_TIDY_SECONDS)

    def _borrow(self, call: int, loan: pb.Loan, size: int) -> NDArray[np.uint8]:
        with self._lock:
            self._sort_mail(until=(call, loan.id))
            descriptor = self._loans[call].pop(loan.id, None)
        if descriptor is None:
            raise LostLoanError
        try:
            if os.fstat(descriptor).st_size < loan.offset + size:
                raise LostLoanError
            return np.asarray(Mapping(descriptor, loan.offset, size, mmap.MAP_PRIVATE))
        except OSError:
            raise LostLoanError from None
        finally:
            os.close(descriptor)

    def _sort_mail(self, until: tuple[int, bytes] | None = None) -> None:
        """Give each waiting loan to its call, or back to its server if that call has ended."""
        with contextlib.suppress(OSError):
            while until is None or until[1] not in self._loans[until[0]]:
                message, descriptor = shared_memory.receive_descriptor(self._receiving)
                if descriptor is not None:
                    call, loan = LOAN_MESSAGE.unpack(message.ljust(LOAN_MESSAGE.size))
                    if call not in self._loans or self._loans[call].setdefault(loan, descriptor) != descriptor:
                        os.close(descriptor)
                elif not message:
                    return

    def _run(self) -> None:
        while not self._closed:
            with contextlib.suppress(OSError):
                knock, server = self._door.recvfrom(len(self._knock))
                if server and hmac.compare_digest(knock, self._knock):
                    shared_memory.send_descriptor(self._door, b"!", self._sending.fileno(), server)
            with self._lock:  # A loan may arrive after its call has been cancelled.
                self._sort_mail()
        with self._lock, self._sockets:
            self._receiving.shutdown(socket.SHUT_RDWR)  # Closing would not do, since a forked child may have it too.
            self._sort_mail()
