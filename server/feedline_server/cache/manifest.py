"""An entry's manifest says what its files should hold, so that a stale or damaged entry is never used."""

import json
import mmap
import os
import random
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from feedline_server.core.fingerprint import digest

VERSION = 1
MANIFEST = "manifest"
BLOCK_BYTES = 4 << 20
CHECKED_BLOCKS = 64  # Of each file, at each start. Checking all of a large one would take as long as an epoch.


@dataclass(frozen=True)
class Entry:
    contents: Any
    """What the builder said about the files, as plain data."""
    files: Mapping[str, memoryview]
    """Mapped into memory, so they outlive the entry's removal."""
    built_because: str | None = None
    """Set if this process had to build it."""


class UnusableError(Exception):
    """The message says why an entry has to be built again."""


def seal(folder: Path, stamp: str, contents: object, what: str) -> None:
    """Write the manifest of the files in `folder`, and see that all is on the disk."""
    files = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            checksums = [zlib.crc32(block) for block in iter(partial(file.read, BLOCK_BYTES), b"")]
            files[path.name] = {"size": file.tell(), "checksums": checksums}
            os.fsync(file.fileno())
    body = json.dumps({"version": VERSION, "what": what, "stamp": stamp, "files": files, "contents": contents}).encode()
    with (folder / MANIFEST).open("wb") as manifest:
        manifest.write(digest(body).encode() + b"\n" + body)
        manifest.flush()
        os.fsync(manifest.fileno())


def load(folder: Path, stamp: str) -> Entry:
    try:
        with ExitStack() as stack:
            # All files come from one folder, even if another process puts a new one in its place meanwhile.
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, handle)
            manifest = parse(bytes(_map(handle, MANIFEST)))
            if manifest["version"] != VERSION:
                raise UnusableError("another version of Feedline wrote it")
            if manifest["stamp"] != stamp:
                raise UnusableError("the data has changed")
            files = {name: _map(handle, name) for name in manifest["files"]}
    except OSError as error:
        raise UnusableError(f"it cannot be read: {error.strerror}") from None
    for name, expected in manifest["files"].items():
        if len(files[name]) != expected["size"] or not _matches(files[name], expected["checksums"]):
            raise UnusableError(f'its file "{name}" is damaged')
    return Entry(manifest["contents"], files)


def parse(manifest: bytes) -> Any:
    checksum, _, body = manifest.partition(b"\n")
    if checksum != digest(body).encode():
        raise UnusableError("its manifest is damaged")
    return json.loads(body)


def _map(folder: int, name: str) -> memoryview:
    file = os.open(name, os.O_RDONLY, dir_fd=folder)
    try:
        return memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_READ) if os.fstat(file).st_size else b"")
    finally:
        os.close(file)


def _matches(data: memoryview, checksums: list[int]) -> bool:
    blocks = random.Random().sample(range(len(checksums)), min(len(checksums), CHECKED_BLOCKS))
    return all(zlib.crc32(data[i * BLOCK_BYTES : (i + 1) * BLOCK_BYTES]) == checksums[i] for i in sorted(blocks))
