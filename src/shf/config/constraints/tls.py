"""The rules between the keys of a `tls` block."""

import ssl
from collections.abc import Iterator

from shf.config.constraints.base import ConstraintViolation
from shf.config.schema.tls import TlsConfig


def check_tls_files(config: TlsConfig) -> Iterator[ConstraintViolation]:
    if config.key_file and not config.cert_file:
        yield ConstraintViolation(("key-file", "cert-file"), "needs its certificate: add cert-file")
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if config.ca_file:
            ssl_context.load_verify_locations(config.ca_file)
    except OSError:
        yield ConstraintViolation(
            ("ca-file",), "contains no PEM certificate: name a file with a BEGIN CERTIFICATE line"
        )
    try:
        config.load_client_certificate(ssl_context)
    except OSError:
        yield ConstraintViolation(
            ("cert-file", "key-file"),
            "cannot be loaded: it must be a PEM certificate, and key-file the matching unencrypted PEM key",
        )
