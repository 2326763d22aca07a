"""Paths that are local or in a bucket, and the operations that work on both."""

import errno
import functools
import io
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import pydantic

from feedline_server.core.definition import RemotePath
from feedline_server.core.errors import PipelineError
from feedline_server.storage.object_file import ObjectFile
from feedline_server.storage.pieces import FileState

if TYPE_CHECKING:
    from feedline_server.storage.file_system import ObjectFileSystem

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{1,20})://([^/]*)(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_"}
_STARTS = tuple(f"{scheme}://" for scheme in _VARIABLES)
_ENCODED_STARTS = tuple(start.encode() for start in _STARTS)


@dataclass(frozen=True)
class ObjectPath(RemotePath):
    """The URL of an object or folder in a bucket, with those methods of `Path` that sources use.

    It is no `os.PathLike`, so it cannot be taken for a local path. A fault of the storage raises a StorageError, and
    never makes something look absent.
    """

    url: str
    """The URL, with no slash at its end."""
    listed: FileState | None = field(default=None, compare=False)
    """The object's state when it was listed. If this is set, reading fails once the object has changed."""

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
        """The folder that holds this path. A bucket is its own parent."""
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

    def state(self) -> FileState:
        if self.listed is not None:
            return self.listed
        if (info := self._info()).get("type") != "file":
            raise FileNotFoundError(errno.ENOENT, "no such file", self.url)
        return FileState(info["size"], info["version"])

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(open_raw(self))

    def _info(self) -> dict[str, Any]:
        try:
            return file_system(self.url).info(self.url)
        except FileNotFoundError:
            return {}


Place: TypeAlias = Path | ObjectPath


def place_of(path: str | bytes | os.PathLike[str] | ObjectPath) -> Place:
    """Returns a local path or an ObjectPath. Raises a ValueError for a URL that cannot be served."""
    if isinstance(path, Path | ObjectPath):
        return path
    text = os.fsdecode(path)
    return _parse(text) if _URL.match(text) else Path(text)


def encoded(place: Place) -> bytes:
    return os.fsencode(str(place))


def canonical(place: Place) -> str:
    """Returns a name for a place that is the same by whatever links it was reached."""
    return os.path.realpath(place) if isinstance(place, Path) else place.url


def exists(place: Place) -> bool:
    """Returns whether a place exists. A broken link does, and a local path that may not be looked at does not."""
    return os.path.lexists(place) if isinstance(place, Path) else place.exists()


def is_folder(place: Place) -> bool:
    return os.path.isdir(place) if isinstance(place, Path) else place.is_dir()


def is_file(place: Place) -> bool:
    return os.path.isfile(place) if isinstance(place, Path) else place.is_file()


def state_of(place: Place) -> FileState:
    if isinstance(place, ObjectPath):
        return place.state()
    status = place.stat()
    return FileState(status.st_size, status.st_mtime_ns)


def open_raw(place: Place) -> io.RawIOBase:
    return io.FileIO(place) if isinstance(place, Path) else ObjectFile(file_system(place.url), place.url, place.state())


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


def is_url(path: str | bytes) -> bool:
    return path.startswith(_STARTS) if isinstance(path, str) else path.startswith(_ENCODED_STARTS)


def file_system(url: str) -> "ObjectFileSystem":
    """Returns the file system for a URL. It keeps its connections until the environment's settings change."""
    scheme = url.partition(":")[0]
    settings = sorted((name, os.environ[name]) for name in list(os.environ) if name.startswith(_VARIABLES[scheme]))
    return _connect(scheme, tuple(settings))


@functools.lru_cache(8)
def _connect(scheme: str, settings: tuple[tuple[str, str], ...]) -> "ObjectFileSystem":
    try:
        from feedline_server.storage.file_system import ObjectFileSystem
    except ModuleNotFoundError as error:
        raise PipelineError(
            f"{scheme}:// paths need the package {error.name}. In a checkout of Feedline: pip install '.[storage]'"
        ) from None
    return ObjectFileSystem(scheme, dict(settings))


def _location(value: object) -> Place:
    if isinstance(value, ObjectPath):
        return value
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | int) or value == "" or "\0" in str(value):
        raise ValueError(f"expected a path, not {value!r}")
    return place_of(str(value) if isinstance(value, int) else value)  # A folder may be called 2024.


def _locations(value: object) -> Place | list[Place]:
    return [*map(_location, value)] if isinstance(value, list | tuple) else _location(value)


# The types of the options of a definition that name one path, or one or several.
_Given = str | os.PathLike[str] | ObjectPath
Location = Annotated[_Given, pydantic.PlainValidator(_location)]
Locations = Annotated[_Given | Sequence[_Given], pydantic.PlainValidator(_locations)]
