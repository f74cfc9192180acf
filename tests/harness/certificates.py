"""A certificate authority (CA) like one created manually with OpenSSL."""

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization


def create_test_ca():
    """Return a CA without the key usage extension that RFC 5280 requires, as `openssl req -x509` does."""
    compliant_ca = trustme.CA()
    key = serialization.load_pem_private_key(compliant_ca.private_key_pem.bytes(), None)
    template = x509.load_pem_x509_certificate(compliant_ca.cert_pem.bytes())
    builder = x509.CertificateBuilder(
        template.issuer,
        template.subject,
        key.public_key(),
        template.serial_number,
        template.not_valid_before_utc,
        template.not_valid_after_utc,
        [extension for extension in template.extensions if not isinstance(extension.value, x509.KeyUsage)],
    )
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return trustme.CA.from_pem(certificate, compliant_ca.private_key_pem.bytes())
