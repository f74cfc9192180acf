"""The value types that several keys share.

Every scalar in a config is a string, whether it is a literal or comes from the environment, so each type
parses strings. It also accepts a parsed value, so that code can construct a model directly.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, SecretStr

from shf.core.http_status import format_statuses, parse_status_range
from shf.core.redaction import REDACTED
from shf.core.units import Rate, format_duration, format_size, parse_duration, parse_rate, parse_size

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse_text_with(parser: Callable[[str], object]) -> BeforeValidator:
    """Return a validator that applies `parser` to a string, and leaves any other value unchanged."""
    return BeforeValidator(lambda value: parser(value) if isinstance(value, str) else value)


def serialize_as(serializer: Callable[[Any], object]) -> PlainSerializer:
    """Return an annotation that makes `dump_effective` format a value with `serializer`."""
    return PlainSerializer(serializer, when_used="json-unless-none")


def require_min_duration(min_seconds: float) -> AfterValidator:
    def validate_duration(seconds: float) -> float:
        if seconds < min_seconds:
            raise ValueError(f"must be at least {format_duration(min_seconds)}")
        return seconds

    return AfterValidator(validate_duration)


def split_list(text: str) -> list[str]:
    """Split `text` at commas and whitespace. An environment variable cannot contain a HOCON list."""
    return text.replace(",", " ").split()


def validate_printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("contains a line break or an unprintable character: remove it")
    return text


def _validate_readable_file(path: Path) -> Path:
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}): write the path of a readable file") from None
    return path


def _parse_status_list(value: object) -> set[int]:
    items = split_list(value) if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset):
        raise ValueError('must be a list such as [200, 204] or ["2xx"]')
    statuses: set[int] = set()
    for item in items:
        if (status_range := parse_status_range(str(item))) is None:
            raise ValueError('must list statuses from 100 to 599, or status classes, such as [404, "2xx"]')
        statuses.update(status_range)
    return statuses


CASE_INSENSITIVE = parse_text_with(lambda text: text.strip().lower())
ALLOW_NONE = parse_text_with(lambda text: None if text.strip().lower() == "none" else text)

Text = Annotated[str, AfterValidator(validate_printable)]
Secret = Annotated[SecretStr, serialize_as(lambda _: REDACTED)]
Count = Annotated[int, Field(ge=1, le=1_000_000_000)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Duration = Annotated[float, Field(ge=0), parse_text_with(parse_duration), serialize_as(format_duration)]
PositiveDuration = Annotated[Duration, require_min_duration(0.001)]
Size = Annotated[int, parse_text_with(parse_size), serialize_as(format_size)]
RateLimit = Annotated[
    Rate | None,
    parse_text_with(parse_rate),
    ALLOW_NONE,
    PlainSerializer(lambda rate: str(rate or "none"), when_used="json"),
]
Statuses = Annotated[frozenset[int], BeforeValidator(_parse_status_list), serialize_as(format_statuses)]
File = Annotated[Path, AfterValidator(_validate_readable_file)]
