"""What the rules of all blocks share."""

from collections.abc import Iterator
from typing import NamedTuple

from shf.config.schema.tls import TlsConfig


class ConstraintViolation(NamedTuple):
    """Keys that are valid individually but not in combination. `message` is reported under the first."""

    keys: tuple[str, ...]
    message: str


def check_tls_scheme(tls: TlsConfig | None, url: str, scheme: str) -> Iterator[ConstraintViolation]:
    if tls and not url.startswith(scheme):
        yield ConstraintViolation(
            ("tls", "url"), f"has no effect on an unencrypted url: start url with {scheme}"
        )
