"""Converts an AMQP message's header table and properties to a message's headers."""

import json
import re
from datetime import datetime

from pamqp.commands import Basic

from shf.core.encoding import decode
from shf.core.models import HeaderPairs

DELIVERY_COUNT_HEADER = "x-delivery-count"
CONTENT_PROPERTY_NAMES = {"content-type": "content_type", "content-encoding": "content_encoding"}
"""By lower-case header name."""

# A quorum queue adds these to a redelivery, which must have the same headers as its original.
_REDELIVERY_HEADERS = frozenset({DELIVERY_COUNT_HEADER, "x-acquired-count"})
_HEADERS_BY_PROPERTY = {
    "content_type": "Content-Type",
    "content_encoding": "Content-Encoding",
    "message_id": "Amqp-Message-Id",
    "correlation_id": "Amqp-Correlation-Id",
    "reply_to": "Amqp-Reply-To",
    "message_type": "Amqp-Type",
    "app_id": "Amqp-App-Id",
    "user_id": "Amqp-User-Id",
    "priority": "Amqp-Priority",
    "expiration": "Amqp-Expiration",
}
_CODING = "(?:(?:x-)?(?:gzip|compress)|deflate|br|zstd|snappy|lz4|aes128gcm|identity)"
# Spring AMQP appends the charset, as in gzip:UTF-8.
_CONTENT_CODINGS = re.compile(rf"({_CODING}(?: *, *{_CODING})*)(?:[:,].*)?", re.IGNORECASE)


def decode_headers(properties: Basic.Properties) -> HeaderPairs:
    """A property replaces any header of the same name."""
    headers = [
        (header, str(value))
        for name, header in _HEADERS_BY_PROPERTY.items()
        if (value := getattr(properties, name))
    ]
    if table := properties.headers:
        excluded_names = _REDELIVERY_HEADERS.union(name.lower() for name, _ in headers)
        headers += (
            (name, _format_header_value(name, value))
            for name, value in table.items()
            if name.lower() not in excluded_names
        )
    return normalize_content_encoding(headers)


def normalize_content_encoding(headers: HeaderPairs) -> HeaderPairs:
    """Rename a Content-Encoding that is no HTTP content coding. AMQP clients also use it for a charset."""
    normalized = []
    for name, value in headers:
        if name.lower() != "content-encoding":
            normalized.append((name, value))
        elif match := _CONTENT_CODINGS.fullmatch(value):
            normalized.append((name, match[1]))
        else:
            normalized.append(("Amqp-Content-Encoding", value))
    return normalized


def _format_header_value(name: str, value: object) -> str:
    # CloudEvents requires RFC 3339, and `str` separates the date from the time with a space.
    is_event_time = isinstance(value, datetime) and name.lower().startswith("cloudevents")
    return _format_value(value).replace(" ", "T") if is_event_time else _format_value(value)


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return decode(value)
    if value is None or isinstance(value, bool | list | dict):
        return json.dumps(value, default=_format_value)
    return str(value)
