"""Parsing and formatting of HTTP status codes and status classes."""

import re

MAX_STANDARD_STATUS = 599


def parse_status_range(text: str, max_status: int = MAX_STANDARD_STATUS) -> range | None:
    """Return the statuses that `text` matches, or None if it is invalid.

    `text` is one status from 100 to `max_status`, such as `422`, or a class from `1xx` to `5xx`.
    """
    text = text.strip().lower()
    if re.fullmatch("[1-5]xx", text):
        return _get_class_range(int(text[0]))
    if re.fullmatch("[1-9][0-9]{2}", text) and int(text) <= max_status:
        return range(int(text), int(text) + 1)
    return None


def format_statuses(statuses: frozenset[int]) -> list[int | str]:
    """Return `statuses` in ascending order, with each complete class as one entry such as `5xx`."""
    complete_classes = {digit for digit in range(1, 6) if statuses.issuperset(_get_class_range(digit))}
    entries = (
        f"{status // 100}xx" if status // 100 in complete_classes else status for status in sorted(statuses)
    )
    return list(dict.fromkeys(entries))


def _get_class_range(class_digit: int) -> range:
    return range(class_digit * 100, (class_digit + 1) * 100)
