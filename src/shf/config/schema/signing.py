"""The `signing-secrets` key, for Standard Webhooks signatures."""

from base64 import b64decode
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from shf.config.schema.values import Secret, parse_text_with, split_list

SIGNING_SECRET_PREFIX = "whsec_"
SIGNATURE_HEADERS = frozenset({"webhook-id", "webhook-timestamp", "webhook-signature"})


def decode_signing_key(secret: SecretStr) -> bytes:
    """Return the HMAC key that the Standard Webhooks `secret` encodes. Raises ValueError."""
    text = secret.get_secret_value()
    with suppress(ValueError):
        encoded_key = text.removeprefix(SIGNING_SECRET_PREFIX).rstrip("=")
        key = b64decode(encoded_key + "=" * (-len(encoded_key) % 4), validate=True)
        if key and text.startswith(SIGNING_SECRET_PREFIX):
            return key
    raise ValueError(
        f"each secret must be {SIGNING_SECRET_PREFIX} followed by base64: "
        f"generate one with echo {SIGNING_SECRET_PREFIX}$(openssl rand -base64 32)"
    )


def _validate_signing_secret(secret: SecretStr) -> SecretStr:
    decode_signing_key(secret)
    return secret


SigningSecrets = Annotated[
    tuple[Annotated[Secret, AfterValidator(_validate_signing_secret)], ...], parse_text_with(split_list)
]
