"""Lists and reads the objects in a bucket through obstore.

This module, and those that only it imports, need the optional packages of the extra `storage`.
"""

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

from feedline_server.storage.clients import Client, DeniedError, changed
from feedline_server.storage.pieces import FileState
from feedline_server.storage.requests import recalled, remembered
from feedline_server.storage.watch import retrying

_ENTRY_BYTES = 500
_LONGEST_KEY = 1024
_NOT_IN_KEYS = re.compile("[\0-\x1f\x7f\ud800-\udfff]")
_T = TypeVar("_T")
_Info: TypeAlias = dict[str, Any]


class ObjectFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """A read-only fsspec file system. obstore's own adapter is not used, since it cannot check an ETag as it reads.

    Every request is retried here and then raises a StorageError. No caller repeats that error, so retries never nest,
    and fsspec's `glob` does not take it for an empty folder as it would an OSError.
    """

    protocol = ("s3", "gs")
    cachable = False

    def __init__(self, scheme: str, settings: Mapping[str, str]) -> None:
        super().__init__()
        self._scheme, self._settings = scheme, settings
        self._clients: dict[str, Client] = {}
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
        state = self.head(path, self._url(path))
        if state is None:
            raise refusal
        return _file(path, state)

    def head(self, path: str, name: str) -> FileState | None:
        """Returns an object's size and version, or None if it does not exist. Messages call the object `name`."""
        key = (path := self._strip_protocol(path)).partition("/")[2]
        if not 0 < len(key.encode(errors="replace")) <= _LONGEST_KEY or _NOT_IN_KEYS.search(key):
            return None

        def attempt() -> FileState | None:
            try:
                return self._ask(path, lambda store, key: _state(store.head(key)))
            except FileNotFoundError:
                return None

        return retrying(name, attempt)

    def read_range(self, url: str, start: int, end: int, listed: FileState, name: str) -> bytes:
        """Reads a range of an object, unless the object has changed since it was `listed`. Messages call it `name`."""

        def get(store: S3Store | GCSStore, key: str) -> bytes:
            answer = store.get(key) if end - start == listed.size else store.get(key, options={"range": (start, end)})
            size, version = _state(answer.meta)
            if size != listed.size or listed.version not in (0, version):
                raise changed(url)
            if len(data := answer.bytes().to_bytes()) != end - start:
                raise OSError("the storage's answer has the wrong length")
            return data

        return retrying(name, partial(self._ask, url.removeprefix(self._scheme + "://"), get))

    def _list(self, path: str) -> tuple[dict[str, _Info], bool]:
        """Returns a folder's entries and whether the folder exists. An object may have the name of a folder."""
        bucket, _, key = path.partition("/")
        listed = self._ask(path, lambda store, key: store.list_with_delimiter(key or None), is_listing=True)
        entries = {f"{bucket}/{name}/": _folder(f"{bucket}/{name}") for name in listed["common_prefixes"]}
        for meta in listed["objects"]:
            if meta["path"] != key:  # Consoles mark a folder with an empty object.
                name = f"{bucket}/{meta['path']}"
                entries[name] = _file(name, _state(meta))
        return entries, bool(entries or listed["objects"] or not key)

    def _ask(self, path: str, request: Callable[[S3Store | GCSStore, str], _T], *, is_listing: bool = False) -> _T:
        """Makes one attempt at a request."""
        bucket, _, key = path.partition("/")
        if bucket not in self._clients:
            with self._lock:
                if bucket not in self._clients:
                    self._clients[bucket] = Client(self._scheme, bucket, self._settings)
        client = self._clients[bucket]
        try:
            answer = request(client.listings if is_listing else client.objects, key)
        except (BaseError, OSError, ValueError) as error:
            fault = client.translated(error, self._url(path))
        else:
            client.has_answered = True
            return answer
        raise fault  # Raised outside the handler, so that the client's error is not attached.

    def _url(self, path: str) -> str:
        return f"{self._scheme}://{path}"

    def _absent(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "no such file or folder", self._url(path))


def _state(meta: Mapping[str, Any]) -> FileState:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    version = int.from_bytes(hashlib.blake2b(tag.encode(), digest_size=8).digest()) >> 1 if tag else 0
    return FileState(meta["size"], version)


def _file(path: str, state: FileState) -> _Info:
    return {"name": path, "type": "file", "size": state.size, "version": state.version}


def _folder(path: str) -> _Info:
    return {"name": path, "type": "directory", "size": 0}
