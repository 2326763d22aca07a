"""Digests a dataset's ops and the files that it reads, in a way that is the same in every process."""

import contextlib
import glob
import graphlib
import hashlib
import os
import stat
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from feedline_server.core.fingerprint import digest, digest_of_value
from feedline_server.host.progress import Advance
from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.tf_graphs import Graph, GraphBody, inputs_of, split
from feedline_server.user_code.tf_values import array_of

_LONGEST_PATH = 4096
_MOST_PATTERNS = 1024  # A constant with more strings is data, in which a star is not a pattern.
# These attributes depend on what the process has traced before, or do not affect the elements.
_INCIDENTAL = frozenset(
    {"token", "shared_name", "container", "debug_name", "metadata", "config", "config_proto", "serialized_options"}
)


def stamp_of(graph: Graph, cache_dir: Path, advance: Advance) -> bytes:
    """Digests a dataset's ops and constants, and the size and time of each file that a constant names or matches."""
    return _with_files(digest_of_ops(graph), graph, cache_dir, advance)


def stamp_of_files(graph: Graph, cache_dir: Path) -> str:
    """Digests only the files, as `stamp_of` does."""
    return digest(_with_files("", graph, cache_dir, lambda count, facts="": None))


def _with_files(start: str, graph: Graph, cache_dir: Path, advance: Advance) -> bytes:
    tf, hasher = import_tensorflow(), hashlib.blake2b(start.encode())
    for path in sorted(set(_paths(graph, cache_dir))):
        if _is_remote(path):
            # The text names no file.
            with contextlib.suppress(tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
                found = tf.io.gfile.stat(path)
                hasher.update(b"%b\0%d %d\0" % (path, found.length, found.mtime_nsec))
                advance(1)
            continue
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                hasher.update(b"%b\0%d %d\0" % (path, status.st_size, status.st_mtime_ns))
                advance(1)
    return hasher.digest()


def digest_of_ops(graph: Graph) -> str:
    """Digests each node and function by what it does to which inputs, since their names are generated."""

    @cache
    def of_function(name: str) -> str:
        return of_body(graph.functions[name]) if name in graph.functions else name

    def of_attribute(value: Any) -> str:
        if functions := [each.name for each in (value.func, *value.list.func) if each.name]:
            return " ".join(map(of_function, functions))
        is_handle = value.tensor.dtype == import_tensorflow().resource.as_datatype_enum
        return "" if is_handle else digest(value.SerializeToString(deterministic=True))

    def of_body(body: GraphBody) -> str:
        known = {name: str(index) for index, name in enumerate(body.arguments)} | _table_entries(body)

        def of_tensor(tensor: str) -> list[str]:
            name, *output = tensor.split(":")
            return [known.get(name, ""), *output]

        needs = {
            name: [split(each)[0] for each in inputs_of(node) if node.op != "NextIteration"]  # It closes a loop.
            for name, node in body.nodes.items()
        }
        for name in graphlib.TopologicalSorter(needs).static_order():
            if name not in known and (node := body.nodes.get(name)) is not None:
                keys = sorted(key for key in node.attr if key not in _INCIDENTAL and not key.startswith("_"))
                inputs = [*map(of_tensor, inputs_of(node))] if needs[name] else []
                known[name] = digest_of_value([node.op, inputs, [[key, of_attribute(node.attr[key])] for key in keys]])
        return digest_of_value([sorted(known.values()), [*map(of_tensor, body.results)]])

    return of_body(graph.main)


def _table_entries(body: GraphBody) -> dict[str, str]:
    """Digests the constants of lookup tables in sorted order, since a table serializes its entries in any order."""
    tensors, found = _tensors(body), dict[str, str]()
    for node in body.nodes.values():
        if node.op == "LookupTableImportV2" and tensors.keys() >= set(names := node.input[1:3]):
            keys, values = (_items(tensors[name]) for name in names)
            found |= dict.fromkeys(names, digest(ascii(sorted(zip(keys, values, strict=True))).encode()))
    return found


def _paths(graph: Graph, cache_dir: Path) -> Iterator[bytes]:
    ops = graph.ops()
    matches = any(op.startswith("MatchingFiles") for op in ops)
    for body in graph.bodies():
        snapshots = [node for node in body.nodes.values() if node.op.startswith("SnapshotDataset")]
        written = {split(each)[0] for node in snapshots if node.op != "SnapshotDatasetReader" for each in node.input}
        for name, tensor in _tensors(body).items():
            texts = _items(tensor) if tensor.dtype == import_tensorflow().string.as_datatype_enum else []
            for text in texts:
                if len(text) < _LONGEST_PATH and b"\0" not in text:
                    yield (path := text.removeprefix(b"file://"))
                    if len(texts) > _MOST_PATTERNS:
                        continue
                    if _is_remote(path) and glob.escape(path) != path:
                        yield from map(os.fsencode, import_tensorflow().io.gfile.glob(os.fsdecode(path)))
                    elif (matches or b"/" in path) and glob.escape(path) != path:
                        yield from glob.iglob(path)
                    if ("LoadDataset" in ops or b"/" in path) and name not in written and os.path.isdir(path):
                        yield from _files_under(path, cache_dir)


def _is_remote(path: bytes) -> bool:
    """Tells whether a path is in one of TensorFlow's other file systems, such as a bucket."""
    scheme, colon, _ = path.partition(b"://")
    return bool(colon and scheme) and os.fsdecode(scheme) in import_tensorflow().io.gfile.get_registered_schemes()


def _files_under(folder: bytes, cache_dir: Path) -> Iterator[bytes]:
    """Yields the files under a folder, unless it is the working directory or above it. The text "/" is mostly a
    separator, and a project's own files change all the time."""
    if Path.cwd().is_relative_to(_resolved(folder)):
        return
    own = cache_dir.resolve()
    for parent, folders, files in os.walk(folder):
        if _resolved(parent) == own:
            folders.clear()
        else:
            yield from (os.path.join(parent, file) for file in files)


def _resolved(path: bytes) -> Path:
    return Path(os.fsdecode(path)).resolve()


def _tensors(body: GraphBody) -> dict[str, Any]:
    return {name: node.attr["value"].tensor for name, node in body.nodes.items() if node.op == "Const"}


def _items(tensor: Any) -> list[Any]:
    """Returns a constant's items. `tf.make_ndarray` cannot read strings in the form that a dataset serializes them."""
    tf = import_tensorflow()
    return list(array_of(tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype)).reshape(-1).tolist())
