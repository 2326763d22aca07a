"""A TCP relay on loopback, whose connections can be cut."""

import contextlib
import socket
import struct
import threading


class Relay:
    def __init__(self, target: str | None = None) -> None:
        self.target = target
        """`host:port`. With None, connections are closed at once."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._open: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        for end in self._open.copy():
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._listener.accept()[:1], daemon=True).start()

    def _join(self, near: socket.socket) -> None:
        with contextlib.suppress(OSError), near:
            if (target := self.target) is None:
                return
            host, _, port = target.rpartition(":")
            with socket.create_connection((host, int(port))) as far:
                self._open |= {near, far}
                (back := threading.Thread(target=_carry, args=(far, near), daemon=True)).start()
                _carry(near, far)
                back.join()
                self._open -= {near, far}


def _carry(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while size := source.recv_into(buffer):
            sink.sendall(buffer[:size])
    for end in (source, sink):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
