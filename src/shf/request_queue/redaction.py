"""Finds the credentials in a queued request, and redacts the request for display."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from shf.config import HeadersConfig, get_url_secrets, redact_url
from shf.core.encoding import decode
from shf.core.redaction import REDACTED
from shf.http.errors import InvalidRequestError
from shf.request_queue.schema import QueuedRequest, get_request_name, parse_request

_NON_SECRET_HEADERS = frozenset({"accept", "accept-encoding", "accept-language", "content-type"})
_SECRET_FIELD_NAME = re.compile(
    r"pass|pwd|secret|token|key|auth(?!or(?!i[sz]))|credential|sign|session|cookie|jwt|bearer|assertion"
    r"|private|card|cv[vc]|otp|(?<![a-z])(pin|sig|code|ssn)(?![a-z])",
    re.IGNORECASE,
)
_MAX_DISPLAYED_DEPTH = 32


def get_request_secrets(request: QueuedRequest) -> list[str]:
    """Return the values in `request` that must be redacted from responses and errors."""
    secrets = [*get_url_secrets(request.url.href), *_find_secret_values(_parse_body_fields(request))]
    if headers := [header for header in request.headers if header[0] not in _NON_SECRET_HEADERS]:
        secrets += HeadersConfig(tuple(headers)).get_secrets()
    # JSON can contain an unpaired surrogate, which cannot be encoded as UTF-8.
    return list({secret.encode(errors="replace").decode() for secret in secrets})


def summarize_request(payload: bytes) -> dict[str, str | None]:
    """Return the name, method and redacted URL of the request in `payload`, for a listing."""
    try:
        request = parse_request(payload)
    except InvalidRequestError:
        return {"name": get_request_name(payload), "method": None, "url": None}
    return {"name": request.name, "method": request.method, "url": redact_url(str(request.url))}


def redact_request(payload: bytes) -> bytes:
    """Return the request in `payload` as JSON, with its secrets redacted.

    A raw body or a malformed payload is omitted entirely, because a credential could be anywhere in it.
    """
    redacted_fields: dict[str, Any] = summarize_request(payload)
    try:
        request = parse_request(payload)
    except InvalidRequestError as error:
        return json.dumps(redacted_fields | {"malformed": str(error)}).encode()
    redacted_fields["headers"] = {
        name: value if name in _NON_SECRET_HEADERS else REDACTED for name, value in request.headers
    }
    for key in request.raw_fields.keys() & {"form", "json", "not_before"}:
        redacted_fields[key] = _redact_value(request.raw_fields[key], _MAX_DISPLAYED_DEPTH)
    if "body" in request.raw_fields:
        redacted_fields["body"] = f"{REDACTED} ({len(request.body):,} bytes)"
    return json.dumps(redacted_fields).encode()


def _redact_value(value: Any, remaining_depth: int) -> Any:
    if not remaining_depth:
        return REDACTED
    if isinstance(value, dict):
        return {
            key: REDACTED if _SECRET_FIELD_NAME.search(key) else _redact_value(item, remaining_depth - 1)
            for key, item in value.items()
        }
    return [_redact_value(item, remaining_depth - 1) for item in value] if isinstance(value, list) else value


def _parse_body_fields(request: QueuedRequest) -> Any:
    if "body" not in request.raw_fields:
        return request.raw_fields.get("form", request.raw_fields.get("json"))
    if b"{" in request.body:  # Only an object has named fields.
        with suppress(ValueError, RecursionError):
            return json.loads(request.body)
    return [{name: value} for name, value in parse_qsl(decode(request.body))] if b"=" in request.body else []


def _find_secret_values(fields: Any) -> Iterator[str]:
    stack = [(fields, False)]
    while stack:
        value, is_secret = stack.pop()
        if isinstance(value, dict):
            stack += [
                (item, is_secret or bool(_SECRET_FIELD_NAME.search(key))) for key, item in value.items()
            ]
        elif isinstance(value, list):
            stack += [(item, is_secret) for item in value]
        elif is_secret and value is not None and not isinstance(value, bool):
            yield str(value)
