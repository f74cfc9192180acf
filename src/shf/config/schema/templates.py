"""The keys that are templates or expressions. They are compiled here only to report their errors."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, PlainValidator

from shf.config.hocon.syntax import UnquotedText
from shf.config.schema.urls import REDACTING_SERIALIZER, validate_http_url
from shf.config.schema.values import ALLOW_NONE, serialize_as, validate_printable
from shf.core.redaction import REDACTED
from shf.templates.syntax import (
    MESSAGE_VARIABLES,
    RESPONSE_VARIABLES,
    SECRET_NAME_PATTERN,
    TAG_PATTERN,
    find_template_secrets,
    is_template,
    list_literals,
    redact_expression,
    split_endpoint,
)
lazy from shf.templates.engine import Condition, Template  # Most configs have no template.

_JSON_LITERAL_PATTERN = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_SINGLE_BRACE_PATTERN = re.compile(r"\{([A-Za-z_][\w.]{0,30})}")


@dataclass(frozen=True, slots=True)
class BodyConfig:
    source: str = field(repr=False)
    """The template. For a block it is that of the JSON text."""
    is_json: bool
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """The constants that look like a token, or are under a key such as `token`."""


def validate_template(source: str) -> str:
    if is_template(source):
        Template(source, MESSAGE_VARIABLES)
    return source


def _validate_endpoint(url: str) -> str:
    origin, target = split_endpoint(url.strip())
    if is_template(origin):
        raise ValueError("can have a template only in its path and query: write the scheme, host and port")
    literals = list_literals(target)
    if match := _SINGLE_BRACE_PATTERN.search(" ".join(literals)):
        raise ValueError(
            f"has {match[0]}, which is not a template: write {{{{ json.{match[1]} }}}}, or %7B and %7D"
        )
    if not is_template(target):
        return validate_http_url(url)
    if "#" in "".join(literals):
        raise ValueError("has a fragment, which is never sent: remove it, or write %23")
    if re.search(r"\|\s*urlencode\b", target):
        raise ValueError("would encode a value twice, as shf percent-encodes each: remove urlencode")
    return validate_http_url(origin) + validate_template(validate_printable(target))


def _parse_body(value: object) -> BodyConfig | None:
    if isinstance(value, str):
        if value.strip().lower() == "none":
            return None
        return BodyConfig(
            validate_template(value), is_json=False, secrets=tuple(find_template_secrets(value))
        )
    source = _format_json_template(value, "")
    Template(source, MESSAGE_VARIABLES)
    return BodyConfig(source, is_json=True, secrets=tuple(_find_secrets(value, is_secret=False)))


def _format_json_template(value: object, path: str) -> str:
    """Return one template for all of a block, so that a message needs one rendering."""
    if isinstance(value, dict):
        if any(map(is_template, value)):
            raise ValueError("can have a template only in a value, not in a key")
        members = (
            f"{_quote(key)}:{_format_json_template(item, f'{path}.{key}')}" for key, item in value.items()
        )
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_format_json_template(item, path) for item in value) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, UnquotedText) and _JSON_LITERAL_PATTERN.fullmatch(value):
        return value
    try:
        parts = TAG_PATTERN.split(validate_template(value))
    except ValueError as error:
        raise ValueError(f"{path.removeprefix('.')} {error}".lstrip()) from None
    if parts[::2] == ["", ""] and value.startswith("{{"):
        return value
    parts[::2] = [_quote(literal)[1:-1] for literal in parts[::2]]
    return '"' + "".join(parts) + '"'


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _find_secrets(value: object, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_secrets(item, is_secret=is_secret or bool(SECRET_NAME_PATTERN.search(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _find_secrets(item, is_secret=is_secret)
    elif is_secret and isinstance(value, str) and not is_template(value):
        yield value
    elif isinstance(value, str):
        yield from find_template_secrets(value)


def _validate_filter(expression: str) -> str:
    Condition(expression, MESSAGE_VARIABLES)
    return expression


def _validate_response_condition(expression: str) -> str:
    Condition(expression, RESPONSE_VARIABLES)
    return expression


EndpointTemplate = Annotated[str, AfterValidator(_validate_endpoint), REDACTING_SERIALIZER]
# Like a header's value, a body can have a secret anywhere.
Body = Annotated[BodyConfig | None, PlainValidator(_parse_body), serialize_as(lambda _: REDACTED)]
_Expression = Annotated[str, serialize_as(redact_expression)]
Filter = Annotated[Annotated[_Expression, AfterValidator(_validate_filter)] | None, ALLOW_NONE]
ResponseCondition = Annotated[
    Annotated[_Expression, AfterValidator(_validate_response_condition)] | None, ALLOW_NONE
]
