"""Parsing and formatting of timestamps."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime

from shf.core.units import parse_duration


def parse_timestamp(text: str) -> int:
    """Return the Unix nanoseconds of `text`: an ISO 8601 time, or a duration before the current time."""
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-", text):
            return int(datetime.fromisoformat(text).timestamp() * 1e9)
        if not text.strip().isdigit():
            return int((time.time() - parse_duration(text)) * 1e9)
    raise ValueError("write a duration such as 2h, or a time such as 2026-01-31T09:00:00Z")


def format_timestamp(nanoseconds: int, precision: str = "milliseconds") -> str:
    """Format Unix `nanoseconds` as an RFC 3339 time in UTC, truncated to `precision` (a `timespec`).

    Raises ValueError, OverflowError or OSError outside the years 1 to 9999.
    """
    seconds, microseconds = divmod(nanoseconds // 1000, 10**6)
    timestamp = datetime.fromtimestamp(seconds, UTC).replace(microsecond=microseconds)
    return timestamp.isoformat(timespec=precision).replace("+00:00", "Z")
