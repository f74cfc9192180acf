"""Converts between stream entries and messages, and parses entry IDs."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from zlib import crc32

from shf.brokers import record
from shf.config import EntryId, SubscriptionConfig
from shf.core import encoding
from shf.core.models import DeadLetter, Message

MAX_ENTRY_ID_PART = 2**64 - 1
NANOSECONDS_PER_MS = 10**6
# An entry ID that gives a later timestamp is a number that the producer chose, not a time.
MAX_TIMESTAMP_NS = 2**63 - 1


class StreamKind(IntEnum):
    """The two streams that a consumer reads. The values index `STREAMS` in lua/common.lua."""

    SOURCE = 0
    """The stream that the subscription's `subject` names."""
    REDELIVERY = 1
    """shf's stream of replays and due retries."""


@dataclass(slots=True, eq=False)
class Delivery(Message):
    stream_kind: StreamKind
    entry_id: bytes
    """Its ID in the stream of `stream_kind`."""
    is_settled: bool = False
    """Whether it was acked, nacked or released here. Redis may not have confirmed that yet."""
    is_ownership_lost: bool = False
    """Whether Redis no longer lists it as pending for this process."""


class MessageDecoder:
    def __init__(self, subscription: SubscriptionConfig) -> None:
        self._subject = subscription.subject
        self._body_field = encoding.encode(subscription.body_field)
        identity = encoding.encode(f"{subscription.storage_id} {subscription.subject}")
        self._idempotency_key_prefix = hashlib.sha256(identity).hexdigest()[:12]

    def decode(self, stream_kind: StreamKind, entry_id: bytes, fields: list[bytes]) -> Delivery:
        """Raises CorruptRecordError."""
        if stream_kind is StreamKind.SOURCE:
            return self.decode_source_entry(entry_id, fields)
        return self.decode_redelivery_entry(entry_id, fields)

    def decode_source_entry(self, entry_id: bytes, fields: list[bytes]) -> Delivery:
        headers: Sequence[tuple[str, str]]
        if len(fields) == 2 and fields[0] == self._body_field:
            payload, headers = fields[1], ()
        else:
            payload, headers = self._split_fields(fields)
        sequence = entry_id.decode()
        timestamp = int(sequence.partition("-")[0]) * NANOSECONDS_PER_MS
        # The checksum is needed because a producer that chooses its IDs reuses them in a recreated stream.
        idempotency_key = f"{self._idempotency_key_prefix}-{sequence}-{crc32(b' '.join(fields)):08x}"
        return Delivery(
            self._subject,
            payload,
            headers,
            sequence,
            timestamp if timestamp <= MAX_TIMESTAMP_NS else None,
            idempotency_key,
            1,
            StreamKind.SOURCE,
            entry_id,
        )

    def decode_redelivery_entry(self, entry_id: bytes, fields: list[bytes]) -> Delivery:
        """Raises CorruptRecordError."""
        original = record.decode(fields[-1], entry_id.decode()).message
        return Delivery(
            original.subject,
            original.payload,
            original.headers,
            original.sequence,
            original.timestamp,
            original.idempotency_key,
            original.attempt + 1,
            StreamKind.REDELIVERY,
            entry_id,
            failures=original.failures,
        )

    def _split_fields(self, fields: list[bytes]) -> tuple[bytes, list[tuple[str, str]]]:
        """Return the payload and the headers. Without the body field, the payload is all fields as JSON."""
        payload, headers = None, []
        for name, value in zip(fields[::2], fields[1::2], strict=True):
            if payload is None and name == self._body_field:
                payload = value
            else:
                headers.append((encoding.decode(name), encoding.decode(value)))
        if payload is not None:
            return payload, headers
        payload = json.dumps(dict(headers)).encode()
        headers = [pair for pair in headers if pair[0].lower() not in ("content-type", "content-encoding")]
        return payload, [*headers, ("Content-Type", "application/json")]


def encode_retry_record(message: Message) -> bytes:
    """Return the record of a retry. It stores the attempts made, which is `message.attempt` minus 1."""
    message = replace(message, attempt=message.attempt - 1)
    return record.encode(
        DeadLetter(message, dead_lettered_at=0, reason="", status=None, response=b""), message.failures
    )


def encode_replay_record(dead_letter: DeadLetter) -> bytes:
    return record.encode(replace(dead_letter, message=replace(dead_letter.message, attempt=0)))


def encode_saved_attempt(message: Message, next_attempt_at: float) -> str:
    """Return the value that the `attempts` hash stores for `message`."""
    failures = record.encode_failures(message.failures) if message.failures else None
    return json.dumps({"attempt": message.attempt, "failures": failures, "next_attempt_at": next_attempt_at})


def restore_saved_attempt(message: Message, saved_attempt: bytes) -> float | None:
    """Return the Unix time of the next attempt. Ignore malformed data: delivery does not need it."""
    with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        fields = json.loads(saved_attempt)
        message.attempt = min(max(1, int(fields["attempt"])), record.MAX_FAILURE_COUNT)
        message.failures = record.decode_failures(fields["failures"])
        return float(fields["next_attempt_at"])
    return None


def parse_entry_id(text: str) -> EntryId | None:
    """Parse an ID from the user. Return None if `text` is malformed."""
    match = re.fullmatch(r"([0-9]{1,20})-([0-9]{1,20})", text)
    if match is None or max(int(match[1]), int(match[2])) > MAX_ENTRY_ID_PART:
        return None
    return EntryId(int(match[1]), int(match[2]))


def decode_entry_id(raw_id: bytes) -> EntryId:
    """Parse an ID from a Redis response, without validation."""
    return EntryId(*map(int, raw_id.split(b"-")))


def get_previous_id(entry_id: EntryId) -> EntryId:
    """Return the greatest possible ID below `entry_id`, or 0-0 if there is none."""
    if entry_id.sequence:
        return EntryId(entry_id.milliseconds, entry_id.sequence - 1)
    if entry_id.milliseconds > 0:
        return EntryId(entry_id.milliseconds - 1, MAX_ENTRY_ID_PART)
    return EntryId(0, 0)
