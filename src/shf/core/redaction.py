"""Redacts secrets from data that an endpoint returns."""

import html
import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from shf.core.encoding import encode

REDACTED = "***"
_REDACTED_BYTES = REDACTED.encode()
# Redacting a header value such as "1" would corrupt a response and protect nothing.
MIN_SECRET_LENGTH = 3
_NEVER_ESCAPED_PATTERN = re.compile("[A-Za-z0-9._~-]*")


class SecretRedactor:
    """Replaces secrets with `REDACTED`, in each encoding in which a server may echo them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._variants: set[bytes] = set()
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        self._variants |= _encode_secrets(secrets)
        self._pattern = _compile_alternatives(self._variants)
        self._max_length = max(map(len, self._variants), default=0)

    def redact(self, data: bytes) -> bytes:
        return self._pattern.sub(_REDACTED_BYTES, data)

    def redact_with(self, extra_secrets: Iterable[str], data: bytes, *, is_complete: bool) -> bytes:
        """Redact the stored secrets and `extra_secrets` from `data`, which is truncated unless `is_complete`.

        This takes one pass. With two, redacting a secret that is a substring of another would leave the rest
        of the longer one visible.
        """
        extra_variants = _encode_secrets(extra_secrets) if data else set()
        pattern = self._pattern
        # Compiling takes far longer than searching, and few responses contain a secret.
        if found_variants := {variant for variant in extra_variants if variant in data}:
            pattern = _compile_alternatives(self._variants | found_variants)
        redacted = pattern.sub(_REDACTED_BYTES, data)
        if is_complete:
            return redacted
        # The tail may be the start of a secret.
        return redacted[: max(0, len(redacted) - max([self._max_length, *map(len, extra_variants)]))]


def _compile_alternatives(variants: Iterable[bytes]) -> re.Pattern[bytes]:
    # Longest first, so that a secret that contains another is redacted completely.
    return re.compile(b"|".join(map(re.escape, sorted(variants, key=len, reverse=True))) or b"(?!)")


def _encode_secrets(secrets: Iterable[str]) -> set[bytes]:
    return {
        encode(variant)
        for secret in secrets
        if len(secret) >= MIN_SECRET_LENGTH
        for variant in _get_encoded_variants(secret)
    }


def _get_encoded_variants(secret: str) -> set[str]:
    if _NEVER_ESCAPED_PATTERN.fullmatch(secret):
        return {secret}
    json_escaped = json.dumps(secret)[1:-1]
    return {
        secret,
        json_escaped,
        json_escaped.replace("/", "\\/"),
        re.sub("[<>&]", lambda match: f"\\u{ord(match[0]):04x}", json_escaped),
        repr(secret)[1:-1],
        html.escape(secret),
        quote(encode(secret)),
        quote(encode(secret), safe=""),
        quote_plus(encode(secret)),
    }
