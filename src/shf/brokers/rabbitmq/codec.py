"""Converts between shf's messages and AMQP's. Every later release must be able to read what this writes."""

import copy
import hashlib
import json
import os
import secrets
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic

from shf.brokers import record
from shf.brokers.errors import MessageTooLargeError, NonRetryableBrokerError
from shf.brokers.rabbitmq.headers import CONTENT_PROPERTY_NAMES, decode_headers, normalize_content_encoding
from shf.brokers.rabbitmq.topology import hash_queue_name
from shf.core.encoding import encode
from shf.core.models import DeadLetter, FailureHistory, HeaderPairs, Message

RETRY_COUNT_HEADER = "x-retry-count"
ORIGIN_HEADER = "shf-origin"
COPY_HEADER = "shf-copy"
"""Random for each publish of a dead letter, which tells a second copy from a redelivery."""
RECORD_HEADER = "shf-record"
DEATH_HISTORY_HEADER = "x-death"

MAX_SHORT_STRING_BYTES = 255
MAX_LONG_HEADER_BYTES = 16 * 2**20
DEFAULT_FRAME_MAX = 128 * 1024
# For the other properties, and the headers that RabbitMQ adds to a retry.
FRAME_RESERVE_BYTES = 2048

_MAX_TIMESTAMP_NANOSECONDS = 9 * 10**18
_MAX_RETRY_COUNT = 2**31  # so that the next count can still be encoded


@dataclass(slots=True, eq=False)
class RabbitMQMessage(Message):
    channel: object = None
    """The ConsumerChannel on which it is unacked. `delivery_tag` is valid only there."""
    delivery_tag: int = 0
    message_id: str | None = None
    """Identifies a redelivery of the same message."""
    is_retry: bool = False
    """Whether it came from a retry queue. Its `attempt` can be 1 nevertheless."""
    next_attempt_at: float | None = None
    """When a retry is due, in Unix seconds."""


@dataclass(frozen=True, slots=True)
class OutgoingMessage:
    body: bytes
    properties: Basic.Properties
    long_header: tuple[str, str] | None = None
    """The name and text of one more header, which may be longer than a frame."""

    def pack_headers(self, frame_max: int) -> OutgoingMessage:
        """Return the message with `long_header` among its properties, which must fit in one frame."""
        if self.long_header is None:
            return self
        name, text = self.long_header
        max_size = (frame_max or DEFAULT_FRAME_MAX) - FRAME_RESERVE_BYTES
        value, body = _pack_long_header(text, self.body, max_size)
        properties = copy.copy(self.properties)
        properties.headers = (properties.headers or {}) | {name: value}
        return OutgoingMessage(body, properties)


class MessageDecoder:
    """Decodes the deliveries of one source queue."""

    def __init__(self, queue: str) -> None:
        self._queue = queue
        self._key_prefix = hash_queue_name(queue)

    def decode(self, delivery: DeliveredMessage) -> RabbitMQMessage:
        properties, body = delivery.header.properties, delivery.body
        table = properties.headers
        message = self._decode_republished(body, table) if table and ORIGIN_HEADER in table else None
        if message is None:
            key = self._create_idempotency_key(properties.message_id, body)
            headers, timestamp = decode_headers(properties), _normalize_timestamp(properties.timestamp)
            message = RabbitMQMessage(delivery.routing_key or "", body, headers, None, timestamp, key, 1)
        message.delivery_tag = delivery.delivery_tag or 0
        message.message_id = properties.message_id
        return message

    def _create_idempotency_key(self, message_id: str | None, payload: bytes) -> str:
        if not message_id:
            return f"{self._key_prefix}-{os.urandom(16).hex()}"
        # Some publishers use one ID for many messages.
        return f"{self._key_prefix}-{message_id}-{hashlib.sha256(payload).hexdigest()[:16]}"

    def _decode_republished(self, body: bytes, table: dict[str, Any]) -> RabbitMQMessage | None:
        """Return None unless `encode_republish` wrote the headers, for this queue."""
        try:
            text, payload = _unpack_long_header(table[ORIGIN_HEADER], body)
            origin = json.loads(text)
            if origin["queue"] != self._queue:
                return None
            subject, key = _validate_text(origin["subject"]), _validate_text(origin["key"])
            headers = [(_validate_text(name), _validate_text(value)) for name, value in origin["headers"]]
            timestamp = None if origin["published"] is None else int(origin["published"])
            attempt = min(max(0, int(table[RETRY_COUNT_HEADER])), _MAX_RETRY_COUNT) + 1
        except ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError:
            return None
        if not 0 <= (timestamp or 0) < 2**63:
            return None
        message = RabbitMQMessage(
            subject, payload, normalize_content_encoding(headers), None, timestamp, key, attempt
        )
        message.failures = record.decode_failures(origin.get("failures"))
        if isinstance(next_attempt_at := origin.get("next_attempt_at"), float):
            message.next_attempt_at = next_attempt_at
        # RabbitMQ adds this header on expiry. A replay or a copy sent directly to the queue lacks it.
        message.is_retry = DEATH_HISTORY_HEADER in table
        return message


