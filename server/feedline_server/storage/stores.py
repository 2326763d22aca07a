"""Sets up obstore's client for a bucket. It takes credentials, region and endpoint from the environment itself."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import GCSStore, S3Store

from feedline_server.storage.faults import no_credentials, unusable_settings

# Quick and side by side, for a 503 or a dropped connection. The caller's watch repeats all of this after pauses.
_RETRIES: Any = {
    "max_retries": 2,
    "retry_timeout": timedelta(seconds=5),
    "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=1), "base": 3.0},
}
# A large object may take long, but must keep coming.
_TIMEOUTS = {"timeout": "1h", "read_timeout": "10s"}
_AWS_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_AWS_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


def open_store(scheme: str, bucket: str, settings: Mapping[str, str]) -> S3Store | GCSStore:
    url, is_s3 = f"{scheme}://{bucket}", scheme == "s3"
    prefix = "AWS_" if is_s3 else "GOOGLE_"
    # Not as `client_options`, which would replace those of the environment, such as a proxy.
    config: Any = {name: value for name, value in _TIMEOUTS.items() if prefix + name.upper() not in settings}
    endpoints = [settings[name] for name in (_AWS_ENDPOINTS if is_s3 else ["GOOGLE_BASE_URL"]) if name in settings]
    if not all(map(_is_endpoint, endpoints)):
        raise unusable_settings(scheme, url)
    if endpoints and endpoints[0].startswith("http://"):
        config["allow_http"] = True
    # obstore does not know this variable, and would ask the instance's metadata service all the same.
    alone = _is_on(settings, "AWS_EC2_METADATA_DISABLED") and not _is_on(settings, "AWS_SKIP_SIGNATURE")
    if is_s3 and alone and not any(name in settings for name in _AWS_CREDENTIALS):
        raise no_credentials(scheme, url)
    try:
        return (S3Store if is_s3 else GCSStore)(bucket, config=config, retry_config=_RETRIES)
    except (BaseError, ValueError):
        raise unusable_settings(scheme, url) from None


def _is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "true", "on", "yes", "y")


def _is_endpoint(text: str) -> bool:
    """The client panics on some that are not."""
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and " " not in text
    except ValueError:
        return False
