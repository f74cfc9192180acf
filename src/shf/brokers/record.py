"""The stored format of a dead letter in every broker: one line of JSON, then the exact payload.

Every later release must read these records. docs/dead-letters.md describes the format.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from shf.brokers.errors import BrokerError
from shf.core import encoding
from shf.core.models import DeadLetter, FailureHistory, Message

FORMAT_VERSION = 1
MAX_FAILURE_COUNT = 2**31
MAX_INTEGER = 2**63 - 1
"""The limit of every integer field. As Unix nanoseconds, it is in the year 2262."""
MIN_STATUS = 100
MAX_STATUS = 999

# A JetStream sequence or a Redis entry ID. It is sent in a header without escaping.
_SEQUENCE_PATTERN = re.compile(r"[0-9]{1,20}(-[0-9]{1,20})?")


class CorruptRecordError(BrokerError):
    """A stored record is malformed, or has an unknown format version."""


class CorruptDeadLetter(DeadLetter):
    """A placeholder for a record that cannot be decoded. It can be listed and deleted, but not replayed."""

    def __init__(self, record_id: str, error: CorruptRecordError) -> None:
        super().__init__(
            Message("", b"", (), None, None, "", 0), 0, f"unreadable: {error}", None, b"", record_id
        )


def encode(dead_letter: DeadLetter, failures: FailureHistory | None = None) -> bytes:
    """Return the record of `dead_letter`. Only a retry stores `failures`: a replay starts without any."""
    message = dead_letter.message
    fields: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "subject": message.subject,
        "headers": message.headers,
        "position": message.sequence,
        "published": message.timestamp,
        "key": message.idempotency_key,
        "attempts": message.attempt,
        "died": dead_letter.dead_lettered_at,
        "reason": _escape_lone_surrogates(dead_letter.reason),
        "status": dead_letter.status,
        "response": encoding.decode(dead_letter.response),
    }
    if failures is not None:
        fields["failures"] = encode_failures(failures)
    return b"%b\n%b" % (json.dumps(fields).encode(), message.payload)


def decode(record: bytes, record_id: str) -> DeadLetter:
    """Raise CorruptRecordError if a required field is missing, has the wrong type or is out of range."""
    line, _, payload = record.partition(b"\n")
    try:
        fields = json.loads(line)
    except ValueError, RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise CorruptRecordError(f"record {record_id} is malformed: its first line is not a JSON object")

    def parse_field[T](name: str, parse: Callable[[Any], T]) -> T:
        try:
            return parse(fields[name])
        except KeyError, ValueError:
            raise CorruptRecordError(
                f'record {record_id} is malformed: the field "{name}" is missing or invalid'
            ) from None

    if (version := parse_field("format", _parse_integer)) != FORMAT_VERSION:
        raise CorruptRecordError(f"record {record_id} is in format {version}: upgrade shf to read it")
    message = Message(
        subject=parse_field("subject", _parse_text),
        payload=payload,
        headers=parse_field("headers", _parse_headers),
        sequence=parse_field("position", _parse_sequence),
        timestamp=parse_field("published", _parse_optional_integer),
        idempotency_key=parse_field("key", _parse_idempotency_key),
        attempt=parse_field("attempts", _parse_integer),
        failures=decode_failures(fields.get("failures")),
    )
    return DeadLetter(
        message,
        dead_lettered_at=parse_field("died", _parse_integer),
        reason=parse_field("reason", _parse_text),
        status=parse_field("status", _parse_status),
        response=encoding.encode(parse_field("response", _parse_text)),
        id=record_id,
    )


def decode_for_listing(record: bytes, record_id: str) -> DeadLetter:
    """Decode `record`, or return a `CorruptDeadLetter` if that fails."""
    try:
        return decode(record, record_id)
    except CorruptRecordError as error:
        return CorruptDeadLetter(record_id, error)


def restore_original_message(message: Message, record: bytes) -> None:
    """Overwrite the replay `message` with the original in `record`. Its `attempt` is kept."""
    original = decode(record, message.display_id).message
    message.subject = original.subject
    message.payload = original.payload
    message.headers = original.headers
    message.sequence = original.sequence
    message.timestamp = original.timestamp
    message.idempotency_key = original.idempotency_key


def encode_failures(failures: FailureHistory) -> dict[str, Any]:
    """Return the JSON object that is stored with a waiting retry."""
    return {
        "count": failures.count,
        "first_failed_at": failures.first_failed_at,
        "last_sent_at": failures.last_sent_at,
        "poison": failures.is_poison,
        "status": failures.status,
        "reason": _escape_lone_surrogates(failures.reason),
    }


def decode_failures(fields: Any) -> FailureHistory | None:
    """Return None if `fields` is missing or malformed: the message is deliverable without its history."""
    try:
        last_sent_at = fields["last_sent_at"]
        return FailureHistory(
            count=min(max(1, int(fields["count"])), MAX_FAILURE_COUNT),
            first_failed_at=_parse_unix_seconds(fields["first_failed_at"]),
            last_sent_at=None if last_sent_at is None else _parse_unix_seconds(last_sent_at),
            is_poison=bool(fields["poison"]),
            status=_parse_status(fields["status"]),
            reason=_parse_text(fields["reason"]),
        )
    except ValueError, KeyError, TypeError, OverflowError:
        return None


def _escape_lone_surrogates(text: str) -> str:
    """Return `text` in a form that `_parse_text` accepts. A reason can quote a string from a JSON payload."""
    try:
        return _parse_text(text)
    except ValueError:
        return text.encode(errors="backslashreplace").decode()


def _parse_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a string")
    encoding.encode(value)  # raises UnicodeEncodeError for a surrogate that is not an escaped byte
    return value


def _parse_idempotency_key(value: Any) -> str:
    if value == "":
        raise ValueError("expected a non-empty string")
    return _parse_text(value)


def _parse_headers(value: Any) -> list[tuple[str, str]]:
    if not isinstance(value, list) or not all(isinstance(pair, list) for pair in value):
        raise ValueError("expected a list of [name, value] pairs")
    return [(_parse_text(name), _parse_text(text)) for name, text in value]


def _parse_sequence(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and _SEQUENCE_PATTERN.fullmatch(value)):
        return value
    raise ValueError("expected a stream sequence or an entry ID")


def _parse_integer(value: Any, minimum: int = 0, maximum: int = MAX_INTEGER) -> int:
    if type(value) is not int or not minimum <= value <= maximum:  # `isinstance` would accept a bool
        raise ValueError(f"expected an integer from {minimum} to {maximum}")
    return value


def _parse_optional_integer(value: Any) -> int | None:
    return None if value is None else _parse_integer(value)


def _parse_status(value: Any) -> int | None:
    return None if value is None else _parse_integer(value, MIN_STATUS, MAX_STATUS)


def _parse_unix_seconds(value: Any) -> float:
    if not 0 <= (timestamp := float(value)) <= MAX_INTEGER / 1e9:
        raise ValueError(f"timestamp {timestamp} is out of range")
    return timestamp
