"""A fetched message, with the JetStream state that settling it requires."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from shf.brokers.nats.attempt_store import AttemptRecord
from shf.brokers.nats.codec import parse_ack_subject
from shf.core.models import Message

if TYPE_CHECKING:
    from shf.brokers.nats.session import ConsumerSession

type Origin = Literal["live", "replay"]
"""The source stream or the replay stream. The values are part of stored keys."""


def get_id_prefix(stream_name: str, consumer_name: str) -> str:
    """Return the HASH of a `Delivery.delivery_id`."""
    return hashlib.sha256(f"{stream_name} {consumer_name}".encode()).hexdigest()[:12]


def format_record_key(origin: Origin, sequence: int | str, timestamp: int | str) -> str:
    """Return a message's key in the attempts stream and the request index."""
    return f"{origin}.{sequence}.{timestamp}"


@dataclass(slots=True, eq=False)
class Delivery(Message):
    session: ConsumerSession
    delivery_id: str
    """HASH-SEQUENCE-TIMESTAMP in the stream of `session`. For a replay it differs from `idempotency_key`."""
    ack_subject: bytes
    chunk_sequences: Sequence[int] = ()
    """The continuation chunks of a large replay."""
    record: AttemptRecord | None = None
    unloaded_bytes: int = 0
    """The size of the payload that was last unloaded."""
    deduplication_id: str | None = None
    """The Nats-Msg-Id of its dead letter, if that is not `delivery_id`."""

    @property
    def delivery_count(self) -> int:
        return int(parse_ack_subject(self.ack_subject)[0])

    @property
    def stream_sequence(self) -> int:
        """Its sequence in the stream of `session`. A replay's `sequence` is that of the original message."""
        return int(self.delivery_id.split("-")[1])

    @property
    def stream_timestamp(self) -> int:
        return int(self.delivery_id.split("-")[2])

    @property
    def record_key(self) -> str:
        _, sequence, timestamp = self.delivery_id.split("-")
        return format_record_key(self.session.origin, sequence, timestamp)
