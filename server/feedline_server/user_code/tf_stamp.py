"""A digest of the data that a dataset stands on, which is the same in every process."""

import contextlib
import glob
import hashlib
import os
import stat
from collections.abc import Iterator
from typing import Any

from feedline_server.fingerprint import digest
from feedline_server.progress import Advance
from feedline_server.tensorflow import import_tensorflow
from feedline_server.user_code.tf_graphs import Body, Graph
from feedline_server.user_code.tf_values import array_of

_LONGEST_PATH = 4096
_MOST_PATTERNS = 1024  # A constant with more strings than this is data, in which a star is only a star.


def stamp_of(graph: Graph, advance: Advance) -> bytes:
    """Its constants, and the size and time of each local file that they name. The names of nodes and functions are
    left out, since they are numbered by all that the process has traced before."""
    main, *functions = (digest(*_constants(body)).encode() for body in graph.bodies())
    hasher = hashlib.blake2b(b" ".join([main, *sorted(functions)]))
    for path in sorted(set(_paths(graph))):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                hasher.update(b"%b\0%d %d\0" % (path, status.st_size, status.st_mtime_ns))
                advance(1)
    return hasher.digest()


def _constants(body: Body) -> Iterator[bytes]:
    tf, tensors = import_tensorflow(), _tensors(body)
    for node in body.nodes.values():
        # A lookup table writes down its entries in an order of the moment.
        if node.op == "LookupTableImportV2" and tensors.keys() >= set(node.input[1:3]):
            keys, values = (_items(tensors.pop(name)) for name in node.input[1:3])
            yield ascii(sorted(zip(keys, values, strict=True))).encode()
    for tensor in tensors.values():
        if tensor.dtype != tf.resource.as_datatype_enum:
            yield digest(tensor.SerializeToString(deterministic=True)).encode()


def _paths(graph: Graph) -> Iterator[bytes]:
    matches = any(node.op.startswith("MatchingFiles") for body in graph.bodies() for node in body.nodes.values())
    for tensor in (tensor for body in graph.bodies() for tensor in _tensors(body).values()):
        texts = _items(tensor) if tensor.dtype == import_tensorflow().string.as_datatype_enum else []
        for text in texts:
            if len(text) < _LONGEST_PATH and b"\0" not in text:
                yield (path := text.removeprefix(b"file://"))
                if len(texts) <= _MOST_PATTERNS and (matches or b"/" in path) and glob.escape(path) != path:
                    yield from glob.iglob(path)


def _tensors(body: Body) -> dict[str, Any]:
    return {name: node.attr["value"].tensor for name, node in body.nodes.items() if node.op == "Const"}


def _items(tensor: Any) -> list[Any]:
    """`tf.make_ndarray` cannot read strings as a dataset writes them down."""
    tf = import_tensorflow()
    return list(array_of(tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype)).reshape(-1).tolist())
