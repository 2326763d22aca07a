"""The server's certificate and key, and the authority that signs its clients' certificates."""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import grpc

from feedline import InvalidRequestError


class Certificates:
    """For both ports. Python's `ssl` checks the files, since gRPC would not say what is wrong with them."""

    def __init__(self, paths: Sequence[Path], contents: Sequence[bytes]) -> None:
        """Each has the certificate, the key and, for mutual TLS, the authority."""
        (cert, key, *authority), (cert_pem, key_pem, *authority_pem) = paths, contents

        def refuse_password() -> NoReturn:
            raise InvalidRequestError(f"{key}: the key is encrypted; `openssl pkey` writes it without a password")

        _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cert, cert_pem)
        self.for_http = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.for_http.load_cert_chain(cert, key, refuse_password)
        except OSError as error:
            reason = str(getattr(error, "reason", None) or "no private key in PEM form").lower().replace("_", " ")
            raise InvalidRequestError(f"{key}: cannot be used as the key of {cert}: {reason}") from None
        if authority:
            _trust(self.for_http, authority[0], authority_pem[0])
            self.for_http.verify_mode = ssl.CERT_OPTIONAL  # Probes have none. The routes that need one ask for it.
        self.for_grpc = grpc.ssl_server_certificate_configuration([(key_pem, cert_pem)], *authority_pem)


def _trust(context: ssl.SSLContext, path: Path, pem: bytes) -> None:
    try:
        context.load_verify_locations(cadata=pem.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        raise InvalidRequestError(f"{path}: expected a certificate in PEM form") from None
