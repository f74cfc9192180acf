"""The `start` key: the initial consumer position of a subscription."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import PlainValidator

from shf.config.schema.values import serialize_as

_ENTRY_ID_PATTERN = re.compile(r"([0-9]{1,19})-([0-9]{1,19})")
_RFC_3339_PATTERN = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
# The years that a broker's 64-bit nanosecond timestamp can represent.
_YEAR_RANGE = range(1970, 2262)


@dataclass(frozen=True, slots=True, order=True)
class EntryId:
    """The ID of an entry in a Redis stream. `str()` returns it in Redis's format."""

    milliseconds: int
    sequence: int

    def __str__(self) -> str:
        return f"{self.milliseconds}-{self.sequence}"


def _parse_start(value: object) -> object:
    text = str(value).strip()
    if text.lower() in ("all", "new"):
        return text.lower()
    if match := _ENTRY_ID_PATTERN.fullmatch(text):
        return EntryId(int(match[1]), int(match[2]))
    if _RFC_3339_PATTERN.fullmatch(text.upper()):
        with suppress(ValueError):
            timestamp = datetime.fromisoformat(text.upper())
            if timestamp.year in _YEAR_RANGE:
                return timestamp
    raise ValueError(
        'must be all, new, a time since 1970 with its zone such as "2026-01-31T09:00:00Z", '
        "or a Redis entry ID such as 1700000000000-0"
    )


StartField = Annotated[
    Literal["all", "new"] | datetime | EntryId,
    PlainValidator(_parse_start),
    serialize_as(lambda start: start.isoformat() if isinstance(start, datetime) else str(start)),
]
