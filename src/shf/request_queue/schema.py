"""Parses the JSON message of a request queue. docs/request-queue.md specifies the format."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from shf.config import CONTROL_CHARACTER_PATTERN, HEADER_NAME_PATTERN
from shf.core.encoding import encode
from shf.core.url import Url, parse_url
from shf.http.errors import InvalidRequestError

MAX_NAME_LENGTH = 200
# These three are above what servers accept.
MAX_HEADER_COUNT = 1000
MAX_HEADER_BYTES = 60_000
MAX_URL_BYTES = 60_000
BODY_KEYS = ("form", "json", "body")
ORDERED_DELAY_MESSAGE = "not_before would let later requests overtake it, which `ordering` forbids"
_ALLOWED_KEYS = frozenset({"name", "url", "method", "headers", "not_before", *BODY_KEYS})
_HTTP_SCHEME = re.compile("https?://", re.IGNORECASE)
# CONNECT opens a tunnel, and TRACE echoes the config's headers.
_ALLOWED_METHOD = re.compile("(?!(connect|trace)$)[a-z-]{1,32}", re.IGNORECASE | re.ASCII)


@dataclass(slots=True)
class QueuedRequest:
    name: str | None
    method: str
    url: Url
    headers: list[tuple[str, str]]
    body: bytes
    not_before: float | None
    """Unix seconds."""
    raw_fields: dict[str, Any]
    """The fields of the message's JSON object, except those that are null."""


def parse_request(payload: bytes) -> QueuedRequest:
    """Return the request that `payload` describes. Raises InvalidRequestError."""
    fields = _parse_fields(payload)
    if fields.keys() - _ALLOWED_KEYS:
        raise InvalidRequestError(
            "the only allowed keys are name, url, method, headers, form, json, body and not_before"
        )
    try:
        body, content_type = _parse_body(fields)
        headers = _parse_headers(fields)
        if content_type and all(name != "content-type" for name, _ in headers):
            headers.append(("content-type", content_type))
        return QueuedRequest(
            _parse_name(fields),
            _parse_method(fields),
            _parse_url(fields),
            headers,
            body,
            _parse_not_before(fields),
            fields,
        )
    except UnicodeError, RecursionError:
        raise InvalidRequestError("the payload has invalid Unicode, or is nested too deeply") from None


def get_request_name(payload: bytes) -> str | None:
    """Return the `name` in `payload` if it is valid, even if other fields are not."""
    with suppress(InvalidRequestError):
        return _parse_name(_parse_fields(payload))
    return None


def get_not_before(payload: bytes) -> float | None:
    """Return the `not_before` in `payload` if it is valid, in Unix seconds."""
    # A key can also be spelled with escapes, or in UTF-16.
    if b"not_before" not in payload and b"\\u" not in payload and b"\0" not in payload:
        return None
    with suppress(InvalidRequestError):
        return _parse_not_before(_parse_fields(payload))
    return None


def _parse_fields(payload: bytes) -> dict[str, Any]:
    try:
        return {key: value for key, value in json.loads(payload).items() if value is not None}
    except ValueError, RecursionError, AttributeError:
        raise InvalidRequestError("the payload is not a JSON object") from None


def _parse_name(fields: dict[str, Any]) -> str | None:
    name = fields.get("name")
    if name is None or (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
        return name
    raise InvalidRequestError(f"name must be 1 to {MAX_NAME_LENGTH} printable characters")


def _parse_not_before(fields: dict[str, Any]) -> float | None:
    if (text := fields.get("not_before")) is None:
        return None
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        if (time := datetime.fromisoformat(text.upper())).tzinfo is not None:
            return time.astimezone(UTC).timestamp()  # The conversion rejects a time out of range.
    raise InvalidRequestError("not_before must be an RFC 3339 time with a zone, such as 2030-01-31T09:00:00Z")


def _parse_method(fields: dict[str, Any]) -> str:
    method = fields.get("method", "POST" if fields.keys() & BODY_KEYS else "GET")
    if isinstance(method, str) and _ALLOWED_METHOD.fullmatch(method):
        return method.upper()
    raise InvalidRequestError("method must be an HTTP method other than CONNECT and TRACE")


def _parse_url(fields: dict[str, Any]) -> Url:
    text = fields.get("url")
    if isinstance(text, str) and text.isprintable() and _HTTP_SCHEME.match(text):
        with suppress(ValueError):
            if len((url := parse_url(text)).href) <= MAX_URL_BYTES:
                return url
    raise InvalidRequestError(
        f"url must be a valid http:// or https:// URL of at most {MAX_URL_BYTES:,} bytes"
    )


def _parse_headers(fields: dict[str, Any]) -> list[tuple[str, str]]:
    if "headers" not in fields:
        return []
    headers = _parse_pairs(fields, "headers")
    byte_count = sum(len(name) + len(value.encode()) for name, value in headers)
    if len(headers) > MAX_HEADER_COUNT or byte_count > MAX_HEADER_BYTES:
        raise InvalidRequestError(
            f"the request has {len(headers):,} headers of {byte_count:,} bytes in total; "
            f"the limits are {MAX_HEADER_COUNT:,} headers and {MAX_HEADER_BYTES:,} bytes"
        )
    for name, value in headers:
        if not HEADER_NAME_PATTERN.fullmatch(name) or CONTROL_CHARACTER_PATTERN.search(value):
            raise InvalidRequestError("a header has an invalid name, or a control character in its value")
    return [(name.lower(), value.strip()) for name, value in headers]


def _parse_body(fields: dict[str, Any]) -> tuple[bytes, str | None]:
    """Return the body and its default content type."""
    if len(fields.keys() & BODY_KEYS) > 1:
        raise InvalidRequestError("only one of form, json and body is allowed")
    if "form" in fields:
        return urlencode(_parse_pairs(fields, "form")).encode(), "application/x-www-form-urlencoded"
    if "json" in fields:
        try:
            return json.dumps(fields["json"], allow_nan=False).encode(), "application/json"
        except ValueError:
            raise InvalidRequestError("json contains NaN or an infinite number") from None
    if not isinstance(body := fields.get("body", ""), str):
        raise InvalidRequestError("body must be a string: use json for other types")
    return encode(body), None


def _parse_pairs(fields: dict[str, Any], key: str) -> list[tuple[str, str]]:
    """Return the object at `key` as name-value pairs, with one pair for each item of a list value."""
    if isinstance(values_by_name := fields.get(key, {}), dict):
        pairs = [
            (name, value)
            for name, values in values_by_name.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        if all(isinstance(value, str | int | float) for _, value in pairs):
            return [(name, value if isinstance(value, str) else json.dumps(value)) for name, value in pairs]
    raise InvalidRequestError(f"{key} must be an object of strings, numbers or lists of them")
