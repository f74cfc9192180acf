"""Parsing and formatting of durations, sizes and rates.

No error message quotes the input, which may be a secret under the wrong key.
"""

import re
from dataclasses import dataclass
from decimal import Decimal

_NUMBER_REGEX = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"

_SECONDS_PER_UNIT = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-9": "ns nano nanos nanosecond nanoseconds",
        "1e-6": "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s micro micros microsecond microseconds",
        "1e-3": "ms milli millis millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hour hours",
        "86400": "d day days",
        "604800": "w week weeks",
    }.items()
    for name in names.split()
}
_DURATION_PART_PATTERN = re.compile(rf"({_NUMBER_REGEX})\s*([^\W\d]+)\s*")
_DURATION_PATTERN = re.compile(rf"(?:{_DURATION_PART_PATTERN.pattern})+")
# Brokers add a duration to the current time, and the sum must fit in 64 bits of nanoseconds.
_MAX_DURATION_SECONDS = 100 * 365 * 86400

_BYTES_PER_UNIT = {
    "B": 1,
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("kMGT", start=1)},
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", start=1)},
}
_BYTES_PER_SUFFIX = {
    **{unit.lower(): size for unit, size in _BYTES_PER_UNIT.items()},
    **dict.fromkeys(("", "byte", "bytes"), 1),
    # HOCON reads a prefix without B as a power of two.
    **{prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", start=1) for suffix in ("", "i")},
}
_SIZE_PATTERN = re.compile(rf"({_NUMBER_REGEX})\s*([a-z]*)")


def parse_duration(text: str) -> float:
    """Return the seconds in a Go duration (`1h30m`, `1.5s`) or a HOCON duration (`10 minutes`)."""
    text = text.strip()
    if re.fullmatch(_NUMBER_REGEX, text):
        if float(text):
            raise ValueError("needs a unit: write a duration such as 500ms, 5s or 2m")
        return 0.0
    parts = _DURATION_PART_PATTERN.findall(text) if _DURATION_PATTERN.fullmatch(text) else []
    if not parts or any(unit not in _SECONDS_PER_UNIT for _, unit in parts):
        raise ValueError("must be a duration such as 500ms, 5s, 1h30m or 7d")
    seconds = sum(Decimal(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    if seconds > _MAX_DURATION_SECONDS:
        raise ValueError("must be at most 100 years (36500d)")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """Format `seconds` in a form that `parse_duration` accepts, such as `250ms` or `1h30m`."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if 0 < seconds < 1:
        return f"{_format_decimal(seconds * 1000, precision=6)}ms"
    text, remainder = "", round(seconds, 3)
    for unit in "dhm":
        count, remainder = divmod(remainder, int(_SECONDS_PER_UNIT[unit]))
        if count:
            text += f"{count:.0f}{unit}"
    return f"{text}{_format_decimal(remainder, precision=3)}s" if remainder or not text else text


def _format_decimal(number: float, precision: int) -> str:
    return f"{number:.{precision}f}".rstrip("0").rstrip(".")


def parse_size(text: str) -> int:
    """Return the byte count of `4096`, `10MB` (powers of ten) or `1GiB` (powers of two)."""
    match = _SIZE_PATTERN.fullmatch(text.strip().lower())
    if match and match[2] in _BYTES_PER_SUFFIX:
        size = int(Decimal(match[1]) * _BYTES_PER_SUFFIX[match[2]])
        if 0 < size < 2**63:
            return size
    raise ValueError("must be a size above 0, such as 10MB or 1GiB")


def format_size(size: int) -> str:
    """Format `size` bytes in the largest unit that divides it."""
    unit = max(
        (unit for unit in _BYTES_PER_UNIT if size % _BYTES_PER_UNIT[unit] == 0),
        key=_BYTES_PER_UNIT.__getitem__,
    )
    return f"{size // _BYTES_PER_UNIT[unit]}{unit}"


@dataclass(frozen=True, slots=True)
class Rate:
    """`count` requests in every `period` seconds."""

    count: int
    period: float

    def __str__(self) -> str:
        return f"{self.count}/{format_duration(self.period)}"


def parse_rate(text: str) -> Rate:
    """Parse a rate such as `50/1m`. A period without a number is one unit: `10/s` means `10/1s`."""
    error_message = 'must be a count above 0 and a duration, such as "10/1s" or "50/1m", or none for no limit'
    match = re.fullmatch(r"([0-9]{1,15})\s*/\s*(.+)", text.strip())
    if not match:
        raise ValueError(error_message)
    count, period = match.groups()
    try:
        rate = Rate(int(count), parse_duration(f"1{period}" if period in _SECONDS_PER_UNIT else period))
    except ValueError:
        raise ValueError(error_message) from None
    if not (rate.count and rate.period):
        raise ValueError(error_message)
    return rate
