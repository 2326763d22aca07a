"""Lists and reads the objects in a bucket through obstore, and turns its errors into messages for users.

Only this module imports the optional packages fsspec and obstore.
"""

import errno
import hashlib
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar
from urllib.parse import urlsplit

from fsspec import AbstractFileSystem
from obstore.exceptions import BaseError
from obstore.store import GCSStore, S3Store

from feedline_server.core.errors import StorageError
from feedline_server.storage.pieces import FileState
from feedline_server.storage.requests import recalled, remembered
from feedline_server.storage.watch import retrying

_ENTRY_BYTES = 500
_LONGEST_KEY = 1024
_NOT_IN_KEYS = re.compile("[\0-\x1f\x7f\ud800-\udfff]")
_T = TypeVar("_T")
_Info: TypeAlias = dict[str, Any]
# The client makes one attempt. `retrying` repeats it, so that faults of disks and of buckets have the same policy.
_NO_RETRIES: Any = {"max_retries": 0}
# A large object may take long, but must keep coming.
_TIMEOUTS = {"timeout": "1h", "read_timeout": "10s"}
_AWS_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_AWS_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or GOOGLE_SKIP_SIGNATURE=true for a public bucket",
}
_ENDPOINTS = {"s3": "AWS_ENDPOINT_URL and AWS_REGION", "gs": "GOOGLE_BASE_URL"}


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
        except (FileNotFoundError, _DeniedError) as error:  # One may be allowed to read an object and not to list.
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
                raise StorageError(f"{url!r} has changed since the server listed it; restart the server")
            if len(data := answer.bytes().to_bytes()) != end - start:
                raise OSError("the storage's answer has the wrong length")
            return data

        return retrying(name, partial(self._ask, url.removeprefix(self._scheme + "://"), get))

    def _list(self, path: str) -> tuple[dict[str, _Info], bool]:
        """Returns a folder's entries and whether the folder exists. An object may have the name of a folder."""
        bucket, _, key = path.partition("/")
        listed = self._ask(path, lambda store, key: store.list_with_delimiter(key or None))
        entries = {f"{bucket}/{name}/": _folder(f"{bucket}/{name}") for name in listed["common_prefixes"]}
        for meta in listed["objects"]:
            if meta["path"] != key:  # Consoles mark a folder with an empty object.
                name = f"{bucket}/{meta['path']}"
                entries[name] = _file(name, _state(meta))
        return entries, bool(entries or listed["objects"] or not key)

    def _ask(self, path: str, request: Callable[[S3Store | GCSStore, str], _T]) -> _T:
        """Makes one attempt at a request."""
        bucket, _, key = path.partition("/")
        if bucket not in self._stores:
            with self._lock:
                if bucket not in self._stores:
                    self._stores[bucket] = open_store(self._scheme, bucket, self._settings)
        try:
            return request(self._stores[bucket], key)
        except (BaseError, OSError, ValueError) as error:
            fault = _translated(error, self._scheme, self._url(path))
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


def open_store(scheme: str, bucket: str, settings: Mapping[str, str]) -> S3Store | GCSStore:
    """Makes obstore's client for a bucket. The client reads credentials, region and endpoint from the environment."""
    url, is_s3 = f"{scheme}://{bucket}", scheme == "s3"
    prefix = "AWS_" if is_s3 else "GOOGLE_"
    # Not as `client_options`, which would replace those of the environment, such as a proxy.
    config: Any = {name: value for name, value in _TIMEOUTS.items() if prefix + name.upper() not in settings}
    endpoints = [settings[name] for name in (_AWS_ENDPOINTS if is_s3 else ["GOOGLE_BASE_URL"]) if name in settings]
    if not all(map(_is_endpoint, endpoints)):
        raise _unusable_settings(scheme, url)
    if endpoints and endpoints[0].startswith("http://"):
        config["allow_http"] = True
    # obstore does not know this variable, and would ask the instance's metadata service all the same.
    alone = _is_on(settings, "AWS_EC2_METADATA_DISABLED") and not _is_on(settings, "AWS_SKIP_SIGNATURE")
    if is_s3 and alone and not any(name in settings for name in _AWS_CREDENTIALS):
        raise _no_credentials(scheme, url)
    try:
        return (S3Store if is_s3 else GCSStore)(bucket, config=config, retry_config=_NO_RETRIES)
    except (BaseError, ValueError):
        raise _unusable_settings(scheme, url) from None


def _is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "true", "on", "yes", "y")


def _is_endpoint(text: str) -> bool:
    """Returns whether `text` is a usable URL. obstore panics on some malformed ones."""
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and " " not in text
    except ValueError:
        return False


class _DeniedError(StorageError):
    """The credentials are wrong, or do not allow this."""


def _no_credentials(scheme: str, url: str) -> StorageError:
    return StorageError(f"{url}: no usable credentials were found. Set {_CREDENTIALS[scheme]}")


def _unusable_settings(scheme: str, url: str) -> StorageError:
    return StorageError(
        f"{url}: the environment's settings for {scheme}:// are incomplete or malformed. Check {_ENDPOINTS[scheme]}; "
        f"and {_CREDENTIALS[scheme]}"
    )


def _translated(error: Exception, scheme: str, url: str) -> StorageError | OSError:
    """Returns the error to raise for a failed request, which is an OSError if another attempt may succeed.

    The client's own text is never passed on: it holds the endpoint, and the service's answer, which may quote a key.
    """
    text, bucket = str(error), "/".join(url.split("/")[:3])
    status, code = (found[1] if (found := pattern.search(text)) else "" for pattern in (_STATUS, _CODE))
    answer = " ".join(filter(None, ("HTTP", status, code)))
    if re.search(r"/latest/api/token|/latest/meta-data/|/computeMetadata/|TokenRequest", text):
        return _no_credentials(scheme, url)
    if code == "NoSuchBucket":
        return StorageError(f"{bucket}: there is no such bucket. Check its name, and {_ENDPOINTS[scheme]}")
    if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
        return _DeniedError(
            f"{url}: access is denied ({answer}). The server must be allowed to list and read there; "
            f"check {_CREDENTIALS[scheme]}"
        )
    if "BareRedirect" in text or code in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException"):
        return StorageError(f"{bucket}: the bucket is in another region. Set AWS_REGION to that")
    if status == "404" or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "no such object", url)
    if status:
        return OSError(errno.EIO, f"the storage answers {answer}")
    if re.search(r"EmptySegment|BadSegment|Could not parse path", text):
        return StorageError(f'{url}: a name here has a control character, "//", or a part "." or "..". Rename it')
    if re.search(r"TimedOut|kind: Timeout", text):
        return OSError(errno.ETIMEDOUT, "the storage does not answer")
    if "kind: Connect" in text:
        return OSError(errno.EIO, f"no connection can be made; check {_ENDPOINTS[scheme]}")
    return OSError(errno.EIO, "the storage's answer broke off or is malformed")
