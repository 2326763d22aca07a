"""What the client and the server both need to pass arrays in shared memory. The protocol's `Mailbox` says how."""

import ctypes
import functools
import hashlib
import mmap
import os
import socket
import struct
import sys
import weakref
from pathlib import Path
from typing import Any

from feedline._protocol.errors import InvalidRequestError

MAILBOX_HEADER = "feedline-mailbox-bin"
SECRET_BYTES = 32
LOAN_ID_BYTES = 16
LOAN_MESSAGE = struct.Struct(f"<Q{LOAN_ID_BYTES}s")  # The call's number, and the loan's id.
_DESCRIPTOR = struct.Struct("i")
_SO_COOKIE = 57
_MAP_FAILED = ctypes.c_void_p(-1).value


def is_wanted() -> bool:
    """Whether this process is to try shared memory."""
    if (word := os.environ.get("FEEDLINE_TRANSPORT", "").strip().lower() or "auto") not in ("auto", "grpc"):
        raise InvalidRequestError(f"FEEDLINE_TRANSPORT must be auto or grpc, not {word!r}")
    return word == "auto" and sys.platform == "linux"


def door_of(secret: bytes) -> bytes:
    """The abstract address at which a client hands out its mailbox. Other users can see it, but not the secret."""
    return b"\0feedline-" + hashlib.sha256(b"door" + secret).hexdigest()[:32].encode()


def knock_of(secret: bytes) -> bytes:
    return hashlib.sha256(b"knock" + secret).digest()


@functools.cache
def boot_id() -> bytes:
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()


def cookie_of(end: socket.socket) -> bytes:
    """A number that no other socket has had since this machine was booted."""
    return end.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8)


def send_descriptor(end: socket.socket, message: bytes, descriptor: int, address: bytes | None = None) -> None:
    """Like `socket.send_fds`, which ignores its flags and its address."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor))]
    end.sendmsg([message], rights, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT, address)


def receive_descriptor(end: socket.socket) -> tuple[bytes, int | None]:
    """Take a waiting message. It comes without its descriptor if this process may open no more files."""
    flags = socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT
    message, rights, _, _ = end.recvmsg(LOAN_MESSAGE.size, socket.CMSG_LEN(_DESCRIPTOR.size), flags)
    return message, next((_DESCRIPTOR.unpack(data)[0] for _, _, data in rights if data), None)


class Mapping:
    """A writable mapping of part of a file, for `np.asarray`. Unlike `mmap.mmap`, it keeps no descriptor open."""

    def __init__(self, descriptor: int, offset: int, size: int, flags: int) -> None:
        libc, skipped = _libc(), offset % mmap.PAGESIZE
        start = libc.mmap(None, skipped + size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset - skipped)
        if start == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, start, skipped + size).atexit = False
        self.address: int = start + skipped
        self.__array_interface__ = {"version": 3, "data": (self.address, False), "shape": (size,), "typestr": "|u1"}


@functools.cache
def _libc() -> Any:
    libc, pointer, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = (pointer, size, number, number, number, ctypes.c_long), pointer
    libc.munmap.argtypes = pointer, size
    return libc
