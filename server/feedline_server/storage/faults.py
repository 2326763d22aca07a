"""Says what went wrong with a request. The client's own text is never passed on: it has the endpoint in it, and the
service's answer, which may quote a key."""

import errno
import re

from feedline_server.core.errors import StorageError

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or GOOGLE_SKIP_SIGNATURE=true for a public bucket",
}
_ENDPOINTS = {"s3": "AWS_ENDPOINT_URL and AWS_REGION", "gs": "GOOGLE_BASE_URL"}


class DeniedError(StorageError):
    """The credentials are wrong, or do not allow this."""


def no_credentials(scheme: str, url: str) -> StorageError:
    return StorageError(f"{url}: no usable credentials were found. Set {_CREDENTIALS[scheme]}")


def unusable_settings(scheme: str, url: str) -> StorageError:
    return StorageError(
        f"{url}: the environment's settings for {scheme}:// are incomplete or malformed. Check {_ENDPOINTS[scheme]}; "
        f"and {_CREDENTIALS[scheme]}"
    )


def translated(error: Exception, scheme: str, url: str) -> StorageError | OSError:
    """An OSError if another attempt may succeed."""
    text, bucket = str(error), "/".join(url.split("/")[:3])
    status, code = (found[1] if (found := pattern.search(text)) else "" for pattern in (_STATUS, _CODE))
    answer = " ".join(filter(None, ("HTTP", status, code)))
    if re.search(r"/latest/api/token|/latest/meta-data/|/computeMetadata/|TokenRequest", text):
        return no_credentials(scheme, url)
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
    if status:
        return OSError(errno.EIO, f"the storage answers {answer}")
    if re.search(r"EmptySegment|BadSegment|Could not parse path", text):
        return StorageError(f'{url}: a name here has a control character, "//", or a part "." or "..". Rename it')
    if re.search(r"TimedOut|kind: Timeout", text):
        return OSError(errno.ETIMEDOUT, "the storage does not answer")
    if "kind: Connect" in text:
        return OSError(errno.EIO, f"no connection can be made; check {_ENDPOINTS[scheme]}")
    return OSError(errno.EIO, "the storage's answer broke off or is malformed")
