"""A TCP relay on loopback that can cut its connections, hold up HTTP requests, and throttle answers.

Run as a module, it takes a port and the seconds by which to delay each HTTP request. It shares the cores with what is
measured, so it parses nothing, and on Linux an answer that is not throttled never enters this process.
"""

import fcntl
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

Hook: TypeAlias = Callable[[bytes], bytes | None]
"""Is given each HTTP request, which has no body, and may take its time. What it returns is sent in place of the
server's answer, and the connection is then closed."""

_CHUNK = 1 << 20
_THROTTLED_CHUNK = 1 << 14


class Relay:
    def __init__(
        self, target: str | None = None, *, hook: Hook | None = None, bytes_per_second: float | None = None
    ) -> None:
        """`bytes_per_second` is for the answers on all connections together."""
        self.target = target
        """`host:port`. With None, connections are closed at once."""
        self._hook, self._rate = hook, bytes_per_second
        self._wire = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._open: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        for end in self._open.copy():
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        _hang_up(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._listener.accept()[:1], daemon=True).start()

    def _join(self, near: socket.socket) -> None:
        with suppress(OSError), near:
            if (target := self.target) is None:
                return
            host, _, port = target.rpartition(":")
            with socket.create_connection((host, int(port))) as far:
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open |= {near, far}
                (answers := threading.Thread(target=self._carry_answers, args=(far, near), daemon=True)).start()
                try:
                    self._carry_requests(near, far)
                finally:
                    _hang_up(far)
                    answers.join()
                    self._open -= {near, far}

    def _carry_requests(self, near: socket.socket, far: socket.socket) -> None:
        if self._hook is None:
            _pour(near, far)
            return
        request = b""
        while more := near.recv(1 << 14):
            request += more
            if request.endswith(b"\r\n\r\n"):
                if (answer := self._hook(request)) is not None:
                    near.sendall(answer)
                    return
                far.sendall(request)
                request = b""

    def _carry_answers(self, far: socket.socket, near: socket.socket) -> None:
        with suppress(OSError):
            if self._rate is None:
                _pour(far, near)
            while self._rate is not None and (data := far.recv(_THROTTLED_CHUNK)):
                with self._wire:
                    time.sleep(len(data) / self._rate)
                near.sendall(data)
        _hang_up(near)


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _pour(source: socket.socket, sink: socket.socket) -> None:
    if sys.platform != "linux":
        while data := source.recv(_CHUNK):
            sink.sendall(data)
        return
    outlet, inlet = os.pipe()
    try:
        with suppress(OSError):  # Each user may have only so much in pipes.
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _CHUNK // 8)
        while size := os.splice(source.fileno(), inlet, _CHUNK):
            while size:
                size -= os.splice(outlet, sink.fileno(), size)
    finally:
        os.close(outlet)
        os.close(inlet)


if __name__ == "__main__":
    delay = float(sys.argv[2])
    print("Delaying on", Relay(f"127.0.0.1:{sys.argv[1]}", hook=lambda request: time.sleep(delay)).port, flush=True)
    sys.stdin.read()
