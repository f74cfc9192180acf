"""Reads the W3C `traceparent` header, for logs."""

import re

from shf.core.models import HeaderPairs

_TRACEPARENT_PATTERN = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-")


def get_trace_id(headers: HeaderPairs) -> str | None:
    for name, value in headers:
        if name.lower() == "traceparent":
            return match[1] if (match := _TRACEPARENT_PATTERN.match(value.strip())) else None
    return None
