"""A proxy on loopback that holds up each HTTP request. Run as a module, it takes a port and a delay in seconds.

It shares the cores with what is measured, so it parses nothing, and on Linux an answer never enters this process.
"""

import fcntl
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

Hook: TypeAlias = Callable[[bytes], bytes | None]
"""Is given each request, which has no body, and may take its time. What it returns is sent in place of the server's
answer, and the connection is then closed."""

_CHUNK = 1 << 20


@contextmanager
def proxy(upstream: int, hook: Hook) -> Iterator[int]:
    """Gives its port."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=_accept, args=(listener, upstream, hook), daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket, upstream: int, hook: Hook) -> None:
    with suppress(OSError):
        while True:
            threading.Thread(target=_serve, args=(listener.accept()[0], upstream, hook), daemon=True).start()


def _serve(client: socket.socket, upstream: int, hook: Hook) -> None:
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", upstream)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=_pass_on, args=(server, client), daemon=True)
        answers.start()
        try:
            request = b""
            while more := client.recv(1 << 14):
                request += more
                if request.endswith(b"\r\n\r\n"):
                    if (answer := hook(request)) is not None:
                        client.sendall(answer)
                        return
                    server.sendall(request)
                    request = b""
        finally:
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            answers.join()


def _pass_on(server: socket.socket, client: socket.socket) -> None:
    with suppress(OSError):
        if sys.platform == "linux":
            _splice(server.fileno(), client.fileno())
        else:
            while data := server.recv(_CHUNK):
                client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)


def _splice(source: int, target: int) -> None:
    outlet, inlet = os.pipe()
    try:
        with suppress(OSError):  # Each user may have only so much in pipes.
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _CHUNK // 8)
        while size := os.splice(source, inlet, _CHUNK):
            while size:
                size -= os.splice(outlet, target, size)
    finally:
        os.close(outlet)
        os.close(inlet)


if __name__ == "__main__":
    delay = float(sys.argv[2])
    with proxy(int(sys.argv[1]), lambda request: time.sleep(delay)) as port:
        print("Delaying on", port, flush=True)
        sys.stdin.read()
