"""The server's certificate and key, and the authority that signs its clients' certificates."""

import ssl
from collections.abc import Sequence
from typing import NoReturn

import grpc

from feedline import InvalidRequestError
from feedline_server.api.access.watched import Reading


class Certificates:
    """For both ports. Python's `ssl` checks the files, since gRPC would not say what is wrong with them."""

    def __init__(self, files: Sequence[Reading]) -> None:
        """The files are the certificate, the key and, for mutual TLS, the authority."""
        if fault := next((file.fault for file in files if file.fault), None):
            raise InvalidRequestError(fault)
        cert, key, *authority = files
        self._authority = authority

        def refuse_password() -> NoReturn:
            raise InvalidRequestError(f"{key.path}: the key is encrypted; `openssl pkey` writes it without a password")

        _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cert)
        self.for_http = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.for_http.load_cert_chain(cert.path, key.path, refuse_password)
        except OSError as error:
            reason = str(getattr(error, "reason", None) or "no private key in PEM form").lower().replace("_", " ")
            raise InvalidRequestError(f"{key.path}: cannot be used as the key of {cert.path}: {reason}") from None
        if authority:
            _trust(self.for_http, authority[0])
            self.for_http.verify_mode = ssl.CERT_OPTIONAL  # Probes have none. The routes that need one ask for it.
        self.for_grpc = grpc.ssl_server_certificate_configuration(
            [(key.content, cert.content)], *(file.content for file in authority)
        )

    def trust_more_than(self, files: Sequence[Reading]) -> bool:
        """Whether these admit the clients of an authority that later readings of the files may have dropped."""
        return any(old.content.strip() not in new.content for old, new in zip(self._authority, files[2:], strict=True))


def _trust(context: ssl.SSLContext, file: Reading) -> None:
    try:
        context.load_verify_locations(cadata=file.content.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise InvalidRequestError(f"{file.path}: expected a certificate in PEM form") from None
