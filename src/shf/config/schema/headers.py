"""The `headers` key: static headers, and headers that are passed through from the message."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import PlainValidator

from shf.config.hocon.syntax import get_template_source
from shf.config.schema.templates import validate_template
from shf.config.schema.values import serialize_as
from shf.core.redaction import REDACTED
from shf.templates.syntax import (
    SECRET_NAME_PATTERN,
    find_template_secrets,
    get_constant,
    is_template,
    list_literals,
)

HEADER_NAME_PATTERN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
FRAMING_HEADERS = frozenset({
    "connection", "content-length", "expect", "keep-alive", "proxy-connection", "te", "trailer",
    "transfer-encoding", "upgrade",
})  # fmt: skip
RESERVED_HEADERS = frozenset({
    "idempotency-key", "shf-attempt", "shf-batch-keys", "shf-batch-size", "stan-seq", "stan-sequence",
    "stan-subject", "stan-timestamp",
})  # fmt: skip
_INVALID_TYPE_MESSAGE = 'must be a list such as ["Name: value", "Name"], or a block such as { Name = value }'


@dataclass(frozen=True, slots=True)
class HeadersConfig:
    """`static` and `templates` have (name, value) pairs, and `passthrough` has names, in their original case.

    A name in `passthrough` that ends in * is a prefix.
    """

    static: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    passthrough: frozenset[str] = frozenset()
    templates: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    @property
    def static_names(self) -> frozenset[str]:
        """The lowercase names of the headers whose value is in the config."""
        return frozenset(name.lower() for name, _ in self.static + self.templates)

    def get_secrets(self) -> Iterator[str]:
        """Yield each static value, and the credentials or cookie values inside it."""
        for name, value in self.static:
            yield value
            if credential := re.fullmatch(r"[\w-]+ +(\S+)", value):  # Bearer xyz
                yield credential[1]
            if name.lower() == "cookie":
                yield from (cookie.partition("=")[2].strip() for cookie in value.split(";"))
        for name, source in self.templates:
            yield from find_template_secrets(source)
            if SECRET_NAME_PATTERN.search(name):
                yield from (literal.split()[-1] for literal in list_literals(source) if literal.strip())

    def format_redacted(self) -> list[str]:
        lines = [f"{name}: {REDACTED}" for name, _ in self.static + self.templates]
        return lines + sorted(map(str.lower, self.passthrough))


def _parse_headers(raw_headers: object) -> HeadersConfig:
    if isinstance(raw_headers, HeadersConfig):
        return raw_headers
    entries = list(_parse_entries(raw_headers))
    errors = [
        ValueError(message)
        for number, (name, value) in enumerate(entries, start=1)
        if (message := _get_entry_error(number, name, value))
    ]
    if errors:
        raise ExceptionGroup("invalid headers", errors)
    # The last value of a name wins, as it does in stan-http-forwarder.
    static = {name.lower(): (name, value) for name, value in entries if value is not None}
    passthrough = {name.lower(): name for name, _ in entries if name.lower() not in static}
    constants = {header: get_constant(header[1]) for header in static.values()}
    return HeadersConfig(
        tuple((name, constant) for (name, _), constant in constants.items() if constant is not None),
        frozenset(passthrough.values()),
        tuple(header for header, constant in constants.items() if constant is None),
    )


def _parse_entries(raw_headers: object) -> Iterator[tuple[str, str | None]]:
    """Yield each header's name and value. The value of a passthrough header is None."""
    if isinstance(raw_headers, dict):
        # A null removes a header that `defaults` sets.
        entries_by_name = {name.lower(): (name, value) for name, value in raw_headers.items()}
        for name, value in entries_by_name.values():
            if isinstance(value, str):
                yield name, get_template_source(value).strip()
            elif value is not None:
                raise ValueError(_INVALID_TYPE_MESSAGE)
    elif isinstance(raw_headers, list | tuple) and all(isinstance(line, str) for line in raw_headers):
        for line in filter(str.strip, raw_headers):
            name, colon, value = get_template_source(line).partition(":")
            yield name.strip(), value.strip() if colon else None
    else:
        raise ValueError(_INVALID_TYPE_MESSAGE)


def _get_entry_error(number: int, name: str, value: str | None) -> str | None:
    if not HEADER_NAME_PATTERN.fullmatch(name):
        # `name` is not quoted: if the colon is missing, it includes the value, which may be a secret.
        return f'entry {number} has no valid name: write "Name: value", with no space in the name'
    if name.lower() in FRAMING_HEADERS:
        return f"{name} is a framing header, which only the HTTP client can set: remove it"
    if name.lower() in RESERVED_HEADERS:
        return f"shf itself sets {name} on each request: remove it"
    if name.lower() == "host" and value is None:
        return 'Host cannot be passed through from a message: write "Host: value" or remove it'
    if value and CONTROL_CHARACTER_PATTERN.search(value):
        return f"the value of {name} contains a line break or a control character: remove it"
    if name.lower() == "host" and is_template(value or ""):
        return "Host cannot be a template: write a constant value"
    if "*" in (name if value is not None else name[:-1]):
        return f'{name} can have * only at its end, and then no value, such as "x-trace-*"'
    try:
        validate_template(value or "")
    except ValueError as error:
        return f"the value of {name} {error}"
    return None


HeadersField = Annotated[
    HeadersConfig, PlainValidator(_parse_headers), serialize_as(HeadersConfig.format_redacted)
]
