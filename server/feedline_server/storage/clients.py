"""Sets up obstore's clients from the environment, and turns their errors into messages for users."""

import errno
import re
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import GCSStore, S3Store

from feedline_server.core.errors import StorageError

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
_OBSTORE_GOOGLE_CREDENTIALS = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "disable_system_certificates", "user_agent", "randomize_addresses"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "connect_timeout", "read_timeout", "timeout"),
    *("http1_only", "http2_only", "http2_max_frame_size", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("http2_keep_alive_interval", "http2_keep_alive_timeout", "http2_keep_alive_while_idle"),
)
# Feedline sends only GET and HEAD to a bucket, so any other request was for a token.
_ABOUT_CREDENTIALS = re.compile(
    r"Error performing (PUT |POST |GET https?://[^/ ]+/(latest/meta-data|v[12]/credentials)\b)"
    r"|Failed to read token file|NoCredentialsError"
)
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or GOOGLE_SKIP_SIGNATURE=true for a public bucket",
}
_ENDPOINTS = {"s3": "AWS_ENDPOINT_URL and AWS_REGION", "gs": "GOOGLE_BASE_URL"}


class Client:
    """obstore's clients for one bucket. They read credentials, region and endpoint from the environment."""

    listings: S3Store | GCSStore
    objects: S3Store | GCSStore
    has_answered = False
    """Whether a request has succeeded, which shows that the credentials are usable."""

    def __init__(self, scheme: str, bucket: str, settings: Mapping[str, str]) -> None:
        self._scheme, url = scheme, f"{scheme}://{bucket}"
        prefix, endpoint_names = ("AWS_", _AWS_ENDPOINTS) if scheme == "s3" else ("GOOGLE_", ["GOOGLE_BASE_URL"])
        endpoints = [settings[name] for name in endpoint_names if name in settings]
        if not all(map(_is_endpoint, endpoints)):
            raise _unusable_settings(scheme, url)
        options: dict[str, Any] = {name: v for name, v in _TIMEOUTS.items() if prefix + name.upper() not in settings}
        if endpoints and endpoints[0].startswith("http://"):
            options["allow_http"] = True
        try:
            self.listings, self.objects = (_s3_stores if scheme == "s3" else _google_stores)(bucket, settings, options)
        except (BaseError, ValueError):
            raise _unusable_settings(scheme, url) from None

    def translated(self, error: Exception, url: str) -> StorageError | OSError:
        """Returns the error to raise for a failed request, which is an OSError if another attempt may succeed.

        obstore's own text is never passed on: it holds the endpoint, and the service's answer, which may quote a key.
        """
        if not _ABOUT_CREDENTIALS.search(str(error)):
            return _translated(error, self._scheme, url)
        if self.has_answered:
            return OSError(errno.EIO, "the credentials cannot be renewed")
        return _no_credentials(self._scheme, url)


def _s3_stores(bucket: str, settings: Mapping[str, str], options: Any) -> tuple[S3Store, S3Store]:
    # obstore does not know this variable, and would ask the instance's metadata service all the same.
    alone = _is_on(settings, "AWS_EC2_METADATA_DISABLED") and not _is_on(settings, "AWS_SKIP_SIGNATURE")
    if alone and not any(name in settings for name in _AWS_CREDENTIALS):
        raise _no_credentials("s3", f"s3://{bucket}")
    store = S3Store(bucket, config=options, retry_config=_NO_RETRIES)
    return store, store


def _google_stores(bucket: str, settings: Mapping[str, str], options: Any) -> tuple[GCSStore, GCSStore]:
    from feedline_server.storage.google_tokens import GoogleTokens, NoCredentialsError

    tokens: Any = None
    if _is_on(settings, "GOOGLE_SKIP_SIGNATURE"):
        tokens = dict  # It is never called. Without a provider, obstore would read the machine's credentials file.
    elif not any(name in settings for name in _OBSTORE_GOOGLE_CREDENTIALS):
        try:
            tokens = GoogleTokens()
        except NoCredentialsError:
            raise _no_credentials("gs", f"gs://{bucket}") from None
    # `client_options` replace all those of the environment, such as a proxy.
    options |= {name: settings[key] for name in _CLIENT_OPTIONS if (key := f"GOOGLE_{name.upper()}") in settings}
    store = partial(GCSStore, bucket, retry_config=_NO_RETRIES, credential_provider=tokens)
    # Without this header, an object that is stored with `Content-Encoding: gzip` has neither a length nor ranges.
    as_stored = options | {"default_headers": {"Accept-Encoding": "gzip"}}
    return store(client_options=options), store(client_options=as_stored)


def _is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "true", "on", "yes", "y")


def _is_endpoint(text: str) -> bool:
    """Returns whether `text` is a usable URL. obstore panics on some malformed ones."""
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and " " not in text
    except ValueError:
        return False


class DeniedError(StorageError):
    """The credentials are wrong, or do not allow this."""


def _no_credentials(scheme: str, url: str) -> StorageError:
    return StorageError(f"{url}: no usable credentials were found. Set {_CREDENTIALS[scheme]}")


def _unusable_settings(scheme: str, url: str) -> StorageError:
    return StorageError(
        f"{url}: the environment's settings for {scheme}:// are incomplete or malformed. Check {_ENDPOINTS[scheme]}; "
        f"and {_CREDENTIALS[scheme]}"
    )


def changed(url: str) -> StorageError:
    return StorageError(f"{url!r} has changed since the server listed it; restart the server")


def _translated(error: Exception, scheme: str, url: str) -> StorageError | OSError:
    text, bucket = str(error), "/".join(url.split("/")[:3])
    status, code = (found[1] if (found := pattern.search(text)) else "" for pattern in (_STATUS, _CODE))
    answer = " ".join(filter(None, ("HTTP", status, code)))
    if code == "NoSuchBucket":
        return StorageError(f"{bucket}: there is no such bucket. Check its name, and {_ENDPOINTS[scheme]}")
    if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
        return DeniedError(
            f"{url}: access is denied ({answer}). The server must be allowed to list and read there; "
            f"check {_CREDENTIALS[scheme]}"
        )
    if "BareRedirect" in text or code in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException"):
        return StorageError(f"{bucket}: the bucket is in another region. Set AWS_REGION to that")
    if status == "404" or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "no such object", url)
    if status == "416":  # The range lies beyond the object's end.
        return changed(url)
    if status.startswith("5") or status in ("408", "429") or code == "RequestTimeout":
        return OSError(errno.EIO, f"the storage answers {answer}")
    if status:
        return StorageError(f"{url}: the storage refuses the request ({answer})")
    if re.search(r"EmptySegment|BadSegment|Could not parse path", text):
        return StorageError(f'{url}: a name here has a control character, "//", or a part "." or "..". Rename it')
    if re.search(r"TimedOut|kind: Timeout", text):
        return OSError(errno.ETIMEDOUT, "the storage does not answer")
    if "kind: Connect" in text:
        return OSError(errno.EIO, f"no connection can be made; check {_ENDPOINTS[scheme]}")
    return OSError(errno.EIO, "the storage's answer broke off or is malformed")
