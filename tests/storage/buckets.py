"""One real S3 server for the whole run, and a proxy in front of it that counts requests and causes faults."""

import atexit
import functools
import hashlib
import itertools
import re
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

from tests.requirements import program, require

_numbers = itertools.count()


def require_storage():
    require(find_spec("obstore") and find_spec("fsspec"), "needs the extra `storage`: pip install '.[storage]'")


@functools.cache
def s3():
    """The environment stays pointed at it, so that no late read of a stopped server can go anywhere else."""
    require_storage()
    program("weed")
    from benchmarks.seaweed import seaweed

    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(seaweed(Path(stack.enter_context(tempfile.TemporaryDirectory()))))


def upload(folder):
    """Gives the URL of a new copy."""
    prefix = f"copy{next(_numbers)}/{folder.name}"
    s3().upload({f"{prefix}/{path.relative_to(folder)}": path for path in folder.rglob("*") if path.is_file()})
    return f"s3://data/{prefix}"


def key_of(url):
    return url.removeprefix("s3://data/")


def answer(status, body=b""):
    etag = hashlib.md5(body).hexdigest()
    head = f'HTTP/1.1 {status} Fault\r\nConnection: close\r\nETag: "{etag}"\r\nContent-Length: {len(body)}\r\n\r\n'
    return head.encode() + body


class Wire:
    """The proxy's hook. `fault` is given each request's path, and may wait, or answer in the server's place."""

    def __init__(self):
        self.reads, self.listings = [], []
        self.fault = lambda path: None

    def __call__(self, request):
        method, target = request.decode().split()[:2]
        if "list-type" in target:
            self.listings.append(target)
        elif method == "GET":
            span = re.search(rb"(?i)\r\nrange: bytes=(\d+)-(\d+)", request)
            self.reads.append((unquote(target), span and int(span[2]) + 1 - int(span[1])))
        return self.fault(unquote(target))