def encode_message(headers: HeaderPairs, payload: bytes) -> OutgoingMessage:
    """Encode a new message, for `Broker.publish`."""
    properties = Basic.Properties()
    table: dict[str, Any] = {}
    for name, value in headers:
        if not is_short_string(name):
            raise NonRetryableBrokerError(
                f"RabbitMQ header names must be printable text of at most {MAX_SHORT_STRING_BYTES} bytes"
            )
        if name.lower() in CONTENT_PROPERTY_NAMES and is_short_string(value):
            setattr(properties, CONTENT_PROPERTY_NAMES[name.lower()], value)
        else:
            table[name] = value if value.isprintable() else encode(value)
    properties.headers = table
    return OutgoingMessage(payload, properties)


def encode_republish(
    message: Message,
    queue: str,
    retry_count: int,
    failures: FailureHistory | None = None,
    next_attempt_at: float | None = None,
) -> OutgoingMessage:
    """Encode a copy of `message`. Its headers are nested in one header, because RabbitMQ acts on some."""
    origin: dict[str, Any] = {
        "queue": queue,
        "subject": message.subject,
        "key": message.idempotency_key,
        "published": message.timestamp,
        "headers": message.headers,
    }
    if failures is not None:
        origin["failures"] = record.encode_failures(failures)
    if next_attempt_at is not None:
        origin["next_attempt_at"] = next_attempt_at
    properties = Basic.Properties(headers={RETRY_COUNT_HEADER: retry_count})
    return OutgoingMessage(message.payload, properties, (ORIGIN_HEADER, json.dumps(origin)))


def encode_dead_letter(dead_letter: DeadLetter) -> OutgoingMessage:
    """Put the record's first line in a header, so that a payload of the maximum size fits in the body."""
    encoded = record.encode(dead_letter)
    body_offset = encoded.index(b"\n") + 1
    first_line = encoded[:body_offset].decode()
    # Derived from the record, which includes its time, so that storing it twice gives one ID.
    message_id = hashlib.sha256(encoded).hexdigest()[:16]
    properties = Basic.Properties(message_id=message_id, headers={COPY_HEADER: secrets.token_hex(8)})
    return OutgoingMessage(encoded[body_offset:], properties, (RECORD_HEADER, first_line))


def decode_dead_letter(delivery: DeliveredMessage) -> DeadLetter:
    properties = delivery.header.properties
    first_line, payload = _unpack_long_header((properties.headers or {}).get(RECORD_HEADER), delivery.body)
    dead_letter_id = properties.message_id or f"unnamed-{delivery.delivery_tag}"
    return record.decode_for_listing(first_line + payload, dead_letter_id)


def get_dead_letter_fingerprint(delivery: DeliveredMessage) -> int | None:
    """Return a value that only the copies of one dead letter share, or None if they cannot be recognized."""
    properties = delivery.header.properties
    header = (properties.headers or {}).get(RECORD_HEADER)
    is_recognizable = properties.message_id and isinstance(header, str | bytes)
    return hash((properties.message_id, header, delivery.body)) if is_recognizable else None


def is_short_string(text: str) -> bool:
    return text.isprintable() and len(text.encode()) <= MAX_SHORT_STRING_BYTES


def _pack_long_header(text: str, payload: bytes, max_size: int) -> tuple[str | bytes, bytes]:
    """Return a header value of at most `max_size` bytes, and the body.

    A longer `text` is compressed. Only what still does not fit goes in the body, which has a limit too.
    """
    encoded = encode(text)
    if len(encoded) <= max_size:
        return text, payload
    if len(encoded) > MAX_LONG_HEADER_BYTES:
        raise MessageTooLargeError(
            f"the message's headers are {len(encoded)} bytes as JSON; the limit is {MAX_LONG_HEADER_BYTES}"
        )
    compressed = zlib.compress(encoded)
    return compressed[:max_size], compressed[max_size:] + payload


def _unpack_long_header(value: object, body: bytes) -> tuple[bytes, bytes]:
    """Return the text and the payload. The text is empty if `_pack_long_header` did not write `value`."""
    if isinstance(value, str):
        return encode(value), body
    if isinstance(value, bytes):
        decompressor = zlib.decompressobj()
        with suppress(zlib.error):
            text = decompressor.decompress(value + body, MAX_LONG_HEADER_BYTES + 1)
            if decompressor.eof:
                return text, decompressor.unused_data
    return b"", body


def _validate_text(text: str) -> str:
    """Return `text`, or raise if it is not a string that can be encoded."""
    encode(text)
    return text


def _normalize_timestamp(timestamp: Any) -> int | None:
    """Return Unix nanoseconds. AMQP specifies seconds, but publishers also write ms, µs and ns."""
    if not timestamp:
        return None
    nanoseconds: int = timestamp * 10**9
    while nanoseconds >= _MAX_TIMESTAMP_NANOSECONDS:
        nanoseconds //= 1000
    return nanoseconds
