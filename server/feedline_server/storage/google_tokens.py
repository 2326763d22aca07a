"""Gets tokens for Cloud Storage from Google's own library, since obstore knows only two kinds of credentials."""

import time
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, cast

import google.auth
from google.auth.credentials import TokenState
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request
from google.oauth2 import service_account

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]  # Impersonation accepts no narrower one.
_TIMEOUT_SECONDS = 10
_RENEWAL_PAUSE_SECONDS = 5.0


class NoCredentialsError(Exception):
    """The environment has no credentials that can be read, or they have yielded no token."""


class GoogleTokens:
    """A credential provider for obstore, which calls it whenever its token is about to expire."""

    refresh_threshold = timedelta(minutes=3, seconds=45)  # The metadata service gives no new token any earlier.

    def __init__(self) -> None:
        try:
            credentials: Any = google.auth.default(_SCOPES)[0]
        except (GoogleAuthError, ValueError, KeyError):
            raise NoCredentialsError from None
        if isinstance(credentials, service_account.Credentials):  # It can sign its own tokens, without a request.
            credentials = cast(Any, credentials).with_always_use_jwt_access(True)
        self._credentials, self._request = credentials, partial(Request(), timeout=_TIMEOUT_SECONDS)
        self._renewed_at = -_RENEWAL_PAUSE_SECONDS

    def __call__(self) -> Any:
        """Renews the token. While the old one holds, a failure does no harm, and renewals are spaced out."""
        credentials = self._credentials
        if not self._holds() or time.monotonic() - self._renewed_at > _RENEWAL_PAUSE_SECONDS:
            try:
                credentials.refresh(self._request)
            except (GoogleAuthError, OSError):
                if not self._holds():
                    raise NoCredentialsError from None
            finally:
                self._renewed_at = time.monotonic()
        return {"token": credentials.token, "expires_at": self._expiry()}

    def _holds(self) -> bool:
        return bool(self._credentials.token_state != TokenState.INVALID)

    def _expiry(self) -> datetime | None:
        expiry: datetime | None = self._credentials.expiry
        return expiry and expiry.replace(tzinfo=UTC)
