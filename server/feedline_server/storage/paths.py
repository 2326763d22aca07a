"""Where data lies: in a local path, or in an object storage's."""

import errno
import io
import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeAlias

from feedline_server.storage.connecting import file_system, is_url
from feedline_server.storage.object_file import ObjectFile
from feedline_server.storage.pieces import State

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{1,20})://([^/]*)(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")


@dataclass(frozen=True)
class ObjectPath:
    """Has those methods of `Path` that sources use. It is no `os.PathLike`, so it cannot be taken for a local path.

    A fault of the storage raises a StorageError, and never makes something look absent.
    """

    url: str
    """With no slash at its end."""
    listed: State | None = field(default=None, compare=False)
    """If it is set, the object is only read while it is in that state."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "ObjectPath":
        return _parse(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "ObjectPath":
        """A bucket is its own."""
        return ObjectPath(self.url.rpartition("/")[0]) if self.url.count("/") > 2 else self

    @property
    def parents(self) -> list["ObjectPath"]:
        return [] if self.parent == self else [self.parent, *self.parent.parents]

    def absolute(self) -> "ObjectPath":
        return self

    def exists(self) -> bool:
        return self.listed is not None or bool(self._info())

    def is_dir(self) -> bool:
        return self.listed is None and self._info().get("type") == "directory"

    def is_file(self) -> bool:
        return self.listed is not None or self._info().get("type") == "file"

    def state(self) -> State:
        if self.listed is not None:
            return self.listed
        if (info := self._info()).get("type") != "file":
            raise FileNotFoundError(errno.ENOENT, "no such file", self.url)
        return State(info["size"], info["version"])

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(open_raw(self))

    def _info(self) -> dict[str, Any]:
        try:
            return file_system(self.url).info(self.url)
        except FileNotFoundError:
            return {}


Place: TypeAlias = Path | ObjectPath


def place_of(path: str | bytes | os.PathLike[str] | ObjectPath) -> Place:
    """Raises a ValueError for a URL that cannot be served."""
    if isinstance(path, Path | ObjectPath):
        return path
    text = os.fsdecode(path)
    return _parse(text) if _URL.match(text) else Path(text)


def encoded(place: Place) -> bytes:
    return os.fsencode(str(place))


def canonical(place: Place) -> str:
    """The same by whatever links it was reached."""
    return os.path.realpath(place) if isinstance(place, Path) else place.url


def exists(place: Place) -> bool:
    """A broken link does. As in `os.path`, a local path that may not be looked at does not."""
    return os.path.lexists(place) if isinstance(place, Path) else place.exists()


def is_folder(place: Place) -> bool:
    return os.path.isdir(place) if isinstance(place, Path) else place.is_dir()


def is_file(place: Place) -> bool:
    return os.path.isfile(place) if isinstance(place, Path) else place.is_file()


def state_of(place: Place) -> State:
    if isinstance(place, ObjectPath):
        return place.state()
    status = place.stat()
    return State(status.st_size, status.st_mtime_ns)


def open_raw(place: Place) -> io.RawIOBase:
    return io.FileIO(place) if isinstance(place, Path) else ObjectFile(place.url, place.state())


def _parse(url: str) -> ObjectPath:
    found = _URL.fullmatch(url)
    assert found
    scheme, bucket, key = found.groups()
    # Neither message quotes the URL, which may have a password in it.
    if not is_url(url):
        raise ValueError(f"{scheme}:// is not supported. Give a local path, or one that starts with s3:// or gs://")
    if not _BUCKET.fullmatch(bucket):
        raise ValueError(
            f"expected a bucket's name after {scheme}://, as in {scheme}://bucket/photos. Credentials and the "
            "endpoint come from environment variables"
        )
    return ObjectPath(f"{scheme}://{bucket}{posixpath.normpath('/' + key.lstrip('/'))}".rstrip("/"))
