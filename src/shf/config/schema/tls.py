"""The `tls` block."""

import ssl

from pydantic import Field

from shf.config.schema.base import ConfigModel
from shf.config.schema.values import File


class TlsConfig(ConfigModel):
    ca_file: File | None = Field(
        None,
        description="PEM certificates of a private certificate authority (CA). For a broker they replace "
        "the system's CAs; for an endpoint they are added to them.",
    )
    cert_file: File | None = Field(None, description="A PEM client certificate, for mutual TLS.")
    key_file: File | None = Field(
        None,
        description="The certificate's unencrypted PEM private key. Not needed if `cert-file` contains it.",
    )

    def create_ssl_context(self) -> ssl.SSLContext:
        """Return a client context that verifies the server. Every call reads the files again."""
        context = ssl.create_default_context(cafile=self.ca_file)
        # VERIFY_X509_STRICT rejects a CA from a plain `openssl req -x509`, which curl and Go accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self.load_client_certificate(context)
        return context

    def load_client_certificate(self, context: ssl.SSLContext) -> None:
        """Load `cert-file` and `key-file`, if set, into `context`. Raises OSError."""
        if self.cert_file:
            # Without `password`, OpenSSL prompts on the terminal if the key is encrypted.
            context.load_cert_chain(self.cert_file, self.key_file, password="")
