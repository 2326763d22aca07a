"""The fsspec file system of `s3://` or `gs://`, for reading, over obstore's client."""

import errno
import hashlib
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

from fsspec import AbstractFileSystem
from obstore.exceptions import BaseError
from obstore.store import GCSStore, S3Store

from feedline_server.core.errors import StorageError
from feedline_server.storage.faults import DeniedError, translated
from feedline_server.storage.memory import recalled, remembered
from feedline_server.storage.pieces import State
from feedline_server.storage.stores import open_store
from feedline_server.storage.watch import retrying

_ENTRY_BYTES = 500
_LONGEST_KEY = 1024
_NOT_IN_KEYS = re.compile("[\0-\x1f\x7f\ud800-\udfff]")
_T = TypeVar("_T")
_Info: TypeAlias = dict[str, Any]


class ObjectFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """obstore has an fsspec adapter of its own, but that cannot check an ETag as it reads.

    `ls` and `info` retry and then raise a StorageError, since fsspec's `glob` would take an OSError for an empty
    folder. `cat_file` and `head` raise an OSError where another attempt may help, and leave that to a watch.
    """

    protocol = ("s3", "gs")
    cachable = False

    def __init__(self, scheme: str, settings: Mapping[str, str]) -> None:
        super().__init__()
        self._scheme, self._settings = scheme, settings
        self._stores: dict[str, S3Store | GCSStore] = {}
        self._lock = threading.Lock()

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        path = self._strip_protocol(path)
        entries, exists = remembered(
            (self._scheme, path),
            partial(retrying, self._url(path), partial(self._list, path)),
            lambda listed: _ENTRY_BYTES * (len(listed[0]) + 1),
        )
        if not exists:
            raise self._absent(path)
        return list(entries.values()) if detail else [entry["name"] for entry in entries.values()]

    def info(self, path: str, **options: Any) -> _Info:
        path = self._strip_protocol(path)
        if (around := recalled((self._scheme, path.rpartition("/")[0]))) is not None:
            found: _Info | None = around[0].get(path + "/") or around[0].get(path)
            if found is None:
                raise self._absent(path)
            return found
        try:
            self.ls(path)
            return _folder(path)
        except (FileNotFoundError, DeniedError) as error:  # One may be allowed to read an object and not to list.
            refusal = error
        state = retrying(self._url(path), partial(self.head, path))
        if state is None:
            raise refusal
        return _file(path, state)

    def head(self, path: str) -> State | None:
        """None if there is no such object, or can be none."""
        key = (path := self._strip_protocol(path)).partition("/")[2]
        if not 0 < len(key.encode(errors="replace")) <= _LONGEST_KEY or _NOT_IN_KEYS.search(key):
            return None
        try:
            return self._ask(path, lambda store, key: _state(store.head(key)))
        except FileNotFoundError:
            return None

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, listed: State | None = None, **options: Any
    ) -> bytes:
        """An object that is no longer as it was `listed` is refused. Offsets count from the start."""

        def get(store: S3Store | GCSStore, key: str) -> bytes:
            if not start and (end is None or (listed and end == listed.size)):
                answer = store.get(key)
            else:
                answer = store.get(key, options={"range": (start or 0, end) if end else {"offset": start or 0}})
            if listed is not None:
                size, version = _state(answer.meta)
                if size != listed.size or listed.version not in (0, version):
                    raise StorageError(f"{path!r} has changed since the server listed it; restart the server")
            return answer.bytes().to_bytes()

        return self._ask(path.removeprefix(self._scheme + "://"), get)

    def _list(self, path: str) -> tuple[dict[str, _Info], bool]:
        """A folder's entries, from all pages, and whether it exists. An object may have the name of a folder."""
        bucket, _, key = path.partition("/")
        listed = self._ask(path, lambda store, key: store.list_with_delimiter(key or None))
        entries = {f"{bucket}/{name}/": _folder(f"{bucket}/{name}") for name in listed["common_prefixes"]}
        for meta in listed["objects"]:
            if meta["path"] != key:  # Consoles mark a folder with an empty object.
                name = f"{bucket}/{meta['path']}"
                entries[name] = _file(name, _state(meta))
        return entries, bool(entries or listed["objects"] or not key)

    def _ask(self, path: str, request: Callable[[S3Store | GCSStore, str], _T]) -> _T:
        bucket, _, key = path.partition("/")
        if bucket not in self._stores:
            with self._lock:
                if bucket not in self._stores:
                    self._stores[bucket] = open_store(self._scheme, bucket, self._settings)
        try:
            return request(self._stores[bucket], key)
        except (BaseError, OSError, ValueError) as error:
            fault = translated(error, self._scheme, self._url(path))
        raise fault  # Out here, so that it does not carry the client's error along.

    def _url(self, path: str) -> str:
        return f"{self._scheme}://{path}"

    def _absent(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "no such file or folder", self._url(path))


def _state(meta: Mapping[str, Any]) -> State:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    version = int.from_bytes(hashlib.blake2b(tag.encode(), digest_size=8).digest()) >> 1 if tag else 0
    return State(meta["size"], version)


def _file(path: str, state: State) -> _Info:
    return {"name": path, "type": "file", "size": state.size, "version": state.version}


def _folder(path: str) -> _Info:
    return {"name": path, "type": "directory", "size": 0}
